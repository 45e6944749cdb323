// Convolution, deconvolution, inner product, all their gradients and the RNN's products, as one implicit GEMM.
// A block takes a tile of the results. The next slices of the depth are on their way while one is multiplied.
#include "multiply.cuh"
#include "product.cuh"

// The block works out where each depth is only once, into a table of which it reads one half and fills the other.
constexpr int HALF_TABLE = 128;

struct alignas(16) Depth {
    Wrapping source;
    Index weights; // negative past the end
    unsigned position[2];
};

struct Table {
    Depth entries[2 * HALF_TABLE * 9 / 8];
    unsigned third_position[2 * HALF_TABLE * 9 / 8];
};

// Neighbouring threads read entries a pack apart, which a gap after every eight puts in different banks.
DEVICE int slot_of(unsigned entry) { return entry + entry / 8; }

DEVICE void enter(const Plan &p, Table &table, Index begin, Index length, Wrapping at) {
    Point point = depth_of(p, begin + lesser<Index>(at, length));
    const unsigned *position = point.reach.position;
    table.entries[slot_of(at % (2 * HALF_TABLE))] = {
        point.reach.source, (Index)at < length ? point.other : -1, {position[1], position[2]}};
    if (form.checked & 1) table.third_position[slot_of(at % (2 * HALF_TABLE))] = position[0];
}

// The packs that a thread loads from each slice of a factor: a few lines by a few depths.
struct Share {
    int line, depth, line_step, depth_step, lines, depths;
    bool is_any;
};

DEVICE Share share_of(const factor_form &f, int size) {
    int packs = (f.along_depth ? form.tile.depth : size) / f.lanes, abreast = f.along_depth ? lesser(packs, 8) : packs;
    int fast = threadIdx.x % abreast * f.lanes, slow = threadIdx.x / abreast, apart = THREADS / abreast;
    Share s = f.along_depth ? Share{slow, fast, apart, abreast * f.lanes} : Share{fast, slow, size, apart};
    int limit = f.along_depth ? size : form.tile.depth;
    s.lines = ceil_div(size, s.line_step), s.depths = ceil_div(form.tile.depth, s.depth_step);
    s.is_any = apart <= limit || slow < limit;
    return s;
}

// Visits the pieces in which pack number `n` of a thread lies in a slice: their place, first lane and bytes.
template <class Visit>
DEVICE void each_piece(char *slice, const factor_form &f, int size, int n, bool may_be_whole, Visit visit) {
    Share share = share_of(f, size);
    bool is_whole = may_be_whole && keeps_depth_inside(f) == f.along_depth;
    EACH (i, is_whole ? 1 : f.lanes) {
        int lines = n % share.lines * share.line_step, depths = n / share.lines * share.depth_step;
        (f.along_depth ? depths : lines) += i;
        visit(place_in(slice, f, size, share.line, share.depth, lines, depths), i,
              (is_whole ? f.lanes : 1) * shared_width(f));
    }
}

DEVICE bool is_copied(const factor_form &f) { return f.is_copied && (is_aligned || width_of(f.type) == 4); }

// Starts a pack on its way: straight to the slice if it can go as it is, and otherwise into registers.
DEVICE void bring(char *slice, const factor_form &f, int size, int n, const char *base, Index at, bool is_wanted,
                  int zero_point, Pack *held) {
    if (!is_copied(f)) {
        held[n] = fetch(base, f.type, at, f.lanes, is_wanted, zeros_of(f, zero_point));
        return;
    }
    each_piece(slice, f, size, n, is_aligned, [&](char *place, int lane, int bytes) {
        const char *source = base + ((i64)at + lane) * width_of(f.type);
        if (bytes == 16) begin_copy<16>(place, source, is_wanted);
        else if (bytes == 8) begin_copy<8>(place, source, is_wanted);
        else begin_copy<4>(place, source, is_wanted);
    });
}

