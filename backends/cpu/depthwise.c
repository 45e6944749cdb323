/* Depthwise convolution, a run of outputs at a time. With the usual widths and strides the window slides: outputs
 * share the columns that they load, and skip the padding, so a tensor can be read where it lies.
 * Integers are summed as f32, which is exact for the few taps that the planner allows. */
#include "convolution.h"
#include "simd/functions.h"

enum { RUN_OF = 8 }; /* outputs along the width */

/* A row of taps that slides, or else one tap. */
struct tap_row {
    int64_t patch, weights;
};

struct outputs {
    const struct tap_row *rows, *end;
    const void *patch;
    int32_t *to;
    const float *residual;
    int64_t step, pitch; /* between the source's columns, and between outputs */
    int count;
    unsigned inside; /* a bit for each column */
};

size_t depthwise_bytes(const struct convolution_plan *plan) { return plan->panel_words * sizeof(struct tap_row); }

#define EACH(u) UNROLLED (int u = 0; u < RUN_OF; u++)

INLINE void convolve_run(int type, int width, int stride, bool whole, bool full, const struct task *task,
                         const struct outputs run) {
    const int64_t tap_step = task->plan->flip ? -PANEL : PANEL, panel_size = task->plan->panel_words * PANEL,
                  channels = task->channels;
    const float *panels = (const float *)task->weights + task->panel * panel_size, scale = task->finish.scale;
    const vi offset = vi_splat(task->plan->patch.offset);
    const float zero_point = task->plan->weights_zero_point;
    const int32_t *bias = task->bias ? task->bias + task->channel : NULL;
    const bool clamps = task->finish.out && (task->finish.low > -INFINITY || task->finish.high < INFINITY),
               integers = task->plan->integers;
    const bool fetches = task->plan->prefetch && run.end - run.rows >= stride;
    for (uint64_t c = 0; c < (uint64_t)channels; c += VL) {
        const int bytes = full ? 4 * VL : 4 * (int)min(VL, channels - c);
        const vi first = bias ? load_bytes(bias + c, bytes) : (vi){0};
        const float *panel = panels + c / PANEL * panel_size + c % PANEL;
        for (int line = 0; fetches && line < RUN_OF * VL; line += LINE) { /* the next run's, in the order of memory */
            prefetch(run.to, 4 * (RUN_OF * (run.pitch + c) + line));
            UNROLLED (int i = 0; i < stride * stride; i++) {
                const int64_t at =
                    run.end[-1 - i / stride].patch + stride * (RUN_OF * (run.step + c) + line) + i % stride * LINE;
                prefetch(element(run.patch, at, type), 0);
            }
        }
        vf sums[RUN_OF];
        EACH (u) sums[u] = integers ? (vf){0} : (vf)first;
        for (const struct tap_row *row = run.rows; row < run.end; row++) {
            const char *from = element(run.patch, row->patch + c, type);
            vf weights[7];
            UNROLLED (int k = 0; k < width; k++) weights[k] = vf_load(panel + row->weights + k * tap_step) - zero_point;
            UNROLLED (int column = 0; column < (RUN_OF - 1) * stride + width;
                      column++, from = opaque(from + size_of(type) * run.step)) {
                if (!whole && !(run.inside >> column & 1)) continue;
                const vf x = type == F32 ? vf_load(from) : to_float(load_lanes(from, type, VL) + offset);
                UNROLLED (int k = 0; k < width; k++) {
                    const int u = (column - k) / stride;
                    if (column >= k && (column - k) % stride == 0 && u < RUN_OF)
                        sums[u] = add_times(sums[u], x, weights[k]);
                }
            }
        }
        if (integers)
            EACH (u) sums[u] = (vf)((vu) __builtin_convertvector(sums[u], vi) + (vu)first);
        if (run.residual)
            EACH (u)
                sums[u] +=
                    whole || u < run.count ? scale * (vf)load_bytes(run.residual + u * run.pitch + c, bytes) : (vf){0};
        if (clamps)
            EACH (u) sums[u] = vf_clamp(sums[u], vf_splat(task->finish.low), vf_splat(task->finish.high));
        const char *to = (const char *)(run.to + c);
        if (whole || (run.count == RUN_OF && bytes == 4 * VL))
            EACH (u) vf_store((void *)to, sums[u]), to = opaque(to + 4 * run.pitch);
        else
            EACH (u)
                if (u < run.count) store_bytes((void *)(to + 4 * u * run.pitch), (vi)sums[u], bytes);
    }
}

