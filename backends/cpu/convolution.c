/* Convolution, its data gradient, deconvolution and inner product: stage a patch, sum, and run the post-ops. */
#include "convolution.h"

#include "simd/interleave.h"
#include "spare.h"

enum { PIECE = 4096 }; /* lanes that the post-ops take at a time */

/* What a thread's last task left in the scratch of one stage. */
struct staged {
    int64_t tile, first, end; /* 1 + the tile whose patch is there, and its channels */
    int64_t count[AXES], pitch;
};

enum { STAGES = 2 * sizeof(struct staged) }; /* whole cache lines */

struct scratch {
    int32_t *patch, *sums, *operand;
    void *algorithm;
};

struct job {
    const struct convolution_plan *plan;
    const uintptr_t *args;
    const void *weights;
    int64_t first, end; /* panels */
    int64_t bands;      /* tiles that are done before the next panels */
};

struct algorithm {
    size_t (*scratch_bytes)(const struct convolution_plan *plan);
    void (*sum)(const struct task *task);
};

INLINE struct algorithm algorithm_of(const struct convolution_plan *plan) {
    if (plan->winograd) return (struct algorithm){winograd_bytes, convolve_winograd};
    if (plan->patch.dot != DEPTHWISE && plan->sliding) return (struct algorithm){runs_bytes, convolve_runs};
    if (plan->patch.dot != DEPTHWISE) return (struct algorithm){direct_bytes, convolve_direct};
    if (!plan->sliding) return (struct algorithm){taps_bytes, convolve_taps};
    if (plan->in_words) return (struct algorithm){words_bytes, convolve_words};
    if (plan->by_pixels) return (struct algorithm){pixels_bytes, convolve_pixels};
    if (!plan->by_planes) return (struct algorithm){depthwise_bytes, convolve_depthwise};
    if (plan->patch.axes[H].dilation > 1 || plan->patch.axes[W].dilation > 1)
        return (struct algorithm){dilated_bytes, convolve_dilated};
    return (struct algorithm){planes_bytes, convolve_planes};
}

static int64_t sums_pitch(const struct convolution_plan *plan) {
    return round_up(plan->tile_panels * min(PANEL, plan->outputs), VL);
}

static struct scratch carve(const struct convolution_plan *plan, struct arena *arena) {
    struct scratch scratch;
    scratch.patch = take(arena, patch_bytes(&plan->patch));
    scratch.sums = take(arena, 4 * tile_size(&plan->patch) * sums_pitch(plan));
    scratch.operand = take(arena, 4 * max(PIECE, sums_pitch(plan)));
    scratch.algorithm = take(arena, algorithm_of(plan).scratch_bytes(plan));
    return scratch;
}

static void finish_in_kernel(struct finish *finish, const struct convolution_plan *plan, const uintptr_t *args) {
    *finish = (struct finish){.out = (int32_t *)args[1], .low = -INFINITY, .high = INFINITY};
    if (plan->requantises) return;
    for (const struct step *step = plan->chain.steps; step < plan->chain.steps + plan->chain.count; step++) {
        if (step->kind == ADD)
            finish->residual = (const float *)args[step->operand], finish->scale = step->parameters[1].value;
        else finish->low = step->parameters[0].value, finish->high = step->parameters[1].value;
    }
    /* A target that is the residual has just been read into the cache. */
    finish->stream = plan->target.stream && args[1] % (4 * VL) == 0 && (const void *)finish->residual != finish->out;
}

/* From the count of differing bits to the sum of products, over the taps that count. */
static void count_agreement(const struct task *task) {
    const struct patch *patch = &task->plan->patch;
    const bool skips_padding = patch->fill < 0;
    int64_t at[AXES] = {0};
    do {
        int64_t taps = 1;
        for (int axis = D; axis < AXES; axis++) {
            const struct patch_axis *a = &patch->axes[axis];
            const int64_t first = (task->tile.first[axis] + at[axis]) * a->stride - a->before;
            int64_t inside = 0;
            for (int64_t k = 0; k < a->kernel; k++)
                inside += !skips_padding || (uint64_t)(first + k * a->dilation) < (uint64_t)a->source;
            taps *= inside;
        }
        int32_t *sums = task->sums + sums_offset(task, at);
        for (int64_t i = 0; i < task->channels; i += VL)
            vf_store(sums + i, to_float((vi)((uint32_t)(taps * patch->inputs) - 2 * (vu)vi_load(sums + i))));
    } while (next_position(at, task->tile.count, AXES));
}

