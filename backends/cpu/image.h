/* Some channels of some adjacent pixels, between activations in any layout and lanes with the channels innermost. */
#pragma once
#include "rows.h"

#define read_pixels PER_ISA(read_pixels)
#define write_pixels PER_ISA(write_pixels)

struct piece {
    int64_t image, pixel, pixels, channel, channels;
    int64_t pitch; /* between pixels, in the lanes */
};

INLINE int64_t image_offset(const struct image *image, int64_t n, int64_t channel, int64_t pixel) {
    if (image->block >= image->channels) return (n * image->pixels + pixel) * image->block + channel;
    const int64_t block = n * ceil_div(image->channels, image->block) + channel / image->block;
    return (block * image->pixels + pixel) * image->block + channel % image->block;
}

void read_pixels(int32_t *lanes, const struct piece *piece, const struct image *image, const void *data);

/* Writing an image's last channel also zeroes the padding after it. */
void write_pixels(void *data, const struct image *image, const struct piece *piece, const int32_t *lanes, bool floats);
