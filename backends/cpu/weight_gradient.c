/* The gradient of a convolution's weights. The micro-kernel's rows are (tap, input), and it sums over positions.
 * Where the weights are too few to share out, the positions are split, in a way that the plan alone fixes. */
#include <stdlib.h>

#include "depthwise_gradient.h"
#include "product.h"

struct job {
    const struct weight_gradient_plan *plan;
    const uintptr_t *args;
    int32_t *partials; /* the sums of each split but the first */
    int64_t panels, panel_size, input_tiles, panel_tiles;
};

struct scratch {
    int32_t *patch, *gradient;
    struct row_place *rows;
    struct segment *segments;
};

static struct scratch carve(const struct weight_gradient_plan *plan, struct arena *arena) {
    struct scratch scratch;
    scratch.patch = take(arena, patch_bytes(&plan->patch));
    scratch.gradient = take(arena, 4 * tile_size(&plan->patch) * plan->width);
    scratch.rows = take(arena, plan->taps * plan->tile_inputs * sizeof *scratch.rows);
    scratch.segments = take(arena, tile_size(&plan->patch) / plan->patch.axes[W].tile * sizeof *scratch.segments);
    return scratch;
}

/* Read a tile's gradient as a panel, and list its rows as segments. */
static int64_t read_gradient(const struct job *job, const struct scratch *scratch, const struct box *tile,
                             int64_t channel, int64_t lanes) {
    const struct patch *patch = &job->plan->patch;
    const int64_t width = tile->count[W], together = width == patch->axes[W].target ? tile->count[H] : 1;
    int64_t at[AXES] = {0}, rows = 0;
    do {
        int64_t offset = 0;
        for (int axis = N; axis < W; axis++) offset += at[axis] * patch->axes[axis].stride * patch->axes[axis].pitch;
        scratch->segments[rows] = (struct segment){offset, 0, width};
        const struct piece piece = {
            tile->first[N] + at[N], target_pixel(patch, tile, at), together * width, channel, lanes, job->plan->width};
        if (at[H] % together == 0)
            read_pixels(scratch->gradient + rows * width * job->plan->width, &piece, &job->plan->gradient,
                        (void *)job->args[1]);
    } while (rows++, next_position(at, tile->count, W));
    return rows;
}

static void sum_split(const void *context, void *memory, int64_t task) {
    const struct job *job = context;
    const struct weight_gradient_plan *plan = job->plan;
    const struct patch *patch = &plan->patch;
    const struct scratch scratch = carve(plan, &(struct arena){memory, 0});
    const int64_t first_panel = next_digit(&task, job->panel_tiles) * plan->tile_panels,
                  end_panel = min(first_panel + plan->tile_panels, job->panels);
    const int64_t input = next_digit(&task, job->input_tiles) * plan->tile_inputs,
                  inputs = min(plan->tile_inputs, patch->inputs - input);
    const int64_t group = next_digit(&task, plan->groups), split = task, tiles = tile_count(patch);
    int32_t *sums =
        split ? job->partials + (split - 1) * plan->groups * job->panels * job->panel_size : (int32_t *)job->args[2];
    sums += group * job->panels * job->panel_size;

    struct product p = {.dot = patch->dot,
                        .rows = scratch.rows,
                        .segments = scratch.segments,
                        .b = scratch.gradient,
                        .width = plan->width,
                        .dense = true};
    p.step = patch->axes[W].stride * patch->axes[W].pitch;
    for (int64_t tap = 0; tap < plan->taps; tap++) {
        for (int64_t i = 0; i < inputs; i++)
            scratch.rows[p.row_count++] =
                (struct row_place){plan->tap_offsets[tap] + i, (tap * patch->inputs + input + i) * plan->width, 0};
        for (int64_t panel = first_panel; panel < end_panel; panel++)
            memset(sums + panel * job->panel_size + (tap * patch->inputs + input) * plan->width, 0,
                   4 * inputs * plan->width);
    }
    p.continues = true;
    const bool depthwise = p.dot == DEPTHWISE;
    const struct source source = whole_source(patch, job->args[0]);
    const int64_t channel = depthwise ? first_panel * plan->width : group * patch->inputs + input;
    const int64_t channels = depthwise ? min(end_panel * plan->width, plan->outputs) - channel : inputs;
    for (int64_t number = tiles * split / plan->splits; number < tiles * (split + 1) / plan->splits; number++) {
        const struct box tile = tile_box(patch, number);
        if (patch->in_place) {
            sum_depthwise(plan, &tile, source.data, (const float *)job->args[1], (float *)sums);
            continue;
        }
        const int32_t *words = stage_patch(patch, &source, &tile, channel, channels, scratch.patch);
        for (int64_t panel = first_panel; panel < end_panel; panel++) {
            p.lanes = (int)min(plan->width, plan->outputs - panel * plan->width);
            p.segment_count = read_gradient(job, &scratch, &tile, group * plan->outputs + panel * plan->width, p.lanes);
            p.a = words + depthwise * (panel - first_panel) * plan->width, p.partial = sums + panel * job->panel_size;
            multiply(&p);
        }
    }
}

static void add_splits(const void *context, void *scratch, int64_t panel) {
    const struct job *job = context;
    (void)scratch;
    int32_t *sums = (int32_t *)job->args[2] + panel * job->panel_size;
    for (int64_t split = 1; split < job->plan->splits; split++) {
        const int32_t *more = job->partials + ((split - 1) * job->plan->groups * job->panels + panel) * job->panel_size;
        for (int64_t i = 0; i < job->panel_size; i += VL) vf_store(sums + i, vf_load(sums + i) + vf_load(more + i));
    }
}

KERNEL(weight_gradient) {
    struct job job = {.plan = plan,
                      .args = args,
                      .panels = ceil_div(plan->outputs, plan->width),
                      .panel_size = plan->taps * plan->patch.inputs * plan->width};
    job.input_tiles = ceil_div(plan->patch.inputs, plan->tile_inputs),
    job.panel_tiles = ceil_div(job.panels, plan->tile_panels);
    struct arena needed = {0};
    carve(plan, &needed);
    job.partials = malloc(4 * (plan->splits - 1) * plan->groups * job.panels * job.panel_size + 1);
    const int64_t tasks = job.panel_tiles * job.input_tiles * plan->groups * plan->splits;
    const int failed =
        !job.partials || parallel(threads, (struct work){sum_split, &job, tasks, needed.used, needed.used}) ||
        (plan->splits > 1 && parallel(threads, (struct work){add_splits, &job, plan->groups * job.panels, 0, 0}));
    free(job.partials);
    return failed;
}
