/* Depthwise convolution of float nchw, and its data gradient. A block of rows of one vector stays in registers. */
#ifndef ISA_portable
#include "planar_depthwise.h"

struct job {
    const struct planar_depthwise_plan *plan;
    const float *source;
    struct ending ending;
};

INLINE vf tap_lanes(int stride, const float *weight, const struct planar_term *term) {
    if (stride == SINGLE) return vf_splat(*weight);
    return (vf)vi_permute((vi)load_where(bits_mask(term->taps), weight), lane_numbers() & 1);
}

INLINE void store_block(int stride, bool only_stores, int lanes, vf sums[BAND], const struct ending *ending, float *to,
                        int64_t step, int rows) {
    EACH_ROW (r) {
        if (r && r == rows) break;
        const vf v = stride == HALVING ? add_adjacent(sums[r], sums[r]) : sums[r];
        store_bytes(to, (vi)(only_stores ? v : adjusted(ending, v, to - ending->target, lanes)), 4 * lanes);
        to = (float *)opaque(element(to, step, F32));
    }
}

INLINE void convolve_blocks(int height, int stride, const struct job *job, struct blocks *blocks) {
    if (stride == DOUBLING && height > (MOST_PLANAR_TAPS + 1) / 2) return;
    const struct planar_depthwise_plan *plan = job->plan;
    const struct ending *ending = &job->ending;
    const struct planar_band band = *blocks->band;
    const struct planar_strip strip = *blocks->strip;
    const int whole = stride == HALVING ? VL / 2 : VL;
    const int64_t step = plan->source_step, weights_step = plan->weights_step;
    const float *source = job->source + blocks->plane * plan->source_pixels;
    float *to = ending->target + blocks->plane * plan->target_pixels + band.target + strip.target;
    for (int64_t left = blocks->planes, channel = blocks->channel; left--;) {
        const vf bias = vf_splat(ending->bias ? ending->bias[channel] : 0);
        const float *weights = ending->weights + channel * plan->taps + band.weights;
        fetch_ahead(stride, plan, blocks, band.rows);
        vf sums[BAND], taps[MOST_PLANAR_TAPS];
        EACH_ROW (r) sums[r] = stride == HALVING ? vf_where(bits_mask(EVEN_LANES), bias) : bias;
        for (const struct planar_term *term = strip.terms; term < strip.terms + strip.term_count; term++) {
            UNROLLED (int k = 0; k < height; k++)
                taps[k] = tap_lanes(stride, element(weights, term->weights + k * weights_step, F32), term);
            walk_column(stride, height, false, taps, sums, source, step, &band, term);
        }
#define STORE(only_stores, lanes) \
    store_block(stride, only_stores, lanes, sums, ending, to, plan->target_step, band.rows)
        if (VL < 16 && strip.lanes == whole) ending->only_stores ? STORE(true, whole) : STORE(false, whole);
        else ending->only_stores ? STORE(true, (int)strip.lanes) : STORE(false, (int)strip.lanes);
        source += plan->source_pixels, to = element(to, plan->target_pixels, F32);
        channel = channel + 1 < plan->channels ? channel + 1 : 0;
    }
}

#define BLOCKS_FUNCTION(name, stride) \
    static void name(const struct job *job, struct blocks *blocks) { \
        FOR_HEIGHT(blocks->band->taps, convolve_blocks, stride, job, blocks) \
    }
BLOCKS_FUNCTION(convolve_single, SINGLE)
BLOCKS_FUNCTION(convolve_halving, HALVING)
BLOCKS_FUNCTION(convolve_doubling, DOUBLING)

static void run_task(const void *context, void *scratch, int64_t task) {
    static void (*const convolve[])(const struct job *, struct blocks *) = {
        [SINGLE] = convolve_single, [HALVING] = convolve_halving, [DOUBLING] = convolve_doubling};
    const struct job *job = context;
    const struct planar_depthwise_plan *plan = job->plan;
    const int64_t first = next_digit(&task, ceil_div(plan->band_count, plan->tile_bands)) * plan->tile_bands;
    struct blocks blocks = {.plane = task * plan->tile_planes, .channel = task * plan->tile_planes % plan->channels};
    blocks.planes = min(plan->tile_planes, plan->images * plan->channels - blocks.plane);
    look_ahead(plan, &blocks, job->source, job->ending.target, plan->bands + first, blocks.plane + blocks.planes);
    for (blocks.band = plan->bands + first; blocks.band < plan->bands + min(first + plan->tile_bands, plan->band_count);
         blocks.band++)
        for (blocks.strip = plan->strips; blocks.strip < plan->strips + plan->strip_count; blocks.strip++)
            convolve[plan->stride](job, &blocks);
    (void)scratch;
}

KERNEL(planar_depthwise) {
    const struct job job = {plan, (const float *)args[0], ending_of(&plan->ending, args)};
    const int64_t tiles = ceil_div(plan->images * plan->channels, plan->tile_planes);
    return parallel(threads, (struct work){run_task, &job, tiles * ceil_div(plan->band_count, plan->tile_bands), 0, 0});
}
#endif
