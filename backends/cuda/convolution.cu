// Convolution, deconvolution, inner product, all their gradients and the RNN's products, as one implicit GEMM.
#include "product.cuh"

using Sum = Choice<TYPE == INTEGER, int, real>::type;

DEVICE Sum term_of(unsigned bits, int type, int zero_point) {
    if (TYPE == INTEGER || TYPE == WIDE) return integer_of(bits, type) - zero_point;
    return decode(bits, fixed(type));
}

// For integers the compiler then knows the width.
DEVICE int stored_as(int type) { return TYPE == INTEGER || TYPE == WIDE ? U8 : fixed(type); }

// A block takes 64 * SCALE rows and columns, of which each thread sums SCALE x SCALE patches of 4 x 4 in registers.
// The next slices of the source and the weights are loaded while the last ones, in shared memory, are multiplied.
template <int SCALE> DEVICE void tiled(const product_plan &p, const arguments &args) {
    constexpr int SIZE = 64 * SCALE, LOADS = SIZE / 16;
    static_assert(THREADS == 16 * TILE_DEPTH, "a thread loads at one depth");
    __shared__ union {
        Vector<Sum> slices[2][2][TILE_DEPTH][SIZE / 4 + 1]; // [buffer][source, weights]
        Sum results[64][65];
    } shared;
    __shared__ Reach reaches[SIZE];

    i64 index = blockIdx.x;
    i64 left = SIZE * peel(index, p.extents[1]), top = SIZE * peel(index, p.extents[0]);
    i64 group = peel(index, p.extents[2]), split = index;
    i64 begin = split * p.split_depth, end = lesser(begin + p.split_depth, p.depth.count);
    int rows = lesser<i64>(p.rows.count - top, SIZE), columns = lesser<i64>(p.columns - left, SIZE);
    int low = threadIdx.x % 16, high = threadIdx.x / 16;
    if (threadIdx.x < SIZE) reaches[threadIdx.x] = row_of(p, top + threadIdx.x, group).reach;
    __syncthreads();

    int source_row = p.source_along_rows ? low : high, source_depth = low + high - source_row;
    int weights_column = p.weights_along_columns ? low : high, weights_depth = low + high - weights_column;
    i64 first_weight = p.first_weight + group * p.group_weights + (left + weights_column) * p.column_stride;
    Sum sums[SCALE][SCALE][4][4] = {};
    int buffer = 0;
    for (i64 next = begin; next < end + TILE_DEPTH && begin < end; next += TILE_DEPTH, buffer ^= 1) {
        // Padding is loaded as the zero point, so that nothing waits for a load until after the products.
        unsigned source[LOADS], weights[LOADS];
        Reach depth = point_of(p.depth, next + source_depth).reach;
        i64 weight = first_weight + point_of(p.depth, next + weights_depth).other;
        EACH (i, LOADS) {
            const Reach &row = reaches[source_row + 16 * i];
            source[i] = p.source_zero, weights[i] = p.weights_zero;
            if (next + source_depth < end && source_row + 16 * i < rows && is_inside(p, row, depth))
                source[i] = load_bits(args.at[0], stored_as(p.source_type), row.source + depth.source);
            if (next + weights_depth < end && weights_column + 16 * i < columns)
                weights[i] = load_bits(args.at[1], stored_as(p.weights_type), weight + 16 * i * p.column_stride);
        }
        if (next > begin && 4 * high < rows && 4 * low < columns) {
#pragma unroll 4
            for (int k = 0; k < TILE_DEPTH; k++) {
                Vector<Sum> a[SCALE], b[SCALE];
                EACH (i, SCALE) a[i] = shared.slices[buffer ^ 1][0][k][16 * i + high];
                EACH (i, SCALE) b[i] = shared.slices[buffer ^ 1][1][k][16 * i + low];
                EACH (i, 4 * SCALE)
                    EACH (j, 4 * SCALE) sums[i / 4][j / 4][i % 4][j % 4] += a[i / 4].v[i % 4] * b[j / 4].v[j % 4];
            }
        }
        EACH (i, LOADS) {
            shared.slices[buffer][0][source_depth][4 * i + source_row / 4].v[source_row % 4] =
                term_of(source[i], p.source_type, p.source_zero);
            shared.slices[buffer][1][weights_depth][4 * i + weights_column / 4].v[weights_column % 4] =
                term_of(weights[i], p.weights_type, p.weights_zero);
        }
        __syncthreads();
    }

    // The sums cross shared memory, 64 x 64 at a time, so that the stores are adjacent in either layout.
    NO_UNROLL
    for (int part = 0; part < SCALE * SCALE; part++) {
        EACH (each, SCALE * SCALE)
            if (each == part)
                EACH (i, 16)
                    shared.results[4 * high + i / 4][4 * low + i % 4] = sums[each / SCALE][each % SCALE][i / 4][i % 4];
        __syncthreads();
        NO_UNROLL
        for (int at = threadIdx.x; at < 64 * 16; at += THREADS) {
            int r = p.target_along_rows ? at % 64 : at / 16, c = 4 * (p.target_along_rows ? at / 64 : at % 16);
            int row = part / SCALE * 64 + r, column = part % SCALE * 64 + c;
            if (row >= rows || column >= columns) continue;
            Point point = row_of(p, top + row, group);
            Quad quad;
            EACH (i, 4) quad.v[i] = shared.results[r][c + i];
            finish(p.chain, args,
                   {{left + column, point.other, point.lead, group, split}, quad_count(columns - column)}, quad);
        }
        __syncthreads();
    }
}

KERNEL(small_tiles, product_plan) { tiled<1>(p, args); }

// Two buffers of f64 would not fit in shared memory, so that variant has only small tiles.
KERNEL(large_tiles, product_plan) {
    if constexpr (TYPE != WIDE) tiled<2>(p, args);
}

// For groups too narrow to fill a tile, as in a depthwise convolution: a thread takes one result of four groups.
KERNEL(narrow_groups, product_plan) {
    i64 index = thread_index(), group = 0;
    if (index >= p.count) return;
    if (!p.source_along_rows) group = 4 * peel(index, p.extents[2]);
    i64 row_index = peel(index, p.extents[0]), column = peel(index, p.extents[1]);
    if (p.source_along_rows) group = 4 * peel(index, p.extents[2]);
    Point row = row_of(p, row_index, group);
    i64 first_weight = p.first_weight + group * p.group_weights + column * p.column_stride;
    int count = quad_count(p.groups - group);
    Sum sums[4] = {};
    for (i64 k = index * p.split_depth; k < lesser((index + 1) * p.split_depth, p.depth.count); k++) {
        Point depth = point_of(p.depth, k);
        if (!is_inside(p, row.reach, depth.reach)) continue;
        Bits x = load_bits(args.at[0], stored_as(p.source_type), row.reach.source + depth.reach.source, p.group_source,
                           count);
        Bits w = load_bits(args.at[1], stored_as(p.weights_type), first_weight + depth.other, p.group_weights, count);
        EACH (i, 4)
            sums[i] += term_of(x.v[i], p.source_type, p.source_zero) * term_of(w.v[i], p.weights_type, p.weights_zero);
    }
    Quad quad = {{(real)sums[0], (real)sums[1], (real)sums[2], (real)sums[3]}};
    finish(p.chain, args, {{group, row.other, row.lead, column, index}, count}, quad);
}
