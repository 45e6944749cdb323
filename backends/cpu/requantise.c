/* Requantises a piece of sums, in strips of channels whose factors stay in registers. */
#include "narrowing.h"
#include "requantise_lanes.h"

enum source { SUMS, SUMS_AND_RESIDUAL, REALS };

/* Constants, of which each combination has its own loop. */
struct strip {
    enum source source;
    int vectors; /* of each pixel, so that four are one, two or four pixels */
    enum {
        APART,
        ADJOINING,
        RAGGED
    } spacing; /* of the target's pixels; ragged ones have less than a vector of channels */
};

INLINE void store_pixels(struct strip strip, char *to, int64_t step, int lanes, vi bytes) {
    const int size = strip.spacing == ADJOINING ? 4 * VL : strip.vectors * VL;
    if (strip.spacing == RAGGED) {
        EACH (u) store_bytes(to + u * step, vi_permute(bytes, (lane_numbers() + u * VL / 4) & (VL - 1)), lanes);
        return;
    }
#ifdef ISA_avx2
    if (size == 8) {
        EACH (u) store_quarter(to + u * step, bytes, u);
        return;
    }
#endif
    UNROLLED (int u = 0; u < 4 * VL / size; u++) memcpy(to + u * step, (const char *)&bytes + u * size, size);
}

/* The pixels that are left. */
struct rest {
    const int32_t *sums;
    char *to;
    int64_t pixels, pitch, step;
    int lanes;        /* of each vector */
    int64_t residual; /* from the target to it, in bytes */
    int32_t sign;     /* which turns it into u8 */
};

INLINE struct rest moved_on(struct rest rest, int64_t pixels) {
    rest.sums = element(rest.sums, pixels * rest.pitch, S32), rest.to = element(rest.to, pixels * rest.step, U8);
    rest.pixels -= pixels;
    return rest;
}

INLINE struct terms load_terms(struct strip strip, int count, const struct rest *r) {
    struct terms terms = {.vectors = strip.vectors, .adds = strip.source == SUMS_AND_RESIDUAL};
    UNROLLED (int u = 0; u < count; u++) {
        const int pixel = u / strip.vectors, lane = u % strip.vectors * VL;
        const vi sums = vi_load(r->sums + pixel * r->pitch + lane);
        terms.sums[u] = strip.source == REALS ? (vf)sums : to_float(sums);
        if (!terms.adds) continue;
        const void *from = element(r->to, r->residual + pixel * r->step + lane, U8);
        terms.residuals[u] = to_float(load_lanes(from, U8, strip.spacing == RAGGED ? r->lanes : VL) ^ r->sign);
    }
    return terms;
}

#ifndef ISA_portable
/* Stops at four vectors that it cannot tell. The next four are estimated meanwhile, since each step waits on the last.
 */
INLINE struct rest store_estimates(struct strip strip, bool adjusts, const struct requantiser *q,
                                   const struct factors f[], struct rest r) {
    const int pixels = 4 / strip.vectors;
    const struct limits limits = q->limits;
    const vi closeness = q->closeness;
    const float residual_slope = q->residual_scale * q->gain;
    vw pairs[2];
    estimate(f, load_terms(strip, 4, &r), residual_slope, pairs);
    while (__builtin_expect(!is_near_tie(pairs, closeness), true)) {
        const vi bytes = whole_steps_in_order(pairs);
        char *const to = r.to;
        r = moved_on(r, pixels), r.sums = (const int32_t *)opaque(r.sums);
        if (r.pixels >= pixels) estimate(f, load_terms(strip, 4, &r), residual_slope, pairs);
        store_pixels(strip, to, r.step, r.lanes, adjusts ? adjusted(bytes, limits) : bytes);
        if (r.pixels < pixels) break;
    }
    return r;
}
#endif

