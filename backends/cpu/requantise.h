/* The usual end of an int8 layer, in one step: a chain of DEQUANTISE, perhaps a CLAMP, and QUANTISE to bytes. The
 * planner sees to it that the scales are far from overflow and underflow. */
#pragma once
#include "chain.h"
#include "simd/functions.h"

/* For one vector of channels. */
struct requantiser {
    vf factor, shift, low, high, scale, reciprocal;
    vi offset;
};

INLINE struct requantiser requantiser(const struct chain *chain, const uintptr_t *args, int64_t channel, int lanes) {
    const struct step *first = chain->steps, *last = first + chain->count - 1;
    const bool clamps = chain->count == 3;
    const vf scale = vf_splat(last->parameters[0].value), limit = 1024 * vf_abs(scale); /* keeps the quotient small */
    const vf shift = parameter_lanes(&first->parameters[2], args, channel, lanes);
    const vmask real = vf_equal(shift, shift); /* NaN gives the zero point */
    const vf low = vf_splat(clamps ? first[1].parameters[0].value : -INFINITY);
    const vf high = vf_splat(clamps ? first[1].parameters[1].value : INFINITY);
    return (struct requantiser){parameter_lanes(&first->parameters[1], args, channel, lanes),
                                vf_where(real, shift),
                                vf_where(real, vf_clamp(low, -limit, limit)),
                                vf_where(real, vf_clamp(high, -limit, limit)),
                                scale,
                                vf_splat(1 / last->parameters[0].value),
                                vi_splat((int32_t)last->parameters[1].value - 0x4b400000)};
}

/* Exactly x / scale, in a third of the time that Intel takes to divide (Brisebarre, Muller and Raina, 2004). */
INLINE vf in_steps(const struct requantiser *q, vf x) {
#ifdef ISA_portable /* it may have no fused multiply-add */
    return x / q->scale;
#else
    const vf rough = x * q->reciprocal;
    return add_times(rough, add_times(x, rough, -q->scale), q->reciprocal);
#endif
}

/* The store must saturate. Adding 1.5 * 2^23 rounds half to even, and leaves the result in the low bits. */
INLINE vi requantised(const struct requantiser *q, vf sum) {
    return (vi)(in_steps(q, vf_clamp(sum * q->factor + q->shift, q->low, q->high)) + 0x1.8p23f) + q->offset;
}

/* Four pixels' vectors of s32 as bytes, `block` apart. */
INLINE void store_four(int type, char *to, int64_t block, const vi v[4]) {
#ifndef ISA_portable
    const vi bytes = narrow_four((const int32_t *)v, false, type == S8, 0);
    if (block == VL) vi_store(to, bytes);
    else
        UNROLLED (int u = 0; u < 4; u++) memcpy(to + u * block, (const char *)&bytes + u * VL, VL);
#else
    UNROLLED (int u = 0; u < 4; u++) store_lanes(to + u * block, v[u], type, VL);
#endif
}

/* One vector of each pixel's sums. */
INLINE void requantise_pixels(int type, const struct requantiser *q, char *to, int64_t block, const int32_t *from,
                              int64_t pitch, int64_t pixels, int lanes) {
#define SUM(pixel) to_float(vi_load(from + (pixel) * pitch))
    const bool in_fours = lanes == VL && pixels >= 4; /* the last four overlap those before them */
    for (int64_t next = 0; in_fours && next < pixels; next += 4) {
        const int64_t first = min(next, pixels - 4);
        vi v[4];
        UNROLLED (int u = 0; u < 4; u++) v[u] = requantised(q, SUM(first + u));
        store_four(type, to + first * block, block, v);
    }
    for (int64_t i = 0; !in_fours && i < pixels; i++) store_lanes(to + i * block, requantised(q, SUM(i)), type, lanes);
}
