/* Depthwise convolution of blocked f32, read where they lie, one plane at a time. A run of outputs stays in registers
 * while each row of taps passes over its columns, and taps in the padding cost nothing. */
#include "convolution.h"
#include "simd/functions.h"

enum { WIDEST = 7, LONGEST = 8 }; /* of a window, and of a run */

/* Constants, of which each combination has its own loop. */
struct shape {
    int side, stride, outputs;
};

/* A row of outputs. Its source and weights start at the first row of taps that is not padding. */
struct row {
    const float *source, *weights, *bias, *residual;
    int32_t *to;
    int64_t taps;                /* rows of them */
    int64_t width, pitch;        /* the source's columns, and the step between outputs */
    const struct finish *finish; /* unless the sums are stored as they are */
    bool stream;
};

#define EACH_OUTPUT(u) UNROLLED (int u = 0; u < shape.outputs; u++)

/* Outputs `x` on, from column `first` on. An earlier run has stored `done` of them. Padding is at most half a window,
 * so only so many columns at each end of a run can lie in it. */
INLINE void sum_run(struct shape shape, bool at_edge, const struct row *row, int64_t x, int64_t first, int64_t done) {
    const int side = shape.side, stride = shape.stride, columns = (shape.outputs - 1) * stride + side;
    const int64_t line = row->width * VL, before = -first, after = first + columns - row->width;
    const float *from = element(row->source, first * VL, F32), *taps = row->weights;
    vf sums[LONGEST], weights[WIDEST];
    EACH_OUTPUT(u) sums[u] = vf_load(row->bias);
    for (int64_t left = row->taps; left > 0; left--, from = element(from, line, F32), taps += side * VL) {
        UNROLLED (int k = 0; k < side; k++) weights[k] = vf_load(taps + k * VL);
        UNROLLED (int column = 0; column < columns; column++) {
            const int from_end = columns - 1 - column;
            if (at_edge && column < side / 2 && __builtin_expect(column < before, 0)) continue;
            if (at_edge && from_end < side / 2 && __builtin_expect(from_end < after, 0)) continue;
            const vf value = vf_load(element(from, column * VL, F32));
            UNROLLED (int k = column % stride; k < side; k += stride) {
                const int u = (column - k) / stride;
                if (u >= 0 && u < shape.outputs) sums[u] = add_times(sums[u], value, weights[k]);
            }
        }
    }
    /* What the next row of outputs is the first to read. With one tap, fetching it takes as long as the sums. */
    UNROLLED (int i = 0; i < stride * (side > 1); i++)
        UNROLLED (int at = 0; at < shape.outputs * stride * VL; at += LINE) prefetch(from, 4 * (i * line + at));
    const struct finish *finish = row->finish;
    if (finish && row->residual) EACH_OUTPUT(u) sums[u] += finish->scale * vf_load(row->residual + (x + u) * VL);
    if (finish) EACH_OUTPUT(u) sums[u] = vf_clamp(sums[u], vf_splat(finish->low), vf_splat(finish->high));
    int32_t *to = row->to + x * row->pitch;
    if (row->stream) {
        EACH_OUTPUT(u)
        if (u >= done) stream_vector(to + u * VL, (vi)sums[u]);
    } else if (row->pitch == VL && !(done && row->residual)) {
        EACH_OUTPUT(u) vf_store(to + u * VL, sums[u]);
    } else { /* the residual may be the target, and what is done would have it twice */
        EACH_OUTPUT(u)
        if (u >= done) vf_store(to + u * row->pitch, sums[u]);
    }
}

/* Given its first row, with the whole plane as the source. Each row's last run overlaps the one before. */
INLINE void sum_plane(struct shape shape, const struct task *task, struct row row, int64_t row_pitch) {
    const struct patch_axis *h = &task->plan->patch.axes[H], *w = &task->plan->patch.axes[W];
    const int side = shape.side, stride = shape.stride, outputs = shape.outputs;
    const float *const plane = row.source, *const weights = row.weights;
    const int64_t left = task->tile.first[W] * stride + w->starts[0], count = task->tile.count[W];
    const int64_t last_inside = row.width - (outputs - 1) * stride - side;
    int64_t top = task->tile.first[H] * stride + h->starts[0];
    for (int64_t y = task->tile.count[H]; y--; top += stride, row.to += row_pitch) {
        const int64_t above = max(-top, 0);
        row.source = element(plane, (top + above) * row.width * VL, F32);
        row.weights = element(weights, above * side * VL, F32), row.taps = min(side, h->source - top) - above;
        for (int64_t next = 0; next < count; next += outputs) {
            const int64_t x = min(next, count - outputs), first = left + x * stride;
            const struct row *const reread = (const struct row *)opaque(&row);
            if (outputs >= 7 && first >= 0 && first <= last_inside) sum_run(shape, false, reread, x, first, next - x);
            else sum_run(shape, true, reread, x, first, next - x);
        }
        if (row.residual) row.residual += row_pitch;
    }
}

