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

/* The piece that follows this one: along the channels if it has only some of them, and else along the pixels. */
INLINE struct prefetcher after_piece(const struct image *image, const void *data, const struct piece *piece) {
    const int64_t size = size_of(image->type), block = image->block;
    const char *first = element(data, image_offset(image, piece->image, piece->channel, piece->pixel), image->type);
    if (block == 1 && piece->pixels == image->pixels)
        return prefetcher(first + piece->channels * piece->pixels * size, piece->channels * piece->pixels * size, 0, 1);
    if (piece->channels < block)
        return prefetcher(first + piece->channels * size, piece->channels * size, block * size, piece->pixels);
    return prefetcher(first + piece->pixels * block * size, piece->pixels * block * size, image->pixels * block * size,
                      ceil_div(piece->channels, block));
}

void read_pixels(int32_t *lanes, const struct piece *piece, const struct image *image, const void *data);

/* Writing an image's last channel also zeroes the padding after it. */
void write_pixels(void *data, const struct image *image, const struct piece *piece, const int32_t *lanes, bool floats);
