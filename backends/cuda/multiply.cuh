// How a slice of the depth lies in shared memory, and how a warp multiplies it: in f32 or s32, or on tensor cores.
#pragma once
#include "terms.cuh"
#include "warp_groups.cuh"

constexpr int MAX_SUMS = 128;

DEVICE bool uses_tensor_cores() { return form.tile.multiplier != BY_THREAD; }
DEVICE bool uses_warp_groups() { return form.tile.multiplier >= BY_WARP_GROUP; }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warps_across() { return form.tile.columns / form.tile.warp_columns; }
DEVICE int group_top() { return threadIdx.x / 128 * form.tile.rows / 2; }
DEVICE int warp_top() {
    return uses_warp_groups() ? group_top() + threadIdx.x / 32 % 4 * 16
                              : threadIdx.x / 32 / warps_across() * form.tile.warp_rows;
}
DEVICE int warp_left() { return threadIdx.x / 32 % warps_across() * form.tile.warp_columns; }
DEVICE int sum_count() { return form.tile.warp_rows * form.tile.warp_columns / 32; }

// Tensor cores take the elements as they are stored. Only those of 16 bits can be transposed on the way.
DEVICE int shared_width(const factor_form &f) { return uses_tensor_cores() ? width_of(f.type) : 4; }
DEVICE bool keeps_depth_inside(const factor_form &f) {
    return uses_tensor_cores() && (f.along_depth || width_of(f.type) == 1);
}

// A factor's slice has `size` lines, which are rows of the source or columns of the weights.
DEVICE int slice_bytes(const factor_form &f, int size) {
    return form.tile.depth * (uses_tensor_cores() ? size : size + 4) * shared_width(f);
}

// For tensor cores the chunks of 16 bytes are shuffled, so that any eight above one another are in different banks.
// The shuffle repeats, so a constant step from a thread's first line and depth mostly leaves a constant in the address.
// Past 128 bytes, the inner axis goes on in another panel. These are the layouts that warp groups read.
DEVICE int inner_bytes(const factor_form &f, int size) {
    return lesser((keeps_depth_inside(f) ? form.tile.depth : size) * width_of(f.type), 128);
}

DEVICE char *place_in(char *slice, const factor_form &f, int size, int line, int depth, int lines, int depths) {
    if (!uses_tensor_cores()) return slice + 4 * (depth * (size + 4) + line) + 4 * (depths * (size + 4) + lines);
    bool inside = keeps_depth_inside(f);
    int step = inside ? lines : depths, length = inner_bytes(f, size);
    unsigned outer = (inside ? line : depth) + step % 8,
             inner = (inside ? depth + depths : line + lines) * width_of(f.type);
    unsigned turn = outer / (128 / length) % (length / 16), panel = inside ? 0 : inner / 128 * 128;
    return slice + (int)(panel * form.tile.depth + outer * length + (inner - panel ^ 16 * turn)) +
           step / 8 * 8 * length;
}

struct Sums {
    Sum values[MAX_SUMS];
    Sum by_column[8][4], by_row[8][4]; // on tensor cores, each zero point times the other factor
};

struct Cell {
    int row, column;
};

// ---- Without tensor cores, a thread sums patches of 4 x 4.

DEVICE int lanes_across() { return lesser(form.tile.warp_columns / 4, 8); }
DEVICE int patches_across() { return form.tile.warp_columns / (4 * lanes_across()); }
DEVICE int patches_down() { return sum_count() / 16 / patches_across(); }

// Four lanes make a square. Shared memory then serves their loads of 16 bytes in half the time.
DEVICE Cell first_patch() {
    int square = lane() / 4, squares_across = lanes_across() / 2;
    int row = square / squares_across * 2 + lane() / 2 % 2, column = square % squares_across * 2 + lane() % 2;
    return {warp_top() + 4 * row, warp_left() + 4 * column};
}

DEVICE Cell patch_step() { return {4 * 32 / lanes_across(), 4 * lanes_across()}; }

DEVICE void multiply_patches(Sums &sums, char *source, char *weights) {
    struct alignas(16) Four {
        Term terms[4];
    } a[4], b[4];
    EACH (k, form.tile.depth) {
        EACH (i, patches_down())
            a[i] = *(const Four *)place_in(source, form.source, form.tile.rows, first_patch().row, 0,
                                           i * patch_step().row, k);
        EACH (j, patches_across())
            b[j] = *(const Four *)place_in(weights, form.weights, form.tile.columns, first_patch().column, 0,
                                           j * patch_step().column, k);
        EACH (i, 4 * patches_down())
            EACH (j, 4 * patches_across())
                sums.values[i * 4 * patches_across() + j] += (Sum)a[i / 4].terms[i % 4] * b[j / 4].terms[j % 4];
    }
}

// ---- With them, a warp sums matrices of 16 x 8, of which a thread holds two pairs.

DEVICE int matrices_down() { return form.tile.warp_rows / 16; }
DEVICE int matrices_across() { return form.tile.warp_columns / 8; }

