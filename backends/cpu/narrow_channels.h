/* As few_channels.h, for elements of 8 or 16 bits that keep their type, and so need not be widened to lanes. */
#pragma once
#include "rows.h"

#define shuffle_narrow_channels PER_ISA(shuffle_narrow_channels)
#define split_narrow_blocks PER_ISA(split_narrow_blocks)

struct narrow_channels {
    char *pixels, *planes[4];
    int64_t count; /* of pixels */
    int ways, size;
};

/* False if a plane is shorter than a vector, or the processor cannot shuffle bytes. */
bool shuffle_narrow_channels(bool interleave, const struct narrow_channels *channels);

/* Adjacent pixels of 8 or 16 channels, and their planes, each at least a vector long and `plane` bytes from the next.
 */
struct narrow_blocks {
    const char *pixels;
    char *planes;
    int64_t count, plane;
    int ways, size;
};

void split_narrow_blocks(const struct narrow_blocks *blocks);
