/* What lrn.c, which cuts the work into tiles and takes any of them, shares with the files for the usual ones. */
#pragma once
#include "rows.h"
#include "simd/functions.h"

#define normalise_directly PER_ISA(normalise_directly)
#define direct_work PER_ISA(direct_work)

enum { TOGETHER = 4, STRIDE = TOGETHER * VL };

enum stage { PARTIAL_SUM, NORMALISE, PREPARE_GRADIENT, FINISH_GRADIENT };

struct job {
    const struct lrn_plan *plan;
    const void *src, *diff_dst;
    void *out;
    int64_t margin, line_floats, ring; /* zeros at each end of a line; a line with them; lines in a ring */
};

struct tile {
    int64_t offset, segments, lanes, real_lanes, floats, ahead;
};

/* Completes the job, and says how much scratch it needs. */
struct work direct_work(struct job *job);
void normalise_directly(const struct job *job, void *memory, const struct tile *tile, int64_t first, int64_t end);

#define EACH(u) UNROLLED (int u = 0; u < TOGETHER; u++)

INLINE void add_terms(bool squares, int64_t count, const float *const *terms, int64_t first, vf sum[TOGETHER]) {
    for (int64_t term = 0; term < count; term++) {
        const float *from = (const float *)opaque(terms[term] + first);
        EACH (u) {
            const vf v = squares ? held(vf_load(from + u * VL)) : vf_load(from + u * VL);
            sum[u] = !term ? squares ? v * v : v : squares ? add_times(sum[u], v, v) : sum[u] + v;
        }
    }
}

/* base ** 1/2. AVX-512's exact root is slow, but its estimates are good enough to use twice. */
INLINE vf half_power(vf base) { return VL < 16 ? vf_sqrt(base) : base * vf_rough_rsqrt(base); }

/* Cube `root`, an estimate of base ** -1/4, and correct that to the first order, which leaves 1e-6 at most. */
INLINE vf three_quarter_factor(vf base, vf half, vf root) {
    const vf square = root * root, cube = square * root, error = 1.0f - (VL == 16 ? base * square : half) * square;
#ifdef ISA_avx512 /* an infinite base has a factor of 0, and an error of NaN */
    return _mm512_maskz_mul_ps(vf_not_at_most(vf_splat(INFINITY), base), cube, 1.0f + 0.75f * error);
#else
    return cube * vf_max(1.0f + 1.5f * error, (vf){0});
#endif
}

/* Step by step across the vectors, since one vector's steps wait on each other. */
INLINE void three_quarter_factors(const vf base[TOGETHER], const vf half[TOGETHER], vf factor[TOGETHER]) {
    EACH (u) factor[u] = vf_rough_rsqrt(half[u]);
    EACH (u) factor[u] = three_quarter_factor(base[u], half[u], factor[u]);
}
