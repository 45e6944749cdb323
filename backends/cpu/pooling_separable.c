/* Rows of f32 whose windows are reduced one axis at a time, so that a k by k window costs 2 k steps. */
#include "pooling_fold.h"

/* `count` of the row's columns from `first` on. If `is_direct`, their windows lie in one line, clear of the padding. */
INLINE void reduce_columns(int op, bool is_direct, int64_t lanes, const struct row *restrict row, int64_t first,
                           int64_t count, vf *probe) {
    const struct window_axis *w = &row->plan->axes[2];
    const int64_t origin = (row->first_column + first) * w->stride - w->before;
    const struct extent real = is_direct
                                   ? (struct extent){0}
                                   : pad_line(row, origin, (count - 1) * w->stride + (w->kernel - 1) * w->dilation + 1,
                                              op == MAX ? -INFINITY : 0);
    for (int64_t i = 0; i < row->repeats; i++) {
        const float *from = element(
            row->source, i * row->repeat.source + (origin + real.first - row->first_source_column) * lanes, F32);
        if (!is_direct)
            fold_run(op,
                     (struct fold){.to = row->line + real.first * lanes,
                                   .from = from,
                                   .pixels = real.count,
                                   .lanes = lanes,
                                   .lines = row->lines,
                                   .line_count = row->line_count},
                     op == MAX ? probe : NULL);
        fold_pixels(
            op,
            (struct fold){.to = element(row->target, row->target_offset + i * row->repeat.target + first * lanes, F32),
                          .from = is_direct ? from + row->lines->offset : row->line,
                          .pixels = count,
                          .lanes = lanes,
                          .step = w->stride * lanes,
                          .line_count = w->kernel,
                          .tap_step = w->dilation * lanes,
                          .weights = row->weights + first,
                          .divisor = (float)row->divisor,
                          .probed = w->kernel - w->stride},
            is_direct && op == MAX ? probe : NULL);
    }
}

/* A single line, as in one dimension, has nothing to fold, so only its ends are copied. The first window always is, so
 * each of the others need probe only its new taps. */
INLINE bool reduce_row(int op, int64_t lanes, const struct row *restrict row) {
    const struct window_axis *w = &row->plan->axes[2];
    int64_t first = 0, end = 0;
    vf probe = {0};
    if (row->line_count == 1) {
        first = max(ceil_div(w->before, w->stride) - row->first_column, 1);
        end = min(ceil_div(max(w->size + w->before - w->kernel + 1, 0), w->stride) - row->first_column, row->columns);
    }
    if (end - first >= 2 * TOGETHER) reduce_columns(op, true, lanes, row, first, end - first, &probe);
    else first = end = 0;
    _Pragma("GCC unroll 1") for (int side = 0; side < 2; side++) {
        const int64_t count = side ? row->columns - end : first;
        if (count) reduce_columns(op, false, lanes, row, side * end, count, &probe);
    }
    return !mask_bits(vf_is_nan(probe));
}

bool separate_row(const struct row *row) {
    if (row->plan->op == MAX) return row->lanes == VL ? reduce_row(MAX, VL, row) : reduce_row(MAX, row->lanes, row);
    return row->lanes == VL ? reduce_row(MEAN, VL, row) : reduce_row(MEAN, row->lanes, row);
}
