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

/* The same channels of the pixels that follow a piece. */
INLINE struct prefetcher after_pixels(const struct image *image, const void *data, const struct piece *piece) {
    const int64_t size = size_of(image->type), block = image->block;
    const char *next =
        element(data, image_offset(image, piece->image, piece->channel, piece->pixel + piece->pixels), image->type);
    if (piece->channels < block) return prefetcher(next, piece->channels * size, block * size, piece->pixels);
    return prefetcher(next, piece->pixels * block * size, image->pixels * block * size,
                      ceil_div(piece->channels, block));
}

/* The piece that follows this one: along the channels if it has only some of them, and else along the pixels. */
INLINE struct prefetcher after_piece(const struct image *image, const void *data, const struct piece *piece) {
    if (piece->channels == image->channels) return after_pixels(image, data, piece);
    const int64_t size = size_of(image->type);
    const char *next =
        element(data, image_offset(image, piece->image, piece->channel + piece->channels, piece->pixel), image->type);
    if (image->block == 1) return prefetcher(next, piece->channels * piece->pixels * size, 0, 1);
    return prefetcher(next, piece->channels * size, image->block * size, piece->pixels);
}

void read_pixels(int32_t *lanes, const struct piece *piece, const struct image *image, const void *data);

/* Writing an image's last channel also zeroes the padding after it. */
void write_pixels(void *data, const struct image *image, const struct piece *piece, const int32_t *lanes, bool floats);
