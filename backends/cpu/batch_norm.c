#include "simd/simd.h"

KERNEL(batch_norm_factors) {
    const float *variance = (const float *)args[0], *scale = (const float *)args[1];
    float *factors = (float *)args[2];
    for (int64_t i = 0; i < plan->channels; i++)
        factors[i] = (float)((scale ? scale[i] : 1) / __builtin_sqrt(variance[i] + plan->epsilon));
    return (void)threads, 0;
}
