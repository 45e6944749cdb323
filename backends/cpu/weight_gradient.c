/* The gradient of a convolution's weights. The micro-kernel's rows are (tap, input), and it sums over positions.
 * Where the weights are too few to share out, the positions are split, in a way that the plan alone fixes. */
#include "depthwise_gradient.h"
#include "product.h"
#include "spare.h"
#include "winograd_gradient.h"

struct job {
    const struct weight_gradient_plan *plan;
    const uintptr_t *args;
    int32_t *partials; /* the sums of each split but the first */
    double *biases;    /* if the bias gradient is wanted, those of each split, in whole panels */
    int64_t panels, panel_size, input_tiles, panel_tiles;
    int64_t tile_groups; /* small ones share a task, since they share cache lines */
};

struct scratch {
    int32_t *patch, *gradient;
    struct row_place *rows;
    struct segment *segments;
    size_t zeroed; /* bytes, which the above take */
    struct points points;
};

static struct scratch carve(const struct weight_gradient_plan *plan, struct arena *arena) {
    struct scratch scratch;
    scratch.patch = take(arena, patch_bytes(&plan->patch));
    scratch.gradient = take(arena, 4 * tile_size(&plan->patch) * plan->width);
    scratch.rows = take(arena, plan->taps * plan->tile_inputs * sizeof *scratch.rows);
    scratch.segments = take(arena, tile_size(&plan->patch) / plan->patch.axes[W].tile * sizeof *scratch.segments);
    scratch.zeroed = arena->used;
    if (plan->winograd) scratch.points = carve_points(plan, arena);
    return scratch;
}

/* Read a tile's gradient as a panel, and list its rows as segments. */
static int64_t read_gradient(const struct job *job, const struct scratch *scratch, int32_t *to, const struct box *tile,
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
            read_pixels(to + rows * width * job->plan->width, &piece, &job->plan->gradient, (void *)job->args[1]);
    } while (rows++, next_position(at, tile->count, W));
    return rows;
}

/* What a task sums, in each of its groups. */
struct share {
    int64_t first_panel, end_panel, input, inputs;
    int32_t *sums;  /* of all the groups */
    double *biases; /* likewise, in the tasks that sum them */
};

/* A tile's gradient is in the cache already. Tiles add up in f64. */
INLINE void add_to_bias(int type, double *bias, const void *gradient, int64_t positions, int64_t pitch, int64_t lanes) {
    for (int64_t lane = 0; lane < lanes; lane += VL) {
        const int back = (int)max(lane + VL - lanes, 0); /* a last vector stays within the pixel */
        const void *from = element(gradient, lane - back, type);
        vf sums[4] = {0};
        int64_t i = 0;
        for (; i + 4 <= positions; i += 4)
            UNROLLED (int u = 0; u < 4; u++) sums[u] += (vf)load_lanes(element(from, (i + u) * pitch, type), type, VL);
        for (; i < positions; i++) sums[0] += (vf)load_lanes(element(from, i * pitch, type), type, VL);
        const vi sum = vi_permute((vi)(sums[0] + sums[1] + (sums[2] + sums[3])), (lane_numbers() + back) & (VL - 1));
        UNROLLED (int half = 0; half < 2; half++) ((vd *)(bias + lane))[half] += widen_half(sum, half, true);
    }
}

/* Each f32, which holds a bf16, makes a pair with the one so far on. */
static void join_pairs(int32_t *words, int64_t count, int64_t apart) {
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i += VL)
        vi_store(words + i, vi_load(words + i) | (vi)((vu)vi_load(words + i + apart) >> 16));
}

/* If it `halves` an axis, each position in the first half shares its words with one in the second. */
static void sum_box(const struct job *job, const struct scratch *scratch, const struct share *share, int64_t group,
                    const struct box *box, int halves, bool continues) {
    const struct weight_gradient_plan *plan = job->plan;
    const struct patch *patch = &plan->patch;
    const bool in_pairs = halves < AXES;
    struct product p = {.dot = in_pairs ? BF16_PAIRS : FLOATS,
                        .rows = scratch->rows,
                        .row_count = plan->taps * share->inputs,
                        .segments = scratch->segments,
                        .step = patch->axes[W].stride * patch->axes[W].pitch,
                        .b = scratch->gradient,
                        .width = plan->width,
                        .dense = true,
                        .continues = continues,
                        .is_uncut = true};
    const struct source source = whole_source(patch, job->args[0]);
    p.a = stage_patch(patch, &source, box, group * patch->inputs + share->input, share->inputs, scratch->patch);
    struct box first = *box, second = *box;
    if (in_pairs) {
        const struct patch_axis *axis = &patch->axes[halves];
        const int64_t half = box->count[halves] / 2, apart = half * axis->stride * axis->pitch;
        first.count[halves] = second.count[halves] = half, second.first[halves] += half;
        join_pairs(scratch->patch, box->count[N] * patch->axes[N].pitch - apart, apart);
    }
    const int64_t words = box_size(&first) * plan->width;
    for (int64_t panel = share->first_panel; panel < share->end_panel; panel++) {
        const int64_t channel = group * plan->outputs + panel * plan->width;
        p.lanes = (int)min(plan->width, plan->outputs - panel * plan->width);
        p.segment_count = read_gradient(job, scratch, scratch->gradient, &first, channel, p.lanes);
        if (in_pairs) read_gradient(job, scratch, scratch->gradient + words, &second, channel, p.lanes);
        if (share->biases)
            add_to_bias(F32, share->biases + (group * job->panels + panel) * plan->width, scratch->gradient,
                        box_size(box), plan->width, plan->width);
        if (in_pairs) join_pairs(scratch->gradient, words, words);
        p.partial = share->sums + (group * job->panels + panel) * job->panel_size;
        multiply(&p);
    }
}

