#include "image.h"

enum { SIDE = 64 };

static bool is_planar(const struct image *image) { return image->block == 1 && image->channels > 1; }

void read_pixels(int32_t *lanes, const struct piece *piece, const struct image *image, const void *data) {
    const int type = image->type;
    const int64_t end = piece->channel + piece->channels;
    for (int64_t channel = piece->channel, length; channel < end; channel += length) {
        length = is_planar(image) ? piece->channels : min(end - channel, image->block - channel % image->block);
        const void *from = element(data, image_offset(image, piece->image, channel, piece->pixel), type);
        int32_t *to = lanes + (channel - piece->channel);
        if (is_planar(image)) {
            for (int64_t i = 0; i < piece->pixels; i += LONGEST_RUN)
                transpose_runs(
                    &(struct rows){
                        .base = to + i * piece->pitch, .stride = piece->pitch, .width = length, .is_cached = true},
                    &(struct runs){element(from, i, type), NULL, image->pixels, length,
                                   min(piece->pixels - i, LONGEST_RUN), type, piece->pixels});
        } else if (length == image->block && length == piece->pitch) {
            read_runs(to, 0, &(struct runs){from, NULL, 0, 1, length * piece->pixels, type, 0});
        } else {
            /* What is read next: after a few of many channels, the next few, and else the next pixels. */
            const int64_t ahead = length <= 4 * LINE && length < image->block ? length : piece->pixels * image->block;
            read_runs(to, piece->pitch, &(struct runs){from, NULL, image->block, piece->pixels, length, type, ahead});
        }
    }
}

static void write_planes(void *to, const struct image *image, const struct piece *piece, const int32_t *lanes,
                         bool floats) {
    const int type = image->type;
    if (type == (floats ? F32 : S32)) {
        const bool are_lines = ((uintptr_t)to / 4 | image->pixels | piece->pixels) % LINE == 0;
        transpose_runs(
            &(struct rows){
                .base = to, .stride = image->pixels, .width = piece->pixels, .stream = image->stream && are_lines},
            &(struct runs){lanes, NULL, piece->pitch, piece->pixels, piece->channels, S32, 0});
        return;
    }
    _Alignas(64) int32_t planes[SIDE * SIDE];
    for (int64_t channel = 0; channel < piece->channels; channel += SIDE)
        for (int64_t pixel = 0; pixel < piece->pixels; pixel += SIDE) {
            const int64_t channels = min(SIDE, piece->channels - channel), pixels = min(SIDE, piece->pixels - pixel);
            transpose_runs(
                &(struct rows){.base = planes, .stride = SIDE, .width = pixels, .is_cached = true},
                &(struct runs){lanes + pixel * piece->pitch + channel, NULL, piece->pitch, pixels, channels, S32, 0});
            write_runs(element(to, channel * image->pixels + pixel, type), type, planes, floats, channels, pixels,
                       image->pixels, SIDE);
        }
}

static void stream_runs(int32_t *to, const int32_t *from, int64_t count, int64_t length, int64_t stride,
                        int64_t pitch) {
    if (length == stride && length == pitch) length *= count, count = 1;
    const bool aligned = length == VL && (uintptr_t)to % (4 * VL) == 0;
    for (; count--; to += stride, from += pitch) {
        if (aligned) stream_vector(to, vi_load(from));
        else write_bytes(to, from, 4 * length, true);
    }
}

void write_pixels(void *data, const struct image *image, const struct piece *piece, const int32_t *lanes, bool floats) {
    static const int32_t zeros[2 * LINE];
    const int type = image->type;
    const int64_t end = piece->channel + piece->channels;
    const int64_t padding = end == image->channels ? round_up(end, image->block) - end : 0;
    for (int64_t channel = piece->channel, length; channel < end; channel += length) {
        length = is_planar(image) ? piece->channels : min(end - channel, image->block - channel % image->block);
        const int64_t at = image_offset(image, piece->image, channel, piece->pixel);
        const int32_t *from = lanes + (channel - piece->channel);
        if (type == BIN) { /* always channels-last */
            for (int64_t i = 0; i < piece->pixels; i++) {
                write_bits(data, at + i * image->block, from + i * piece->pitch, floats, length);
                if (padding) write_bits(data, at + i * image->block + length, zeros, false, padding);
            }
        } else if (is_planar(image)) {
            write_planes(element(data, at, type), image, piece, from, floats);
        } else if (image->stream && type == F32 && floats && !padding &&
                   (length >= 4 * LINE || length == image->block)) {
            stream_runs(element(data, at, type), from, piece->pixels, length, image->block, piece->pitch);
        } else {
            write_runs(element(data, at, type), type, from, floats, piece->pixels, length, image->block, piece->pitch);
            if (padding && channel + length == end)
                zero_runs(element(data, at + length, type), piece->pixels, image->block * size_of(type),
                          padding * size_of(type));
        }
    }
}
