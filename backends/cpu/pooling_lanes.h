/* The arithmetic on lanes of any type that pooling_rows.c and pooling_wide.c share. */
#pragma once
#include "pooling.h"

INLINE vi lowest(int type) { return is_float(type) ? (vi)vf_splat(-INFINITY) : vi_splat(INT32_MIN); }

/* NaN wins, and a tie goes to `best`. */
INLINE vi larger(int type, vi x, vi best) {
    if (!is_float(type)) return vi_max(x, best);
    return (vi)vf_max((vf)x, (vf)best) | vi_where(vf_is_nan((vf)x), vi_splat(-1));
}

INLINE vmask beats(int type, vi x, vi best) {
    return is_float(type) ? vf_not_at_most((vf)x, (vf)best) & vf_equal((vf)best, (vf)best) : vi_less(best, x);
}

/* Doubles are slow to convert to, so an exact mean first adds a few taps in 32 bits. Those of s32 wrap, and the sum of
 * their high halves tells how often. */
enum { PARTIAL_TAPS = 64 };
INLINE vi add_lanes(int type, vi a, vi b) { return is_float(type) ? (vi)((vf)a + (vf)b) : (vi)((vu)a + (vu)b); }

INLINE void move_to_totals(int type, vi *sum, vi *high, vd totals[2]) {
    const vi low = type == S32 ? (vi)((vu)*sum - ((vu)*high << 16)) : *sum;
    UNROLLED (int half = 0; half < 2; half++) {
        totals[half] += widen_half(low, half, is_float(type));
        if (type == S32) totals[half] += widen_half(*high, half, false) * 0x1p16;
    }
    *sum = *high = (vi){0};
}

/* Padding that counts holds the zero point. Adding 1.5 * 2^52 rounds half to even. */
#define EXACT_MEAN(type, total, row, run, divisor) \
    (is_float(type) ? (total) / (double)(divisor) \
                    : ((total) + (double)(row)->plan->zero_point * ((divisor) - (row)->line_count * (run)->taps)) / \
                              (double)(divisor) + \
                          0x1.8p52 - 0x1.8p52)

/* Whether a run's windows fill groups of vectors better than the row's repeats do. */
INLINE bool fill_groups_better(const struct row *row, const struct run *run) {
    return row->repeats < TOGETHER ||
           round_up(run->count, TOGETHER) * row->repeats <= round_up(row->repeats, TOGETHER) * run->count;
}

#define MEAN_CASES(...) FLOAT_CASES(__VA_ARGS__) BYTE_CASES(__VA_ARGS__)
#define POOLED_CASES(...) MEAN_CASES(__VA_ARGS__) TYPE_CASE(S32, __VA_ARGS__)
