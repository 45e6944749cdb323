/* Pooling of regions of interest, with vectors along the channels. Any coordinate is clipped before it is an index. */
#include "image.h"

struct job {
    const struct roi_pooling_plan *plan;
    const void *src;
    const float *rois;
    void *dst;
    int64_t live; /* the regions before the one that ends the list */
};

/* One bin along one axis: the range for a maximum, or the two neighbours and the second's weight. */
struct bin {
    int64_t first, end;
    float weight;
};

static float corner(float x, float scale) { return x == x ? fmaxf(-0x1p30f, fminf(0x1p30f, roundf(x * scale))) : 0; }

static struct bin find_bin(const struct roi_pooling_plan *plan, float low, float high, int64_t i, int64_t bins,
                           int64_t size) {
    if (plan->bilinear) {
        const double at =
            (bins > 1 ? low + ((double)high - low) * i / (bins - 1) : (low + (double)high) / 2) * (size - 1);
        if (!(at >= 0 && at <= size - 1)) return (struct bin){0};
        return (struct bin){(int64_t)at, (int64_t)ceil(at) + 1, (float)(at - floor(at))};
    }
    const int64_t first = (int64_t)corner(low, plan->scale), last = (int64_t)corner(high, plan->scale);
    const float step = (float)max(last - first + 1, 1) / bins;
    return (struct bin){min(max(first + (int64_t)floorf(i * step), 0), size),
                        min(max(first + (int64_t)ceilf((i + 1) * step), 0), size), 0};
}

INLINE vf pool_bin(int type, const struct roi_pooling_plan *plan, const void *plane, int lanes, struct bin y,
                   struct bin x) {
#define AT(h, w) ((vf)load_lanes(element(plane, ((h) * plan->width + (w)) * plan->src.block, type), type, lanes))
    if (y.end <= y.first || x.end <= x.first) return (vf){0};
    if (plan->bilinear) {
        const vf top = AT(y.first, x.first) + (AT(y.first, x.end - 1) - AT(y.first, x.first)) * x.weight;
        const vf bottom = AT(y.end - 1, x.first) + (AT(y.end - 1, x.end - 1) - AT(y.end - 1, x.first)) * x.weight;
        return top + (bottom - top) * y.weight;
    }
    vf best = vf_splat(-INFINITY);
    vi nan = {0};
    for (int64_t h = y.first; h < y.end; h++)
        for (int64_t w = x.first; w < x.end; w++)
            best = vf_max(AT(h, w), best), nan |= vi_where(vf_is_nan(AT(h, w)), vi_splat(-1));
    return (vf)((vi)best | nan);
}

INLINE void pool_region(int type, const struct job *job, const float *roi, const struct piece *piece, int32_t *out,
                        struct bin *columns) {
    const struct roi_pooling_plan *plan = job->plan;
    const int64_t block = plan->src.block, run = min(block, piece->channels), block_step = plan->src.pixels * block;
    const void *first = element(job->src, image_offset(&plan->src, (int64_t)roi[0], piece->channel, 0), type);
    for (int64_t w = 0; w < plan->out_width; w++)
        columns[w] = find_bin(plan, roi[1], roi[3], w, plan->out_width, plan->width);
    for (int64_t h = 0; h < plan->out_height; h++) {
        const struct bin y = find_bin(plan, roi[2], roi[4], h, plan->out_height, plan->height);
        for (int64_t w = 0; w < plan->out_width; w++, out += piece->pitch)
            for (int64_t channel = 0, at = 0; channel < piece->channels; channel += run, at += block_step)
                for (int64_t i = 0; i < run; i += VL) {
                    const void *plane = element(first, at + i, type);
                    if (i + VL <= run) vf_store(out + channel + i, pool_bin(type, plan, plane, VL, y, columns[w]));
                    else vf_store(out + channel + i, pool_bin(type, plan, plane, (int)(run - i), y, columns[w]));
                }
    }
}

static int64_t pitch_of(const struct roi_pooling_plan *plan) { return round_up(plan->tile_channels, LINE) + LINE; }

static void run_region(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct roi_pooling_plan *plan = job->plan;
    const int64_t region = next_digit(&task, plan->regions), channel = task * plan->tile_channels;
    const struct piece piece = {
        region, 0, plan->dst.pixels, channel, min(plan->tile_channels, plan->dst.channels - channel), pitch_of(plan)};
    int32_t *lanes = scratch;
    float roi[5]; /* checked again, on a copy, in case another thread has changed it */
    memcpy(roi, job->rois + 5 * region, sizeof roi);
    if (region < job->live && roi[0] >= 0 && (double)roi[0] < plan->batch)
        FOR_TYPE(plan->src.type, FLOAT_CASES, pool_region, job, roi, &piece, lanes,
                 (struct bin *)(lanes + piece.pixels * piece.pitch))
    else memset(lanes, 0, 4 * piece.pixels * piece.pitch);
    write_pixels(job->dst, &plan->dst, &piece, lanes, true);
}

KERNEL(roi_pooling) {
    struct job job = {plan, (void *)args[0], (const float *)args[1], (void *)args[2], 0};
    while (job.live < plan->regions && job.rois[5 * job.live] != -1) job.live++;
    const size_t bytes = 4 * plan->dst.pixels * pitch_of(plan) + plan->out_width * sizeof(struct bin);
    return parallel(
        threads,
        (struct work){run_region, &job, plan->regions * ceil_div(plan->dst.channels, plan->tile_channels), bytes, 0});
}
