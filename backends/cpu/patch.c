#include "patch.h"

#include "simd/interleave.h"

static void fill_pixels(const struct patch *patch, int32_t *to, int64_t pixels) {
    const int64_t pitch = patch->axes[W].pitch, words = pixels * pitch;
    for (int64_t i = 0; i < words; i += VL) store_bytes(to + i, vi_splat(patch->fill), 4 * (int)min(VL, words - i));
    if (!patch->fill || patch->fill == (int32_t)0x80808080 || patch->dot == QUADS) return;
    const uint32_t real =
        ~UINT32_C(0) >> (-patch->inputs & 31); /* bits past the last channel must match the weights' zeros */
    for (int64_t i = patch->words; i <= words; i += pitch) to[i - 2] &= real, to[i - 1] &= real >> 4;
}

static void read_nibbles(const struct patch *patch, int32_t *to, const struct piece *piece,
                         const struct source *source) {
    const int64_t bytes = source->image.block / 8, last = patch->words / 2 - 1;
    const uint8_t *from =
        (const uint8_t *)source->data + image_offset(&source->image, piece->image, 0, piece->pixel) / 8;
    for (int64_t pixel = 0; pixel < piece->pixels; pixel++, from += bytes, to += piece->pitch)
        for (int64_t i = 0; i <= last; i++) {
            uint32_t bits = 0;
            if (4 * i + 4 <= bytes) memcpy(&bits, from + 4 * i, 4);
            else copy_short(&bits, from + 4 * i, (int)(bytes & 3));
            if (i == last) bits &= ~UINT32_C(0) >> (-patch->inputs & 31);
            to[2 * i] = bits & 0x0f0f0f0f, to[2 * i + 1] = bits >> 4 & 0x0f0f0f0f;
        }
}

/* Channels-last bytes, in one pass. A short pixel is moved as a whole vector wherever more pixels follow it. */
INLINE void read_bytes(int type, int staged, int offset, char *to, const char *from, struct piece piece, int64_t block,
                       int64_t width) {
    if (staged != F32 && width == piece.channels) {
        const bool adjoin = block == width && 4 * piece.pitch == width * size_of(staged);
        const int64_t runs = adjoin ? 1 : piece.pixels, count = adjoin ? piece.pixels * width : width;
        if (count * size_of(staged) >= 4 * VL) {
            for (int64_t i = 0; i < runs; i++)
                read_words(type, staged, offset, to + 4 * i * piece.pitch, from + i * block, count);
            return;
        }
    }
    const int64_t whole = piece.channels / VL * VL, rest = piece.channels - whole;
    const int64_t roomy = piece.pixels - (4 * piece.pitch == width * size_of(staged) ? VL : piece.pixels);
    for (int64_t pixel = 0; pixel < piece.pixels; pixel++, from += block, to += 4 * piece.pitch) {
        for (int64_t i = 0; i < whole; i += VL) {
            const vi v = load_lanes(from + i, type, VL) + offset;
            store_lanes(element(to, i, staged), staged == F32 ? (vi)to_float(v) : v, staged, VL);
        }
        if (!rest) continue;
        const vi raw = pixel < roomy ? load_lanes(from + whole, type, VL) : load_lanes(from + whole, type, (int)rest);
        const vi v = vi_where(first_lanes((int)rest), raw + offset), last = staged == F32 ? (vi)to_float(v) : v;
        if (pixel < roomy) store_lanes(element(to, whole, staged), last, staged, VL);
        else store_lanes(element(to, whole, staged), last, staged, (int)(width - whole));
    }
}

/* A grey or colour image of u8, a vector of pixels at a time. The last vector overlaps the one before. */
INLINE void read_image(int channels, int dot, int offset, int32_t *to, const uint8_t *from, int64_t pixels) {
    for (int64_t next = 0; next < pixels; next += VL) {
        const int64_t i = min(next, pixels - VL);
        vi v[4];
        if (channels == 3) split_bytes(v, 3, from + 3 * i);
        else v[0] = load_lanes(from + i, U8, VL), v[1] = v[2] = (vi){0};
        if (dot == QUADS) {
            vi_store(to + i, v[0] | v[1] << 8 | v[2] << 16);
        } else if (channels == 1) {
            vi_store(to + i, (v[0] + offset) & 0xffff);
        } else {
            vf words[2] = {(vf)(((v[0] + offset) & 0xffff) | (v[1] + offset) * 0x10000),
                           (vf)((v[2] + offset) & 0xffff)};
            alternate_lanes(words);
            vf_store(to + 2 * i, words[0]), vf_store(to + 2 * i + VL, words[1]);
        }
    }
}

