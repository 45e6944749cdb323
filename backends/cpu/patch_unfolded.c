/* Stages each window of a row of bytes as one pixel, so that a word can span its taps. */
#include "patch.h"

/* A row of windows, from the `first` on. Their source is staged as s16 or u8 with no gaps, and each is a copy of part
 * of that. A window that ends within a word takes in elements of the next, which meet weights of 0. */
INLINE void unfold_row(int staged, const struct patch *patch, int32_t *to, struct piece piece, int64_t first,
                       int64_t windows, const struct source *source, int32_t *lanes) {
    const struct window_axis *w = &patch->unfolded;
    const struct image *image = &source->image;
    const int64_t channels = patch->inputs, left = first * w->stride - w->before, size = size_of(staged);
    const int64_t pixels = (windows - 1) * w->stride + w->kernel, before = min(max(-left, 0), pixels);
    piece.pixel += left + before, piece.pixels = max(min(pixels, w->size - left) - before, 0), piece.pitch = channels;
    const int64_t count = piece.pixels * channels;
    char *row = (char *)(lanes + round_up(pixels * channels, VL) + VL), *real = element(row, before * channels, staged);
    if (image->block == channels && count * size >= 4 * VL) {
        const char *from = element(source->data, image_offset(image, piece.image, 0, piece.pixel), U8);
        FOR_TYPE(image->type, BYTE_CASES, read_words, staged, patch->offset, real, from, count)
    } else if (count) {
        read_pixels(lanes, &piece, image, source->data);
        for (int64_t i = 0; i < count; i += VL)
            store_lanes(element(real, i, staged), (vi)((vu)vi_load(lanes + i) + patch->offset), staged, VL);
    }
    for (char *padding = row; padding < real; padding += size) memcpy(padding, &patch->fill, size);
    for (char *padding = real + count * size; padding < row + pixels * channels * size; padding += size)
        memcpy(padding, &patch->fill, size);
    const int64_t words = patch->words, step = w->stride * channels * size;
    if (staged == U8 && words <= 2) {
        _Pragma("GCC unroll 4") for (; windows--; row += step, to += words) memcpy(to, row, 8);
    } else if (words <= VL) {
        _Pragma("GCC unroll 4") for (; windows--; row += step, to += words) vi_store(to, vi_load(row));
    } else {
        for (; windows--; row += step, to += words)
            for (int64_t i = 0; i < words; i += VL) vi_store(to + i, vi_load(row + 4 * i));
    }
}

#ifdef ISA_avx512
/* The same for a plane of bytes whose windows are one word, and at most a word apart: a vector of them at a time. */
static void unfold_words(const struct patch *patch, int32_t *to, const char *row, int64_t first, int64_t windows) {
    const struct window_axis w = patch->unfolded;
    const vi lane = lane_numbers(), words = lane / 4 * (int)w.stride + lane % 4;
    const vi bytes = lane % 4 * (int)w.stride * 0x01010101 + 0x03020100;
    const vi sign = vi_splat((int32_t)(patch->offset * 0x01010101u)), padding = patch->fill ^ sign;
    for (int64_t i = 0, left = first * w.stride - w.before; i < windows; i += VL, left += VL * w.stride) {
        const __mmask64 real =
            first_bytes((int)min(max(w.size - left, 0), 64)) & ~first_bytes((int)min(max(-left, 0), 64));
        const vi pixels = (vi)_mm512_mask_loadu_epi8(M(padding), real, element(row, left, U8)) ^ sign;
        vi_store(to + i, (vi)_mm512_shuffle_epi8(M(vi_permute(pixels, words)), M(bytes)));
    }
}
#endif

void unfold(const struct patch *patch, int32_t *to, struct piece row, int64_t first, int64_t windows,
            const struct source *source, int32_t *lanes) {
#ifdef ISA_avx512
    if (patch->dot == QUADS && patch->words == 1 && patch->unfolded.stride <= 4 && source->image.block == 1)
        return unfold_words(patch, to, element(source->data, image_offset(&source->image, row.image, 0, row.pixel), U8),
                            first, windows);
#endif
    if (VL >= 8 && patch->dot == QUADS) unfold_row(U8, patch, to, row, first, windows, source, lanes);
    else unfold_row(S16, patch, to, row, first, windows, source, lanes);
}
