/* The direct algorithm for thin f32 layers with windows 3 wide: images of a few channels, and groups in blocks.
 * The source is read where it lies. A run of outputs stays in registers and shares each word that it loads. */
#include "convolution.h"
#include "simd/functions.h"

enum { SIDE = 3, LONGEST = VL == 16 ? 14 : 10 }; /* of a window, and of a run */
enum { AHEAD = 2 };                              /* runs, whose target is fetched */
enum { LEFT = 1, RIGHT = 2 };                    /* a run's end columns that are padding */

/* Constants, of which each combination has its own function. `step` is from one pixel of the source to the next. */
struct shape {
    int step, stride, outputs, vectors;
};

/* One input's row of taps: the bytes to its start in the source and in the weights. */
struct line {
    int64_t source, weights;
    int64_t ahead; /* its share of the source that the next row of outputs is the first to read */
};

/* A row of outputs. Its lines are those that are not padding. */
struct row {
    const struct line *lines, *lines_end;
    int64_t tap_step;            /* bytes, in the weights */
    int64_t pitch, vector_step;  /* bytes, in the target */
    const struct finish *finish; /* unless the sums are stored as they are */
    bool stream;
};

struct run {
    const char *source, *weights, *residual;
    const int32_t *bias;
    char *to;
    int edges, lanes;
    int done; /* outputs that the run before has stored */
};

#define EACH_SUM(u, v) \
    UNROLLED (int u = 0; u < shape.outputs; u++) \
        UNROLLED (int v = 0; v < shape.vectors; v++)

/* A few sums would wait on themselves, so the middle taps go to a second set. */
INLINE bool has_two_banks(struct shape shape) { return VL == 16 && shape.outputs * shape.vectors <= 8; }

/* Even a branch would take a turn at a port that multiplies, so each kind of edge has a loop. */
INLINE void add_lines(struct shape shape, int edges, const struct row *row, const struct run *run, vf sums[][2]) {
    const int stride = shape.stride, end = (shape.outputs - 1) * stride + SIDE - !!(edges & RIGHT);
    const int64_t tap_step = row->tap_step;
    for (const struct line *line = row->lines; line < row->lines_end; line++) {
        const char *from = opaque(element(run->source, line->source, U8)), *taps = opaque(run->weights + line->weights);
        prefetch(run->source, line->ahead);
        vf weights[SIDE][2];
        UNROLLED (int k = 0; k < SIDE; k++)
            UNROLLED (int v = 0; v < shape.vectors; v++) weights[k][v] = vf_load(taps + k * tap_step + 4 * v * VL);
        UNROLLED (int column = edges & LEFT; column < end; column++) {
            const vf value = vf_splat(*(const float *)element(from, column * shape.step, F32));
            UNROLLED (int k = column % stride; k < SIDE; k += stride) {
                const int u = (column - k) / stride;
                if (u < 0 || u >= shape.outputs) continue;
                UNROLLED (int v = 0; v < shape.vectors; v++) {
                    vf *sum = &sums[u][v + (k == 1 && has_two_banks(shape))];
                    if (column % stride && shape.vectors == 1) *sum += value * weights[k][v]; /* with its load */
                    else *sum = add_times(*sum, value, weights[k][v]);
                }
            }
        }
    }
}

#define EACH_PLACE(u, to, first) \
    char *to = (char *)(first); \
    UNROLLED (int u = 0; u < shape.outputs; u++, to = (char *)opaque(to + pitch)) \
        UNROLLED (int v = 0; v < shape.vectors; v++)

INLINE void store_run(struct shape shape, const struct row *row, const struct run *run, vf sums[][2]) {
    const struct finish *finish = row->finish;
    const int64_t pitch = row->pitch, beside = row->vector_step;
    const int bytes = shape.vectors > 1 ? 4 * VL : 4 * run->lanes;
    if (run->residual) {
        EACH_PLACE (u, from, run->residual) sums[u][v] += finish->scale * (vf)load_bytes(from + v * beside, bytes);
    }
    if (finish)
        EACH_SUM (u, v) sums[u][v] = vf_clamp(sums[u][v], vf_splat(finish->low), vf_splat(finish->high));
    if (row->stream) {
        EACH_PLACE (u, to, run->to)
            if (u >= run->done) stream_vector(to + v * beside, (vi)sums[u][v]);
        return;
    }
    const int done = run->residual ? run->done : 0; /* it may be the target, and what is done would have it twice */
    if (done || (VL < 16 && bytes < 4 * VL)) {
        EACH_PLACE (u, to, run->to)
            if (u >= done) store_bytes(to + v * beside, (vi)sums[u][v], bytes);
        return;
    }
    EACH_PLACE (u, to, run->to) {
        prefetch(to, AHEAD * shape.outputs * pitch + v * beside);
        store_bytes(to + v * beside, (vi)sums[u][v], VL < 16 ? 4 * VL : bytes);
    }
}

