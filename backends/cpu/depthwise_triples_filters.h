/* The weights of depthwise_triples.c, in a form that takes three instructions for a row of taps, where s16 takes four.
 *
 * vpmaddubsw multiplies bytes, but saturates each pair's sum to s16. So taps (a, b, c) meet the pixels (p, q, q, r) as
 * (a p + rest q) + |c| (times q + sign(c) r), where b = times |c| + rest and `rest` has the opposite sign to a.
 * Neither bracket can saturate, and vpmaddwd multiplies them by 1 and |c| as it adds them. */
#pragma once
#include "product.h"
#include "requantise_lanes.h"

enum { SIDE = 3 };

/* What one vector of channels needs. */
union filter {
    struct {
        struct taps {
            vi bytes, multipliers;
        } rows[SIDE];
        vi bias;
        struct factors factors;
    };
    vi vectors[2 * SIDE + 5];
};

INLINE struct taps split_taps(vi a, vi b, vi c) {
    const vi size = vi_max(INTRINSIC(abs_epi32, M(c)), vi_splat(1)), sign = INTRINSIC(sign_epi32, M(vi_splat(1)), M(c));
    const vf quotient = _mm256_floor_ps(to_float(b + vi_where(a > 0, size - 1)) / to_float(size));
    const vi times = vi_max(__builtin_convertvector(quotient, vi), -128 - sign), rest = b - dot_pairs(times, size);
    const vi bytes = (a & 0xff) | (rest & 0xff) << 8 | (times & 0xff) << 16 | (vi)((vu)sign << 24);
    const vmask saturates = a + rest < -128; /* only (-128, -128, -1), which is 128 (-p - q) - r */
    return (struct taps){vi_select(saturates, vi_splat((int32_t)0xff00ffff), bytes),
                         size << 16 | (1 + vi_where(saturates, vi_splat(127)))};
}

INLINE vi plus_row(vi sum, vi word, struct taps taps) {
    return add_in_place(dot_pairs(INTRINSIC(maddubs_epi16, M(word), M(taps.bytes)), taps.multipliers), sum);
}

struct job {
    const struct depthwise_triples_plan *plan;
    const uintptr_t *args;
    struct requantiser requantiser;
};

INLINE union filter filter_of(const struct job *job, uint64_t channel, int lanes) {
    const struct depthwise_triples_plan *plan = job->plan;
    const float *panel = (const float *)job->args[plan->weights] + channel / PANEL * SIDE * SIDE * PANEL;
    const vmask is_real = first_lanes(lanes);
    union filter filter;
    vi total = {0};
    UNROLLED (int y = 0; y < SIDE; y++) {
        vi taps[SIDE];
        UNROLLED (int x = 0; x < SIDE; x++) {
            const vf tap = vf_where(is_real, vf_load(panel + (y * SIDE + x) * PANEL + channel % PANEL));
            total += taps[x] = __builtin_convertvector(tap, vi) - plan->weights_zero_point;
        }
        filter.rows[y] = split_taps(taps[0], taps[1], taps[2]);
    }
    const vi bias = plan->bias ? load_bytes((const int32_t *)job->args[plan->bias] + channel, 4 * lanes) : (vi){0};
    const int32_t zero_point = plan->zero_point + 128 * (plan->source.type == S8);
    filter.bias = (vi)((vu)bias - (vu)dot_pairs(total, vi_splat(zero_point)));
    filter.factors = factors(&job->requantiser, channel, lanes);
    return filter;
}

/* The filters of two parts: from these channels, and those `apart` after them. */
static __attribute__((noinline)) void prepare(const struct job *job, int64_t channel, int64_t apart,
                                              union filter parts[2]) {
    const int lanes = (int)min(VL, job->plan->source.channels - channel);
    const union filter low = filter_of(job, channel, lanes), high = apart ? filter_of(job, channel + apart, VL) : low;
    UNROLLED (size_t i = 0; i < sizeof low / sizeof(vi); i++) {
        parts[0].vectors[i] = INTRINSIC(permute2x128_si256, M(low.vectors[i]), M(high.vectors[i]), 0x20);
        parts[1].vectors[i] = INTRINSIC(permute2x128_si256, M(low.vectors[i]), M(high.vectors[i]), 0x31);
    }
}
