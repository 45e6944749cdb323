/* Batch normalisation's arithmetic on each channel's numbers, in f64. */
#include "simd/simd.h"

/* The arguments that every use has, and then those of each. */
enum { VARIANCE, SCALE, FACTOR, SUMS };
enum { SHIFT = SUMS + 1, MEAN_FOUND, OFFSET };
enum { CENTRE = SUMS + 1, SLOPE, DIFF_SCALE, DIFF_SHIFT };
#define AT(name) ((float *)args[name])[i]

INLINE double factor_of(const uintptr_t *args, int64_t i, double spread) {
    return (args[SCALE] ? AT(SCALE) : 1) / __builtin_sqrt(spread);
}

static void find_statistics(const struct batch_norm_factors_plan *plan, const uintptr_t *args) {
    const double *totals = (const double *)args[SUMS], *squares = totals + plan->channels;
    for (int64_t i = 0; i < plan->channels; i++) {
        const double mean = totals[i] / plan->count, variance = squares[i] / plan->count;
        const double factor = factor_of(args, i, variance + plan->epsilon);
        const double lost = mean - (float)mean; /* matters where the mean is far larger than the deviation */
        AT(MEAN_FOUND) = (float)mean, AT(VARIANCE) = (float)variance, AT(FACTOR) = (float)factor;
        AT(OFFSET) = (float)((args[SHIFT] ? AT(SHIFT) : 0) - lost * factor);
    }
}

static void find_slopes(const struct batch_norm_factors_plan *plan, const uintptr_t *args) {
    const double *totals = (const double *)args[SUMS], *products = totals + plan->channels;
    for (int64_t i = 0; i < plan->channels; i++) {
        const double spread = AT(VARIANCE) + plan->epsilon, factor = factor_of(args, i, spread);
        AT(FACTOR) = (float)factor, AT(CENTRE) = (float)(totals[i] / plan->count);
        AT(SLOPE) = (float)(-factor * products[i] / (plan->count * spread));
        if (args[DIFF_SCALE])
            AT(DIFF_SCALE) = (float)(products[i] / __builtin_sqrt(spread)), AT(DIFF_SHIFT) = (float)totals[i];
    }
}

KERNEL(batch_norm_factors) {
    if (plan->use == BATCH_STATISTICS) find_statistics(plan, args);
    else if (plan->use == NORM_GRADIENT) find_slopes(plan, args);
    else
        for (int64_t i = 0; i < plan->channels; i++)
            AT(FACTOR) = (float)factor_of(args, i, AT(VARIANCE) + plan->epsilon);
    return (void)threads, 0;
}
