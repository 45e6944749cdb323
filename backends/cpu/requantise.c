/* One multiplication and addition estimate each result in fixed point. That rounds as the true quotient does unless it
 * is close to half a step, so only the few vectors that hold such a lane are worked out in full. */
#include "requantise.h"

#include "simd/functions.h"

/* In units of its last bit, an estimate is within 7 + b / 64 of the true value, for a bias of b steps. */
enum { FRACTION_BITS = 16, STEP = 1 << FRACTION_BITS, MARGIN = 16, MOST_BIAS = 512 };

/* For one vector of channels: from a sum to its real value, and to its estimate. */
struct factors {
    vf factor, shift, slope, intercept;
};

/* Constants, of which each combination has its own loop. */
struct strip {
    int vectors; /* of each pixel, so that four are one, two or four pixels */
    enum {
        APART,
        ADJOINING,
        RAGGED
    } spacing; /* of the target's pixels; ragged ones have less than a vector of channels */
    bool adjusts;
};

#define EACH(u) UNROLLED (int u = 0; u < 4; u++)

INLINE vi in_steps(const struct requantiser *q, vf real) {
    return quantise_narrow(vf_clamp(real, vf_splat(q->low), vf_splat(q->high)) / q->scale, vi_splat(q->zero_point));
}

INLINE vi in_each_byte(int64_t value) { return vi_splat((int32_t)(0x01010101 * min(max(value, 0), 255))); }

struct requantiser requantiser(const struct chain *chain, const uintptr_t *args, int type) {
    const struct step *first = chain->steps, *last = first + chain->count - 1;
    const bool clamps = chain->count == 3;
    const int32_t sign = type == S8 ? 128 : 0, zero_point = (int32_t)last->parameters[1].value + sign;
    struct requantiser q = {.sign = in_each_byte(sign),
                            .dequantise = first,
                            .args = args,
                            .low = clamps ? first[1].parameters[0].value : -INFINITY,
                            .high = clamps ? first[1].parameters[1].value : INFINITY,
                            .scale = last->parameters[0].value,
                            .gain = STEP / last->parameters[0].value,
                            .origin = (float)((zero_point - 128) * STEP + STEP / 2 + MARGIN),
                            .zero_point = zero_point};
    const vi ends = in_steps(&q, (vf){-INFINITY, INFINITY}); /* the scale may be negative */
    q.lowest = in_each_byte(min(ends[0], ends[1])), q.highest = in_each_byte(max(ends[0], ends[1]));
    q.adjusts = sign || q.lowest[0] || ~q.highest[0];
    return q;
}

/* An estimate that is NaN, or too large for s32, has a fraction of 0, and so counts as close to half a step. */
INLINE struct factors factors(const struct requantiser *q, int64_t channel, int lanes) {
    const vf factor = parameter_lanes(&q->dequantise->parameters[1], q->args, channel, lanes);
    const vf shift = parameter_lanes(&q->dequantise->parameters[2], q->args, channel, lanes), bias = shift * q->gain;
    const vmask is_small = vf_less(vf_abs(bias), vf_splat(MOST_BIAS * STEP));
    return (struct factors){factor, shift, factor * q->gain, vf_select(is_small, bias + q->origin, vf_splat(NAN))};
}

INLINE vf sum_at(int vectors, const int32_t *sums, int64_t pitch, int u) {
    return to_float(vi_load(sums + u / vectors * pitch + u % vectors * VL));
}

INLINE vi in_full(int vectors, const struct requantiser *q, const struct factors f[], const int32_t *sums,
                  int64_t pitch) {
    vi v[4], bytes;
    EACH (u) v[u] = in_steps(q, sum_at(vectors, sums, pitch, u) * f[u % vectors].factor + f[u % vectors].shift);
#ifdef ISA_portable
    EACH (u) store_lanes((char *)&bytes + u * VL, v[u], U8, VL);
#else
    bytes = narrow_four((const int32_t *)v, false, false, 0);
#endif
    return bytes ^ q->sign;
}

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
    int lanes; /* of each vector */
};

INLINE void move_on(struct rest *rest, int64_t pixels) {
    rest->sums += pixels * rest->pitch, rest->to += pixels * rest->step, rest->pixels -= pixels;
}

#ifndef ISA_portable
#ifdef ISA_avx512
#define INTRINSIC(name, ...) ((vi)_mm512_##name(__VA_ARGS__))
#else
#define INTRINSIC(name, ...) ((vi)_mm256_##name(__VA_ARGS__))
#endif

