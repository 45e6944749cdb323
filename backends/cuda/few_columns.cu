// A convolution with too few columns in a group to fill a tile. A thread takes all of them for a strip of pixels, and
// loads each row of the window once. The plan's rows are those strips, and its depth is rows of packs of channels.
// A block holds the weights of its groups in shared memory, as 32-bit terms.
#include "product.cuh"
#include "strips.cuh"

DEVICE int column_lanes() { return form.few.columns > 2 ? 4 : form.few.columns; }
DEVICE int padded_columns() { return ceil_div(form.few.columns, column_lanes()) * column_lanes(); }

DEVICE void stage_weights(const Plan &p, const char *weights, Index first_group, Term *staged) {
    const few_form &f = form.few;
    int each = f.across.kernel * f.channels * padded_columns();
    for (int i = threadIdx.x; i < (int)p.depth.count * f.groups * each; i += THREADS) {
        int column = i % padded_columns(), term = i % each / padded_columns(), slot = i / each;
        Index group = first_group + slot % f.groups;
        Index at = p.first_weight + group * p.group_weights + column * p.column_stride +
                   depth_of(p, slot / f.groups).other + term / f.channels * p.few.tap_weights +
                   term % f.channels * p.few.channel_weights;
        Pack one = fetch(weights, form.weights.type, at, 1, column < f.columns && group < p.groups);
        staged[slot * f.pitch + i % each] = term_of(one, form.weights, 0, p.weights_zero);
    }
}

DEVICE Term staged_term(unsigned bits) {
    return is_float(form.weights.type) ? (Term)__uint_as_float(bits) : (Term)(int)bits;
}

DEVICE void multiply_row(const Plan &p, Sum *sums, const Strip &strip, const Term *weights) {
    const few_form &f = form.few;
    EACH (term, f.across.kernel * f.channels)
        EACH (column, f.columns) {
            Pack pack;
            read_bytes(pack, (const char *)(weights + term * padded_columns() + column / 4 * 4), 4 * column_lanes());
            EACH (x, f.across.tile) {
                int position = x * f.across.stride + term / f.channels * f.across.dilation;
                Pack one = {{bits_at(strip, f.strip, f.channels, form.source.type, position, term % f.channels)}};
                sums[x * f.columns + column] +=
                    term_of(one, form.source, 0, p.source_zero) * staged_term(pack.words[column % 4]);
            }
        }
}

// The members of a team have the same sums, and take turns to store them.
DEVICE void store_sums(const Plan &p, const arguments &args, const Point &row, Index group, bool is_any,
                       const Sum *sums) {
    const few_form &f = form.few;
    int lanes = form.chain.lanes, length = form.along_rows ? f.across.tile : f.columns;
    EACH (line, f.across.tile * f.columns / length)
        finish(p.chain, args, length / lanes, [&](int turn, Place &place, Lanes &results) {
            int x = form.along_rows ? turn * lanes : line, column = form.along_rows ? line : turn * lanes;
            bool is_inside = (int)row.reach.position[2] * f.across.tile + x < p.few.out;
            place = place_of(row.lead, group, column, row.other + x * is_inside * (Index)p.few.pixels);
            EACH (i, lanes) results.values[i] = sums[x * f.columns + column + i * (form.along_rows ? f.columns : 1)];
            return is_any && is_inside && (line * length / lanes + turn) % f.team.size == member_of(f.team);
        });
}

KERNEL(strips) {
    const few_form &f = form.few;
    Term *staged = (Term *)shared_memory();
    Index block = blockIdx.x, first_group = f.groups * peel(block, p.extents[2]);
    stage_weights(p, args.at[1], first_group, staged);
    __syncthreads();
    Index team = team_index(f.team, block), group = first_group + team % f.groups;
    bool is_any = team / f.groups < p.rows.count && group < p.groups;
    Point row = row_of(p, is_any ? team / f.groups : 0, group = is_any ? group : 0);
    int left = (int)row.reach.position[2] * f.across.tile * f.across.stride - f.across.before;
    Sum sums[2 * MAX_HELD] = {};
    NO_UNROLL
    for (int k = member_of(f.team); k < (int)p.depth.count * is_any; k += f.team.size) {
        Reach depth = depth_of(p, k).reach;
        Strip strip;
        Line line = {(Index)(row.reach.source + depth.source), f.is_planar ? 1 : (Index)p.few.source, p.few.size};
        load_strip(strip, f.strip, f.channels, form.source.type, args.at[0], line, left, is_inside(p, row.reach, depth),
                   zeros_of(form.source, p.source_zero));
        multiply_row(p, sums, strip, staged + (k * f.groups + (int)(team % f.groups)) * f.pitch);
    }
    EACH (i, f.across.tile * f.columns) sums[i] = team_sum(f.team, sums[i]);
    store_sums(p, args, row, group, is_any, sums);
}