/* Fewer than four pixels. */
INLINE void requantise_few(int source, const struct requantiser *q, int64_t channel, struct rest rest) {
    const struct factors f = factors(q, channel, rest.lanes);
    for (; rest.pixels; rest = moved_on(rest, 1)) {
        const struct terms terms = load_terms((struct strip){source, 1, RAGGED}, 1, &rest);
        store_bytes(rest.to, narrow_u8(in_steps(q, real_value(q, &f, &terms, 0))) ^ q->limits.sign, rest.lanes);
    }
}

/* The pixels are at least one group. The last group overlaps the one before it. */
INLINE void requantise_strip(struct strip strip, const struct requantiser *q, int64_t channel, struct rest rest) {
    const int pixels = 4 / strip.vectors;
    struct factors f[4];
    UNROLLED (int k = 0; k < strip.vectors; k++)
        f[k] = factors(q, channel + k * VL, strip.spacing == RAGGED ? rest.lanes : VL);
    while (rest.pixels) {
        if (rest.pixels < pixels) rest = moved_on(rest, rest.pixels - pixels);
#ifndef ISA_portable
        if (q->adjusts || strip.source != SUMS) rest = store_estimates(strip, true, q, f, rest);
        else rest = store_estimates(strip, false, q, f, rest);
        if (rest.pixels < pixels) continue;
#endif
        store_pixels(strip, rest.to, rest.step, rest.lanes,
                     in_full((const struct requantiser *)opaque(q), f, load_terms(strip, 4, &rest)));
        rest = moved_on(rest, pixels);
    }
}

/* Of the channels that are left. Returns how many it took. */
INLINE int64_t requantise_some(int source, const struct requantiser *q, int64_t channel, int64_t left,
                               struct rest rest) {
    const int vectors = left >= 4 * VL ? 4 : left >= 2 * VL ? 2 : 1, group = 4 / vectors;
    /* The target may be the residual, so then no pixel is done twice. */
    const int64_t few = source == SUMS_AND_RESIDUAL || rest.pixels < group ? rest.pixels & (group - 1) : 0;
    for (int k = 0; few && k < vectors; k++) {
        struct rest last = moved_on(rest, rest.pixels - few);
        last.sums += k * VL, last.to += k * VL;
        requantise_few(source, q, channel + k * VL, last);
    }
    rest.pixels -= few;
#define STRIP(vectors, spacing) requantise_strip((struct strip){source, vectors, spacing}, q, channel, rest)
    if (vectors == 4) STRIP(4, APART);
    else if (vectors == 2) STRIP(2, APART);
    else if (left < VL) STRIP(1, RAGGED);
    else if (source == SUMS && rest.step == VL) STRIP(1, ADJOINING);
    else STRIP(1, APART);
    return vectors * VL;
}

INLINE void dequantise_strip(int vectors, const struct requantiser *q, int64_t channel, struct rest rest) {
    const vf low = vf_splat(q->low), high = vf_splat(q->high);
    const int lanes = vectors > 1 ? VL : rest.lanes;
    struct factors f[4];
    UNROLLED (int k = 0; k < vectors; k++) f[k] = factors(q, channel + k * VL, lanes);
    for (; rest.pixels; rest = moved_on(rest, 1))
        UNROLLED (int k = 0; k < vectors; k++) {
            const vf real = to_float(vi_load(rest.sums + k * VL)) * f[k].factor + f[k].shift;
            store_bytes(rest.to + 4 * k * VL, (vi)vf_clamp(real, low, high), 4 * lanes);
        }
}

typedef int64_t strip_function(const struct requantiser *q, int64_t channel, int64_t left, const struct rest *rest);
#define STRIP_FUNCTION(name, source) \
    static int64_t name(const struct requantiser *q, int64_t channel, int64_t left, const struct rest *rest) { \
        return requantise_some(source, q, channel, left, *rest); \
    }
STRIP_FUNCTION(from_sums, SUMS)
STRIP_FUNCTION(with_residual, SUMS_AND_RESIDUAL)
STRIP_FUNCTION(from_reals, REALS)

