/* The tail of an _s8s8 format: -128 times the sum of each output channel's weights. */
#include "simd/simd.h"

struct job {
    const struct weight_sums_plan *plan;
    const int8_t *weights;
    uint32_t *sums;
    int64_t summed, passes; /* the leading loops that stay on the same sums, and their steps */
};

static void add_weights(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct weight_sums_plan *plan = job->plan;
    int64_t src = 0, dst = 0;
    for (int64_t i = job->summed; i < plan->depth; i++) {
        const int64_t step = next_digit(&task, plan->loops[i].extent);
        src += step * plan->loops[i].src, dst += step * plan->loops[i].dst;
    }
    uint32_t *totals = memset(scratch, 0, 4 * round_up(plan->width, VL));
    for (int64_t pass = 0; pass < job->passes; pass++) {
        const int8_t *from = job->weights + src;
        for (int64_t i = 0, rest = pass; i < job->summed; i++)
            from += next_digit(&rest, plan->loops[i].extent) * plan->loops[i].src;
        for (int64_t i = 0; i < plan->width; i += VL)
            vi_store(totals + i,
                     (vi)((vu)vi_load(totals + i) + (vu)load_lanes(from + i, S8, (int)min(VL, plan->width - i))));
    }
    for (int64_t i = 0; i < plan->width; i++) job->sums[dst + plan->targets[i]] -= 128 * totals[i];
}

KERNEL(weight_sums) {
    struct job job = {plan, (void *)args[0], (void *)args[1], 0, 1};
    int64_t tasks = 1;
    for (; job.summed < plan->depth && !plan->loops[job.summed].dst; job.summed++)
        job.passes *= plan->loops[job.summed].extent;
    for (int64_t i = job.summed; i < plan->depth; i++) tasks *= plan->loops[i].extent;
    memset(job.sums, 0, 4 * plan->count);
    return parallel(threads, (struct work){add_weights, &job, tasks, 4 * round_up(plan->width, VL), 0});
}
