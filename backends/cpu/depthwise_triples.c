/* 3x3 depthwise bytes on AVX2, read where they lie, and summed and requantised a strip at a time. */
#ifdef ISA_avx2
#include "depthwise_triples_sums.h"

enum { BUNDLE = 4 * VL }; /* channels of a pixel */

/* For four vectors that are too near a tie, in the order that their estimates would have. */
static __attribute__((noinline)) vi packed_in_full(const struct requantiser *q, const union filter filters[], int parts,
                                                   const vi sums[4]) {
    struct factors f[4];
    EACH (u) f[u] = filters[u & (parts - 1)].factors;
    return vi_permute(in_full(q, f, adjacent_sums(4, sums)), (vi){0, 2, 4, 6, 1, 3, 5, 7});
}

struct target {
    char *to;
    int64_t line, move; /* to the next row, and to the next four vectors */
    vi kept;            /* not the padding of a block */
};

INLINE void store_four(struct shape shape, bool adjusts, struct target *target, vi bytes) {
    if (shape.is_blocked && adjusts) bytes &= target->kept;
    if (shape.is_blocked && shape.stride == 2) bytes = INTRINSIC(permute4x64_epi64, M(bytes), 0xd8);
    vi_store(target->to, bytes);
    target->to += target->move;
    if (!shape.is_blocked) target->move = target->line - target->move;
}

/* The next four vectors are estimated meanwhile, since each step waits on the last. So there are four past the end. */
INLINE void store_strip(struct shape shape, bool adjusts, const struct requantiser *q, const union filter filters[],
                        const vi *sums, int64_t rows, struct target target) {
    const int parts = part_count(shape);
    for (const vi *end = sums + rows * 2 * parts;; sums += 4) {
        struct factors f[4];
        EACH_PART (part) f[part] = filters[part].factors;
        const struct limits limits = q->limits;
        const vi closeness = q->closeness;
        vw pairs[2];
        for (estimate(f, adjacent_sums(parts, sums), 0, pairs); sums < end; sums += 4) {
            if (__builtin_expect(is_near_tie(pairs, closeness), false)) break;
            const vi bytes = whole_steps(pairs);
            estimate(f, adjacent_sums(parts, sums + 4), 0, pairs);
            store_four(shape, adjusts, &target, adjusts ? adjusted(bytes, limits) : bytes);
        }
        if (sums == end) return;
        store_four(shape, adjusts, &target, packed_in_full(q, filters, parts, sums));
    }
}

/* Some rows of the target, from `y` on: of one block, or of adjacent channels, with filters for each bundle of 32. */
struct band {
    const char *source; /* at the start of the plane */
    char *target;
    const union filter *filters;
    int64_t y, rows, channels;
};

/* An outer load that meets the padding. In blocks it also holds three real pixels, so it is made in `edge`. */
INLINE struct walk at_edge(struct shape shape, bool is_left, struct walk inward, int64_t rows, const vi *padding,
                           vi *edge) {
    if (!shape.is_blocked) return (struct walk){(const char *)padding, 0};
    for (int64_t y = 0; y < rows; y++, descend(&inward)) {
        const __m256i pixels = M(vi_load(inward.from));
        edge[y] = is_left ? INTRINSIC(blend_epi32, _mm256_permute4x64_epi64(pixels, 0x90), M(*padding), 0x03)
                          : INTRINSIC(blend_epi32, _mm256_permute4x64_epi64(pixels, 0xf9), M(*padding), 0xc0);
    }
    return (struct walk){(const char *)edge, sizeof *edge};
}

/* Blocks fetch the next band of the source and the target, from `soon` on. Pixels fetch the next strip's. */
INLINE struct walk to_fetch(struct shape shape, int part, const struct strip *strip, const struct target *target,
                            const char *soon[2]) {
    const int stride = shape.stride;
    if (shape.is_blocked) {
        const struct walk ahead = {soon[part], 4 * VL * (part ? 1 : stride * stride)};
        soon[part] += strip->rows * ahead.line;
        return ahead;
    }
    if (part >= 2) return (struct walk){target->to + part * strip->step, target->line};
    return (struct walk){strip->inner.from + (2 + (1 + part) * stride) * strip->step, stride * strip->inner.line};
}