/* Add each pair of adjacent channels into one. */
static void fold_channels(struct task *task) {
    for (int32_t *sums = task->sums, *end = sums + box_size(&task->tile) * task->pitch; sums < end; sums += task->pitch)
        for (int64_t i = 0; i < task->channels; i += 2 * VL) {
            const vf low = vf_load(sums + i), high = i + VL < task->channels ? vf_load(sums + i + VL) : low;
            vf_store(sums + i / 2, add_adjacent(low, high));
        }
    task->channel /= 2, task->channels /= 2;
}

/* Run the post-ops over the sums and, given a target, store them. */
static void finish_tile(const struct task *task, const uintptr_t *args, int32_t *operand, void *target) {
    const struct convolution_plan *plan = task->plan;
    const int64_t *count = task->tile.count, most = max(1, PIECE / task->pitch);
    int outer = W; /* the axes from here on are one run of pixels */
    int64_t run = count[W], at[AXES] = {0};
    while (outer > D && count[outer] == plan->patch.axes[outer].target) run *= count[--outer];
    do {
        for (int64_t i = 0; i < run; i += most) {
            int32_t *lanes = task->sums + sums_offset(task, at) + i * task->pitch;
            const struct piece piece = {task->tile.first[N] + at[N],
                                        target_pixel(&plan->patch, &task->tile, at) + i,
                                        min(most, run - i),
                                        task->channel,
                                        task->channels,
                                        task->pitch};
            const struct chain *chain = plan->requantises ? &task->requantiser.leading : &plan->chain;
            if (chain->count)
                run_chain(chain, &(struct chain_run){args, piece, false, lanes, lanes, lanes, operand, false});
            if (plan->requantises) requantise(&task->requantiser, &piece, lanes);
            else if (target) write_pixels(target, &plan->target, &piece, lanes, plan->floats);
        }
    } while (next_position(at, count, outer));
}

/* The targets of the producer that a tile reads. */
static struct box produced_box(const struct patch *patch, const struct box *tile) {
    struct box box;
    for (int axis = N; axis < AXES; axis++) {
        const struct patch_axis *a = &patch->axes[axis];
        const int64_t last = (tile->first[axis] + tile->count[axis] - 1) * a->stride - a->before + a->kernel - 1;
        box.first[axis] = max(0, tile->first[axis] * a->stride - a->before);
        box.count[axis] = min(last + 1, a->source) - box.first[axis];
    }
    return box;
}

