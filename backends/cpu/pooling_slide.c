/* Rows of whole f32 vectors whose window, two to five wide, slides along the width. Each column is read once and
 * the targets are written in order, while the open windows stay in registers. A step near either end checks which of
 * its columns exist. */
#include "pooling.h"

enum { WIDEST = 5, PAIR = VL == LINE / 2 ? 2 : 1 }; /* vectors side by side use up a cache line at once */

/* Constants, of which each combination has its own loop. A count of lines of 0 is known only at run time. */
struct shape {
    int op, record_type, side, stride, lines, vectors;
};

/* A few vectors of each pixel of a row. It moves on by a stride in the wide tensor, and by one in the narrow. */
struct pass {
    const float *source;
    const char *record;
    float *target;
    int64_t wide, narrow, pixel, line_count, ahead;
    const struct line *lines;
    vf open[WIDEST][BURST / VL], all[2];
    vf divisor;       /* of a window that has no padding along the row */
    vu codes[WIDEST]; /* that a window records if this tap of a line wins */
};

#define EACH_VECTOR(v) UNROLLED (int v = 0; v < shape.vectors; v++)
#define EACH_LINE(l) for (int64_t l = 0; l < (shape.lines ? shape.lines : pass->line_count); l++)

INLINE vf start_of(int op) { return vf_splat(op == MAX ? -INFINITY : 0); }
INLINE vf join(int op, vf a, vf b) { return op == MAX ? vf_max(a, b) : a + b; }
INLINE bool is_within(int64_t index, int64_t count) { return (uint64_t)index < (uint64_t)count; }

/* Whether the row of targets before this one did not read this line. */
INLINE bool is_new(struct shape shape, int64_t l) {
    return shape.lines != shape.side || l >= shape.lines - shape.stride;
}

/* A plain maximum drops NaN. Rather than test each tap, add them all up, and look at that in the end. */
INLINE vf reduce_column(struct shape shape, struct pass *pass, int64_t tap, int v) {
    const float *source = element(pass->source, tap * pass->pixel + v * VL, F32);
    vf best = start_of(MAX), sum = {0};
    EACH_LINE (l) {
        const vf value = load_tap(shape.op, source + pass->lines[l].offset);
        if (is_new(shape, l) && v * VL % LINE == 0 && tap < (shape.vectors * VL >= LINE ? shape.stride : 1))
            prefetch(source + pass->lines[l].offset, pass->ahead);
        const bool is_first = shape.lines && !l;
        best = is_first ? value : vf_max(value, best), sum = is_first ? value : sum + value;
    }
    pass->all[v % PAIR] += sum;
    if (shape.lines == 1 && shape.vectors == 1) { /* each addition would wait for the last */
        const vf latest = pass->all[0];
        pass->all[0] = pass->all[1], pass->all[1] = latest;
    }
    return shape.op == MAX ? best : sum;
}

INLINE void step_forward(struct shape shape, bool checks, bool stream, const struct row *row, struct pass *pass) {
    const int stride = shape.stride, last = (shape.side - 1) / stride;
    UNROLLED (int tap = 0; tap < shape.stride; tap++) {
        if (checks && !is_within(pass->wide + tap, row->source_columns)) continue;
        EACH_VECTOR (v) {
            const vf value = reduce_column(shape, pass, tap, v);
            UNROLLED (int j = 0; j * shape.stride + tap < shape.side; j++)
                pass->open[j][v] = !checks && !j && !tap ? value : join(shape.op, value, pass->open[j][v]);
        }
    }
    EACH_VECTOR (v) {
        vf done = pass->open[last][v];
        UNROLLED (int j = last; j > 0; j--) pass->open[j][v] = pass->open[j - 1][v];
        pass->open[0][v] = start_of(shape.op);
        if (checks && pass->narrow < 0) continue;
        if (shape.op == MEAN)
            done /= checks ? vf_splat(row->weights[pass->narrow] * (float)row->divisor) : pass->divisor;
        put_lanes((int32_t *)pass->target + v * VL, (vi)done, false, stream);
    }
    pass->source = element(pass->source, stride * pass->pixel, F32), pass->wide += stride;
    pass->target = element(pass->target, pass->pixel, F32), pass->narrow++;
}

