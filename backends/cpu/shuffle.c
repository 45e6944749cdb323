/* Shuffle channels that lie innermost: transpose some pixels into planes, each to its new place, and back. */
#include "image.h"
#include "simd/interleave.h"

struct job {
    const struct shuffle_plan *plan;
    const void *src;
    void *dst;
};

/* Two to four groups need no planes. This takes a vector from each, for `together` pixels so that lines are whole. */
INLINE void interleave_vectors(int groups, int together, const struct job *job, int64_t first, int64_t channel,
                               int64_t channel_step, bool stream) {
    const int64_t block = job->plan->image.block, each = job->plan->image.channels / groups;
    vi v[2][4];
    UNROLLED (int i = 0; i < together; i++) {
        UNROLLED (int k = 0; k < groups; k++) {
            const void *from = element(job->src, first + i * block + (k * each + channel) * channel_step, S32);
            v[i][k] = vi_load(from), prefetch(from, 1024);
        }
        shuffle_ways(v[i], groups, true);
    }
    UNROLLED (int k = 0; k < groups; k++)
        UNROLLED (int i = 0; i < together; i++)
            put_lanes(element(job->dst, first + i * block + (channel * groups + k * VL) * channel_step, S32), v[i][k],
                      false, stream);
}

/* The channels are adjacent, or each vector is one block. */
INLINE void interleave_pixels(int groups, const struct job *shared, int64_t n, int64_t pixel, int64_t pixels) {
    const struct job job = *shared;
    const struct image image = job.plan->image;
    const int64_t first = image_offset(&image, n, 0, pixel), end = first + pixels * image.block,
                  each = image.channels / groups;
    const bool stream = image.stream && each % VL == 0 && (uintptr_t)job.dst % (4 * VL) == 0;
    for (int64_t at = first; image.block == image.channels && at < end; at += image.block)
        for (int64_t channel = 0; channel < each; channel += VL)
            interleave_vectors(groups, 1, &job, at, min(channel, each - VL), 1, stream);
    for (int64_t channel = 0; image.block < image.channels && channel < each; channel += VL) {
        int64_t at = first;
        for (; at + VL < end; at += 2 * VL) interleave_vectors(groups, 2, &job, at, channel, image.pixels, stream);
        if (at < end) interleave_vectors(groups, 1, &job, at, channel, image.pixels, stream);
    }
}

static void shuffle_piece(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct shuffle_plan *plan = job->plan;
    const struct image *image = &plan->image;
    const int64_t tile = plan->tile_pixels, pixel = next_digit(&task, ceil_div(image->pixels, tile)) * tile;
    const int64_t pixels = min(tile, image->pixels - pixel), block = image->block;
    if (plan->interleaves) {
        if (plan->interleaves == 2) interleave_pixels(2, job, task, pixel, pixels);
        else if (plan->interleaves == 3) interleave_pixels(3, job, task, pixel, pixels);
        else interleave_pixels(4, job, task, pixel, pixels);
        return;
    }
    int32_t *planes = scratch, *lanes = planes + round_up(image->channels * tile, LINE);
    for (int64_t channel = 0; channel < image->channels; channel += block) {
        const void *from = element(job->src, image_offset(image, task, channel, pixel), image->type);
        transpose_runs(&(struct rows){.base = planes, .offsets = plan->places + channel, .width = pixels},
                       &(struct runs){from, NULL, block, pixels, min(block, image->channels - channel), image->type,
                                      tile * block});
    }
    for (int64_t channel = 0; channel < image->channels; channel += block) {
        void *to = element(job->dst, image_offset(image, task, channel, pixel), image->type);
        const bool streams =
            image->stream && (block % LINE == 0 || block == VL) && (uintptr_t)to % (4 * min(block, LINE)) == 0;
        const bool direct = image->type == S32 && (streams || !image->stream);
        transpose_runs(
            &(struct rows){.base = direct ? to : lanes, .stride = block, .width = block, .stream = direct && streams},
            &(struct runs){planes + channel * tile, NULL, tile, min(block, image->channels - channel), pixels, S32, 0});
        if (!direct) write_row(to, image->type, lanes, false, pixels * block, image->stream);
    }
}

KERNEL(shuffle) {
    const size_t bytes =
        plan->interleaves ? 0 : 4 * ((plan->image.channels + plan->image.block) * plan->tile_pixels + LINE);
    const int64_t tasks = plan->images * ceil_div(plan->image.pixels, plan->tile_pixels);
    return parallel(
        threads, (struct work){shuffle_piece, &(struct job){plan, (void *)args[0], (void *)args[1]}, tasks, bytes, 0});
}
