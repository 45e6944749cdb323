/* What Winograd's transforms of the source and the target share with the products between them. */
#pragma once
#include "convolution.h"

#define multiply_points PER_ISA(multiply_points)
#define multiply_compact PER_ISA(multiply_compact)
#define multiply_by_rows PER_ISA(multiply_by_rows)
#define rows_of_weights_bytes PER_ISA(rows_of_weights_bytes)

#define P 0.625f
#define Q 1.5f

enum { COMPACT_TILES = 4, COMPACT_WORDS = 64 }; /* that winograd_compact.c takes at a time */

/* They are (points, tiles, groups, pieces, words) and (points, tiles, channels). The odd line between points keeps them
 * in different cache sets. For compact weights the first is (chunks, points, tiles, COMPACT_WORDS). */
struct transformed {
    int32_t *sources, *products;
    int32_t *weights; /* for multiply_by_rows */
    struct row_place *rows;
    int64_t source_pitch, source_point, source_chunk, product_pitch, product_point;
};

/* On transformed weights, for words `start` to `end` of all the pieces. */
void multiply_points(const struct task *task, const struct transformed *t, int64_t tiles, int64_t start, int64_t end);
/* On f32 weights that are not transformed. The first is only for AVX-512. */
void multiply_compact(const struct task *task, const struct transformed *t);
void multiply_by_rows(const struct task *task, const struct transformed *t, int64_t tiles);
size_t rows_of_weights_bytes(const struct convolution_plan *plan);

/* Between 0 and infinity, the points come in pairs of opposite sign. */
INLINE void transform_taps(int side, const float matrix[6][3], const vf taps[3], vf out[6]) {
    out[0] = matrix[0][0] * taps[0], out[side - 1] = matrix[side - 1][2] * taps[2];
    UNROLLED (int i = 1; i < side - 1; i += 2) {
        const vf even = matrix[i][0] * taps[0] + matrix[i][2] * taps[2];
        out[i] = even + matrix[i][1] * taps[1], out[i + 1] = even - matrix[i][1] * taps[1];
    }
}
