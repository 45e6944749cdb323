/* The usual end of an int8 layer, in one step: a chain of DEQUANTISE, perhaps a CLAMP, and QUANTISE to bytes. */
#pragma once
#include "chain.h"

#define requantiser PER_ISA(requantiser)
#define requantise PER_ISA(requantise)

/* In each byte. `sign` turns u8 into the target's type. */
struct limits {
    vi lowest, highest, sign;
};

/* What all the channels share. Results are worked out as u8. */
struct requantiser {
    struct limits limits;
    vi closeness; /* for is_near_tie */
    const struct step *dequantise;
    const uintptr_t *args;
    float low, high, scale, gain, origin; /* an estimate is origin + gain * real */
    int32_t zero_point;
    bool adjusts; /* the limits change some byte */
};

/* For the channels from `first` to `end`. */
struct requantiser requantiser(const struct chain *chain, const uintptr_t *args, int type, int64_t first, int64_t end);

/* The piece's channels are adjacent in the target, whose pixels are `step` apart. */
void requantise(const struct requantiser *q, const struct piece *piece, const int32_t *sums, char *to, int64_t step);
