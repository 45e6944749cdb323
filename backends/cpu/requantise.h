/* The usual ends of an int8 layer, each in one step: DEQUANTISE, perhaps an ADD of bytes, perhaps a CLAMP, and QUANTISE
 * to bytes; or the first and third alone, to f32. Any other chain to bytes ends here too, once its other steps ran. */
#pragma once
#include "chain.h"

#define requantiser PER_ISA(requantiser)
#define requantise PER_ISA(requantise)

/* In each byte. `sign` turns u8 into the target's type. */
struct limits {
    vi lowest, highest, sign;
};

/* What all the channels share. Bytes are worked out as u8. */
struct requantiser {
    struct limits limits;
    vi closeness; /* for is_near_tie */
    const struct step *dequantise, *add;
    const struct image *target; /* channels last, in blocks of whole vectors, or planes of bytes */
    const uintptr_t *args;
    struct chain leading;                 /* the caller runs these steps first, which leave reals */
    float low, high, scale, gain, origin; /* an estimate is origin + gain * real */
    float residual_zero_point, residual_scale;
    int32_t zero_point;
    bool adjusts; /* the limits change some byte */
};

/* For the channels from `first` to `end`. The target is args[1], and a residual of bytes lies as it does. */
struct requantiser requantiser(const struct chain *chain, const struct image *target, const uintptr_t *args,
                               int64_t first, int64_t end);

/* Writing the last channel also zeroes the padding after it. The sums may be overwritten. */
void requantise(const struct requantiser *q, const struct piece *piece, int32_t *sums);
