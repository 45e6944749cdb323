/* Rows of a gradient, written window by window: what one window gives to its columns is worked out once. */
#include "pooling_fold.h"

/* What the columns from each window's start to the next one's get. */
struct shares {
    float *to;
    const float *all, *first; /* all get one, and the `longer` first get the other as well */
    const void *record;       /* for a maximum, whose first ones get theirs only if they won */
    int64_t lanes, stride, longer;
    uint32_t code;
};

/* Columns `phase` to `end` of one vector of some windows, or of some vectors of one. */
INLINE void share_vectors(int op, int together, bool by_windows, const struct shares *s, int64_t window, int64_t lane,
                          int64_t phase, int64_t end) {
    const int64_t step = by_windows ? s->lanes : VL, to_step = by_windows ? s->stride * s->lanes : VL;
    const int64_t at = window * s->lanes + lane, middle = min(s->longer, end);
    const char *to = element(s->to, (window * s->stride + phase) * s->lanes + lane, F32);
    vf all[TOGETHER] = {0}, first[TOGETHER];
    vi tap[TOGETHER];
    vu code = (vu)vi_splat((int32_t)(s->code + (uint32_t)(window * s->stride)));
    UNROLLED (int u = 0; u < together; u++, code += (uint32_t)(by_windows ? s->stride : 0)) {
        first[u] = vf_load(s->first + at + u * step);
        if (op == MEAN_BACKWARD) all[u] = vf_load(s->all + at + u * step), first[u] += all[u];
        else tap[u] = (vi)((vu)load_lanes(element(s->record, at + u * step, U8), U8, VL) - code) & 0xff;
    }
    for (vi column = vi_splat((int32_t)phase); phase < middle; phase++, column += 1, to = opaque(to + 4 * s->lanes))
        UNROLLED (int u = 0; u < together; u++)
            vf_store(element(to, u * to_step, F32),
                     op == MAX_BACKWARD ? vf_where(vi_equal(tap[u], column), first[u]) : first[u]);
    for (; phase < end; phase++, to = opaque(to + 4 * s->lanes))
        UNROLLED (int u = 0; u < together; u++) vf_store(element(to, u * to_step, F32), all[u]);
}

INLINE void share_window(int op, const struct shares *s, int64_t window, int64_t phase, int64_t end) {
    if (s->lanes >= TOGETHER * VL)
        for (int64_t lane = 0; lane < s->lanes; lane += TOGETHER * VL)
            share_vectors(op, TOGETHER, false, s, window, min(lane, s->lanes - TOGETHER * VL), phase, end);
    else
        for (int64_t lane = 0; lane < s->lanes; lane += VL)
            share_vectors(op, 1, false, s, window, min(lane, s->lanes - VL), phase, end);
}

/* The row starts at column `phase` of window 0, and ends before column `rest` of window `whole`. */
INLINE void share_windows(int op, struct shares s, int64_t phase, int64_t whole, int64_t rest) {
    int64_t window = 0;
    if (phase) share_window(op, &s, window++, phase, whole ? s.stride : rest);
    if (s.lanes < TOGETHER * VL && whole - window >= TOGETHER)
        for (; window < whole; window += TOGETHER)
            for (int64_t lane = 0; lane < s.lanes; lane += VL)
                share_vectors(op, TOGETHER, true, &s, min(window, whole - TOGETHER), min(lane, s.lanes - VL), 0,
                              s.stride);
    for (; window < whole; window++) share_window(op, &s, window, 0, s.stride);
    if (rest && (whole || !phase)) share_window(op, &s, whole, 0, rest);
}

/* Of the columns from one window's start to the next one's, all lie in the last kernel / stride windows, and the first
 * kernel % stride in one more. */
INLINE void spread_mean(int64_t lanes, const struct row *restrict row) {
    const struct window_axis *w = &row->plan->axes[2];
    const int64_t stride = w->stride, shared = w->kernel / stride;
    const int64_t start = row->first_column + w->before, origin = start / stride - shared, phase = start % stride;
    const int64_t whole = (phase + row->columns) / stride, rest = (phase + row->columns) % stride;
    const int64_t windows = whole + (rest > 0);
    const struct extent real = pad_line(row, origin, windows + shared, 0);
    float *const line = row->line, *const sums = shared == 1 ? line + lanes : line + (windows + shared) * lanes;
    const int64_t skipped = origin + real.first - row->first_source_column;
    for (int64_t i = 0; i < row->repeats; i++) {
        float *to = element(row->target, row->target_offset + i * row->repeat.target - phase * lanes, F32);
        const bool is_new = !i || row->repeat.source;
        if (is_new)
            fold_pixels(MEAN_BACKWARD,
                        (struct fold){.to = line + real.first * lanes,
                                      .from = element(row->source, i * row->repeat.source + skipped * lanes, F32),
                                      .pixels = real.count,
                                      .lanes = lanes,
                                      .step = lanes,
                                      .lines = row->lines,
                                      .line_count = row->line_count,
                                      .weights = element(row->weights, skipped, F32)},
                        NULL);
        if (stride == 1 || (is_new && shared != 1))
            fold_run(MEAN,
                     (struct fold){.to = stride == 1 ? to : sums,
                                   .from = line + lanes,
                                   .pixels = windows,
                                   .lanes = lanes,
                                   .line_count = shared,
                                   .tap_step = lanes},
                     NULL);
        if (stride > 1)
            share_windows(MEAN_BACKWARD, (struct shares){to, sums, line, NULL, lanes, stride, w->kernel % stride, 0},
                          phase, whole, rest);
    }
}

/* Only for windows that do not overlap. */
INLINE void spread_max(int64_t lanes, const struct row *restrict row) {
    const struct window_axis *w = &row->plan->axes[2];
    const int64_t stride = w->stride, start = row->first_column + w->before, window = start / stride,
                  phase = start % stride;
    const int64_t reached = row->line_count ? min(max(w->out * stride - start, 0), row->columns) : 0;
    const int64_t whole = (phase + reached) / stride, rest = (phase + reached) % stride;
    for (int64_t i = 0; i < row->repeats; i++) {
        const int64_t at = i * row->repeat.source + row->lines->offset + (window - row->first_source_column) * lanes;
        float *to = element(row->target, row->target_offset + i * row->repeat.target, F32);
        const uint32_t code = row->code + (uint32_t)i * row->repeat.code + (uint32_t)(row->first_column - phase);
        if (reached)
            share_windows(MAX_BACKWARD,
                          (struct shares){element(to, -phase * lanes, F32), NULL, element(row->source, at, F32),
                                          element(row->record, at, U8), lanes, stride, w->kernel, code},
                          phase, whole, rest);
        if (reached < row->columns) memset(to + reached * lanes, 0, 4 * (row->columns - reached) * lanes);
    }
}

bool share_row(const struct row *row) {
    if (row->plan->op == MAX_BACKWARD) row->lanes == VL ? spread_max(VL, row) : spread_max(row->lanes, row);
    else row->lanes == VL ? spread_mean(VL, row) : spread_mean(row->lanes, row);
    return true;
}