// 16 lines by 32 bytes of depth, in quarters. The weights' go along the depth first, and the source's along the lines.
DEVICE void load_quarters(unsigned *words, char *slice, const factor_form &f, int lines, int depths, bool is_weights) {
    int first = lane() / 8 % 2, second = lane() / 16, within = lane() % 8;
    int line = is_weights ? warp_left() + 8 * second : warp_top() + 8 * first,
        size = is_weights ? form.tile.columns : form.tile.rows;
    int depth = 16 / width_of(f.type) * (is_weights ? first : second);
    bool inside = keeps_depth_inside(f);
    load_matrices(words, place_in(slice, f, size, line + inside * within, depth + !inside * within, lines, depths),
                  !inside);
}

DEVICE void multiply_on_tensor_cores(const Plan &p, Sums &sums, char *source, char *weights) {
    const factor_form &x = form.source, &w = form.weights;
    unsigned source_zeros[4], weights_zeros[2];
    EACH (i, 4) source_zeros[i] = zeros_of(x, p.source_zero), weights_zeros[i / 2] = zeros_of(w, p.weights_zero);
    int step = 32 / width_of(x.type);
    EACH (k, form.tile.depth / step) {
        unsigned a[4], b[16];
        EACH (j, matrices_across() / 2) load_quarters(b + 4 * j, weights, w, 16 * j, k * step, true);
        if (x.has_zero_point)
            EACH (j, matrices_across()) multiply_matrices(sums.by_column[j], source_zeros, x.type, b + 2 * j, w.type);
        EACH (i, matrices_down()) {
            load_quarters(a, source, x, 16 * i, k * step, false);
            EACH (j, matrices_across())
                multiply_matrices(sums.values + 4 * (i * matrices_across() + j), a, x.type, b + 2 * j, w.type);
            if (w.has_zero_point) multiply_matrices(sums.by_row[i], a, x.type, weights_zeros, w.type);
        }
    }
}

// ---- On sm_90, each half of the block sums half the rows, 64 at a time. A thread holds the same pairs.

DEVICE u64 matrix_at(unsigned slice, const factor_form &f, int size, int line, int depth) {
    int length = inner_bytes(f, size), width = width_of(f.type);
    int offset =
        keeps_depth_inside(f) ? line * length + depth * width : line * width * form.tile.depth + depth * length;
    return describe_matrix(slice + offset / 16, length, length * form.tile.depth);
}

DEVICE void start_products(Sums &sums, char *source, char *weights) {
    const tile_form &tile = form.tile;
    int step = 32 / width_of(form.source.type), most = 128; // columns
    unsigned top = same_in_warp(shared_address(source) + group_top() * tile.depth * width_of(form.source.type)) / 16;
    unsigned left = shared_address(weights) / 16;
    open_products();
    EACH (k, tile.depth / step)
        EACH (i, matrices_down())
            EACH (j, ceil_div(tile.columns, most))
                start_product(sums.values + (i * tile.columns + j * most) / 2, lesser(tile.columns - j * most, most),
                              matrix_at(top, form.source, tile.rows, 64 * i, k * step), form.source,
                              matrix_at(left, form.weights, tile.columns, j * most, k * step), form.weights);
    close_products();
}

// ---- Any way

// Warp groups have started already, and only wait.
DEVICE void multiply(const Plan &p, Sums &sums, char *source, char *weights) {
    if (uses_warp_groups()) await_products(form.tile.lingers);
    else if (uses_tensor_cores()) multiply_on_tensor_cores(p, sums, source, weights);
    else multiply_patches(sums, source, weights);
}

// Where in the tile a thread's first sum belongs, and how far from there its sum number `i` does.
DEVICE Cell first_cell() {
    return uses_tensor_cores() ? Cell{warp_top() + lane() / 4, warp_left() + lane() % 4 * 2} : first_patch();
}

DEVICE Cell cell_of(int i) {
    if (uses_tensor_cores())
        return {i / 4 / matrices_across() * (uses_warp_groups() ? 64 : 16) + i % 4 / 2 * 8,
                i / 4 % matrices_across() * 8 + i % 2};
    int row = i / (4 * patches_across()), column = i % (4 * patches_across());
    return {row / 4 * patch_step().row + row % 4, column / 4 * patch_step().column + column % 4};
}

// `depth` counts the terms that were multiplied, padding included. The parts may wrap, but the sum does not.
DEVICE Sum sum_of(const Plan &p, const Sums &sums, int i, Index depth) {
    if (!uses_tensor_cores() || is_float(form.source.type)) return sums.values[i];
    unsigned sum = (int)sums.values[i];
    if (form.source.has_zero_point) sum -= (int)sums.by_column[i / 4 % matrices_across()][i % 4];
    if (form.weights.has_zero_point)
        sum -= (int)sums.by_row[i / 4 / matrices_across()][i % 4] - (unsigned)depth * p.source_zero * p.weights_zero;
    return (int)sum;
}
