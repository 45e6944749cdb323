/* Sums of windows whose channels lie in lanes, by shifting a vector's neighbours into it. */
#pragma once
#include "lrn.h"

/* The lanes of `low` from `count` on, and then those of `high`. */
#if defined(ISA_avx512)
#define SHIFTED(low, high, count) ((vf)_mm512_alignr_epi32((__m512i)(high), (__m512i)(low), count))
#elif defined(ISA_avx2)
#define MIDDLE(low, high) ((__m256i)_mm256_permute2f128_ps(low, high, 0x21))
#define SHIFTED(low, high, count) \
    ((vf)(count < 4 ? _mm256_alignr_epi8(MIDDLE(low, high), (__m256i)(low), count % 4 * 4) \
                    : _mm256_alignr_epi8((__m256i)(high), MIDDLE(low, high), count % 4 * 4)))
#else
#define LANE(low, high, i) ((i) < VL ? low : high)[(i) % VL]
#define SHIFTED(low, high, count) \
    ((vf){LANE(low, high, count), LANE(low, high, count + 1), LANE(low, high, count + 2), LANE(low, high, count + 3)})
#endif

/* Constants, of which each combination has its own loop. `taps` of 0 is known only at run time. */
struct shape {
    int lines, taps;
};

enum { MOST_REACH = VL < 8 ? VL - 1 : 7 };

/* The windows of `own`, which is a line's vector of this `number`. `inside` has, for each vector of packed pixels and
 * each tap, the lanes where the tap stays in the pixel. */
INLINE vf sum_neighbours(struct shape shape, int64_t reach, const vmask *inside, int64_t number, vf before, vf own,
                         vf after) {
    if (shape.taps) reach = shape.taps / 2;
    if (shape.lines == PACKED_LINES) inside += number * 2 * reach;
    vf sum = own;
#define KEPT(tap, lanes) (shape.lines == PACKED_LINES ? vf_where(inside[tap], lanes) : lanes)
#define ADD_TAPS(t) \
    if (t <= MOST_REACH && t <= reach) \
        sum += KEPT(2 * t - 2, SHIFTED(before, own, (VL - t % VL) % VL)) + KEPT(2 * t - 1, SHIFTED(own, after, t % VL));
    ADD_TAPS(1)
    ADD_TAPS(2)
    ADD_TAPS(3)
    ADD_TAPS(4)
    ADD_TAPS(5)
    ADD_TAPS(6)
    ADD_TAPS(7)
    return sum;
}

/* Only with AVX-512. Takes `count` pixels, or packed lines, from `offset` on. */
void normalise_chains(const struct job *job, const vmask *inside, int64_t offset, int64_t count);
