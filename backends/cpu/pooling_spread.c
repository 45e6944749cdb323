/* The gradient of a mean over whole planes: each value, divided by the pixels, goes to all of them. */
#include "rows.h"

struct job {
    const struct spread_plan *plan;
    const void *source;
    void *target;
};

INLINE void put_share(int type, bool stream, void *to, vf share) {
    if (type == F32 && stream) stream_vector(to, (vi)share);
    else prefetch(to, 2048), store_lanes(to, (vi)share, type, VL);
}

/* A block divides a vector, and has at least one in all its pixels, or else it is whole vectors. */
INLINE void spread_blocks(int type, const struct job job, const struct spread_plan plan, int64_t first) {
    const float share = 1.0f / (float)plan.pixels;
    const bool stream = plan.stream && (uintptr_t)job.target % 64 == 0;
    for (int64_t block = first; block < min(first + plan.tile_blocks, plan.blocks); block++) {
        const void *from = element(job.source, block * plan.block, type);
        void *to = element(job.target, block * plan.block * plan.pixels, type);
        if (plan.block <= VL) {
            const vi values = plan.block == 1 ? load_lanes(from, type, 1) : load_lanes(from, type, (int)plan.block);
            const vf v = (vf)vi_permute(values, lane_numbers() & (int32_t)(plan.block - 1)) * share;
            const int64_t last = plan.block * plan.pixels - VL;
            for (int64_t i = 0; i < last; i += VL) put_share(type, stream, element(to, i, type), v);
            put_share(type, stream, element(to, last, type), v);
            continue;
        }
        for (int64_t pixel = 0; pixel < plan.pixels; pixel++, to = element(to, plan.block, type))
            for (int64_t i = 0; i < plan.block; i += VL) {
                const vf v = (vf)load_lanes(element(from, i, type), type, VL) * share;
                put_share(type, stream, element(to, i, type), v);
            }
    }
}

static void spread_tile(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    (void)scratch;
    FOR_TYPE(job->plan->type, FLOAT_CASES, spread_blocks, *job, *job->plan, task * job->plan->tile_blocks)
}

KERNEL(spread) {
    const struct job job = {plan, (const void *)args[0], (void *)args[1]};
    return parallel(threads, (struct work){spread_tile, &job, ceil_div(plan->blocks, plan->tile_blocks), 0, 0});
}