static int64_t to_floats(const struct requantiser *q, int64_t channel, int64_t left, const struct rest *rest) {
    if (left >= 4 * VL) return dequantise_strip(4, q, channel, *rest), 4 * VL;
    if (left >= 2 * VL) return dequantise_strip(2, q, channel, *rest), 2 * VL;
    return dequantise_strip(1, q, channel, *rest), VL;
}

/* Some adjacent channels, whose first pixel is where `rest` says. */
static void requantise_channels(const struct requantiser *q, int64_t channel, int64_t count, struct rest rest) {
    const int size = size_of(q->target->type);
    strip_function *const from_integers = q->add ? with_residual : from_sums;
    strip_function *const take = size == 4 ? to_floats : q->dequantise->kind == DEQUANTISE ? from_integers : from_reals;
    for (int64_t taken; count > 0; count -= taken, channel += taken, rest.sums += taken, rest.to += taken * size) {
        rest.lanes = (int)min(count, VL);
        taken = take(q, channel, count, &rest);
    }
}

/* Bytes are transposed once they are narrow, unless they are too few. */
static void requantise_planes(const struct requantiser *q, const struct piece *piece, int32_t *sums) {
    enum { CHANNELS = 64, PIXELS = 256 };
    const struct image *target = q->target;
    _Alignas(64) char bytes[PIXELS * CHANNELS];
    int64_t pixels[PIXELS], planes[CHANNELS];
    for (int64_t c = 0; c < piece->channels; c += CHANNELS)
        for (int64_t i = 0; i < piece->pixels; i += PIXELS) {
            const struct piece part = {piece->image,
                                       piece->pixel + i,
                                       min(PIXELS, piece->pixels - i),
                                       piece->channel + c,
                                       min(CHANNELS, piece->channels - c),
                                       piece->pitch};
            int32_t *const lanes = sums + i * part.pitch + c;
            requantise_channels(q, part.channel, part.channels,
                                (struct rest){lanes, bytes, part.pixels, part.pitch, CHANNELS, 0, 0, 0});
            for (int64_t k = 0; k < part.pixels; k++) pixels[k] = k * CHANNELS;
            for (int64_t k = 0; k < part.channels; k++) planes[k] = k * target->pixels;
            const struct runs runs = {bytes, pixels, 0, part.pixels, part.channels, target->type, 0};
            void *first = element((void *)q->args[1], image_offset(target, part.image, part.channel, part.pixel), U8);
            if (transpose_narrowing(
                    &(struct narrow_rows){.base = first, .offsets = planes, .type = target->type, .is_cached = true},
                    &runs))
                continue;
            read_runs(lanes, part.pitch, &runs);
            write_pixels((void *)q->args[1], target, &part, lanes, false);
        }
}

void requantise(const struct requantiser *q, const struct piece *piece, int32_t *sums) {
    const struct image *target = q->target;
    const int64_t size = size_of(target->type), block = target->block, end = piece->channel + piece->channels;
    if (block == 1 && target->channels > 1) return requantise_planes(q, piece, sums);
    struct rest rest = {.pixels = piece->pixels, .pitch = piece->pitch, .step = block * size};
    if (q->add) {
        rest.residual = (int64_t)(q->args[q->add->operand] - q->args[1]);
        rest.sign = 128 * (q->add->image.type == S8);
    }
    for (int64_t channel = piece->channel, count; channel < end; channel += count) {
        count = (block < target->channels ? min(end, round_up(channel + 1, block)) : end) - channel;
        rest.sums = sums + (channel - piece->channel);
        rest.to = element((void *)q->args[1], image_offset(target, piece->image, channel, piece->pixel), target->type);
        requantise_channels(q, channel, count, rest);
        if (channel + count == target->channels && end != block && end % block)
            zero_runs(rest.to + count * size, piece->pixels, rest.step, (block - end % block) * size);
    }
}
