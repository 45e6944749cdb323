/* The weight gradient of a depthwise convolution of float nchw. A block of the target's gradient stays in registers,
 * and each tap has a vector of sums in scratch, whose lanes are added up at the end. */
#ifndef ISA_portable
#include "planar_depthwise.h"

struct job {
    const struct planar_depthwise_plan *plan;
    const float *source, *gradient;
    float *weights, *bias;
};

/* Returns the sum of the block's own rows, for the bias. */
INLINE vf load_block(int stride, vf rows[BAND], const float *from, int64_t step, int count, vmask lanes) {
    vf totals[2] = {0};
    EACH_ROW (r) rows[r] = (vf){0};
    EACH_ROW (r) {
        if (r && r == count) break;
        rows[r] = load_where(lanes, from), totals[r % 2] += rows[r];
        if (stride == HALVING) rows[r] = (vf)vi_permute((vi)rows[r], each_twice());
        from = (const float *)opaque(element(from, step, F32));
    }
    return totals[0] + totals[1];
}

/* The scratch has the planes' sums for the bias, and then those for their taps. */
INLINE void add_blocks(int height, int stride, const struct job *job, struct blocks *blocks, vf *bias) {
    const struct planar_depthwise_plan *plan = job->plan;
    const struct planar_band band = *blocks->band;
    const struct planar_strip strip = *blocks->strip;
    const int64_t step = plan->source_step, weights_step = plan->weights_step;
    vf *sums = bias + VL + band.weights;
    for (int64_t plane = blocks->plane; plane < blocks->plane + blocks->planes; plane++, sums += plan->taps) {
        const float *from = job->gradient + plane * plan->target_pixels + band.target + strip.target;
        vf rows[BAND];
        fetch_ahead(stride, plan, blocks, band.rows);
        *bias++ += load_block(stride, rows, from, plan->target_step, band.rows, first_lanes((int)strip.lanes));
        for (const struct planar_term *term = strip.terms; term < strip.terms + strip.term_count; term++) {
            vf taps[MOST_PLANAR_TAPS] = {0};
            walk_column(stride, height, true, taps, rows, job->source + plane * plan->source_pixels, step, &band, term);
            UNROLLED (int k = 0; k < height; k++) {
                vf *sum = sums + term->weights + k * weights_step;
                *sum = stride == SINGLE ? *sum + taps[k] : add_where(*sum, bits_mask(EVEN_LANES), taps[k]);
                if (stride == HALVING && term->taps & 2) sum[1] = add_where(sum[1], bits_mask(2 * EVEN_LANES), taps[k]);
            }
        }
    }
}

/* Of each of `count` vectors, VL at a time. */
static void add_up_lanes(float *to, const vf *sums, int64_t count) {
    for (int64_t i = 0; i < count; i += VL) {
        vf v[VL];
        UNROLLED (int k = 0; k < VL; k++) v[k] = sums[i + k];
        UNROLLED (int left = VL / 2; left; left /= 2)
            UNROLLED (int k = 0; k < left; k++) v[k] = add_adjacent(v[2 * k], v[2 * k + 1]);
        store_bytes(to + i, (vi)v[0], 4 * (int)min(VL, count - i));
    }
}

static void run_task(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct planar_depthwise_plan *plan = job->plan;
    const int64_t channel = task * plan->tile_planes;
    struct blocks blocks = {.planes = min(plan->tile_planes, plan->channels - channel)};
    vf *const sums = scratch;
    for (int64_t i = 0; i < VL + round_up(blocks.planes * plan->taps, VL); i++) vf_store(sums + i, held((vf){0}));
    for (int64_t image = 0; image < plan->images; image++) {
        const int64_t next = image + 1 < plan->images ? (image + 1) * plan->channels : blocks.planes;
        blocks.plane = image * plan->channels + channel;
        look_ahead(plan, &blocks, job->source, job->gradient, plan->bands, next + channel);
        for (blocks.band = plan->bands; blocks.band < plan->bands + plan->band_count; blocks.band++)
            for (blocks.strip = plan->strips; blocks.strip < plan->strips + plan->strip_count; blocks.strip++)
                if (plan->stride == SINGLE) FOR_HEIGHT(blocks.band->taps, add_blocks, SINGLE, job, &blocks, sums)
                else FOR_HEIGHT(blocks.band->taps, add_blocks, HALVING, job, &blocks, sums)
    }
    if (job->bias) add_up_lanes(job->bias + channel, sums, blocks.planes);
    add_up_lanes(job->weights + channel * plan->taps, sums + VL, blocks.planes * plan->taps);
}

KERNEL(planar_depthwise_gradient) {
    const struct planar_depthwise_plan *p = &plan->forward;
    const struct job job = {p, (const float *)args[0], (const float *)args[1], (float *)args[2], (float *)args[3]};
    const size_t bytes = VL * (1 + p->taps) * sizeof(vf);
    return parallel(threads, (struct work){run_task, &job, ceil_div(p->channels, p->tile_planes), bytes, 0});
}
#endif