INLINE void sum_run(struct shape shape, const struct row *row, const struct run *run) {
    vf sums[LONGEST][2] = {0}, bias[2];
    UNROLLED (int v = 0; v < shape.vectors; v++)
        bias[v] = run->bias ? (vf)load_bytes(run->bias + v * VL, 4 * run->lanes) : (vf){0};
    EACH_SUM (u, v) sums[u][v] = bias[v];
    if (!run->edges) add_lines(shape, 0, row, run, sums);
    else if (run->edges == LEFT) add_lines(shape, LEFT, row, run, sums);
    else if (run->edges == RIGHT) add_lines(shape, RIGHT, row, run, sums);
    else add_lines(shape, LEFT | RIGHT, row, run, sums);
    if (has_two_banks(shape))
        EACH_SUM (u, v) sums[u][0] += sums[u][1];
    store_run(shape, (const struct row *)opaque(row), (const struct run *)opaque(run), sums);
}

struct run_loop {
    struct shape shape;
    void (*sum)(const struct row *row, const struct run *run);
};

#ifdef ISA_avx512
#define RUNS(X, ...) X(__VA_ARGS__, LONGEST, 1) X(__VA_ARGS__, 8, 1) X(__VA_ARGS__, 7, 1) X(__VA_ARGS__, 7, 2)
#else
#define RUNS(X, ...) X(__VA_ARGS__, LONGEST, 1) X(__VA_ARGS__, 8, 1) X(__VA_ARGS__, 7, 1)
#endif
#define EACH_SHAPE(X) RUNS(X, 1, 1) RUNS(X, 1, 2) RUNS(X, 3, 1) RUNS(X, 3, 2) RUNS(X, VL, 1) RUNS(X, VL, 2)
#define FUNCTION(step, stride, outputs, vectors) \
    static void sum_##step##_##stride##_##outputs##_##vectors(const struct row *row, const struct run *run) { \
        sum_run((struct shape){step, stride, outputs, vectors}, row, run); \
    }