/* Each group starts on a word, and ends in zeros if it does not fill its last. */
static void read_integers(const struct patch *patch, int32_t *to, const struct piece *piece,
                          const struct source *source, int32_t *lanes) {
    const struct image *image = &source->image;
    const int staged = patch->dot == DEPTHWISE ? F32 : patch->dot == PAIRS ? S16 : U8, per_word = 4 / size_of(staged);
    const bool is_whole = image->block == image->channels && patch->inputs == image->channels;
    const bool is_image = is_whole && image->type == U8 && (image->channels == 1 || image->channels == 3);
    if (is_image && staged != F32 && piece->pitch == patch->words && piece->pixels >= VL) {
        const uint8_t *from = element(source->data, image_offset(image, piece->image, 0, piece->pixel), U8);
        return image->channels == 1 ? read_image(1, patch->dot, patch->offset, to, from, piece->pixels)
                                    : read_image(3, patch->dot, patch->offset, to, from, piece->pixels);
    }
    const bool is_one_run = staged == F32 || (image->block == image->channels && patch->inputs % per_word == 0);
    const int64_t inputs = is_one_run ? piece->channels : patch->inputs, width = round_up(inputs, per_word);
    for (int64_t channel = 0; channel < piece->channels; channel += inputs, to += patch->words) {
        struct piece group = {piece->image, piece->pixel, piece->pixels, piece->channel + channel,
                              inputs,       piece->pitch};
        if (image->block == image->channels) {
            const char *from = element(source->data, image_offset(image, group.image, group.channel, group.pixel), U8);
#define READ_AS(staged) \
    FOR_TYPE(image->type, BYTE_CASES, read_bytes, staged, patch->offset, (char *)to, from, group, image->block, width)
            if (staged == F32) READ_AS(F32)
            else if (staged == S16) READ_AS(S16)
            else READ_AS(U8)
            continue;
        }
        group.pitch = width;
        read_pixels(lanes, &group, image, source->data);
        for (int64_t i = 0; patch->offset && i < piece->pixels * width; i += VL)
            vi_store(lanes + i, (vi)((vu)vi_load(lanes + i) + patch->offset));
        if (width > inputs) zero_runs(lanes + inputs, piece->pixels, 4 * width, 4 * (width - inputs));
        write_runs(to, staged, lanes, false, piece->pixels, width, piece->pitch * per_word, width);
    }
}

/* Channels that lie together are copied. */
static void read_bf16_pairs(int32_t *to, const struct piece *piece, const struct source *source, int32_t *lanes) {
    const struct image *image = &source->image;
    if (image->block % 2) {
        struct piece dense = *piece;
        dense.pitch = piece->channels;
        read_pixels(lanes, &dense, image, source->data);
        return write_runs(to, BF16, lanes, true, piece->pixels, dense.pitch, 2 * piece->pitch, dense.pitch);
    }
    for (int64_t done = 0, length; done < piece->channels; done += length) {
        const int64_t channel = piece->channel + done;
        length = min(piece->channels - done, image->block - channel % image->block);
        const char *from = element(source->data, image_offset(image, piece->image, channel, piece->pixel), BF16);
        const bool adjoin = length == image->block && length == 2 * piece->pitch;
        const int64_t bytes = 2 * length * (adjoin ? piece->pixels : 1), whole = bytes & -(4 * VL);
        char *run = element(to, done, BF16);
        for (int64_t left = adjoin ? 1 : piece->pixels; left--; from += 2 * image->block, run += 4 * piece->pitch) {
            for (int64_t i = 0; i < whole; i += 4 * VL) vi_store(run + i, vi_load(from + i));
            if (bytes > whole)
                store_bytes(run + whole, load_bytes(from + whole, (int)(bytes - whole)), (int)(bytes - whole));
        }
    }
}

