/* What convolution.c, which cuts the work into tiles and finishes them, asks of its algorithms. */
#pragma once
#include "patch.h"
#include "product.h"
#include "requantise.h"

#define direct_bytes PER_ISA(direct_bytes)
#define convolve_direct PER_ISA(convolve_direct)
#define runs_bytes PER_ISA(runs_bytes)
#define convolve_runs PER_ISA(convolve_runs)
#define depthwise_bytes PER_ISA(depthwise_bytes)
#define convolve_depthwise PER_ISA(convolve_depthwise)
#define planes_bytes PER_ISA(planes_bytes)
#define convolve_planes PER_ISA(convolve_planes)
#define pixels_bytes PER_ISA(pixels_bytes)
#define convolve_pixels PER_ISA(convolve_pixels)
#define dilated_bytes PER_ISA(dilated_bytes)
#define convolve_dilated PER_ISA(convolve_dilated)
#define taps_bytes PER_ISA(taps_bytes)
#define convolve_taps PER_ISA(convolve_taps)
#define words_bytes PER_ISA(words_bytes)
#define convolve_words PER_ISA(convolve_words)
#define winograd_bytes PER_ISA(winograd_bytes)
#define convolve_winograd PER_ISA(convolve_winograd)
#define multiply_to_bytes PER_ISA(multiply_to_bytes)
#define pack_segment PER_ISA(pack_segment)
#define multiply_unpacked PER_ISA(multiply_unpacked)
#define transform_weights PER_ISA(transform_weights)

/* out = clamp(sum + scale * residual) */
struct finish {
    int32_t *out;
    const float *residual;
    float scale, low, high;
    bool stream; /* past the cache; `out` is then f32 in whole, aligned vectors */
};

/* Some panels of one tile. Their sums, with the bias, go to `sums`; or, if `finish` has an `out`, are finished there.
 */
struct task {
    const struct convolution_plan *plan;
    struct box tile;
    int64_t panel, panels, channel, channels; /* the same outputs, counted both ways */
    const int32_t *patch;
    bool new_patch; /* since this thread's last task; if not, what the algorithm made of it is still in its scratch */
    bool new_shape; /* likewise, for the tile's counts and `pitch` */
    const uintptr_t *args;
    const void *weights;
    const int32_t *bias;
    int32_t *sums; /* the tile's positions in order, `pitch` apart */
    int64_t pitch;
    struct finish finish;
    struct requantiser requantiser; /* if the plan requantises */
    void *scratch;
};

size_t direct_bytes(const struct convolution_plan *plan);
void convolve_direct(const struct task *task);
size_t runs_bytes(const struct convolution_plan *plan);
void convolve_runs(const struct task *task);
size_t depthwise_bytes(const struct convolution_plan *plan);
void convolve_depthwise(const struct task *task);
size_t planes_bytes(const struct convolution_plan *plan);
void convolve_planes(const struct task *task);
size_t pixels_bytes(const struct convolution_plan *plan);
void convolve_pixels(const struct task *task);
size_t dilated_bytes(const struct convolution_plan *plan);
void convolve_dilated(const struct task *task);
size_t taps_bytes(const struct convolution_plan *plan);
void convolve_taps(const struct task *task);
size_t words_bytes(const struct convolution_plan *plan);
void convolve_words(const struct task *task);
size_t winograd_bytes(const struct convolution_plan *plan);
void convolve_winograd(const struct task *task);
/* Only with VNNI, for all a panel's words. A row's `out` counts bytes from `target`. */
void multiply_to_bytes(const struct product *product, const struct requantiser *q, int64_t channel, char *target);
/* For plain weights. The second takes up to UNPACKED_ROWS rows of f32 whole, and leaves their sums. */
void pack_segment(const struct task *task, int32_t *to, int64_t panel, const struct segment *segment);
void multiply_unpacked(const struct task *task, const struct row_place *places, int64_t count);
/* Writes panels `first` to `end` at the start of `to`. */
int transform_weights(const struct winograd_weights_plan *plan, const void *from, void *to, int64_t first, int64_t end,
                      int threads);

INLINE int64_t panels_per_group(const struct convolution_plan *plan) { return ceil_div(plan->outputs, PANEL); }

INLINE int64_t panel_channel(const struct convolution_plan *plan, int64_t panel) {
    if (plan->groups == 1) return min(panel * PANEL, plan->outputs); /* spares the division */
    return panel / panels_per_group(plan) * plan->outputs + panel % panels_per_group(plan) * PANEL;
}

/* No planner cuts one block of rows to suit the threads. */
INLINE bool is_uncut(const struct task *task, int64_t rows) {
    return rows <= BLOCK_ROWS && tile_count(&task->plan->patch) == 1;
}

INLINE int64_t sums_offset(const struct task *task, const int64_t at[AXES]) {
    const int64_t *count = task->tile.count;
    return (((at[N] * count[D] + at[D]) * count[H] + at[H]) * count[W] + at[W]) * task->pitch;
}

INLINE int64_t target_offset(const struct task *task, const int64_t at[AXES]) {
    const struct image *target = &task->plan->target;
    return ((task->tile.first[N] + at[N]) * target->pixels + target_pixel(&task->plan->patch, &task->tile, at)) *
           target->block;
}

INLINE int64_t first_cycle(const struct task *task, int axis) {
    const int64_t period = task->plan->patch.axes[axis].period;
    return period == 1 ? task->tile.first[axis] : task->tile.first[axis] / period;
}

/* How many of a phase's targets a tile holds on each axis; false if none. */
INLINE bool phase_counts(const struct task *task, const struct phase *phase, int64_t count[AXES]) {
    for (int axis = N; axis < AXES; axis++) {
        const int64_t left = task->tile.count[axis] - phase->first[axis], period = task->plan->patch.axes[axis].period;
        if (left <= 0) return false;
        count[axis] = period == 1 ? left : ceil_div(left, period);
    }
    return true;
}

/* One of those targets: sets its position in the tile, and returns its offset in the patch. */
INLINE int64_t locate_cycle(const struct patch_axis *axes, const struct phase *phase, const int64_t cycle[AXES],
                            int64_t at[AXES]) {
    int64_t offset = 0;
    for (int axis = N; axis < AXES; axis++)
        at[axis] = phase->first[axis] + cycle[axis] * axes[axis].period,
        offset += cycle[axis] * axes[axis].stride * axes[axis].pitch;
    return offset;
}
