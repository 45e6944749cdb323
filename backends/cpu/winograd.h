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

typedef uint16_t halves __attribute__((vector_size(4 * VL)));

INLINE vi add(int type, vi a, vi b) {
    return type == F32 ? (vi)((vf)a + (vf)b) : type == S16 ? (vi)((halves)a + (halves)b) : (vi)((vu)a + (vu)b);
}
INLINE vi subtract(int type, vi a, vi b) {
    return type == F32 ? (vi)((vf)a - (vf)b) : type == S16 ? (vi)((halves)a - (halves)b) : (vi)((vu)a - (vu)b);
}

INLINE void transform_line(int m, int type, const vi in[6], int32_t *to, int64_t to_step) {
    vi out[6];
    if (m == 2) {
        out[0] = subtract(type, in[2], in[0]), out[1] = add(type, in[2], in[1]);
        out[2] = subtract(type, in[2], in[1]), out[3] = subtract(type, in[3], in[1]);
    } else if (type == S16) {
        const halves *d = (const halves *)in, p_even = d[4] - 4 * d[2], p_odd = d[3] - 4 * d[1], q_even = d[4] - d[2],
                     q_odd = d[3] - d[1];
        out[0] = (vi)(4 * (d[0] - d[2]) + q_even), out[5] = (vi)(d[5] - d[3] - 4 * q_odd);
        out[1] = (vi)(p_even + p_odd), out[2] = (vi)(p_even - p_odd);
        out[3] = (vi)(q_even + 2 * q_odd), out[4] = (vi)(q_even - 2 * q_odd);
    } else {
        const vf *d = (const vf *)in;
        const vf p_even = d[4] - Q * Q * d[2], p_odd = d[3] - Q * Q * d[1], q_even = d[4] - P * P * d[2],
                 q_odd = d[3] - P * P * d[1];
        out[0] = (vi)(P * P * Q * Q * d[0] + (d[4] - (P * P + Q * Q) * d[2]));
        out[1] = (vi)(p_even + P * p_odd), out[2] = (vi)(p_even - P * p_odd);
        out[3] = (vi)(q_even + Q * q_odd), out[4] = (vi)(q_even - Q * q_odd);
        out[5] = (vi)(P * P * Q * Q * d[1] + (d[5] - (P * P + Q * Q) * d[3]));
    }
    UNROLLED (int i = 0; i < m + 2; i++) vi_store(to + i * to_step, out[i]);
}

INLINE void transform_source(int m, int type, const int32_t *from, int64_t from_step, int32_t *to, int64_t to_step) {
    vi in[6];
    UNROLLED (int i = 0; i < m + 2; i++) in[i] = vi_load(from + i * from_step);
    transform_line(m, type, in, to, to_step);
}

/* Down each column of a tile and then along each row, within the `part`. `half` holds what is between. */
INLINE void transform_square(int m, int type, const int32_t *from, int64_t down, int64_t across,
                             struct window_piece part, int32_t *half, int32_t *to, int64_t point) {
    const int side = m + 2;
    _Pragma("GCC unroll 1") for (int x = part.first[1]; x < part.end[1]; x++)
        transform_source(m, type, from + x * across, down, half + x * VL, side * VL);
    _Pragma("GCC unroll 1") for (int y = part.first[0]; y < part.end[0]; y++)
        transform_source(m, type, half + y * side * VL, VL, to + y * side * point, point);
}

/* Between 0 and infinity, the points come in pairs of opposite sign. */
INLINE void transform_taps(int side, const float matrix[6][3], const vf taps[3], vf out[6]) {
    out[0] = matrix[0][0] * taps[0], out[side - 1] = matrix[side - 1][2] * taps[2];
    UNROLLED (int i = 1; i < side - 1; i += 2) {
        const vf even = matrix[i][0] * taps[0] + matrix[i][2] * taps[2];
        out[i] = even + matrix[i][1] * taps[1], out[i + 1] = even - matrix[i][1] * taps[1];
    }
}
