/* Shuffle channels that lie innermost: transpose some pixels into planes, each to its new place, and back. */
#include "image.h"

struct job {
    const struct shuffle_plan *plan;
    const void *src;
    void *dst;
};

static void shuffle_piece(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct shuffle_plan *plan = job->plan;
    const struct image *image = &plan->image;
    const int64_t tile = plan->tile_pixels, pixel = next_digit(&task, ceil_div(image->pixels, tile)) * tile;
    const int64_t pixels = min(tile, image->pixels - pixel), block = image->block;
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
    const size_t bytes = 4 * ((plan->image.channels + plan->image.block) * plan->tile_pixels + LINE);
    const int64_t tasks = plan->images * ceil_div(plan->image.pixels, plan->tile_pixels);
    return parallel(
        threads, (struct work){shuffle_piece, &(struct job){plan, (void *)args[0], (void *)args[1]}, tasks, bytes, 0});
}
