/* What the kernels share that convolve float nchw where it lies. Their lanes are pixels, and each weight is broadcast.
 */
#pragma once
#include "simd/functions.h"

/* A `planar_ending`, for one call. */
struct ending {
    const float *weights, *bias, *residual;
    float *target;
    float scale, low, high;
    bool only_stores;
};

INLINE struct ending ending_of(const struct planar_ending *given, const uintptr_t *args) {
    return (struct ending){.weights = (const float *)args[given->weights],
                           .bias = given->bias ? (const float *)args[given->bias] : NULL,
                           .residual = given->residual ? (const float *)args[given->residual] : NULL,
                           .target = (float *)args[1],
                           .scale = given->scale,
                           .low = given->low,
                           .high = given->high,
                           .only_stores = !given->residual && given->low == -INFINITY && given->high == INFINITY};
}

/* Of sums that go to `place` in the target. */
INLINE vf adjusted(const struct ending *ending, vf sums, int64_t place, int lanes) {
    if (ending->residual) sums += ending->scale * (vf)load_bytes(ending->residual + place, 4 * lanes);
    return vf_clamp(sums, vf_splat(ending->low), vf_splat(ending->high));
}
