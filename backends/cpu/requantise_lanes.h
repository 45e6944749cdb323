/* One multiplication and addition estimate each result in fixed point. That rounds as the true quotient does unless it
 * is close to half a step, so only the few vectors that hold such a lane are worked out in full. */
#pragma once
#include "requantise.h"
#include "simd/functions.h"

/* In units of its last bit, an estimate is within 7 + b / 64 of the true value, for a bias of b steps. With a residual
 * that can reach r steps, b is instead twice the bias, plus 2 r + 64. */
enum { FRACTION_BITS = 16, STEP = 1 << FRACTION_BITS, LEAST_MARGIN = 8, BIAS_PER_UNIT = 64, MOST_BIAS = 3072 };
_Static_assert(2 * (LEAST_MARGIN + MOST_BIAS / BIAS_PER_UNIT) < 128, "is_near_tie sees fractions saturated to s8");

/* For one vector of channels: from a sum to its real value, and to its estimate. */
struct factors {
    vf factor, shift, slope, intercept;
};

#define EACH(u) UNROLLED (int u = 0; u < 4; u++)

INLINE vi in_steps(const struct requantiser *q, vf real) {
    return quantise_narrow(vf_clamp(real, vf_splat(q->low), vf_splat(q->high)) / q->scale, vi_splat(q->zero_point));
}

INLINE vi in_each_byte(int64_t value) { return vi_splat((int32_t)(0x01010101 * min(max(value, 0), 255))); }

/* The b of the bound, in units. */
INLINE vf bias_bound(const struct requantiser *q, vf bias) {
    const float reach = (255 + __builtin_fabsf(q->residual_zero_point)) * __builtin_fabsf(q->residual_scale * q->gain);
    return q->add ? 2 * vf_abs(bias) + (2 * reach + BIAS_PER_UNIT * STEP) : vf_abs(bias);
}

INLINE vmask is_estimated(vf bound) { return vf_less(bound, vf_splat(MOST_BIAS * STEP)); }

/* Estimates are raised by the margin, so a fraction is close if it is under twice that. */
INLINE vi closeness_within(int32_t margin) {
    return (vi)((vu){0} + 0x10001u * (VL == 16 ? 2 * margin : 0xff80 - 2 * margin));
}

/* An estimate that is NaN, or too large for s32, has a fraction of 0, and so counts as close to half a step. */
INLINE struct factors factors(const struct requantiser *q, int64_t channel, int lanes) {
    const vf factor = parameter_lanes(&q->dequantise->parameters[1], q->args, channel, lanes);
    const vf shift = parameter_lanes(&q->dequantise->parameters[2], q->args, channel, lanes), bias = shift * q->gain;
    const vf intercept = bias + q->origin - q->residual_zero_point * (q->residual_scale * q->gain);
    return (struct factors){factor, shift, factor * q->gain,
                            vf_select(is_estimated(bias_bound(q, bias)), intercept, vf_splat(NAN))};
}

/* Four vectors of sums, which are `vectors` of each of some pixels, and if they have one, of their residual as u8. */
struct terms {
    vf sums[4], residuals[4];
    int vectors;
    bool adds;
};

INLINE struct terms adjacent_sums(int vectors, const vi sums[4]) {
    struct terms terms = {.vectors = vectors};
    EACH (u) terms.sums[u] = to_float(sums[u]);
    return terms;
}

INLINE vf real_value(const struct requantiser *q, const struct factors f[], const struct terms *terms, int u) {
    const vf real = terms->sums[u] * f[u % terms->vectors].factor + f[u % terms->vectors].shift;
    return terms->adds ? held(real) + (terms->residuals[u] - q->residual_zero_point) * q->residual_scale : real;
}

INLINE vi in_full(const struct requantiser *q, const struct factors f[], struct terms terms) {
    vi v[4], bytes;
    EACH (u) v[u] = in_steps(q, real_value(q, f, &terms, u));
#ifdef ISA_portable
    EACH (u) store_lanes((char *)&bytes + u * VL, v[u], U8, VL);
#else
    bytes = narrow_four((const int32_t *)v, false, false, 0);
#endif
    return bytes ^ q->limits.sign;
}

#ifndef ISA_portable
#ifdef ISA_avx512
#define INTRINSIC(name, ...) ((vi)_mm512_##name(__VA_ARGS__))
#else
#define INTRINSIC(name, ...) ((vi)_mm256_##name(__VA_ARGS__))
#endif

/* Both halves of each lane saturate to a byte: the whole steps as s8, and the fraction, which stays if it is small. */
INLINE void estimate(const struct factors f[], struct terms terms, float residual_slope, vw pairs[2]) {
    vi v[4];
    EACH (u) {
        const struct factors *own = f + u % terms.vectors;
        const vf rest = terms.adds ? terms.residuals[u] * residual_slope + own->intercept : own->intercept;
        v[u] = INTRINSIC(cvtps_epi32, terms.sums[u] * own->slope + rest);
    }
    UNROLLED (int i = 0; i < 2; i++) pairs[i] = (vw)INTRINSIC(packs_epi16, M(v[2 * i]), M(v[2 * i + 1]));
}

INLINE bool is_near_tie(const vw pairs[2], vi closeness) {
    const vi least = INTRINSIC(min_epu8, M(pairs[0]), M(pairs[1]));
#ifdef ISA_avx512
    return _mm512_cmplt_epu8_mask(M(least), M(closeness));
#else
    return ~_mm256_movemask_epi8(_mm256_adds_epu8(M(least), M(closeness)));
#endif
}

/* As u8. Each 16 bytes hold the lanes that lay in the same 16 of the four vectors. */
INLINE vi whole_steps(const vw pairs[2]) {
    return INTRINSIC(packus_epi16, M(pairs[0] >> 8), M(pairs[1] >> 8)) ^ in_each_byte(128);
}

/* The same, with the four vectors one after another. */
INLINE vi whole_steps_in_order(const vw pairs[2]) {
    return vi_permute(whole_steps(pairs), lane_numbers() % (VL / 4) * 4 + lane_numbers() / (VL / 4));
}

INLINE vi adjusted(vi bytes, struct limits limits) {
    return INTRINSIC(min_epu8, M(max_bytes(bytes, limits.lowest)), M(limits.highest)) ^ limits.sign;
}

/* For a kernel that has its sums in registers. Unless it `adjusts`, the limits must change no byte. */
INLINE vi from_estimate(const struct requantiser *q, const struct factors f[], struct terms terms, const vw pairs[2],
                        bool adjusts) {
    if (__builtin_expect(is_near_tie(pairs, q->closeness), false))
        return in_full((const struct requantiser *)opaque(q), f, terms);
    return adjusts ? adjusted(whole_steps_in_order(pairs), q->limits) : whole_steps_in_order(pairs);
}

INLINE vi as_bytes(const struct requantiser *q, const struct factors f[], struct terms terms, bool adjusts) {
    vw pairs[2];
    estimate(f, terms, 0, pairs);
    return from_estimate(q, f, terms, pairs, adjusts);
}
#endif