size_t planes_bytes(const struct convolution_plan *plan) { return (void)plan, 4 * VL * (1 + WIDEST * WIDEST); }

/* One vector of channels' weights, in the order that they are used. */
INLINE void copy_weights(int side, const struct task *task, uint64_t channel, float *to) {
    const struct convolution_plan *plan = task->plan;
    const float *panel = (const float *)task->weights + channel / PANEL * side * side * PANEL + channel % PANEL;
    const int64_t step = plan->flip ? -PANEL : PANEL;
    if (plan->flip) panel += (side * side - 1) * PANEL;
    UNROLLED (int tap = 0; tap < side * side; tap++, panel = (const float *)opaque(panel + step))
        vf_store(to + tap * VL, vf_load(panel));
}

/* The other windows are not worth the time that runs of 5 and 6 take to compile. */
INLINE bool has_every_run(int side, int stride) { return VL > 4 && side > 2 && side % 2 && stride < 3; }

/* Starting a run takes about as long as a vector and a half of sums. */
INLINE int choose_run(int side, int stride, uint32_t count) {
    uint32_t best = 1, least = UINT32_MAX;
    UNROLLED (uint32_t run = LONGEST; run >= 4; run--) {
        const uint32_t cost = (count + run - 1) / run * (2 * run + 3);
        if (run <= count && cost < least && (run == 4 || run > 6 || has_every_run(side, stride)))
            best = run, least = cost;
    }
    return (int)best;
}

/* The tile's planes of one image. */
INLINE void convolve_image(int side, int stride, const struct task *task, int64_t n) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *h = &plan->patch.axes[H], *w = &plan->patch.axes[W];
    const struct box *tile = &task->tile;
    const struct finish *finish = &task->finish;
    const int64_t image = tile->first[N] + n, rows = tile->count[H], count = tile->count[W];
    const int run = choose_run(side, stride, (uint32_t)count);
    float *const bias = task->scratch, *const weights = bias + VL;
    struct row row = {.source =
                          (const float *)task->args[0] + image_offset(&plan->patch.image, image, task->channel, 0),
                      .weights = weights,
                      .bias = bias,
                      .width = w->source,
                      .pitch = finish->out ? VL : task->pitch,
                      .finish = finish->out && plan->chain.count ? finish : NULL,
                      .stream = finish->stream};
    const int64_t row_pitch = row.pitch * (finish->out ? w->target : count);
    int64_t first = finish->out
                        ? image_offset(&plan->target, image, task->channel, tile->first[H] * w->target + tile->first[W])
                        : n * rows * row_pitch;
    for (uint64_t c = task->channel, end = c + task->channels; c < end; c += VL) {
        const int lanes = (int)min(VL, end - c);
        copy_weights(side, task, c, weights);
        vi_store(bias, task->bias ? load_bytes(task->bias + c, 4 * lanes) : (vi){0});
        row.to = (finish->out ? finish->out : task->sums) + first;
        row.residual = finish->residual ? finish->residual + first : NULL;
#define RUNS_OF(outputs) sum_plane((struct shape){side, stride, outputs}, task, row, row_pitch)
        if (run == 1) RUNS_OF(1);
        else if (run == 4) RUNS_OF(4);
        else if (has_every_run(side, stride) && run < 7) run == 5 ? RUNS_OF(5) : RUNS_OF(6);
        else run == 7 ? RUNS_OF(7) : RUNS_OF(LONGEST);
        for (int64_t y = 0; lanes < VL && finish->out && y < rows; y++)
            zero_runs(row.to + y * row_pitch + lanes, count, VL * 4, (VL - lanes) * 4);
        row.source += h->source * w->source * VL, first += finish->out ? plan->target.pixels * VL : VL;
    }
}

/* A function each: the compiler's time grows faster than a function's length. */
#define WINDOW_FUNCTION(side) \
    static __attribute__((noinline)) void convolve_##side(const struct task *task, int64_t n) { \
        const int64_t stride = task->plan->patch.axes[W].stride; \
        if (stride == 1) convolve_image(side, 1, task, n); \
        else if (stride == 2 || side < 3) convolve_image(side, 2, task, n); \
        else convolve_image(side, 3, task, n); \
    }
WINDOW_FUNCTION(1)
WINDOW_FUNCTION(2)
WINDOW_FUNCTION(3)
WINDOW_FUNCTION(4)
WINDOW_FUNCTION(5)
WINDOW_FUNCTION(7)

void convolve_planes(const struct task *task) {
    static void (*const by_side[])(const struct task *, int64_t) = {[1] = convolve_1, convolve_2, convolve_3,
                                                                    convolve_4,       convolve_5, [7] = convolve_7};
    for (int64_t n = 0; n < task->tile.count[N]; n++) by_side[task->plan->patch.axes[W].kernel](task, n);
}