INLINE vmask won(struct shape shape, const struct pass *pass, int64_t at, int tap) {
    return vi_equal(load_lanes(element(pass->record, at, shape.record_type), shape.record_type, VL),
                    (vi)pass->codes[tap]);
}

INLINE vf mean_share(struct shape shape, const struct row *row, const struct pass *pass, int v) {
    vf sum = {0};
    EACH_LINE (l) {
        const vf share = vf_load(pass->source + pass->lines[l].offset + v * VL) * pass->lines[l].weight;
        sum = shape.lines && !l ? share : sum + share;
    }
    return sum * row->weights[pass->narrow];
}

INLINE void step_backward(struct shape shape, bool checks, bool stream, const struct row *row, struct pass *pass) {
    const int stride = shape.stride;
    EACH_VECTOR (v) {
        if (checks && !is_within(pass->narrow, row->source_columns)) break;
        const vf share = shape.op == MEAN_BACKWARD ? mean_share(shape, row, pass, v) : (vf){0};
        EACH_LINE (l) {
            if (shape.op == MEAN_BACKWARD && l) break;
            const int64_t at = pass->lines[l].offset + v * VL;
            UNROLLED (int k = 0; k < shape.side; k++) {
                const bool is_first = shape.lines && !l && k + stride >= shape.side;
                vf *open = &pass->open[k][v];
                if (shape.op == MEAN_BACKWARD) *open = is_first ? share : *open + share;
                else if (is_first) *open = vf_where(won(shape, pass, at, k), vf_load(pass->source + at));
                else *open = add_where(*open, won(shape, pass, at, k), vf_load(pass->source + at));
            }
        }
    }
    /* Every line: asking for only some puts Intel's own prefetcher off the others. */
    UNROLLED (int k = 0; k < stride; k += shape.vectors * VL >= LINE ? 1 : 2)
        if (!stream) prefetch(element(pass->target, k * pass->pixel, F32), pass->ahead);
    UNROLLED (int k = 0; k < stride; k++)
        if (!checks || is_within(pass->wide + k, row->columns))
            EACH_VECTOR (v)
                put_lanes(element(pass->target, k * pass->pixel + v * VL, F32), (vi)pass->open[k][v], false, stream);
    UNROLLED (int k = 0; k < shape.side; k++)
        EACH_VECTOR (v) pass->open[k][v] = k + stride < shape.side ? pass->open[k + stride][v] : (vf){0};
    pass->target = element(pass->target, stride * pass->pixel, F32), pass->wide += stride;
    pass->source = element(pass->source, pass->pixel, F32), pass->narrow++;
    pass->record = element(pass->record, pass->pixel, shape.record_type);
    UNROLLED (int k = 0; k < shape.side; k++)
        pass->codes[k] =
            k + stride < shape.side ? pass->codes[k + stride] : (pass->codes[k] + (uint32_t)stride) & row->mask;
}

/* Where a pass starts, and its steps: `lead` with checks, `middle` without, and the rest with them again. */
struct course {
    int64_t wide, narrow, lead, middle, steps;
};

