/* Batch normalisation's arithmetic on each channel's numbers, in f64. */
#include "simd/simd.h"

#define FLOATS_AT(i) ((float *)args[i])

INLINE double factor_of(const uintptr_t *args, int64_t i, double spread) {
    const double factor = (args[1] ? FLOATS_AT(1)[i] : 1) / __builtin_sqrt(spread);
    return FLOATS_AT(2)[i] = (float)factor, factor;
}

static void find_statistics(const struct batch_norm_factors_plan *plan, const uintptr_t *args) {
    const double *totals = (const double *)args[3], *squares = totals + plan->channels;
    const float *shift = FLOATS_AT(4);
    float *variances = FLOATS_AT(0), *means = FLOATS_AT(5), *offsets = FLOATS_AT(6);
    for (int64_t i = 0; i < plan->channels; i++) {
        const double mean = totals[i] / plan->count, variance = squares[i] / plan->count;
        const double lost = mean - (float)mean; /* matters where the mean is far larger than the deviation */
        means[i] = (float)mean, variances[i] = (float)variance;
        offsets[i] = (float)((shift ? shift[i] : 0) - lost * factor_of(args, i, variance + plan->epsilon));
    }
}

static void find_slopes(const struct batch_norm_factors_plan *plan, const uintptr_t *args) {
    const double *totals = (const double *)args[3], *products = totals + plan->channels;
    const float *variances = FLOATS_AT(0);
    float *centres = FLOATS_AT(4), *slopes = FLOATS_AT(5), *diff_scale = FLOATS_AT(6), *diff_shift = FLOATS_AT(7);
    for (int64_t i = 0; i < plan->channels; i++) {
        const double spread = variances[i] + plan->epsilon;
        centres[i] = (float)(totals[i] / plan->count);
        slopes[i] = (float)(-factor_of(args, i, spread) * products[i] / (plan->count * spread));
        if (diff_scale) diff_scale[i] = (float)(products[i] / __builtin_sqrt(spread)), diff_shift[i] = (float)totals[i];
    }
}

KERNEL(batch_norm_factors) {
    if (plan->use == BATCH_STATISTICS) find_statistics(plan, args);
    else if (plan->use == NORM_GRADIENT) find_slopes(plan, args);
    else
        for (int64_t i = 0; i < plan->channels; i++) factor_of(args, i, FLOATS_AT(0)[i] + plan->epsilon);
    return (void)threads, 0;
}