/* Both halves of each lane saturate to a byte: the whole steps as s8, and the fraction, which stays if it is small. */
INLINE void estimate(int vectors, const struct factors f[], const int32_t *sums, int64_t pitch, vw pairs[2]) {
    vi v[4];
    EACH (u)
        v[u] =
            INTRINSIC(cvtps_epi32, sum_at(vectors, sums, pitch, u) * f[u % vectors].slope + f[u % vectors].intercept);
    UNROLLED (int i = 0; i < 2; i++) pairs[i] = (vw)INTRINSIC(packs_epi16, M(v[2 * i]), M(v[2 * i + 1]));
}

INLINE bool is_near_tie(const vw pairs[2]) {
    const vi least = INTRINSIC(min_epu8, M(pairs[0]), M(pairs[1]));
#ifdef ISA_avx512
    return _mm512_testn_epi16_mask(M(least), _mm512_set1_epi16(256 - 2 * MARGIN));
#else
    return ~_mm256_movemask_epi8(_mm256_adds_epu8(M(least), _mm256_set1_epi16(128 - 2 * MARGIN - 256)));
#endif
}

/* As u8. */
INLINE vi whole_steps(const vw pairs[2]) {
    const vi bytes = INTRINSIC(packus_epi16, M(pairs[0] >> 8), M(pairs[1] >> 8)) ^ in_each_byte(128);
    return vi_permute(bytes, lane_numbers() % (VL / 4) * 4 + lane_numbers() / (VL / 4));
}

/* Stops at four vectors that it cannot tell. The next four are estimated meanwhile, since each step waits on the last.
 */
INLINE void store_estimates(struct strip strip, const struct requantiser *q, const struct factors f[], struct rest *r) {
    const int pixels = 4 / strip.vectors;
    const vi lowest = q->lowest, highest = q->highest, sign = q->sign;
    vw pairs[2];
    for (estimate(strip.vectors, f, r->sums, r->pitch, pairs); r->pixels >= pixels; move_on(r, pixels)) {
        if (__builtin_expect(is_near_tie(pairs), false)) return;
        vi bytes = whole_steps(pairs);
        estimate(strip.vectors, f, (const int32_t *)opaque(r->sums + (r->pixels >= 2 * pixels) * pixels * r->pitch),
                 r->pitch, pairs);
        if (strip.adjusts) bytes = INTRINSIC(min_epu8, M(max_bytes(bytes, lowest)), M(highest)) ^ sign;
        store_pixels(strip, r->to, r->step, r->lanes, bytes);
    }
}
#endif

/* The last few pixels overlap those before them. */
INLINE void requantise_strip(int vectors, int spacing, const struct requantiser *q, int64_t channel, struct rest rest) {
    const int pixels = 4 / vectors;
    struct factors f[4];
    UNROLLED (int k = 0; k < vectors; k++) f[k] = factors(q, channel + k * VL, spacing == RAGGED ? rest.lanes : VL);
    while (rest.pixels) {
        if (rest.pixels < pixels) move_on(&rest, rest.pixels - pixels);
#ifndef ISA_portable
        if (q->adjusts) store_estimates((struct strip){vectors, spacing, true}, q, f, &rest);
        else store_estimates((struct strip){vectors, spacing, false}, q, f, &rest);
        if (rest.pixels < pixels) continue;
#endif
        store_pixels((struct strip){vectors, spacing, true}, rest.to, rest.step, rest.lanes,
                     in_full(vectors, (const struct requantiser *)opaque(q), f, rest.sums, rest.pitch));
        move_on(&rest, pixels);
    }
}

/* Fewer than four pixels. */
static void requantise_few(const struct requantiser *q, int64_t channel, struct rest rest) {
    const struct factors f = factors(q, channel, rest.lanes);
    for (; rest.pixels; move_on(&rest, 1)) {
        const vi steps = in_steps(q, sum_at(1, rest.sums, 0, 0) * f.factor + f.shift);
        store_bytes(rest.to, narrow_u8(steps) ^ q->sign, rest.lanes);
    }
}

void requantise(const struct requantiser *q, const struct piece *piece, const int32_t *sums, char *to, int64_t step) {
    for (int64_t done = 0, left = piece->channels, taken; left > 0; done += taken, left -= taken) {
        const struct rest rest = {sums + done, to + done, piece->pixels, piece->pitch, step, (int)min(left, VL)};
#define STRIP(vectors, spacing) \
    (taken = vectors * VL, requantise_strip(vectors, spacing, q, piece->channel + done, rest))
        if (left >= 4 * VL) STRIP(4, APART);
        else if (left >= 2 * VL && rest.pixels >= 2) STRIP(2, APART);
        else if (rest.pixels < 4) taken = VL, requantise_few(q, piece->channel + done, rest);
        else if (left < VL) STRIP(1, RAGGED);
        else step == VL ? STRIP(1, ADJOINING) : STRIP(1, APART);
    }
}
