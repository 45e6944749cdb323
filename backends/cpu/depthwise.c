/* Depthwise convolution, a run of outputs at a time. A window of the usual widths and strides slides: outputs
 * share the columns that they load, and skip the padding, so a tensor can be read where it lies.
 * Groups that share a vector go the same way: a row of taps is repeated for its inputs, spread over its lanes.
 * Integers are summed as f32, which is exact for the few taps that the planner allows. */
#include "convolution.h"
#include "simd/functions.h"

enum { SUMS = 8 }; /* held at once: outputs along the width, times vectors of channels unless registers abound */

enum { INPUTS = VL == 16 ? 4 : 1 }; /* of a group, whose weights are held at once */

struct tap_row {
    int64_t patch, weights;
    int32_t input; /* the first that it takes of each group */
};

/* Constants, of which each combination has its own loop. */
struct shape {
    int type, width, stride, vectors;
    enum { ALONE, GROUPS } lanes;
};

INLINE int outputs_of(struct shape shape) { return VL == 16 ? SUMS : SUMS / shape.vectors; }

struct outputs {
    const struct tap_row *rows, *end;
    const void *patch;
    void *to;
    const void *residual;
    int64_t step, pitch; /* between the source's columns, and between outputs */
    int64_t tap_step;    /* between a row's weights */
    int count;
    unsigned inside; /* a bit for each column */
};

size_t depthwise_bytes(const struct convolution_plan *plan) { return plan->panel_words * sizeof(struct tap_row); }

#define EACH(u, v) \
    UNROLLED (int u = 0; u < outputs; u++) \
        UNROLLED (int v = 0; v < vectors; v++)

/* For the channels from `c` on, whose weights are in `panel`. Each vector has `count` of them. */
INLINE void add_row(struct shape shape, bool whole, int count, const struct convolution_plan *plan,
                    const struct outputs *run, const struct tap_row *row, const float *panel, uint64_t c,
                    vf sums[SUMS][2]) {
    const int type = shape.type, width = shape.width, stride = shape.stride, vectors = shape.vectors,
              outputs = outputs_of(shape);
    const int group_size = shape.lanes == ALONE ? 1 : plan->group_size, inputs = shape.lanes == ALONE ? 1 : INPUTS;
    const int64_t tap_step = run->tap_step;
    const vi offset = vi_splat(plan->patch.offset);
    const int32_t zero_point = plan->weights_zero_point;
    const char *from = element(run->patch, row->patch + c, type);
    vf weights[7][4];
    UNROLLED (int k = 0; k < width; k++)
        UNROLLED (int v = 0; v < vectors * inputs; v++)
            weights[k][v] = vf_load(panel + row->weights + k * tap_step + v * (inputs > 1 ? PANEL : VL));
    if (zero_point)
        UNROLLED (int k = 0; k < width; k++)
            UNROLLED (int v = 0; v < vectors * inputs; v++) weights[k][v] -= (float)zero_point;
    const vi spread = (lane_numbers() & -group_size) + row->input;
    UNROLLED (int column = 0; column < (outputs - 1) * stride + width;
              column++, from = opaque(from + size_of(type) * run->step)) {
        if (!whole && !(run->inside >> column & 1)) continue;
        UNROLLED (int i = 0; i < vectors * inputs; i++) {
            const int v = i % vectors;
            const vi lanes = load_lanes(element(from, v * VL, type), type, count);
            const vf x = shape.lanes == GROUPS ? (vf)vi_permute(lanes, spread + i)
                         : is_float(type)      ? (vf)lanes
                                               : to_float(lanes + offset);
            UNROLLED (int k = 0; k < width; k++) {
                const int u = (column - k) / stride;
                if (column >= k && (column - k) % stride == 0 && u < outputs)
                    sums[u][v] = add_times(sums[u][v], x, weights[k][i]);
            }
        }
    }
}

/* A source of bf16 may have a target of the same. */
INLINE int result_type(struct shape shape, const struct task *task) {
    return shape.type == BF16 && task->finish.out ? BF16 : F32;
}

INLINE void store_run(struct shape shape, int type, bool whole, bool stream, int lanes, const struct outputs *run,
                      uint64_t c, vf sums[SUMS][2]) {
    const char *to = element(run->to, c, type);
    UNROLLED (int u = 0; u < outputs_of(shape); u++, to = opaque(element(to, run->pitch, type))) {
        if (!whole && u >= run->count) break;
        UNROLLED (int v = 0; v < shape.vectors; v++)
            if (stream) stream_vector(element(to, v * VL, type), (vi)sums[u][v]);
            else store_lanes(element(to, v * VL, type), (vi)sums[u][v], type, lanes);
    }
}

