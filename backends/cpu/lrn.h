/* What lrn.c, which cuts the work into tiles and takes any of them, shares with the files for the usual ones. */
#pragma once
#include "rows.h"
#include "simd/functions.h"

#define in_planes PER_ISA(in_planes)
#define in_pixels PER_ISA(in_pixels)
#define in_lines PER_ISA(in_lines)

struct job {
    const struct lrn_plan *plan;
    const void *src, *diff_dst;
    void *out;
    float alpha, k;                    /* the plan's, times BASE_SCALE if beta is 3/4 */
    int64_t margin, line_floats, ring; /* zeros at each end of a line; a line with them; lines in a ring */
};

struct tile {
    int64_t offset, segments, lanes, real_lanes, floats, ahead;
    int64_t first, end; /* lines */
};

typedef void normaliser(const struct job *job, void *scratch, const struct tile *tile);

struct method {
    struct work (*work)(struct job *job); /* completes the job, and says how much scratch it needs */
    normaliser *normalise;
};

extern const struct method in_planes, in_pixels, in_lines, in_blocks; /* the last only with AVX-512 */

/* base ** 1/2. AVX-512's exact root is slow, but its estimates are good enough to use twice. */
INLINE vf half_power(vf base) { return VL < 16 ? vf_sqrt(base) : base * vf_rough_rsqrt(base); }

/* v * base ** -3/4. Cube `root`, an estimate of base ** -1/4, and correct that to the first order, which leaves 1e-6
 * at most. An infinite base has a factor of 0, but a correction of NaN. */
#ifdef ISA_avx512
#define BASE_SCALE 1.46752322f /* (4/3) ** 4/3, which saves multiplying the correction by 3/4 */
INLINE vf times_three_quarter_factor(vf v, vf base, vf half, vf root) {
    (void)half;
    const vf square = root * root, correction = 7.0f / 3 - base * square * square;
    return v * _mm512_maskz_mul_ps(vf_not_at_most(vf_splat(INFINITY), base), square * root, correction);
}
#else
#define BASE_SCALE 0.58238697f /* 1.5 ** -4/3, which saves multiplying the correction by 1.5 */
INLINE vf times_three_quarter_factor(vf v, vf base, vf half, vf root) {
    (void)base;
    const vf square = root * root, correction = 5.0f / 3 - half * square;
#ifdef ISA_avx2                /* That NaN is negative on x86, and an integer maximum has more units to run on. */
    return held(v * root) * held(square * (vf)vi_max((vi)correction, (vi){0}));
#else
    return v * root * (square * vf_max(correction, (vf){0}));
#endif
}
#endif