/* Pairs take the outermost axis of even length, or else all but the end of the longest. */
static void sum_tile(const struct job *job, const struct scratch *scratch, const struct share *share, int64_t group,
                     struct box tile, bool continues) {
    int axis = N;
    for (int next = D; next < AXES && tile.count[axis] % 2; next++)
        if (tile.count[next] % 2 == 0 || tile.count[next] > tile.count[axis]) axis = next;
    if (VL < 16 || !job->plan->in_pairs || tile.count[axis] == 1)
        return sum_box(job, scratch, share, group, &tile, AXES, continues);
    struct box end = tile;
    end.count[axis] %= 2, tile.count[axis] -= end.count[axis], end.first[axis] += tile.count[axis];
    sum_box(job, scratch, share, group, &tile, axis, continues);
    if (end.count[axis]) sum_box(job, scratch, share, group, &end, AXES, true);
}

/* Here the plan's `outputs` are the source's channels, and the patch's `inputs` the outputs of each group. */
static void sum_tile_in_lanes(const struct job *job, const struct scratch *scratch, const struct share *share,
                              const struct box *tile) {
    const struct weight_gradient_plan *plan = job->plan;
    const struct patch *patch = &plan->patch;
    const struct source source = whole_source(patch, job->args[0]);
    const int64_t first = share->first_panel * PANEL, end = min(share->end_panel * PANEL, plan->outputs);
    struct lanewise part = {stage_patch(patch, &source, tile, first, end - first, scratch->patch),
                            scratch->gradient,
                            PANEL,
                            end - first,
                            (float *)share->sums + share->first_panel * job->panel_size,
                            patch->in_place ? patch->image.type : F32};
    if (patch->in_place) {
        const int64_t pixel = target_pixel(patch, tile, (int64_t[AXES]){0});
        part.gradient =
            element((void *)job->args[1], image_offset(&plan->gradient, tile->first[N], first, pixel), part.type);
        part.pitch = plan->gradient.block, sum_depthwise(plan, tile, &part, scratch->segments);
        if (share->biases)
            FOR_TYPE(part.type, FLOAT_CASES, add_to_bias, share->biases + first, part.gradient, box_size(tile),
                     part.pitch, part.channels)
        return;
    }
    for (int64_t c = first; c < end;
         c += PANEL, part.source = element(part.source, PANEL, F32), part.sums += job->panel_size) {
        part.channels = min(PANEL, end - c);
        read_gradient(job, scratch, scratch->gradient, tile, c / plan->group_size * patch->inputs,
                      part.channels / plan->group_size * patch->inputs);
        sum_depthwise(plan, tile, &part, scratch->segments);
        if (share->biases)
            add_to_bias(F32, share->biases + c, part.gradient, box_size(tile), PANEL, round_up(part.channels, VL));
    }
}

static void sum_by_winograd(const struct job *job, const struct scratch *scratch, const struct share *share,
                            int64_t first, int64_t end) {
    const struct weight_gradient_plan *plan = job->plan;
    const struct source source = whole_source(&plan->patch, job->args[0]);
    for (int64_t number = first; number < end; number++) {
        const struct box tile = tile_box(&plan->patch, number);
        const int32_t *patch = stage_patch(&plan->patch, &source, &tile, share->input, share->inputs, scratch->patch);
        source_to_points(plan, &scratch->points, &tile, patch, share->inputs);
        for (int64_t panel = share->first_panel; panel < share->end_panel; panel++) {
            const int64_t channel = panel * plan->width;
            const struct point_sums sums = {panel - share->first_panel, share->inputs,
                                            min(plan->width, plan->outputs - channel)};
            read_gradient(job, scratch, scratch->gradient, &tile, channel, sums.lanes);
            if (share->biases)
                add_to_bias(F32, share->biases + channel, scratch->gradient, box_size(&tile), plan->width, plan->width);
            add_at_points(plan, &scratch->points, &tile, scratch->gradient, sums, number > first);
            if (number == end - 1)
                points_to_taps(plan, &scratch->points, sums,
                               share->sums + panel * job->panel_size + share->input * plan->width);
        }
    }
}