DEVICE void stash(char *slice, const factor_form &f, int size, const Pack *held, int zero_point) {
    Share share = share_of(f, size);
    if (is_copied(f) || !share.is_any) return;
    EACH (n, share.lines * share.depths) {
        Pack pack = held[n];
        if (!uses_tensor_cores())
            EACH (i, f.lanes) {
                Term term = term_of(held[n], f, i, zero_point);
                memcpy(pack.words + i, &term, sizeof term);
            }
        each_piece(slice, f, size, n, true, [&](char *place, int lane, int bytes) {
            write_bytes(place, bytes, lane ? Pack{{bits_of(pack, uses_tensor_cores() ? f.type : S32, lane)}} : pack);
        });
    }
}

struct Corner {
    Index top, left, group, split;
};

// The sums cross shared memory, some rows at a time, so that the stores are adjacent in either layout.
DEVICE void finish_tile(const Plan &p, const arguments &args, Corner corner, const Sums &sums, Index depth,
                        Sum *shared) {
    const tile_form &tile = form.tile;
    int rows = tile.part_rows, lanes = form.chain.lanes;
    int length = form.along_rows ? rows : tile.columns, lines = rows * tile.columns / length;
    int abreast = length / lanes, apart = THREADS / abreast, turns = ceil_div(lines, apart),
        together = lesser(turns, 4);
    // The pitch spreads a warp's writes over the banks, and the swap its reads, if each thread's are two chunks.
    auto at = [&](unsigned line, unsigned along) {
        int pitch = length + (uses_tensor_cores() && !form.along_rows ? 8 : 4);
        return shared + line * pitch + (lanes == 8 ? along ^ (along >> 3 & 4) : along);
    };
    NO_UNROLL
    for (int top = 0; top < tile.rows; top += rows) {
        if (top) __syncthreads();
        if (rows == tile.rows || warp_top() / rows == top / rows)
            EACH (i, sum_count()) {
                int row = first_cell().row % rows + cell_of(i).row, column = first_cell().column + cell_of(i).column;
                int step = (form.along_rows ? cell_of(i).row : cell_of(i).column) % 4; // so that the writes are merged
                (form.along_rows ? at(column, row - step) : at(row, column - step))[step] = sum_of(p, sums, i, depth);
            }
        __syncthreads();
        NO_UNROLL
        for (int first = 0; first < turns; first += together)
            finish(p.chain, args, together, [&](int turn, Place &place, Lanes &x) {
                int along = threadIdx.x % abreast * lanes, line = threadIdx.x / abreast + (first + turn) * apart;
                bool is_own = apart <= lines || line < lines;
                EACH (i, lanes) x.values[i] = at(is_own ? line : 0, along + i / 4 * 4)[i % 4];
                Index row = corner.top + top + (form.along_rows ? along : line);
                Index column = corner.left + (form.along_rows ? line : along);
                is_own &= row < (Index)p.rows.count && column < (Index)p.columns;
                row = lesser<Index>(row, p.rows.count - (form.along_rows ? lanes : 1));
                column = lesser<Index>(column, p.columns - (form.along_rows ? 1 : lanes));
                Point point = form.has_flat_rows ? Point{{}, 0, row} : row_of(p, row, corner.group);
                place = place_of(point.lead, corner.group, column, point.other, corner.split);
                return is_own;
            });
    }
}

