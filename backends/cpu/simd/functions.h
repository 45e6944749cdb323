/* Elementary functions, within a few ulp, and right at infinities, NaN and subnormals. */
#pragma once
#include "simd.h"

#define LN2_HIGH 0.693359375f /* few bits, so its product with an exponent is exact */
#define LN2_LOW -2.12194440e-4f

/* exp(r) - 1 for |r| <= ln 2 / 2, by a least-squares fit. */
INLINE vf expm1_small(vf r) {
    return r +
           r * r *
               (0.500000005f + r * (0.166665409f + r * (0.0416663524f + r * (0.00836678525f + r * 0.00139411491f))));
}

/* Split x as n ln 2 + r. Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold. */
INLINE vf reduce_by_ln2(vf x, vi *n) {
    const vf shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    *n = (vi)((vu)shifted - 0x4b400000);
    return x - whole * LN2_HIGH - whole * LN2_LOW;
}

INLINE vf two_to_the(vi n) { return (vf)(((vu)n + 127) << 23); }

INLINE vf vf_exp(vf x) {
    vi n;
    const vf r = reduce_by_ln2(vf_min(vf_splat(89), vf_max(vf_splat(-104), x)), &n);
    return (expm1_small(r) + 1.0f) * two_to_the(n >> 1) * two_to_the(n - (n >> 1)); /* two steps reach subnormals */
}

INLINE vf vf_log(vf x) {
    const vmask tiny = vf_less(x, vf_splat(0x1p-126f));
    const vu bits = (vu)vf_select(tiny, x * 0x1p23f, x) - 0x3f3504f3; /* less the bits of sqrt(1/2) */
    const vf exponent = to_float((vi)bits >> 23) - vf_where(tiny, vf_splat(23));
    const vf f = (vf)((bits & 0x7fffff) + 0x3f3504f3) - 1.0f, s = f / (f + 2.0f), z = s * s;
    /* log(1 + f) = 2 atanh(s), and 2 s = f - s f */
    const vf series = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    const vf usual = exponent * LN2_HIGH + (f - (s * (f - series) - exponent * LN2_LOW));
    const vf edge =
        vf_select(vf_equal(x, (vf){0}), vf_splat(-INFINITY), vf_select(vf_less(x, (vf){0}), vf_splat(NAN), x));
    return vf_select(vf_less((vf){0}, x) & vf_less(x, vf_splat(INFINITY)), usual, edge);
}

INLINE vf vf_abs(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf vf_clamp(vf x, vf low, vf high) { return vf_min(high, vf_max(low, x)); } /* NaN stays */

/* 2^y where that is normal, by a least-squares fit for |r| <= 1/2. The rounded sum's low bits are its exponent. */
INLINE vf vf_exp2_normal(vf y) {
    static const float fit[] = {0.00132186725f, 0.00967169794f, 0.0555089295f, 0.24022238f, 0.693146856f, 1};
    const vf shifted = y + (0x1.8p23f + 127), r = y - (shifted - (0x1.8p23f + 127));
    vf fraction = vf_splat(fit[0]);
    UNROLLED (int i = 1; i < 6; i++) fraction = fraction * r + fit[i];
    return fraction * (vf)((vu)shifted << 23);
}

/* For x <= 0 or NaN, where the result counts beside 1: one that would be subnormal is 0. */
INLINE vf vf_exp_negative(vf x) { return vf_where(vf_not_at_most(x, vf_splat(-87)), vf_exp2_normal(x * 1.44269504f)); }

/* exp(x) - 1, for x up to 88. */
INLINE vf vf_expm1(vf x) {
    vi n;
    const vf r = reduce_by_ln2(vf_max(vf_splat(-30), x), &n), power = two_to_the(n);
    return expm1_small(r) * power + (power - 1.0f);
}

INLINE vf vf_tanh(vf x) {
    const vf e = vf_expm1(vf_min(vf_splat(20), 2.0f * vf_abs(x)));
    return (vf)((vi)(e / (e + 2.0f)) | ((vi)x & INT32_MIN));
}

INLINE vf vf_logistic(vf x) {
    const vf e = vf_exp(-vf_abs(x));
    return vf_select(vf_less(x, (vf){0}), e, vf_splat(1)) / (1.0f + e);
}

/* The standard normal distribution's tail beyond 0 <= x < 6, to 1e-7; further out it is below 1e-9, and this gives 0.
 */
INLINE vf normal_tail(vf x) {
    static const float fit[] = {-1.10067529e-06f, 1.79686751e-05f, -8.19332715e-05f,
                                -0.000392586383f, 0.00739741533f,  -0.0527217553f,
                                -0.459138603f,    -1.15111218f,    -1}; /* of its base-2 logarithm */
    vf y = vf_splat(fit[0]);
    UNROLLED (int i = 1; i < 9; i++) y = y * x + fit[i];
    return vf_where(vf_less(x, vf_splat(6)), vf_exp2_normal(y));
}
