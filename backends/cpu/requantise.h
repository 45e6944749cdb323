/* The usual end of an int8 layer, in one step: a chain of DEQUANTISE, perhaps a CLAMP, and QUANTISE to bytes. The
 * planner sees to it that the scales are finite. */
#pragma once
#include "chain.h"
#include "simd/functions.h"

/* For one vector of channels. */
struct requantiser {
    vf factor, shift, low, high, scale;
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
                                vi_splat((int32_t)last->parameters[1].value - 0x4b400000)};
}

/* The store must saturate. Adding 1.5 * 2^23 rounds half to even, and leaves the result in the low bits. */
INLINE vi requantised(const struct requantiser *q, vf sum) {
    return (vi)(vf_clamp(sum * q->factor + q->shift, q->low, q->high) / q->scale + 0x1.8p23f) + q->offset;
}