INLINE struct course plot(struct shape shape, const struct row *row) {
    const struct window_axis *w = &row->plan->axes[2];
    const bool forward = shape.op < MAX_BACKWARD;
    const int64_t stride = shape.stride, late = (shape.side - 1) / stride;
    const int64_t wide_first = forward ? row->first_source_column : row->first_column;
    const int64_t wides = forward ? row->source_columns : row->columns,
                  narrows = forward ? row->columns : row->source_columns;
    const int64_t window = forward ? row->first_column : (wide_first + w->before) / stride - late;
    struct course c = {window * stride - w->before - wide_first, forward ? -late : window - row->first_source_column, 0,
                       0, 0};
    c.steps = forward ? narrows + late : ceil_div(wides - c.wide, stride);
    const int64_t padded = ceil_div(max(-c.wide, 0), stride); /* a mean's windows that start there end later still */
    c.lead = shape.op == MEAN ? padded + late : max(padded, -c.narrow);
    c.middle = min((wides - c.wide) / stride, narrows - c.narrow) - c.lead;
    return c;
}

INLINE void step(struct shape shape, bool checks, bool stream, const struct row *row, struct pass *pass) {
    if (shape.op < MAX_BACKWARD) step_forward(shape, checks, stream, row, pass);
    else step_backward(shape, checks, stream, row, pass);
}

INLINE bool slide_lanes(struct shape shape, const struct row *restrict row, int64_t first_lane) {
    const struct course course = plot(shape, row);
    const bool forward = shape.op < MAX_BACKWARD;
    const int64_t prefetches = ceil_div(row->prefetches * shape.vectors * row->columns, TOGETHER);
    struct line lines[WIDEST];
    UNROLLED (int l = 0; l < shape.lines; l++) lines[l] = row->lines[l];
    const bool has_rows = row->plan->axes[1].size > 1;
    const int64_t ahead = forward ? row->ahead : 4 * max(256, has_rows * row->columns * row->pixel);
    bool is_right = true;
    const int64_t passes = (row->lanes - first_lane) / (shape.vectors * VL);
    const bool descends = shape.stride == 1; /* so that the rows which it shares are still in the first cache */
    for (int64_t outer = 0; outer < (descends ? passes : row->repeats); outer++)
        for (int64_t inner = 0; inner < (descends ? row->repeats : passes); inner++) {
            const int64_t i = descends ? inner : outer,
                          lane = first_lane + (descends ? outer : inner) * shape.vectors * VL;
            const int64_t from = i * row->repeat.source + lane + (forward ? course.wide : course.narrow) * row->pixel;
            float *first = element(row->target, row->target_offset + i * row->repeat.target + lane, F32);
            const uint32_t code =
                row->code + (uint32_t)i * row->repeat.code + (uint32_t)(course.wide + row->first_column);
            struct pass pass = {.source = element(row->source, from, F32),
                                .record = element(row->record, from, shape.record_type),
                                .target = element(first, (forward ? course.narrow : course.wide) * row->pixel, F32),
                                .wide = course.wide,
                                .narrow = course.narrow,
                                .pixel = row->pixel,
                                .ahead = ahead,
                                .divisor = vf_splat((float)(shape.side * row->divisor)),
                                .line_count = row->line_count,
                                .lines = shape.lines ? lines : row->lines};
            UNROLLED (uint32_t k = 0; k < WIDEST; k++) pass.codes[k] = (vu)vi_splat((int32_t)((code + k) & row->mask));
            UNROLLED (int j = 0; j < shape.side; j++)
                EACH_VECTOR (v) pass.open[j][v] = start_of(shape.op);
            if (!forward) prefetch_lines(row->next, prefetches);
            for (int64_t done = 0; done < course.steps;) {
                if (done != course.lead || course.middle <= 0) step(shape, true, row->stream, row, &pass), done++;
                else if (row->stream)
                    for (const int64_t end = done + course.middle; done < end; done++)
                        step(shape, false, true, row, &pass);
                else
                    _Pragma("GCC unroll 2") for (const int64_t end = done + course.middle; done < end; done++)
                        step(shape, false, false, row, &pass);
            }
            is_right &= shape.op != MAX || !mask_bits(vf_is_nan(pass.all[0] + pass.all[1]));
        }
    return is_right;
}