INLINE void read_numbers(const struct patch *patch, int32_t *to, const struct piece *piece, const struct source *source,
                         int32_t *lanes) {
    if (VL == 16 && patch->dot == BF16_PAIRS) read_bf16_pairs(to, piece, source, lanes);
    else if (is_float(source->image.type)) read_pixels(to, piece, &source->image, source->data);
    else read_integers(patch, to, piece, source, lanes);
}

/* The piece counts copies, whose number divides a vector. They are spread in place, from the last vector back. */
static void read_copies(const struct patch *patch, int32_t *to, const struct piece *piece, const struct source *source,
                        int32_t *lanes) {
    const int32_t copies = (int32_t)patch->copies;
    struct piece originals = *piece;
    originals.channel /= copies, originals.channels /= copies;
    read_numbers(patch, to, &originals, source, lanes);
    const vi order = lane_numbers() >> __builtin_ctz(copies);
    for (int64_t i = round_up(piece->channels, VL) - VL; i >= 0; i -= VL)
        for (int32_t *pixel = to; pixel < to + piece->pixels * piece->pitch; pixel += piece->pitch)
            vi_store(pixel + i, vi_permute(vi_load(pixel + i / copies), order));
}

const int32_t *stage_patch(const struct patch *patch, const struct source *source, const struct box *tile,
                           int64_t channel, int64_t channels, int32_t *scratch) {
    const struct patch_axis *axes = patch->axes;
    int64_t origin[AXES], length[AXES], count[AXES], at[AXES] = {0}, offset = 0;
    for (int axis = N; axis < AXES; axis++) {
        const struct patch_axis *a = &axes[axis];
        origin[axis] = tile->first[axis] / a->period * a->stride;
        length[axis] = a->length - (ceil_div(a->tile, a->period) - ceil_div(tile->count[axis], a->period)) * a->stride;
        count[axis] = a->pieces * (axis == W ? 1 : length[axis]);
        if (axis != N) offset += (origin[axis] + a->starts[0]) * a->pitch;
    }
    if (patch->in_place) {
        const int type = source->image.type; /* the offset counts words, unless it is depthwise */
        const void *image = element(source->data, image_offset(&source->image, origin[N], channel, 0), type);
        return element(image, offset, patch->dot == DEPTHWISE ? type : S32);
    }
    int32_t *lanes = scratch + round_up(axes[N].length * axes[N].pitch, LINE);
    const int64_t pitch = axes[W].pitch, *size = source->box.count;
    do {
        int32_t *to = scratch;
        int64_t position[AXES];
        bool inside = true;
        for (int axis = N; axis < AXES; axis++) {
            const struct patch_axis *a = &axes[axis];
            const int64_t which = a->pieces == 1 ? 0 : axis == W ? at[W] : at[axis] / length[axis];
            const int64_t within = axis == W ? 0 : at[axis] - which * length[axis];
            position[axis] = origin[axis] + a->starts[which] + within - source->box.first[axis];
            to += (which * a->length + within) * a->pitch;
            inside &= axis == W || (position[axis] >= 0 && position[axis] < size[axis]);
        }
        if (axes[H].stride > axes[H].kernel && axes[H].period == 1 && axes[H].dilation == 1 && axes[H].pieces == 1 &&
            at[H] % axes[H].stride >= axes[H].kernel)
            continue; /* no tap reads this row */
        if (patch->unfolded.kernel && inside) {
            const int64_t pixel = (position[D] * size[H] + position[H]) * patch->unfolded.size;
            unfold(patch, to, (struct piece){position[N], pixel, 0, 0, channels, 0}, position[W], length[W], source,
                   lanes);
            continue;
        }
        const int64_t before = inside ? min(max(0, -position[W]), length[W]) : length[W];
        const int64_t real = max(0, min(length[W], size[W] - position[W]) - before),
                      pixel = (position[D] * size[H] + position[H]) * size[W] + position[W];
        const struct piece piece = {position[N], pixel + before, real, channel - source->channel, channels, pitch};
        fill_pixels(patch, to, before);
        fill_pixels(patch, to + (before + real) * pitch, length[W] - before - real);
        if (!real) continue;
        if (patch->dot == NIBBLES) read_nibbles(patch, to + before * pitch, &piece, source);
        else if (patch->copies > 1) read_copies(patch, to + before * pitch, &piece, source, lanes);
        else read_numbers(patch, to + before * pitch, &piece, source, lanes);
    } while (next_position(at, count, AXES));
    return scratch;
}