/* Given the task's plan, tile, first panel and weights. */
static void convolve(struct task *task, const uintptr_t *args, struct staged *staged, struct arena *arena,
                     int64_t number, void *target) {
    const struct convolution_plan *plan = task->plan;
    const struct scratch scratch = carve(plan, arena);
    const struct patch *patch = &plan->patch;
    task->channel = panel_channel(plan, task->panel);
    task->panels = min(plan->tile_panels, plan->groups * panels_per_group(plan) - task->panel);
    task->channels = panel_channel(plan, task->panel + task->panels) - task->channel;
    task->args = args;
    task->bias = plan->bias ? (const int32_t *)args[plan->bias] : NULL;
    task->sums = scratch.sums, task->pitch = round_up(task->channels, VL), task->scratch = scratch.algorithm;
    if (plan->requantises)
        task->requantiser =
            requantiser(&plan->chain, &plan->target, args, task->channel, task->channel + task->channels);
    if (plan->in_kernel) finish_in_kernel(&task->finish, plan, args);

    const bool depthwise = patch->dot == DEPTHWISE;
    const int64_t last = task->channel + task->channels;
    const int64_t first = depthwise ? task->channel : task->channel / plan->outputs * patch->inputs;
    const int64_t end = depthwise ? last : ceil_div(last, plan->outputs) * patch->inputs;
    task->new_patch = staged->tile != number + 1 || staged->first != first || staged->end != end;
    task->new_shape = staged->pitch != task->pitch;
    UNROLLED (int axis = N; axis < AXES; axis++)
        task->new_shape |= staged->count[axis] != task->tile.count[axis], staged->count[axis] = task->tile.count[axis];
    staged->tile = number + 1, staged->first = first, staged->end = end, staged->pitch = task->pitch;
    task->patch = scratch.patch;
    const bool finds_its_source = (plan->by_planes && plan->sliding) || plan->in_words;
    if (!finds_its_source && (task->new_patch || patch->in_place)) {
        struct source source = whole_source(patch, args[0]);
        if (plan->producer) {
            struct task made = {.plan = plan->producer, .tile = produced_box(patch, &task->tile), .panel = task->panel};
            made.weights = (const void *)args[made.plan->weights];
            convolve(&made, args, staged + 1, arena, number, NULL);
            const int64_t pixels = box_size(&made.tile) / made.tile.count[N];
            source = (struct source){made.sums, {F32, made.pitch, made.pitch, pixels, false}, made.tile, made.channel};
        }
        task->patch = stage_patch(patch, &source, &task->tile, first, end - first, scratch.patch);
    }

    algorithm_of(plan).sum(task);
    if (patch->dot == NIBBLES) count_agreement(task);
    for (int folds = plan->folds; folds > 1; folds /= 2) fold_channels(task);
    if (!plan->in_kernel) finish_tile(task, args, scratch.operand, target);
}

static int64_t panel_tiles(const struct job *job) { return ceil_div(job->end - job->first, job->plan->tile_panels); }

/* The panels vary fastest, so that a thread's next task usually finds its patch staged. But planes go in the order of
 * memory: where two threads write one plane, each prefetches lines of the other's. */
static int64_t bands_of(const struct convolution_plan *plan) {
    const struct patch_axis *h = &plan->patch.axes[H];
    return plan->by_planes && h->tile < h->target ? ceil_div(h->target, h->tile) : 1;
}

static void run_task(const void *context, void *memory, int64_t number) {
    const struct job *job = context;
    const struct convolution_plan *plan = job->plan;
    const int64_t band = job->bands > 1 ? next_digit(&number, job->bands) : 0; /* spares the division */
    const int64_t panel = job->first + next_digit(&number, panel_tiles(job)) * plan->tile_panels;
    number = number * job->bands + band;
    struct task task = {.plan = plan, .tile = tile_box(&plan->patch, number), .panel = panel, .weights = job->weights};
    convolve(&task, job->args, memory, &(struct arena){memory, STAGES}, number, (void *)job->args[1]);
}

static int run_job(const struct job *job, int threads) {
    struct arena needed = {NULL, STAGES};
    for (const struct convolution_plan *stage = job->plan; stage; stage = stage->producer) carve(stage, &needed);
    return parallel(
        threads, (struct work){run_task, job, tile_count(&job->plan->patch) * panel_tiles(job), needed.used, STAGES});
}

/* Transformed weights are several times as large, so only as many exist at once as the last cache holds. */
static int run_passes(struct job job, int threads) {
    const struct winograd_weights_plan *winograd = job.plan->winograd;
    const int64_t pass = job.plan->pass_panels, panels = job.end;
    const int64_t words = winograd->slots * job.plan->patch.words * job.plan->width;
    void *transformed = borrow(SHARED, 4 * pass * words, 1);
    const void *weights = job.weights;
    int failed = !transformed;
    for (; job.first < panels && !failed; job.first += pass) {
        job.end = min(job.first + pass, panels), job.weights = element(transformed, -job.first * words, S32);
        failed =
            transform_weights(winograd, weights, transformed, job.first, job.end, threads) || run_job(&job, threads);
    }
    give_back(SHARED, transformed);
    return failed;
}

KERNEL(convolution) {
    const int64_t panels = plan->groups * panels_per_group(plan);
    const struct job job = {plan, args, (const void *)args[plan->weights], 0, panels, bands_of(plan)};
    return plan->pass_panels ? run_passes(job, threads) : run_job(&job, threads);
}