/* The last strip overlaps the one before it, as does the last bundle. */
INLINE void convolve_band(struct shape shape, const struct job *job, const struct band *band) {
    const struct depthwise_triples_plan *plan = job->plan;
    const int stride = shape.stride, columns = strip_columns(shape), last = load_place(shape, load_count(shape) - 1);
    const int64_t step = shape.is_blocked ? VL : plan->source.block, line = plan->width * step;
    const int64_t top = band->y * stride - plan->top, end = top + (band->rows - 1) * stride + SIDE;
    const int64_t real_rows = min(end, plan->height) - max(top, 0);
    const vi padding = in_each_byte(plan->zero_point & 0xff), channels = lane_numbers() % 2 * 0x04040404 + 0x03020100;
    const bool adjusts = job->requantiser.adjusts || band->channels < VL;
    struct strip strip = {.step = step, .rows = band->rows, .padding = padding};
    strip.pads_top = top < 0;
    strip.pads_bottom = end > plan->height;
    struct target target = {.line = plan->columns * step,
                            .kept = INTRINSIC(cmpgt_epi8, M(in_each_byte(min(band->channels, VL))), M(channels))};
    const char *const source = band->source + max(top, 0) * line;
    char *const to = band->target + band->y * target.line;
    const char *soon[2] = {source + real_rows * line, to + band->rows * target.line};
    for (int64_t next = 0; next < plan->columns; next += columns) {
        const int64_t x = min(next, plan->columns - columns), left = x * stride - plan->left;
        const bool pads_right = left + (columns - 1) * stride + SIDE > plan->width;
        const union filter *filters = band->filters;
        for (int64_t c = 0; c < (shape.is_blocked ? 1 : band->channels); c += BUNDLE, filters += 4) {
            const int64_t channel = shape.is_blocked ? 0 : min(c, band->channels - BUNDLE);
            vi sums[MOST_STRIP_ROWS * 2 * 4 + 4], edges[2][2 * MOST_STRIP_ROWS + 1];
            strip.inner = (struct walk){source + channel + (left + 1) * step, line};
            const struct walk before_last = {strip.inner.from + (last - 2) * step, line};
            strip.first = left < 0 ? at_edge(shape, true, strip.inner, real_rows, &padding, edges[0])
                                   : (struct walk){strip.inner.from - step, line};
            strip.last = pads_right ? at_edge(shape, false, before_last, real_rows, &padding, edges[1])
                                    : (struct walk){before_last.from + step, line};
            target.to = to + x * step + channel, target.move = shape.is_blocked ? target.line : step;
            EACH_PART (part)
                sum_part(shape, part, (const union filter *)opaque(filters + part), strip, sums + part,
                         to_fetch(shape, part, &strip, &target, soon));
            if (adjusts) store_strip(shape, true, &job->requantiser, filters, sums, strip.rows, target);
            else store_strip(shape, false, &job->requantiser, filters, sums, strip.rows, target);
        }
    }
}

typedef void band_function(const struct job *job, const struct band *band);
#define EACH_SHAPE(X) X(0, 0, 1) X(0, 0, 2) X(0, 1, 1) X(0, 1, 2) X(1, 0, 1) X(1, 0, 2) X(1, 1, 1) X(1, 1, 2)
#define FUNCTION(is_blocked, is_signed, stride) \
    static void band_##is_blocked##is_signed##stride(const struct job *job, const struct band *band) { \
        convolve_band((struct shape){is_blocked, is_signed, stride}, job, band); \
    }
#define ENTRY(is_blocked, is_signed, stride) [is_blocked][is_signed][stride - 1] = band_##is_blocked##is_signed##stride,
EACH_SHAPE(FUNCTION)

/* Tasks are in the order of memory. */
static void convolve_tile(const void *context, void *scratch, int64_t task) {
    static band_function *const functions[2][2][2] = {EACH_SHAPE(ENTRY)};
    const struct job *job = context;
    const struct depthwise_triples_plan *plan = job->plan;
    const bool is_blocked = plan->source.block == VL;
    band_function *const convolve = functions[is_blocked][plan->source.type == S8][plan->stride - 1];
    const int64_t channel_tiles = ceil_div(plan->source.channels, plan->tile_channels);
    int64_t first = is_blocked ? 0 : next_digit(&task, channel_tiles);
    const int64_t y = next_digit(&task, ceil_div(plan->rows, plan->tile_rows)) * plan->tile_rows;
    first = (is_blocked ? next_digit(&task, channel_tiles) : first) * plan->tile_channels;
    const int64_t end = min(first + plan->tile_channels, plan->source.channels), image = task * plan->tile_images;
    const int64_t y_end = min(y + plan->tile_rows, plan->rows);
    union filter *const filters = scratch;
    struct band band = {.filters = filters};
    for (int64_t channel = first; channel < end; channel += band.channels) {
        band.channels = is_blocked ? min(VL, end - channel) : end - channel;
        if (is_blocked) prepare(job, channel, 0, filters);
        for (int64_t c = 0; !is_blocked && c < band.channels; c += BUNDLE)
            BOTH (u) prepare(job, channel + min(c, band.channels - BUNDLE) + u * VL, 2 * VL, filters + c / VL + 2 * u);
        for (int64_t n = image; n < min(image + plan->tile_images, plan->images); n++) {
            const int64_t at = n * round_up(plan->source.channels, VL) + (is_blocked ? channel : 0),
                          beside = is_blocked ? 0 : channel;
            band.source = (const char *)job->args[0] + at * plan->source.pixels + beside;
            band.target = (char *)job->args[1] + at * plan->target.pixels + beside;
            for (band.y = y; band.y < y_end; band.y += plan->strip_rows)
                band.rows = min(plan->strip_rows, y_end - band.y), convolve(job, &band);
        }
    }
}

KERNEL(depthwise_triples) {
    const struct job job = {plan, args, requantiser(&plan->chain, &plan->target, args, 0, plan->target.channels)};
    const int64_t tasks = ceil_div(plan->images, plan->tile_images) * ceil_div(plan->rows, plan->tile_rows) *
                          ceil_div(plan->source.channels, plan->tile_channels);
    const size_t filters = plan->source.block == VL ? 2 : round_up(plan->tile_channels, BUNDLE) / VL;
    return parallel(threads, (struct work){convolve_tile, &job, tasks, filters * sizeof(union filter), 0});
}
#endif
