/* Rows of f32 whose windows are reduced one axis at a time, so that a k by k window costs 2 k steps. */
#include "pooling_fold.h"

INLINE bool reduce_row(int op, int64_t lanes, const struct row *restrict row) {
    const struct window_axis *w = &row->plan->axes[2];
    const int64_t origin = row->first_column * w->stride - w->before;
    const struct extent real = pad_line(row, origin, (row->columns - 1) * w->stride + (w->kernel - 1) * w->dilation + 1,
                                        op == MAX ? -INFINITY : 0);
    vf probe = {0};
    for (int64_t i = 0; i < row->repeats; i++) {
        const int64_t from = i * row->repeat.source + (origin + real.first - row->first_source_column) * lanes;
        fold_run(op,
                 (struct fold){.to = row->line + real.first * lanes,
                               .from = element(row->source, from, F32),
                               .pixels = real.count,
                               .lanes = lanes,
                               .lines = row->lines,
                               .line_count = row->line_count},
                 op == MAX ? &probe : NULL);
        fold_pixels(op, (struct fold){.to = element(row->target, row->target_offset + i * row->repeat.target, F32),
                                      .from = row->line,
                                      .pixels = row->columns,
                                      .lanes = lanes,
                                      .step = w->stride * lanes,
                                      .line_count = w->kernel,
                                      .tap_step = w->dilation * lanes,
                                      .weights = row->weights,
                                      .divisor = (float)row->divisor});
    }
    return !mask_bits(vf_is_nan(probe));
}

bool separate_row(const struct row *row) {
    if (row->plan->op == MAX) return row->lanes == VL ? reduce_row(MAX, VL, row) : reduce_row(MAX, row->lanes, row);
    return row->lanes == VL ? reduce_row(MEAN, VL, row) : reduce_row(MEAN, row->lanes, row);
}
