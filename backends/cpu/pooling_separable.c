/* Rows of f32 whose windows are reduced one axis at a time, so that a k by k window costs 2 k steps. The source's lines
 * are folded into one line in scratch, whose padding holds the operation's identity: no window is then an edge. */
#include "pooling.h"

/* Some pixels, each of which is reduced from one place in each of some lines. */
struct fold {
    float *to;
    const float *from;
    int64_t pixels, lanes, step; /* `step` lies between pixels in `from`, and `lanes` in `to` */
    const struct line *lines;    /* or if null, they are `tap_step` apart */
    int64_t line_count, tap_step;
    const float *weights; /* if any, by pixel: a mean's divisors, or its gradient's factors */
    float divisor;
};

/* A plain maximum drops NaN. Rather than test each tap, add them all to `probe`, and look at that in the end. */
INLINE void fold_vectors(int op, int together, const struct fold *f, int64_t pixel, int64_t lane, vf *probe) {
    vf value[2 * TOGETHER];
    UNROLLED (int u = 0; u < together; u++) value[u] = vf_splat(op == MAX ? -INFINITY : 0);
    for (int64_t l = 0; l < f->line_count; l++) {
        const char *from =
            opaque(element(f->from, pixel * f->step + lane + (f->lines ? f->lines[l].offset : l * f->tap_step), F32));
        vf sum;
        UNROLLED (int u = 0; u < together; u++) {
            const vf x = vf_load(element(from, u * f->step, F32));
            value[u] = op == MAX ? vf_max(x, value[u]) : value[u] + (op == MEAN ? x : x * f->lines[l].weight);
            sum = u ? sum + x : x;
        }
        if (probe) *probe += sum;
    }
    UNROLLED (int u = 0; u < together; u++) {
        if (op == MEAN && f->weights) value[u] /= f->weights[pixel + u] * f->divisor;
        if (op == MEAN_BACKWARD) value[u] *= f->weights[pixel + u];
        vf_store(f->to + (pixel + u) * f->lanes + lane, value[u]);
    }
}

/* The last group of pixels, and the last vector of each, overlap those before them. */
INLINE void fold_groups(int op, int together, const struct fold *f, vf *probe) {
    for (int64_t pixel = 0; pixel < f->pixels; pixel += together)
        for (int64_t lane = 0; lane < f->lanes; lane += VL)
            fold_vectors(op, together, f, min(pixel, f->pixels - together), min(lane, f->lanes - VL), probe);
}

INLINE void fold_pixels(int op, struct fold f) {
    if (f.pixels < TOGETHER) fold_groups(op, 1, &f, NULL);
    else fold_groups(op, TOGETHER, &f, NULL);
}

/* Adjacent pixels with no weights are just a run of numbers. */
INLINE void fold_run(int op, struct fold f, vf *probe) {
    const int64_t length = f.pixels * f.lanes;
    f.step = f.lanes = VL;
    if (length >= 2 * TOGETHER * VL)
        for (int64_t i = 0; i < length; i += 2 * TOGETHER * VL)
            fold_vectors(op, 2 * TOGETHER, &f, 0, min(i, length - 2 * TOGETHER * VL), probe);
    else
        for (int64_t i = 0; i < length; i += VL) fold_vectors(op, 1, &f, 0, min(i, length - VL), probe);
}

/* Which of the columns from `origin` on the source has. */
struct extent {
    int64_t first, count;
};

/* Fill the others of the line's columns with `identity`. */
INLINE struct extent pad_line(const struct row *row, int64_t origin, int64_t columns, float identity) {
    const int64_t first = min(max(row->first_source_column - origin, 0), columns);
    const int64_t end = max(min(row->first_source_column + row->source_columns - origin, columns), first);
    for (int64_t i = 0; i < first * row->lanes; i += VL) vf_store(row->line + i, vf_splat(identity));
    for (int64_t i = end * row->lanes; i < columns * row->lanes; i += VL) vf_store(row->line + i, vf_splat(identity));
    return (struct extent){first, end - first};
}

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
    const int64_t at = window * s->lanes + lane, middle = min(max(s->longer, phase), end);
    float *to = element(s->to, (window * s->stride + phase) * s->lanes + lane, F32);
    UNROLLED (int u = 0; u < together; u += by_windows ? 1 : 2) prefetch(to + u * to_step, 1024);
    vf all[TOGETHER] = {0}, first[TOGETHER];
    vi tap[TOGETHER];
    UNROLLED (int u = 0; u < together; u++) {
        if (op == MEAN_BACKWARD) all[u] = vf_load(s->all + at + u * step);
        if (op == MEAN_BACKWARD || phase < middle) first[u] = all[u] + vf_load(s->first + at + u * step);
        else first[u] = all[u];
        const uint32_t code = s->code + (uint32_t)((window + (by_windows ? u : 0)) * s->stride);
        tap[u] = op == MEAN_BACKWARD || phase >= middle
                     ? (vi){0}
                     : (vi)((vu)load_lanes(element(s->record, at + u * step, U8), U8, VL) - code) & 0xff;
    }
    for (vi column = vi_splat((int32_t)phase); phase < middle; phase++, column += 1, to += s->lanes)
        UNROLLED (int u = 0; u < together; u++)
            vf_store(to + u * to_step, op == MAX_BACKWARD ? vf_where(vi_equal(tap[u], column), first[u]) : first[u]);
    for (; phase < end; phase++, to += s->lanes)
        UNROLLED (int u = 0; u < together; u++) vf_store(to + u * to_step, all[u]);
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
INLINE void share_row(int op, struct shares s, int64_t phase, int64_t whole, int64_t rest) {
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
                                      .weights = element(row->weights, skipped, F32)});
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
            share_row(MEAN_BACKWARD, (struct shares){to, sums, line, NULL, lanes, stride, w->kernel % stride, 0}, phase,
                      whole, rest);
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
            share_row(MAX_BACKWARD,
                      (struct shares){element(to, -phase * lanes, F32), NULL, element(row->source, at, F32),
                                      element(row->record, at, U8), lanes, stride, w->kernel, code},
                      phase, whole, rest);
        if (reached < row->columns) memset(to + reached * lanes, 0, 4 * (row->columns - reached) * lanes);
    }
}

INLINE bool separate_lanes(int64_t lanes, const struct row *row) {
    if (row->plan->op == MAX) return reduce_row(MAX, lanes, row);
    if (row->plan->op == MEAN) return reduce_row(MEAN, lanes, row);
    if (row->plan->op == MAX_BACKWARD) spread_max(lanes, row);
    else spread_mean(lanes, row);
    return true;
}

bool separate_row(const struct row *row) {
    return row->lanes == VL ? separate_lanes(VL, row) : separate_lanes(row->lanes, row);
}