KERNEL(tiles) {
    char *memory = shared_memory();
    __shared__ Table table;
    const tile_form &tile = form.tile;
    const factor_form &x = form.source, &w = form.weights;
    int source_bytes = slice_bytes(x, tile.rows), buffer_bytes = source_bytes + slice_bytes(w, tile.columns);

    Corner corner;
    Index index = blockIdx.x;
    corner.left = tile.columns * peel(index, p.extents[0]), corner.top = tile.rows * peel(index, p.extents[1]);
    corner.group = peel(index, p.extents[2]), corner.split = index;
    Index begin = corner.split * (Index)p.split_depth, length = clamp<Index>(p.depth.count - begin, 0, p.split_depth);
    if (threadIdx.x < HALF_TABLE) enter(p, table, begin, length, threadIdx.x);

    Share rows = share_of(x, tile.rows), columns = share_of(w, tile.columns);
    Reach reaches[8];
    Index first_weights[8];
    // Lines past the last are not read.
    Index top = corner.top + rows.line, left = corner.left + columns.line;
    int rows_left = lesser<Index>(p.rows.count - top, tile.rows),
        columns_left = lesser<Index>(p.columns - left, tile.columns);
    EACH (i, rows.lines)
        reaches[i] = row_of(p, i * rows.line_step < rows_left ? top + i * rows.line_step : 0, corner.group).reach;
    EACH (i, columns.lines)
        first_weights[i] = p.first_weight + corner.group * p.group_weights +
                           (i * columns.line_step < columns_left ? left + i * columns.line_step : 0) * p.column_stride;
    const char *bases[] = {in_registers(args.at[0]), in_registers(args.at[1])};
    Pack source[MAX_HELD], weights[MAX_HELD];
    auto bring_slice = [&](char *buffer, int entry) {
        Reach depths[MAX_HELD]; // all read first, since no read may pass a copy
        Index offsets[MAX_HELD];
        bool is_term[MAX_HELD];
        EACH (j, rows.depths) {
            int at = slot_of(entry) + slot_of((rows.depth + j * rows.depth_step) * rows.is_any);
            Depth depth = table.entries[at];
            depths[j] = {depth.source,
                         {form.checked & 1 ? table.third_position[at] : 0, depth.position[0], depth.position[1]}};
            is_term[j] = depth.weights >= 0;
        }
        EACH (j, columns.depths)
            offsets[j] =
                table.entries[slot_of(entry) + slot_of((columns.depth + j * columns.depth_step) * columns.is_any)]
                    .weights;
        if (rows.is_any)
            EACH (j, rows.depths)
                EACH (i, rows.lines)
                    bring(buffer, x, tile.rows, j * rows.lines + i, bases[0], reaches[i].source + depths[j].source,
                          is_term[j] & (i * rows.line_step < rows_left) & is_inside(p, reaches[i], depths[j]),
                          p.source_zero, source);
        if (columns.is_any)
            EACH (j, columns.depths)
                EACH (i, columns.lines)
                    bring(buffer + source_bytes, w, tile.columns, j * columns.lines + i, bases[1],
                          first_weights[i] + offsets[j], (offsets[j] >= 0) & (i * columns.line_step < columns_left),
                          p.weights_zero, weights);
    };

    Sums sums = {};
    int leading = tile.stages - 1 - tile.lingers, filled = 0, ready = 0; // the last two are offsets in `memory`
    Index ahead = 0;
    auto next = [&](int buffer) {
        return buffer + buffer_bytes == tile.stages * buffer_bytes ? 0 : buffer + buffer_bytes;
    };
    // Brings the slice that is `ahead`, and meanwhile multiplies an earlier one, if there is one yet.
    auto advance = [&](bool is_ready) {
        char *slice = memory + ready;
        // Letting one warp group bring first is a little faster, but the second copy of that is miscompiled by
        // CUDA 13.0.
        if (is_ready && uses_warp_groups()) start_products(sums, slice, slice + source_bytes);
        if (ahead < length) bring_slice(memory + filled, (unsigned)ahead % (2 * HALF_TABLE));
        if (ahead % HALF_TABLE == 0 && threadIdx.x < HALF_TABLE)
            enter(p, table, begin, length, ahead + HALF_TABLE + threadIdx.x);
        if (is_ready) multiply(p, sums, slice, slice + source_bytes);
        if (ahead < length) {
            stash(memory + filled, x, tile.rows, source, p.source_zero);
            stash(memory + filled + source_bytes, w, tile.columns, weights, p.weights_zero);
        }
        await_copies(leading - 1);
        if (uses_warp_groups()) publish_to_tensor_cores();
        __syncthreads();
        filled = next(filled), ahead += tile.depth;
    };
    __syncthreads();
    NO_UNROLL
    for (int i = 0; i < leading; i++) advance(false);
    NO_UNROLL
    for (; ahead < length + leading * tile.depth; ready = next(ready)) advance(true);
    if (tile.lingers) await_products(0), __syncthreads();
    if (uses_warp_groups())
        EACH (i, sum_count()) settle(sums.values[i]);
    finish_tile(p, args, corner, sums, ahead - leading * tile.depth, (Sum *)memory);
}