/* Whether a position in the patch, counted from the tile's first, holds anything. */
INLINE bool is_inside(const struct task *task, int axis, int64_t at) {
    const struct patch_axis *a = &task->plan->patch.axes[axis];
    return !task->plan->patch.in_place ||
           (uint64_t)(task->tile.first[axis] * a->stride + a->starts[0] + at) < (uint64_t)a->source;
}

/* `count` outputs of one row, from position `at` on. */
INLINE void convolve_row(int type, int width, int stride, const struct task *task, struct outputs run,
                         const int64_t at[AXES], int64_t count) {
    const struct product *finish = &task->finish;
    const struct patch_axis *w = &task->plan->patch.axes[W];
    const int64_t first = finish->out ? target_offset(task, at) + task->channel : sums_offset(task, at);
    run.step = w->pitch * w->stride / stride,
    run.pitch = w->period * (finish->out ? task->plan->target.block : task->pitch);
    for (int64_t x = 0; x < count; x += RUN_OF, run.patch = element(run.patch, RUN_OF * stride * run.step, type)) {
        run.to = (finish->out ? finish->out : task->sums) + first + x * run.pitch;
        run.residual = finish->residual ? finish->residual + first + x * run.pitch : NULL;
        run.count = (int)min(RUN_OF, count - x), run.inside = 0;
        const int columns = (run.count - 1) * stride + width;
        if (run.count == RUN_OF && task->channels % VL == 0 && is_inside(task, W, x * stride) &&
            is_inside(task, W, x * stride + columns - 1)) {
            convolve_run(type, width, stride, true, true, task, run);
            continue;
        }
        for (int column = 0; column < columns; column++)
            run.inside |= is_inside(task, W, x * stride + column) << column;
        if (task->channels % VL == 0) convolve_run(type, width, stride, false, true, task, run);
        else if (type == F32) convolve_run(type, width, stride, false, false, task, run);
    }
}

INLINE void slide(int type, int width, int stride, const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *axes = plan->patch.axes;
    int64_t at[AXES] = {0};
    do {
        struct tap_row *rows = task->scratch, *end = rows;
        for (int64_t i = 0, tap = 0; i < axes[D].kernel; i++)
            for (int64_t k = 0; k < axes[H].kernel; k++, tap += width) {
                const int64_t z = at[D] * axes[D].stride + i, y = at[H] * axes[H].stride + k;
                if (is_inside(task, D, z) && is_inside(task, H, y))
                    *end++ = (struct tap_row){z * axes[D].pitch + y * axes[H].pitch,
                                              (plan->flip ? plan->panel_words - 1 - tap : tap) * PANEL};
            }
        convolve_row(
            type, width, stride, task,
            (struct outputs){.rows = rows, .end = end, .patch = element(task->patch, at[N] * axes[N].pitch, type)}, at,
            task->tile.count[W]);
    } while (next_position(at, task->tile.count, W));
}

/* Any window, over a staged patch. Each segment is one tap. */
static void tap_by_tap(const struct task *task, const struct phase *phase) {
    const struct patch_axis *axes = task->plan->patch.axes;
    struct tap_row *rows = task->scratch;
    const int64_t taps = phase->chunks[phase->chunk_count];
    for (int64_t i = 0; i < taps; i++)
        rows[i] = (struct tap_row){phase->segments[i].patch, phase->segments[i].panel * PANEL};
    int64_t count[AXES], cycle[AXES] = {0}, at[AXES];
    if (!phase_counts(task, phase, count)) return;
    do {
        const int32_t *patch = task->patch + locate_cycle(axes, phase, cycle, at);
        convolve_row(F32, 1, 1, task, (struct outputs){.rows = rows, .end = rows + taps, .patch = patch}, at, count[W]);
    } while (next_position(cycle, count, W));
}

INLINE void slide_window(int type, const struct task *task) {
    const struct patch_axis *w = &task->plan->patch.axes[W];
    if (w->kernel == 3) w->stride == 1 ? slide(type, 3, 1, task) : slide(type, 3, 2, task);
    else if (w->kernel == 5) w->stride == 1 ? slide(type, 5, 1, task) : slide(type, 5, 2, task);
    else slide(type, 7, 1, task);
}

void convolve_depthwise(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    if (!plan->sliding)
        for (int64_t i = 0; i < plan->phase_count; i++) tap_by_tap(task, &plan->phases[i]);
    else if (plan->patch.in_place && plan->patch.image.type == U8) slide_window(U8, task);
    else slide_window(F32, task);
}
