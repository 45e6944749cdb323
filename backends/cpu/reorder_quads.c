/* Transposes too small or too thin to fill vectors, four or eight elements square at a time, with nothing to set up for
 * each. */
#include "reorder.h"
#include "simd/interleave.h"

enum { SIDE = 4 };
#define EACH(k) UNROLLED (int k = 0; k < SIDE; k++)

INLINE void store_converted(int from, int to, void *target, vi lanes, int count) {
    if (is_float(from) != is_float(to))
        lanes = is_float(to) ? (vi)to_float(lanes) : quantise_narrow((vf)lanes, (vi){0});
    store_lanes(target, lanes, to, count);
}

/* The first four elements of `raw`. */
INLINE void store_four(int from, int to, void *target, vi raw) {
    if (from == to) store_bytes(target, raw, SIDE * size_of(to));
    else store_converted(from, to, target, widen(raw, from), SIDE);
}

/* Each vector starts with four elements, before and after. */
INLINE void transpose_square(int size, vi v[SIDE]) {
    if (size == 4) return zip_to_planes(v, SIDE, size);
    const vi pairs[2] = {zip(v[0], v[1], size, false), zip(v[2], v[3], size, false)};
    if (size == 2)
        UNROLLED (int k = 0; k < 2; k++) v[2 * k] = zip(pairs[0], pairs[1], 4, k);
    else v[0] = zip(pairs[0], pairs[1], 2, false), v[2] = (vi){v[0][2], v[0][3]};
    UNROLLED (int k = 0; k < SIDE; k += 2) v[k + 1] = size == 2 ? (vi){v[k][2], v[k][3]} : (vi){v[k][1]};
}

INLINE vi load_four(int size, const void *const places[SIDE]) {
    vi words = {0};
    uint64_t joined = 0;
    EACH (k) {
        uint32_t one = 0;
        memcpy(&one, places[k], size);
        if (size == 4) words[k] = (int32_t)one;
        else joined |= (uint64_t)one << 8 * size * k;
    }
    return size == 4 ? words : load_bytes(&joined, SIDE * size);
}

/* Fewer rows than a square has. Columns far enough apart are loaded with what follows them, except for the last four,
 * which are gathered one by one. */
INLINE void gather_rows(int from, int to, const char *src, char *dst, const struct reorder_nest *nest, int64_t rows,
                        int64_t last_column) {
    const int64_t step = nest->column_step;
    int64_t first = 0;
    for (; rows > 1 && step >= rows && first < last_column; first += SIDE) {
        vi v[SIDE];
        EACH (k) v[k] = load_bytes(element(src, (first + k) * step, from), SIDE * size_of(from));
        transpose_square(size_of(from), v);
        UNROLLED (int k = 0; k < SIDE - 1; k++)
            if (k < 2 || k < rows) store_four(from, to, element(dst, nest->row_dst[k] + first, to), v[k]);
    }
    for (int64_t row = 0; row < rows; row++) {
        char *const target = element(dst, nest->row_dst[row], to);
        for (int64_t column = min(first, last_column);; column = min(column + SIDE, last_column)) {
            const void *places[SIDE];
            EACH (k) places[k] = element(src, row + nest->column_src[column + k], from);
            store_four(from, to, element(target, column, to), load_four(size_of(from), places));
            if (column == last_column) break;
        }
    }
}

/* Each side's last square overlaps the one before it. */
INLINE void transpose_squares(int from, int to, const char *src, char *dst, const struct reorder_nest *nest,
                              int64_t last_row, int64_t last_column) {
    for (int64_t row = 0;; row = min(row + SIDE, last_row)) {
        const char *first = opaque(element(src, row, from));
        char *rows[SIDE];
        EACH (k) rows[k] = element(dst, nest->row_dst[row + k], to);
        for (int64_t column = 0;; column = min(column + SIDE, last_column)) {
            vi v[SIDE];
            EACH (k) v[k] = load_bytes(element(first, nest->column_src[column + k], from), SIDE * size_of(from));
            transpose_square(size_of(from), v);
            EACH (k) store_four(from, to, element(rows[k], column, to), v[k]);
            if (column == last_column) break;
        }
        if (row == last_row) break;
    }
}

#ifndef ISA_portable
/* Eight columns, each eight rows of which are one block of the destination. */
INLINE void transpose_eights(int from, int to, const char *src, char *dst, const struct reorder_nest *nest,
                             int64_t rows) {
    enum { VECTORS = 64 / VL };
    for (int64_t row = 0; row < rows; row += 8) {
        const char *first = opaque(element(src, row, from));
        vi v[8];
#define COLUMN(k) element(first, nest->column_src[k], from)
#ifdef ISA_avx512
        UNROLLED (int k = 0; k < VECTORS; k++)
            v[k] = widen(load_two(COLUMN(2 * k), COLUMN(2 * k + 1), 8 * size_of(from)), from);
        const vi lane = lane_numbers(), fours = lane % 4 * 8 + lane / 4,
                 pairs = lane % 4 + lane / 4 % 2 * VL + lane / 8 * 4;
        UNROLLED (int k = 0; k < VECTORS; k++) /* four rows of four columns */
            v[VECTORS + k] = (vi)_mm512_permutex2var_epi32(M(v[k % 2 * 2]), M(fours + k / 2 * 4), M(v[k % 2 * 2 + 1]));
        UNROLLED (int k = 0; k < VECTORS; k++)
            v[k] = (vi)_mm512_permutex2var_epi32(M(v[VECTORS + k / 2 * 2]), M(pairs + k % 2 * 8),
                                                 M(v[VECTORS + k / 2 * 2 + 1]));
#else
        UNROLLED (int k = 0; k < VECTORS; k++) v[k] = load_lanes(COLUMN(k), from, VL);
        transpose(v);
#endif
        char *const block = element(dst, nest->row_dst[row], to);
        UNROLLED (int k = 0; k < VECTORS; k++) store_converted(from, to, element(block, k * VL, to), v[k], VL);
    }
}
#endif

INLINE void transpose_quads_of(int from, int to, const struct job *job, const struct tile *tile) {
    const struct reorder_nest nest = *job->nest; /* a copy, which no store can change */
    const int64_t rows = tile->size[ROWS], last_column = tile->size[COLUMNS] - SIDE;
    const char *src = element(job->src, tile->src, from);
    char *dst = element(job->dst, tile->dst, to);
    for (int64_t left = tile->size[REPEATS]; left > 0; left--) {
#ifndef ISA_portable
        if (nest.in_eights) transpose_eights(from, to, src, dst, &nest, rows);
        else
#endif
            if (rows < SIDE)
            gather_rows(from, to, src, dst, &nest, rows, last_column);
        else transpose_squares(from, to, src, dst, &nest, rows - SIDE, last_column);
        src = element(src, nest.repeat.src, from), dst = element(dst, nest.repeat.dst, to);
    }
}

#define PAIR(from, to) \
    case (from) * BIN + (to): transpose_quads_of(from, to, job, tile); return true;
#define PAIRS_WITH(type) \
    PAIR(F32, type) \
    PAIR(type, F32)

bool transpose_quads(const struct job *job, const struct tile *tile) {
    if (tile->size[COLUMNS] < SIDE) return false;
    switch (job->plan->src_type * BIN + job->plan->dst_type) {
        PAIR(S32, S32)
        PAIR(S16, S16)
        PAIR(S8, S8)
        PAIR(U8, U8)
        PAIRS_WITH(S8)
        PAIRS_WITH(U8)
        PAIRS_WITH(BF16)
        PAIRS_WITH(F16)
    default: return false;
    }
}
