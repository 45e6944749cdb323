/* Depthwise convolution of blocked f32 with a dilated 3x3 window, read where they lie. Its outputs share no columns, so
 * the weights stay in registers instead, over each rectangle of outputs whose windows have the same taps inside. */
#include "convolution.h"
#include "simd/functions.h"

enum { SIDE = 3, TOGETHER = 4, BAND = 64 }; /* BAND is in outputs */

/* Outputs along one axis whose taps from `tap` on, `taps` of them, are not padding. That one reads at `source`. */
struct stretch {
    int64_t first, count, source;
    int tap, taps;
};

enum { STRETCHES = 2 * SIDE + 2 }; /* each tap enters and leaves once, and an empty stretch ends the list */

static void find_stretches(const struct task *task, int axis, struct stretch *to) {
    const struct patch_axis *a = &task->plan->patch.axes[axis];
    for (int64_t first = 0; first < task->tile.count[axis]; first += to++->count) {
        const int64_t origin = task->tile.first[axis] + first + a->starts[0];
        *to = (struct stretch){first, task->tile.count[axis] - first, 0, 0, 0};
        for (int64_t k = 0, at = origin; k < SIDE && at < a->source; k++, at += a->dilation)
            to->count = min(to->count, at < 0 ? -at : a->source - at), at < 0 ? to->tap++ : to->taps++;
        to->source = origin + to->tap * a->dilation;
    }
    to->count = 0;
}

/* One vector of channels. Steps are in floats. */
struct plane {
    const float *source, *weights, *residual;
    int32_t *to;
    vf bias;
    int64_t line, down, across, tap_step; /* in the source, and then in the weights */
    int64_t pitch, row_pitch;
    int64_t band;                /* rows at a time, which are few so as to keep near the order of memory */
    const struct finish *finish; /* unless the sums are stored as they are */
};

/* Constants, of which each combination has its own loop. */
struct shape {
    int rows, columns;
};

#define EACH_TAP(y, x) \
    UNROLLED (int y = 0; y < shape.rows; y++) \
        UNROLLED (int x = 0; x < shape.columns; x++)

INLINE void sum_outputs(struct shape shape, int count, const struct plane *p, vf weights[SIDE][SIDE], const float *from,
                        int64_t at) {
#define EACH_OUTPUT(u) UNROLLED (int u = 0; u < count; u++)
    vf sums[TOGETHER];
    EACH_OUTPUT(u) sums[u] = p->bias;
    EACH_TAP(y, x) {
        const float *tap = (const float *)opaque(from + y * p->down + x * p->across);
        EACH_OUTPUT(u) sums[u] += vf_load(tap + u * VL) * weights[y][x];
    }
    const struct finish *finish = p->finish;
    if (finish && p->residual) EACH_OUTPUT(u) sums[u] += finish->scale * vf_load(p->residual + at + u * VL);
    if (finish) EACH_OUTPUT(u) sums[u] = vf_clamp(sums[u], vf_splat(finish->low), vf_splat(finish->high));
    EACH_OUTPUT(u) vf_store(p->to + at + u * p->pitch, sums[u]);
}

INLINE void sum_rectangle(struct shape shape, const struct plane p, const struct stretch high,
                          const struct stretch wide) {
    vf weights[SIDE][SIDE];
    EACH_TAP(y, x) weights[y][x] = vf_load(p.weights + ((high.tap + y) * SIDE + wide.tap + x) * p.tap_step);
    for (int64_t y = 0; y < high.count; y++) {
        const float *from = shape.rows ? p.source + (high.source + y) * p.line + wide.source * VL : p.source;
        int64_t at = (high.first + y) * p.row_pitch + wide.first * p.pitch, left = wide.count;
        for (; left >= TOGETHER; left -= TOGETHER, from = element(from, TOGETHER * VL, F32), at += TOGETHER * p.pitch)
            sum_outputs(shape, TOGETHER, &p, weights, from, at);
        for (; left; left--, from = element(from, VL, F32), at += p.pitch) sum_outputs(shape, 1, &p, weights, from, at);
    }
}

static void sum_plane(const struct plane *plane, const struct stretch *high, const struct stretch *first_wide) {
#define SUM(rows, columns) sum_rectangle((struct shape){rows, columns}, *plane, band, *wide)
#define WITH_ROWS(rows) (wide->taps == 3 ? SUM(rows, 3) : wide->taps == 2 ? SUM(rows, 2) : SUM(rows, 1))
    for (; high->count; high++)
        for (int64_t done = 0; done < high->count; done += plane->band) {
            const struct stretch band = {high->first + done, min(plane->band, high->count - done), high->source + done,
                                         high->tap, high->taps};
            for (const struct stretch *wide = first_wide; wide->count; wide++)
                if (!band.taps || !wide->taps) SUM(0, 0);
                else band.taps == 3 ? WITH_ROWS(3) : band.taps == 2 ? WITH_ROWS(2) : WITH_ROWS(1);
        }
}

size_t dilated_bytes(const struct convolution_plan *plan) { return (void)plan, 0; }

void convolve_dilated(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *h = &plan->patch.axes[H], *w = &plan->patch.axes[W];
    const struct finish *finish = &task->finish;
    const int64_t *count = task->tile.count;
    struct stretch high[STRETCHES], wide[STRETCHES];
    find_stretches(task, H, high), find_stretches(task, W, wide);
    struct plane p = {.line = w->source * VL,
                      .down = h->dilation * w->source * VL,
                      .across = w->dilation * VL,
                      .tap_step = plan->flip ? -PANEL : PANEL,
                      .pitch = finish->out ? VL : task->pitch,
                      .row_pitch = finish->out ? VL * w->target : task->pitch * count[W],
                      .band = ceil_div(BAND, count[W]),
                      .finish = finish->out && plan->chain.count ? finish : NULL};
    for (int64_t n = 0, image = task->tile.first[N]; n < count[N]; n++, image++)
        for (uint64_t c = task->channel, end = c + task->channels; c < end; c += VL) {
            const int lanes = (int)min(VL, end - c);
            const int64_t first = finish->out ? image_offset(&plan->target, image, c,
                                                             task->tile.first[H] * w->target + task->tile.first[W])
                                              : n * count[H] * p.row_pitch + (int64_t)c - task->channel;
            p.source = (const float *)task->args[0] + image_offset(&plan->patch.image, image, c, 0);
            p.weights = (const float *)task->weights +
                        (c / PANEL * SIDE * SIDE + (plan->flip ? SIDE * SIDE - 1 : 0)) * PANEL + c % PANEL;
            p.bias = task->bias ? (vf)load_bytes(task->bias + c, 4 * lanes) : (vf){0};
            p.to = (finish->out ? finish->out : task->sums) + first;
            p.residual = finish->residual ? finish->residual + first : NULL;
            sum_plane(&p, high, wide);
            for (int64_t y = 0; lanes < VL && finish->out && y < count[H]; y++)
                zero_runs(p.to + y * p.row_pitch + lanes, count[W], VL * 4, (VL - lanes) * 4);
        }
}
