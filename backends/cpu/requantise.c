/* Requantises a piece of sums, in strips of channels whose factors stay in registers. */
#include "requantise_lanes.h"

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

/* The bound on the errors of these channels' estimates. Those whose bias is over MOST_BIAS have none. */
static int32_t margin_of(const struct requantiser *q, int64_t first, int64_t end) {
    const struct parameter *shifts = &q->dequantise->parameters[2];
    vf most = {0};
    for (int64_t channel = first; channel < (shifts->arg ? end : first + 1); channel += VL) {
        const vf bias = vf_abs(parameter_lanes(shifts, q->args, channel, (int)min(VL, end - channel)) * q->gain);
        most = vf_max(vf_where(is_estimated(bias), bias), most);
    }
    UNROLLED (int half = VL / 2; half; half /= 2) most = vf_max(most, (vf)vi_permute((vi)most, lane_numbers() ^ half));
    return LEAST_MARGIN + (int32_t)(most[0] / (BIAS_PER_UNIT * STEP));
}

struct requantiser requantiser(const struct chain *chain, const uintptr_t *args, int type, int64_t first, int64_t end) {
    const struct step *clamp = chain->count == 3 ? chain->steps + 1 : NULL, *last = chain->steps + chain->count - 1;
    const int32_t sign = type == S8 ? 128 : 0, zero_point = (int32_t)last->parameters[1].value + sign;
    struct requantiser q = {.limits.sign = in_each_byte(sign),
                            .dequantise = chain->steps,
                            .args = args,
                            .low = clamp ? clamp->parameters[0].value : -INFINITY,
                            .high = clamp ? clamp->parameters[1].value : INFINITY,
                            .scale = last->parameters[0].value,
                            .gain = STEP / last->parameters[0].value,
                            .zero_point = zero_point};
    const int32_t margin = margin_of(&q, first, end);
    q.origin = (float)((zero_point - 128) * STEP + STEP / 2 + margin), q.closeness = closeness_within(margin);
    const vi ends = in_steps(&q, (vf){-INFINITY, INFINITY}); /* the scale may be negative */
    q.limits.lowest = in_each_byte(min(ends[0], ends[1])), q.limits.highest = in_each_byte(max(ends[0], ends[1]));
    q.adjusts = sign || q.limits.lowest[0] || ~q.limits.highest[0];
    return q;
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
/* Stops at four vectors that it cannot tell. The next four are estimated meanwhile, since each step waits on the last.
 */
INLINE void store_estimates(struct strip strip, const struct requantiser *q, const struct factors f[], struct rest *r) {
    const int pixels = 4 / strip.vectors;
    const struct limits limits = q->limits;
    const vi closeness = q->closeness;
    const int32_t *last = r->sums + (r->pixels - pixels) * r->pitch;
    vw pairs[2];
    for (estimate(strip.vectors, f, r->sums, r->pitch, pairs); r->pixels >= pixels; move_on(r, pixels)) {
        if (__builtin_expect(is_near_tie(pairs, closeness), false)) return;
        vi bytes = vi_permute(whole_steps(pairs), lane_numbers() % (VL / 4) * 4 + lane_numbers() / (VL / 4));
        const int32_t *next = element(r->sums, pixels * r->pitch, S32);
        estimate(strip.vectors, f, (const int32_t *)opaque(next < last ? next : last), r->pitch, pairs);
        if (strip.adjusts) bytes = adjusted(bytes, limits);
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
        store_bytes(rest.to, narrow_u8(steps) ^ q->limits.sign, rest.lanes);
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