static void sum_split(const void *context, void *memory, int64_t task) {
    const struct job *job = context;
    const struct weight_gradient_plan *plan = job->plan;
    const struct patch *patch = &plan->patch;
    const struct scratch scratch = carve(plan, &(struct arena){memory, 0});
    struct share share;
    share.first_panel = next_digit(&task, job->panel_tiles) * plan->tile_panels;
    share.end_panel = min(share.first_panel + plan->tile_panels, job->panels);
    share.input = next_digit(&task, job->input_tiles) * plan->tile_inputs;
    share.inputs = min(plan->tile_inputs, patch->inputs - share.input);
    const int64_t first_group = next_digit(&task, ceil_div(plan->groups, job->tile_groups)) * job->tile_groups;
    const int64_t end_group = min(first_group + job->tile_groups, plan->groups), split = task,
                  tiles = tile_count(patch);
    share.sums =
        split ? job->partials + (split - 1) * plan->groups * job->panels * job->panel_size : (int32_t *)job->args[2];
    share.biases = job->biases && !share.input ? job->biases + split * plan->groups * job->panels * plan->width : NULL;
    const int64_t first = tiles * split / plan->splits, end = tiles * (split + 1) / plan->splits;
    /* The first product of a whole panel writes all of it. */
    const int64_t whole_panels = patch->dot == DEPTHWISE || first == end ? 0 : plan->outputs / plan->width;
    struct row_place *row = scratch.rows;
    for (int64_t tap = 0; tap < plan->taps; tap++) {
        const int64_t at = (tap * patch->inputs + share.input) * plan->width;
        for (int64_t i = 0; i < share.inputs; i++)
            *row++ = (struct row_place){plan->tap_offsets[tap] + i, at + i * plan->width, 0};
        for (int64_t group = first_group; group < end_group; group++)
            for (int64_t panel = max(share.first_panel, whole_panels); panel < share.end_panel; panel++)
                memset(share.sums + (group * job->panels + panel) * job->panel_size + at, 0,
                       4 * share.inputs * plan->width);
    }
    if (plan->winograd) return sum_by_winograd(job, &scratch, &share, first, end);
    for (int64_t number = first; number < end; number++) {
        const struct box tile = tile_box(patch, number);
        if (patch->dot == DEPTHWISE) sum_tile_in_lanes(job, &scratch, &share, &tile);
        else
            for (int64_t group = first_group; group < end_group; group++)
                sum_tile(job, &scratch, &share, group, tile, number > first);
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

static void write_bias(const struct job *job, float *to) {
    const struct weight_gradient_plan *plan = job->plan;
    const int64_t padded = job->panels * plan->width;
    for (int64_t group = 0; group < plan->groups; group++)
        for (int64_t output = 0; output < plan->outputs; output++) {
            double sum = 0;
            for (int64_t split = 0; split < plan->splits; split++)
                sum += job->biases[(split * plan->groups + group) * padded + output];
            *to++ = (float)sum;
        }
}

KERNEL(weight_gradient) {
    struct job job = {.plan = plan,
                      .args = args,
                      .panels = ceil_div(plan->outputs, plan->width),
                      .panel_size = plan->taps * plan->patch.inputs * plan->width};
    job.input_tiles = ceil_div(plan->patch.inputs, plan->tile_inputs),
    job.panel_tiles = ceil_div(job.panels, plan->tile_panels);
    job.tile_groups = max(plan->tile_panels / job.panels, 1);
    struct arena needed = {0};
    const size_t zeroed = carve(plan, &needed).zeroed;
    const int64_t partial_bytes = round_up(4 * (plan->splits - 1) * plan->groups * job.panels * job.panel_size, 64);
    const int64_t bias_bytes = args[3] ? 8 * plan->splits * plan->groups * job.panels * plan->width : 0;
    job.partials = borrow(SHARED, partial_bytes + bias_bytes, 1);
    if (job.partials && bias_bytes) job.biases = memset((char *)job.partials + partial_bytes, 0, bias_bytes);
    const int64_t tasks = job.panel_tiles * job.input_tiles * ceil_div(plan->groups, job.tile_groups) * plan->splits;
    const int failed =
        !job.partials || parallel(threads, (struct work){sum_split, &job, tasks, needed.used, zeroed}) ||
        (plan->splits > 1 && parallel(threads, (struct work){add_splits, &job, plan->groups * job.panels, 0, 0}));
    if (job.biases && !failed) write_bias(&job, (float *)args[3]);
    give_back(SHARED, job.partials);
    return failed;
}
