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
            _Pragma("GCC unroll 4") for (int64_t i = 0; i < last; i += VL)
                put_share(type, stream, element(to, i, type), v);
            put_share(type, stream, element(to, last, type), v);
            continue;
        }
        for (int64_t pixel = 0; pixel < plan.pixels; pixel++, to = element(to, plan.block, type))
            _Pragma("GCC unroll 4") for (int64_t i = 0; i < plan.block; i += VL) {
                const vf v = (vf)load_lanes(element(from, i, type), type, VL) * share;
                put_share(type, stream, element(to, i, type), v);
            }
    }
}

/* Any other block is repeated in scratch, from where the plane's lines are copied, each from its own phase. */
enum { PERIOD = 1024 }; /* bytes, at least */
INLINE void spread_ragged(int type, const struct job job, const struct spread_plan plan, int64_t first, char *pattern) {
    const int64_t pixel = plan.block * size_of(type), period = round_up(PERIOD, pixel), bytes = pixel * plan.pixels;
    const float share = 1.0f / (float)plan.pixels;
    for (int64_t block = first; block < min(first + plan.tile_blocks, plan.blocks); block++) {
        for (int64_t i = 0; i < plan.block; i += VL) {
            const vi values =
                load_lanes(element(job.source, block * plan.block + i, type), type, (int)min(VL, plan.block - i));
            const vi shares = (vi)((vf)values * share);
            for (int64_t at = 0; at < min(period + 64, bytes); at += pixel)
                store_lanes(element(pattern + at, i, type), shares, type, (int)min(VL, plan.block - i));
        }
        char *const to = element(job.target, block * bytes, U8);
        int64_t done = min(-(uintptr_t)to & 63, bytes), phase = done;
        write_bytes(to, pattern, done, false);
        while (bytes - done >= 64) {
            const int64_t count = min((period + 64 - phase) & -64, (bytes - done) & -64);
            write_bytes(to + done, pattern + phase, count, plan.stream);
            done += count, phase += count, phase -= phase >= period ? period : 0;
        }
        write_bytes(to + done, pattern + phase, bytes - done, false);
    }
}

static void spread_ragged_tile(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    FOR_TYPE(job->plan->type, FLOAT_CASES, spread_ragged, *job, *job->plan, task * job->plan->tile_blocks, scratch)
}

static void spread_tile(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    (void)scratch;
    FOR_TYPE(job->plan->type, FLOAT_CASES, spread_blocks, *job, *job->plan, task * job->plan->tile_blocks)
}

KERNEL(spread) {
    const struct job job = {plan, (const void *)args[0], (void *)args[1]};
    const int64_t tasks = ceil_div(plan->blocks, plan->tile_blocks);
    const bool is_whole = plan->block % VL == 0 && (plan->type == F32 || !plan->stream);
    if (is_whole || (VL % plan->block == 0 && !plan->stream && plan->block * plan->pixels >= VL))
        return parallel(threads, (struct work){spread_tile, &job, tasks, 0, 0});
    return parallel(threads, (struct work){spread_ragged_tile, &job, tasks, 8 * plan->block + PERIOD + 128, 0});
}