/* If `whole`, every column and output is there. It takes the channels that are `full` vectors, or else the rest. */
INLINE void convolve_run(struct shape shape, bool whole, bool full, const struct task *task, const struct outputs run) {
    const struct convolution_plan *plan = task->plan;
    const int64_t filled = task->channels & -VL, channels = full ? filled : task->channels;
    if (!full) shape.vectors = 1;
    const int type = shape.type, stride = shape.stride, vectors = shape.vectors, outputs = outputs_of(shape);
    const int group_size = shape.lanes == ALONE ? 1 : plan->group_size, inputs = shape.lanes == ALONE ? 1 : INPUTS;
    const int added = type == BF16 ? BF16 : F32;
    const int64_t panel_size = plan->panel_words * PANEL;
    const float *panels = (const float *)task->weights + task->panel * panel_size, scale = task->finish.scale;
    const int32_t *bias = task->bias ? task->bias + task->channel : NULL;
    const bool clamps = task->finish.out && (task->finish.low > -INFINITY || task->finish.high < INFINITY);
    const bool integers = plan->integers,
               fetches = plan->prefetch && run.end - run.rows >= stride * group_size / inputs;
    for (uint64_t c = full ? 0 : filled; c < (uint64_t)channels; c += vectors * VL) {
        const int lanes = full ? VL : (int)min(VL, channels - c), bytes = 4 * lanes;
        const float *panel = panels + c / PANEL * panel_size + c % PANEL;
        for (int line = 0; fetches && line < outputs * vectors * VL;
             line += LINE) { /* the next run's, in the order of memory */
            if (!task->finish.stream)
                prefetch(element(run.to, outputs * (run.pitch + c) + line, result_type(shape, task)), 0);
            UNROLLED (int i = 0; i < stride * stride; i++) {
                const int64_t at = run.end[-1 - i / stride * group_size / inputs].patch +
                                   stride * (outputs * (run.step + c) + line) + i % stride * LINE;
                prefetch(element(run.patch, at, type), 0);
            }
        }
        vi first[2];
        vf sums[SUMS][2];
        UNROLLED (int v = 0; v < vectors; v++) first[v] = bias ? load_bytes(bias + c + v * VL, bytes) : (vi){0};
        EACH (u, v) sums[u][v] = integers ? (vf){0} : (vf)first[v];
        for (const struct tap_row *row = run.rows; row < run.end; row++)
            add_row(shape, whole, lanes, plan, &run, row, panel, c, sums);
        if (integers)
            EACH (u, v) sums[u][v] = (vf)((vu) __builtin_convertvector(sums[u][v], vi) + (vu)first[v]);
        if (run.residual)
            EACH (u, v)
                if (whole || u < run.count)
                    sums[u][v] +=
                        scale * (vf)load_lanes(element(run.residual, u * run.pitch + c + v * VL, added), added, lanes);
        if (clamps)
            EACH (u, v) sums[u][v] = vf_clamp(sums[u][v], vf_splat(task->finish.low), vf_splat(task->finish.high));
        if (result_type(shape, task) == BF16) store_run(shape, BF16, whole, false, lanes, &run, c, sums);
        else if (type == F32 && full && task->finish.stream) store_run(shape, F32, whole, true, lanes, &run, c, sums);
        else store_run(shape, F32, whole, false, lanes, &run, c, sums);
    }
}

/* Whether a position in the patch, counted from the tile's first, holds anything. */
INLINE bool is_inside(const struct task *task, int axis, int64_t at) {
    const struct patch_axis *a = &task->plan->patch.axes[axis];
    return !task->plan->patch.in_place ||
           (uint64_t)(task->tile.first[axis] * a->stride + a->starts[0] + at) < (uint64_t)a->source;
}

/* Likewise, a bit for each of some columns. */
INLINE unsigned inside_columns(const struct task *task, int64_t at, int count) {
    const struct patch_axis *w = &task->plan->patch.axes[W];
    const int64_t first = task->tile.first[W] * w->stride + w->starts[0] + at;
    if (!task->plan->patch.in_place) return (1u << count) - 1;
    return (1u << min(max(w->source - first, 0), count)) - (1u << min(max(-first, 0), count));
}