#define ENTRY(step, stride, outputs, vectors) \
    {{step, stride, outputs, vectors}, sum_##step##_##stride##_##outputs##_##vectors},
EACH_SHAPE(FUNCTION)

/* The one that covers a row soonest. Starting a run takes about as long as two of its sums. */
static const struct run_loop *choose_loop(const struct patch_axis *w, int64_t channels) {
    static const struct run_loop loops[] = {EACH_SHAPE(ENTRY)};
    const struct run_loop *best = NULL;
    int64_t least = INT64_MAX;
    for (const struct run_loop *loop = loops; loop < loops + sizeof loops / sizeof *loops; loop++) {
        const struct shape s = loop->shape;
        if (s.step != w->pitch || s.stride != w->stride || s.outputs > w->target) continue;
        if (s.vectors > 1 && channels % (2 * VL)) continue;
        const int64_t cost = ceil_div(w->target, s.outputs) * (s.outputs * s.vectors + 2) * (3 - s.vectors);
        if (cost <= least) best = loop, least = cost;
    }
    return best;
}

size_t runs_bytes(const struct convolution_plan *plan) {
    return plan->patch.axes[H].kernel * plan->patch.inputs * sizeof(struct line);
}

/* From a pixel's first channel. */
INLINE int64_t channel_offset(const struct patch *patch, uint64_t channel) {
    const int64_t step = patch->axes[W].pitch;
    const int64_t first = step == VL ? channel / VL * VL : step == 3 ? channel / 3 * 3 : channel;
    return first * patch->image.pixels + channel - first;
}

/* They serve every group whose first input has the same lane. */
static void list_lines(const struct convolution_plan *plan, struct shape shape, int64_t lane, struct line *line) {
    const struct patch *patch = &plan->patch;
    const struct patch_axis *h = &patch->axes[H];
    const int64_t inputs = patch->inputs, span = shape.outputs * shape.stride * shape.step;
    const int64_t rows = min(h->stride, h->kernel), step = ceil_div(rows * span, h->kernel * min(inputs, shape.step));
    for (int64_t i = 0, row = 0, column = 0; i < inputs; i++) {
        const int64_t source = channel_offset(patch, lane + i);
        for (int64_t y = 0; y < h->kernel; y++) {
            const int64_t tap = plan->flip ? (h->kernel - y) * SIDE - 1 : y * SIDE;
            line[y * inputs + i] = (struct line){4 * (source + y * h->pitch), 4 * (tap * inputs + i) * plan->width,
                                                 4 * (source + (h->stride + h->kernel - 1 - row) * h->pitch + column)};
            if ((column += step) >= span) column = 0, row = row + 1 < rows ? row + 1 : 0;
        }
    }
}

/* Given its first run, as if that had no edges. The last run overlaps the one before. */
INLINE void sum_row(const struct convolution_plan *plan, const struct run_loop *loop, const struct row *row,
                    const struct run *first) {
    const struct patch_axis *w = &plan->patch.axes[W];
    const struct shape shape = loop->shape;
    const int64_t last = w->target - shape.outputs, channels = plan->outputs;
    const int right = RIGHT * (w->starts[0] + (w->target - 1) * shape.stride + SIDE > w->source);
    for (int64_t next = 0; next < w->target; next += shape.outputs) {
        const int64_t x = min(next, last);
        struct run run = {.source = element(first->source, x * shape.stride * shape.step, F32),
                          .edges = (x == 0 && w->starts[0] < 0) | (x == last ? right : 0),
                          .done = (int)(next - x)};
        for (uint64_t c = 0; c < (uint64_t)channels; c += shape.vectors * VL) {
            const int64_t at = x * row->pitch + c / VL * row->vector_step;
            run.weights = first->weights + 4 * (c / PANEL * plan->panel_words * PANEL + c % PANEL);
            run.bias = first->bias ? first->bias + c : NULL, run.lanes = (int)min(VL, channels - c);
            run.to = first->to + at, run.residual = first->residual ? first->residual + at : NULL;
            loop->sum(row, &run);
        }
    }
}

/* A task is whole groups, and whole rows of one image. */
void convolve_runs(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *h = &plan->patch.axes[H], *w = &plan->patch.axes[W];
    const struct finish *finish = &task->finish;
    const struct run_loop *loop = choose_loop(w, plan->outputs);
    const int64_t image = task->tile.first[N], inputs = plan->patch.inputs;
    const int64_t origin = image_offset(&plan->patch.image, image, 0, 0) + w->starts[0] * w->pitch;
    struct line *const lines = task->scratch;
    struct row row = {.tap_step = 4 * (plan->flip ? -inputs : inputs) * plan->width,
                      .pitch = 4 * (finish->out ? plan->target.block : task->pitch),
                      .vector_step = 4 * VL * (finish->out && plan->target.block == VL ? plan->target.pixels : 1),
                      .finish = finish->out && plan->chain.count ? finish : NULL,
                      .stream = finish->stream};
    for (int64_t channel = task->channel; channel < task->channel + task->channels; channel += plan->outputs) {
        const int64_t group = channel / plan->outputs, lane = group * inputs % VL;
        if (channel == task->channel || inputs % VL) list_lines(plan, loop->shape, lane, lines);
        const void *source =
            element((const void *)task->args[0], origin + channel_offset(&plan->patch, group * inputs - lane), F32);
        struct run first = {
            .weights = element(task->weights, group * panels_per_group(plan) * plan->panel_words * plan->width, F32),
            .bias = task->bias ? task->bias + channel : NULL};
        int64_t place = finish->out ? image_offset(&plan->target, image, channel, task->tile.first[H] * w->target)
                                    : channel - task->channel;
        int64_t top = task->tile.first[H] * h->stride + h->starts[0];
        for (int64_t y = task->tile.count[H]; y--; top += h->stride, place += w->target * row.pitch / 4) {
            const int64_t above = min(max(-top, 0), h->kernel), end = max(min(h->kernel, h->source - top), above);
            row.lines = lines + above * inputs, row.lines_end = lines + end * inputs;
            first.source = element(source, top * h->pitch, F32);
            first.to = (char *)((finish->out ? finish->out : task->sums) + place);
            first.residual = finish->residual ? (const char *)(finish->residual + place) : NULL;
            sum_row(plan, loop, &row, &first);
        }
    }
}
