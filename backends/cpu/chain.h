/* Runs a chain of pointwise steps over a piece that fits the first-level cache, one step at a time. */
#pragma once
#include "image.h"

#define run_chain PER_ISA(run_chain)

/* Lanes are laid out as the piece says, and its pitch is whole vectors, or else just its channels. */
struct chain_run {
    const uintptr_t *args;
    struct piece piece;
    bool planar;       /* the parameters go by the piece's pixels */
    const int32_t *in; /* the first step reads this, and the last writes `out`; either may be `lanes` */
    int32_t *lanes, *out;
    int32_t *operand; /* scratch as large as the lanes */
    bool stream;      /* to `out` */
};

void run_chain(const struct chain *chain, const struct chain_run *run);

/* Where a piece lies, if that is laid out just as its lanes would be; or else null. */
INLINE int32_t *as_lanes(const struct image *image, const void *data, const struct piece *piece) {
    const bool whole_rows = piece->channels == piece->pitch && (piece->pixels == 1 || piece->channels == image->block);
    if (image->type != F32 || !whole_rows || piece->pixels * piece->pitch % VL ||
        piece->channel % image->block + piece->channels > image->block)
        return NULL;
    return element(data, image_offset(image, piece->image, piece->channel, piece->pixel), F32);
}

INLINE vf parameter_lanes(const struct parameter *parameter, const uintptr_t *args, int64_t channel, int lanes) {
    const float *values = parameter->arg ? (const float *)args[parameter->arg] : &parameter->value;
    return parameter->arg && !parameter->single ? (vf)load_bytes(values + channel, 4 * lanes) : vf_splat(*values);
}

/* So that a vector that starts at any channel can be loaded. */
INLINE void repeat_channels(float to[MOST_DENSE + VL], const float *from, int64_t channels) {
    memcpy(to, from, channels * sizeof *to);
    for (int i = 0; i < VL; i++) to[channels + i] = to[i];
}
