/* What lrn.c, which cuts the work into tiles and takes any of them, shares with the forward passes of lrn_direct.c. */
#pragma once
#include "rows.h"
#include "simd/functions.h"

#define normalise_directly PER_ISA(normalise_directly)
#define normalise_vectors PER_ISA(normalise_vectors)

enum { TOGETHER = 4, STRIDE = TOGETHER * VL };

struct job {
    const struct lrn_plan *plan;
    const void *src, *diff_dst;
    void *out;
    int64_t margin, line_floats, ring; /* zeros at each end of a line; a line with them; lines in a ring */
};

struct tile {
    int64_t offset, segments, lanes, real_lanes, floats, ahead;
};

void normalise_directly(const struct job *job, float *staged, const struct tile *tile, int64_t first, int64_t end);
void normalise_vectors(const struct job *job, const float *zeros, const struct tile *tile);

#define EACH(u) UNROLLED (int u = 0; u < TOGETHER; u++)

/* base ** -beta, and that over base. Step by step across the vectors, since one vector's steps wait on each other. */
INLINE void find_factors(const vf base[TOGETHER], float beta, bool three_quarters, vf factor[TOGETHER],
                         vf over_base[TOGETHER]) {
    if (!three_quarters) {
        EACH (u) factor[u] = -beta * vf_log(base[u]);
        EACH (u) factor[u] = beta ? vf_exp(factor[u]) : vf_splat(1);
        EACH (u) over_base[u] = factor[u] / base[u];
        return;
    }
    vf root[TOGETHER], error[TOGETHER]; /* base ** -1/4, roughly; (1 - error) ** -3/4, as a series, corrects its cube */
    EACH (u) root[u] = base[u] * vf_rough_rsqrt(base[u]);
    EACH (u) root[u] = vf_rough_rsqrt(root[u]);
    EACH (u) factor[u] = root[u] * root[u];
    EACH (u)
        over_base[u] = factor[u] * factor[u], error[u] = 1.0f - base[u] * factor[u] * factor[u], factor[u] *= root[u];
    EACH (u) factor[u] += factor[u] * error[u] * (0.75f + error[u] * (21.0f / 32));
    EACH (u) over_base[u] = factor[u] * (over_base[u] + over_base[u] * (error[u] + error[u] * error[u]));
    EACH (u) {
        const vmask finite = vf_not_at_most(vf_splat(INFINITY), base[u]); /* or NaN, which must stay */
        factor[u] = vf_where(finite, factor[u]), over_base[u] = vf_where(finite, over_base[u]);
    }
}
