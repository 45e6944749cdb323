/* The usual forward pass: f32 across channels with beta 3/4, written straight into the result. */
#include "lrn.h"

/* `length` floats, at least STRIDE, straight into the result. The taps are `step` apart, and the last group overlaps.
 */
INLINE void normalise_run(int64_t taps, const struct lrn_plan *plan, const float *first_tap, int64_t step,
                          const float *x, float *out, int64_t length, const float *soon) {
    const float alpha = plan->alpha, k = plan->k;
    for (int64_t next = 0; next < length; next += STRIDE) {
        const int64_t i = min(next, length - STRIDE);
        const char *from = (const char *)(first_tap + i);
        vf sum[TOGETHER], factor[TOGETHER], unused[TOGETHER];
        EACH (u) sum[u] = (vf){0};
        for (int64_t tap = 0; tap < taps; tap++, from = opaque(from + 4 * step)) {
            EACH (u) {
                const vf v = vf_load(from + 4 * u * VL);
                sum[u] = tap || !__builtin_constant_p(taps) ? add_times(sum[u], v, v) : v * v;
            }
        }
        UNROLLED (int line = 0; line < STRIDE; line += LINE)
            prefetch(soon, 4 * (i + line)), prefetch(out, 4 * (i + line) + 512);
        EACH (u) sum[u] = k + alpha * sum[u];
        find_factors(sum, 0.75f, true, factor, unused);
        EACH (u) vf_store(out + i + u * VL, vf_load(x + i + u * VL) * factor[u]);
    }
}

static void normalise_any_run(int64_t taps, const struct lrn_plan *plan, const float *first_tap, int64_t step,
                              const float *x, float *out, int64_t length, const float *soon) {
    if (taps == 5) normalise_run(5, plan, first_tap, step, x, out, length, soon);
    else if (taps == 3) normalise_run(3, plan, first_tap, step, x, out, length, soon);
    else normalise_run(taps, plan, first_tap, step, x, out, length, soon);
}

/* Planes are read where they lie, and adjacent channels are staged only once. */
void normalise_directly(const struct job *job, float *staged, const struct tile *tile, int64_t first, int64_t end) {
    const struct lrn_plan *plan = job->plan;
    const float *src = (const float *)job->src + tile->offset;
    float *out = (float *)job->out + tile->offset;
    if (plan->lines.extent == 1) {
        const int64_t taps = plan->along[0] + plan->along[1] + 1, stride = plan->segments.stride;
        for (int64_t i = 0; i < tile->segments; i++) {
            const float *x = staged + i * plan->pitch;
            if (i % 4 == 0) /* a few pixels ahead, since unaligned loads cannot follow their stores closely */
                read_runs((int32_t *)x + (i ? 4 : 0) * plan->pitch, plan->pitch,
                          &(struct runs){src + (i ? i + 4 : 0) * stride, NULL, stride,
                                         min(i ? 4 : 8, tile->segments - (i ? i + 4 : 0)), tile->lanes, F32, 0});
            normalise_any_run(taps, plan, x - plan->along[0], 1, x, out + i * stride, tile->lanes,
                              src + (i + 12) * stride);
        }
        return;
    }
    for (int64_t line = first, stride = plan->lines.stride; line < end; line++) {
        const int64_t low = max(0, line - plan->across[0]), high = min(line + plan->across[1], plan->lines.extent - 1);
        normalise_any_run(high - low + 1, plan, src + low * stride, stride, src + line * stride, out + line * stride,
                          tile->lanes, src + (high + 1) * stride);
    }
}

#ifndef ISA_portable
/* The lanes of `low` from `count` on, and then those of `high`. */
#ifdef ISA_avx512
#define SHIFTED(low, high, count) ((vf)_mm512_alignr_epi32((__m512i)(high), (__m512i)(low), count))
#else
#define MIDDLE(low, high) ((__m256i)_mm256_permute2f128_ps(low, high, 0x21))
#define SHIFTED(low, high, count) \
    ((vf)(count < 4 ? _mm256_alignr_epi8(MIDDLE(low, high), (__m256i)(low), count % 4 * 4) \
                    : _mm256_alignr_epi8((__m256i)(high), MIDDLE(low, high), count % 4 * 4)))
#endif

/* Whole vectors of channels, and windows of 3 or 5: the neighbouring channels are shifted in from the vectors `before`
 * and `after`, which lie in the adjacent blocks; or without those, beside it in this one pixel. */
INLINE void normalise_block(int reach, bool is_pixel, const struct lrn_plan *plan, const float *x, const float *before,
                            const float *after, float *out, int64_t length, bool stream) {
    const float alpha = plan->alpha, k = plan->k;
    const int64_t ahead = is_pixel ? 4096 : 8 * plan->lanes.stride;
    for (int64_t next = 0; next < length; next += STRIDE) {
        const int64_t i = min(next, length - STRIDE);
        vf sum[TOGETHER], factor[TOGETHER], unused[TOGETHER];
        EACH (u) {
            const int64_t at = i + u * VL;
            vf low = {0}, own = vf_load(x + at), high = {0};
            if (!is_pixel) low = vf_load(before + at), high = vf_load(after + at);
            if (is_pixel && (u || i)) low = vf_load(x + at - VL);
            if (is_pixel && (u < TOGETHER - 1 || i + STRIDE < length)) high = vf_load(x + at + VL);
            low *= low, own *= own, high *= high;
            sum[u] = SHIFTED(low, own, (VL - 1)) + own + SHIFTED(own, high, 1);
            if (reach == 2) sum[u] += SHIFTED(low, own, (VL - 2)) + SHIFTED(own, high, 2);
            sum[u] = k + alpha * sum[u];
        }
        UNROLLED (int line = 0; line < STRIDE; line += LINE) {
            prefetch(x + i + line, ahead);
            if (!stream) prefetch(out + i + line, ahead / 2);
        }
        find_factors(sum, 0.75f, true, factor, unused);
        EACH (u) put_lanes((int32_t *)out + i + u * VL, (vi)(vf_load(x + i + u * VL) * factor[u]), false, stream);
    }
}

void normalise_vectors(const struct job *job, const float *zeros, const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const int64_t stride = plan->lanes.stride, length = tile->segments * VL;
    const float *x = (const float *)job->src + tile->offset;
    float *out = (float *)job->out + tile->offset;
    const bool overlaps = plan->block > VL && plan->block % STRIDE; /* so lines would be streamed twice */
    const bool stream = plan->stream && (uintptr_t)out % (4 * VL) == 0 && !overlaps;
    for (int64_t i = 0; plan->block > VL && i < tile->segments; i++, x += plan->block, out += plan->block) {
        if (plan->along[0] == 2) normalise_block(2, true, plan, x, NULL, NULL, out, plan->block, stream);
        else normalise_block(1, true, plan, x, NULL, NULL, out, plan->block, stream);
    }
    for (int64_t lane = 0; plan->block == VL && lane < tile->lanes; lane += VL, x += stride, out += stride) {
        const float *before = lane ? x - stride : zeros, *after = lane + VL < tile->lanes ? x + stride : zeros;
        if (plan->along[0] == 2) normalise_block(2, false, plan, x, before, after, out, length, stream);
        else normalise_block(1, false, plan, x, before, after, out, length, stream);
    }
}
#endif