INLINE bool slide_window(int op, int record_type, int side, int stride, const struct row *restrict row) {
#define SLIDE(lines, vectors) slide_lanes((struct shape){op, record_type, side, stride, lines, vectors}, row, done)
#define WITH_LINES(lines) (PAIR == 1 || row->lanes % (PAIR * VL) ? SLIDE(lines, 1) : SLIDE(lines, PAIR))
    int64_t done = 0; /* lanes */
    if (VL == LINE && op < MAX_BACKWARD && stride < side - 1 && row->lanes >= TOGETHER * VL) {
        if (!(row->line_count == side ? SLIDE(side, TOGETHER) : SLIDE(0, TOGETHER))) return false;
        if ((done = row->lanes & -(TOGETHER * VL)) == row->lanes) return true;
    }
    if (VL == 4 || record_type == S32) return SLIDE(0, 1); /* not worth the time that the others take to compile */
    const int usual = op < MAX_BACKWARD ? side : (side + stride - 1) / stride;
    const bool bursts_pay = row->stream ? collide(4 * row->pixel) : VL == LINE || row->pixel % 256 == 0;
    if (op >= MAX_BACKWARD && bursts_pay && row->lanes % BURST == 0)
        return row->line_count == usual ? SLIDE(usual, BURST / VL) : SLIDE(0, BURST / VL);
    if (row->line_count == usual) return WITH_LINES(usual);
    if (op >= MAX_BACKWARD && stride > 1 && usual > 1 && row->line_count == usual - 1) return WITH_LINES(usual - 1);
    if (op < MAX_BACKWARD && row->line_count == 1) return WITH_LINES(1);
    if (op < MAX_BACKWARD && side == 2 && row->line_count == 4) return WITH_LINES(4); /* a cube */
    return WITH_LINES(0);
}

/* Other kernels are as fast on the rest. */
INLINE bool is_built(int op, int side, int stride) {
    return op < MAX_BACKWARD ? stride < 3 : op != MAX_BACKWARD || side < 5;
}

/* A function for each window: in one with more loops, the compiler spills the pointers of the innermost. */
#define SLIDE_FUNCTION(name, op, record_type, side, stride) \
    static __attribute__((noinline)) bool name##_##side##stride(const struct row *restrict row) { \
        return is_built(op, side, stride) && slide_window(op, record_type, side, stride, row); \
    }
#define SLIDE_FUNCTIONS(name, ...) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 2, 1) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 2, 2) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 3, 1) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 3, 2) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 3, 3) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 4, 2) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 5, 1) \
    SLIDE_FUNCTION(name, __VA_ARGS__, 5, 2) \
    INLINE bool name(const struct row *row) { \
        const int64_t side = row->plan->axes[2].kernel, stride = row->plan->axes[2].stride; \
        if (side == 2) return stride == 1 ? name##_21(row) : name##_22(row); \
        if (side == 4) return name##_42(row); \
        if (side == 5) return stride == 1 ? name##_51(row) : name##_52(row); \
        return stride == 1 ? name##_31(row) : stride == 2 ? name##_32(row) : name##_33(row); \
    }
SLIDE_FUNCTIONS(slide_max, MAX, NONE)
SLIDE_FUNCTIONS(slide_mean, MEAN, NONE)
SLIDE_FUNCTIONS(slide_max_gradient, MAX_BACKWARD, S32)
SLIDE_FUNCTIONS(slide_max_gradient_from_bytes, MAX_BACKWARD, U8)
SLIDE_FUNCTIONS(slide_mean_gradient, MEAN_BACKWARD, NONE)

bool slide_row(const struct row *row) {
    switch (row->plan->op) {
    case MAX: return slide_max(row);
    case MEAN: return slide_mean(row);
    case MAX_BACKWARD: return (row->record_type == U8 ? slide_max_gradient_from_bytes : slide_max_gradient)(row);
    default: return slide_mean_gradient(row);
    }
}