/* `count` outputs of one row, from position `at` on. */
INLINE void convolve_row(struct shape shape, const struct task *task, struct outputs run, const int64_t at[AXES],
                         int64_t count) {
    const struct finish *finish = &task->finish;
    const int type = shape.type, width = shape.width, stride = shape.stride, outputs = outputs_of(shape);
    const int result = result_type(shape, task);
    const struct patch_axis *w = &task->plan->patch.axes[W];
    const int64_t first = finish->out ? target_offset(task, at) + task->channel : sums_offset(task, at);
    run.step = w->pitch, run.pitch = finish->out ? task->plan->target.block : task->pitch;
    for (int64_t x = 0; x < count; x += outputs, run.patch = element(run.patch, outputs * stride * run.step, type)) {
        run.to = element(finish->out ? finish->out : task->sums, first + x * run.pitch, result);
        run.residual = finish->residual ? element(finish->residual, first + x * run.pitch, result) : NULL;
        run.count = (int)min(outputs, count - x);
        const int columns = (run.count - 1) * stride + width;
        run.inside = inside_columns(task, x * stride, columns);
        if (run.count == outputs && run.inside == (1u << columns) - 1) convolve_run(shape, true, true, task, run);
        else convolve_run(shape, false, true, task, run);
        if (task->channels % VL) convolve_run(shape, false, false, task, run);
    }
}

INLINE void slide(struct shape shape, const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *axes = plan->patch.axes;
    const int group_size = shape.lanes == ALONE ? 1 : plan->group_size, inputs = shape.lanes == ALONE ? 1 : INPUTS;
    int64_t at[AXES] = {0};
    do {
        struct tap_row *rows = task->scratch, *end = rows;
        for (int64_t i = 0, tap = 0; i < axes[D].kernel; i++)
            for (int64_t k = 0; k < axes[H].kernel; k++, tap += shape.width * group_size) {
                const int64_t z = at[D] * axes[D].stride + i, y = at[H] * axes[H].stride + k;
                if (!is_inside(task, D, z) || !is_inside(task, H, y)) continue;
                const int64_t word = plan->flip ? plan->panel_words - group_size - tap : tap;
                for (int input = 0; input < group_size; input += inputs)
                    *end++ = (struct tap_row){z * axes[D].pitch + y * axes[H].pitch, (word + input) * PANEL, input};
            }
        const void *patch = element(task->patch, at[N] * axes[N].pitch, shape.type);
        convolve_row(
            shape, task,
            (struct outputs){
                .rows = rows, .end = end, .patch = patch, .tap_step = (plan->flip ? -PANEL : PANEL) * group_size},
            at, task->tile.count[W]);
    } while (next_position(at, task->tile.count, W));
}

INLINE void slide_by_stride(int type, int width, int vectors, int lanes, const struct task *task) {
    if (task->plan->patch.axes[W].stride > 1) slide((struct shape){type, width, 2, vectors, lanes}, task);
    else slide((struct shape){type, width, 1, vectors, lanes}, task);
}

/* A function each: the compiler's time grows faster than a function's length. */
#define WINDOW_FUNCTION(name, width, vectors, lanes) \
    static __attribute__((noinline)) void name(const struct task *task) { \
        const struct patch *patch = &task->plan->patch; \
        const int type = lanes == ALONE && patch->in_place ? patch->image.type : F32; \
        if (type == U8) slide_by_stride(U8, width, vectors, lanes, task); \
        else if (VL > 4 && type == BF16) slide_by_stride(BF16, width, vectors, lanes, task); \
        else slide_by_stride(F32, width, vectors, lanes, task); \
    }
WINDOW_FUNCTION(slide_groups, 3, 1, GROUPS)
WINDOW_FUNCTION(slide_twos, 3, 2, ALONE)
WINDOW_FUNCTION(slide_three, 3, 1, ALONE)
WINDOW_FUNCTION(slide_five, 5, 1, ALONE)
WINDOW_FUNCTION(slide_seven, 7, 1, ALONE)

void convolve_depthwise(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *w = &plan->patch.axes[W];
    /* Where a run's columns share few cache sets, use up each line while it is there. AVX-512 has room to spare. */
    const bool takes_two = task->channels / VL % 2 == 0 && (VL == 16 || (VL == 8 && w->pitch % 256 == 0));
    if (plan->group_size > 1) slide_groups(task);
    else if (w->kernel == 3) takes_two ? slide_twos(task) : slide_three(task);
    else w->kernel == 5 ? slide_five(task) : slide_seven(task);
}
