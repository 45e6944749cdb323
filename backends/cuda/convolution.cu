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
    Depth entries[2 * HALF_TABLE];
    unsigned third_position[2 * HALF_TABLE];
};

DEVICE void enter(const Plan &p, Table &table, Index begin, Index length, Wrapping at) {
    Point point = depth_of(p, begin + lesser<Index>(at, length));
    const unsigned *position = point.reach.position;
    table.entries[at % (2 * HALF_TABLE)] = {
        point.reach.source, (Index)at < length ? point.other : -1, {position[1], position[2]}};
    if (form.checked & 1) table.third_position[at % (2 * HALF_TABLE)] = position[0];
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

// Past the last line, a thread loads the last again, and its sums are dropped.
DEVICE Index line_of(const factor_form &f, const Share &share, int i, Index first, Index count) {
    return lesser<Index>(first + share.line + i * share.line_step, count - (f.along_depth ? 1 : f.lanes));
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
        if (bytes == 16) begin_copy<16>(place, source, is_wanted * bytes);
        else if (bytes == 8) begin_copy<8>(place, source, is_wanted * bytes);
        else begin_copy<4>(place, source, is_wanted * bytes);
    });
}

DEVICE void stash(char *slice, const factor_form &f, int size, const Pack *held, int zero_point) {
    Share share = share_of(f, size);
    if (is_copied(f) || !share.is_any) return;
    EACH (n, share.lines * share.depths) {
        Pack pack = held[n];
        if (!form.tile.uses_tensor_cores)
            EACH (i, f.lanes) {
                Term term = term_of(held[n], f, i, zero_point);
                memcpy(pack.words + i, &term, sizeof term);
            }
        each_piece(slice, f, size, n, true, [&](char *place, int lane, int bytes) {
            write_bytes(place, bytes,
                        lane ? Pack{{bits_of(pack, form.tile.uses_tensor_cores ? f.type : S32, lane)}} : pack);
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
    int length = form.along_rows ? rows : tile.columns, turns = ceil_div(rows * tile.columns / lanes, THREADS);
    int together = lesser(turns, 4);
    auto at = [&](int row, int column) {
        return form.along_rows ? column * (length + 4) + row : row * (length + 4) + column;
    };
    NO_UNROLL
    for (int top = 0; top < tile.rows; top += rows) {
        if (top) __syncthreads();
        Sum *own = shared + at(first_cell().row % rows, first_cell().column);
        if (rows == tile.rows || warp_top() / rows == top / rows)
            EACH (i, sum_count()) own[at(cell_of(i).row, cell_of(i).column)] = sum_of(p, sums, i, depth);
        __syncthreads();
        NO_UNROLL
        for (int first = 0; first < turns; first += together)
            finish(p.chain, args, together, [&](int turn, Place &place, Lanes &x) {
                unsigned number = ((first + turn) * THREADS + threadIdx.x) * lanes,
                         wrapped = number % (rows * tile.columns);
                int along = wrapped % length, line = wrapped / length;
                Cell cell = form.along_rows ? Cell{along, line} : Cell{line, along};
                EACH (i, lanes) x.values[i] = shared[at(cell.row, cell.column) + i];
                Index row = corner.top + top + cell.row, column = corner.left + cell.column;
                bool is_own = number == wrapped && row < (Index)p.rows.count && column < (Index)p.columns;
                Point point = row_of(p, row < (Index)p.rows.count ? row : 0, corner.group);
                place = place_of(point.lead, corner.group, column < (Index)p.columns ? column : 0, point.other,
                                 corner.split);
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
    EACH (i, rows.lines) reaches[i] = row_of(p, line_of(x, rows, i, corner.top, p.rows.count), corner.group).reach;
    EACH (i, columns.lines)
        first_weights[i] = p.first_weight + corner.group * p.group_weights +
                           line_of(w, columns, i, corner.left, p.columns) * p.column_stride;
    Pack source[MAX_HELD], weights[MAX_HELD];
    auto bring_slice = [&](char *buffer, int entry) {
        if (rows.is_any)
            EACH (j, rows.depths) {
                int at = entry + rows.depth + j * rows.depth_step;
                Depth depth = table.entries[at];
                Reach reach = {depth.source,
                               {form.checked & 1 ? table.third_position[at] : 0, depth.position[0], depth.position[1]}};
                EACH (i, rows.lines)
                    bring(buffer, x, tile.rows, j * rows.lines + i, args.at[0], reaches[i].source + reach.source,
                          depth.weights >= 0 && is_inside(p, reaches[i], reach), p.source_zero, source);
            }
        if (columns.is_any)
            EACH (j, columns.depths) {
                Index offset = table.entries[entry + columns.depth + j * columns.depth_step].weights;
                EACH (i, columns.lines)
                    bring(buffer + source_bytes, w, tile.columns, j * columns.lines + i, args.at[1],
                          first_weights[i] + offset, offset >= 0, p.weights_zero, weights);
            }
    };

    Sums sums = {};
    Index ahead = 0, lead = (tile.stages - 1) * tile.depth;
    __syncthreads();
    NO_UNROLL
    for (int filled = 0; ahead < length + lead; ahead += tile.depth) {
        int ready = filled + buffer_bytes == tile.stages * buffer_bytes ? 0 : filled + buffer_bytes;
        if (ahead < length) bring_slice(memory + filled, (unsigned)ahead % (2 * HALF_TABLE));
        if (ahead % HALF_TABLE == 0 && threadIdx.x < HALF_TABLE)
            enter(p, table, begin, length, ahead + HALF_TABLE + threadIdx.x);
        if (ahead >= lead) multiply(p, sums, memory + ready, memory + ready + source_bytes);
        if (ahead < length) {
            stash(memory + filled, x, tile.rows, source, p.source_zero);
            stash(memory + filled + source_bytes, w, tile.columns, weights, p.weights_zero);
        }
        await_copies(tile.stages - 2);
        __syncthreads();
        filled = ready;
    }
    finish_tile(p, args, corner, sums, ahead - lead, (Sum *)memory);
}
