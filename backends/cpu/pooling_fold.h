/* Folds some lines of f32 into one. That one lies in scratch, and its padding holds the operation's identity, so that
 * no window is an edge. */
#pragma once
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
    int64_t probed; /* the first lines, which an earlier pixel has added to the probe */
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
            const vf x =
                probe ? load_tap(op, element(from, u * f->step, F32)) : vf_load(element(from, u * f->step, F32));
            value[u] = op == MAX ? vf_max(x, value[u]) : value[u] + (op == MEAN ? x : x * f->lines[l].weight);
            sum = u ? sum + x : x;
        }
        if (probe && l >= f->probed) *probe += sum;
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

INLINE void fold_pixels(int op, struct fold f, vf *probe) {
    if (f.pixels < TOGETHER) fold_groups(op, 1, &f, probe);
    else fold_groups(op, TOGETHER, &f, probe);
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
