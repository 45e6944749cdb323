/* Depthwise convolution of blocked u8, one plane at a time. Each row of the source is widened once into a ring, as
 * pairs of adjacent pixels less their zero point, so that one multiplication takes two taps and there are no borders.
 */
#include "convolution.h"
#include "requantise.h"

enum { WIDEST = 7, GROUP = 4 }; /* outputs summed at once */
enum { HELD = 96 };             /* vectors of sums that wait to be requantised */

/* Constants, of which each combination has its own loop. */
struct shape {
    int side, stride;
    bool vnni;
};

/* The pairs that a tile's row of outputs reads, one for each stride. Only those from `first` to `end` are whole. */
struct columns {
    int64_t origin, first, end, width; /* pair 0 starts at column `origin`, of `width` */
    bool has_left, has_right;          /* half a pair, on either side of the whole ones */
    int32_t zero_point;
};

INLINE int64_t ring_pitch(int64_t outputs) { return outputs + GROUP + WIDEST; }

size_t pairs_bytes(const struct convolution_plan *plan) {
    return 4 * VL * (WIDEST + 1) * ring_pitch(plan->patch.axes[W].tile);
}

INLINE vi load_pair(const uint8_t *from, int32_t zero_point) {
#if defined(ISA_avx512)
    const vi order = (lane_numbers() + 16) << 16 | lane_numbers();
    const __m512i words =
        _mm512_permutexvar_epi16(M(order), _mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)from)));
    return (vi)_mm512_sub_epi16(words, _mm512_set1_epi16((int16_t)zero_point));
#elif defined(ISA_avx2)
    const vi order = (lane_numbers() + 8) << 16 | lane_numbers() | (int32_t)0x80008000;
    const __m256i words =
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from)), M(order));
    return (vi)_mm256_sub_epi16(words, _mm256_set1_epi16((int16_t)zero_point));
#else
    return ((load_lanes(from, U8, VL) - zero_point) & 0xffff) | (load_lanes(from + VL, U8, VL) - zero_point) * 0x10000;
#endif
}

INLINE struct columns find_columns(struct shape shape, const struct task *task) {
    const struct patch_axis *w = &task->plan->patch.axes[W];
    const int64_t stride = shape.stride, origin = task->tile.first[W] * stride + w->starts[0];
    const int64_t count = task->tile.count[W] + (shape.side - 1) / stride;
    const int64_t first = min(ceil_div(max(-origin, 0), stride), count);
    const int64_t end = max(min(ceil_div(max(w->source - 1 - origin, 0), stride), count), first);
    return (struct columns){origin,
                            first,
                            end,
                            w->source,
                            first > 0 && origin + (first - 1) * stride == -1,
                            end < count && origin + end * stride == w->source - 1,
                            -task->plan->patch.offset};
}

INLINE void widen_row(int stride, const struct columns *c, vi *to, const uint8_t *row) {
    if (c->has_left) to[c->first - 1] = (load_lanes(row, U8, VL) - c->zero_point) * 0x10000;
    if (c->has_right) to[c->end] = (load_lanes(row + (c->width - 1) * VL, U8, VL) - c->zero_point) & 0xffff;
    _Pragma("GCC unroll 4") for (int64_t i = c->first; i < c->end; i++) to[i] =
        load_pair(row + (c->origin + i * stride) * VL, c->zero_point);
}

/* One vector of channels' weights in pairs, the last of each row with a zero. */
INLINE void pair_weights(int side, const struct task *task, int64_t channel, vi pairs[]) {
    const struct convolution_plan *plan = task->plan;
    const float *panel = (const float *)task->weights + channel / PANEL * side * side * PANEL + channel % PANEL;
    UNROLLED (int y = 0; y < side; y++)
        UNROLLED (int x = 0; x < side; x++) {
            const int tap = plan->flip ? side * side - 1 - y * side - x : y * side + x, at = (y * (side + 1) + x) / 2;
            const vu weight =
                (vu) __builtin_convertvector(vf_load(panel + tap * PANEL), vi) - (uint32_t)plan->weights_zero_point;
            pairs[at] = x % 2 ? pairs[at] | (vi)(weight << 16) : (vi)(weight & 0xffff);
        }
}

INLINE vi add_pair(bool vnni, vi sum, vi a, vi b) {
#ifdef ISA_avx512
    if (vnni) return add_dot_pairs(sum, a, b);
#endif
    return (void)vnni, add_in_place(sum, dot_pairs(a, b));
}

INLINE void sum_group(struct shape shape, const vi *const lines[], const vi *weights, vi bias, int64_t x, vi sums[]) {
    const int pairs = (shape.side + 1) / 2, step = 2 / shape.stride;
    if (shape.side > 3) weights = (const vi *)opaque(weights); /* too many for the registers */
    UNROLLED (int u = 0; u < GROUP; u++) sums[u] = bias;
    UNROLLED (int y = 0; y < shape.side; y++) {
        const vi *line = (const vi *)opaque(lines[y] + x);
        vi row[(WIDEST + 1) / 2];
        UNROLLED (int k = 0; k < pairs; k++) row[k] = (vi)held((vf)weights[y * pairs + k]);
        UNROLLED (int i = 0; i < GROUP + (pairs - 1) * step; i++) {
            const vi pair = shape.side > 3 ? (vi)held((vf)line[i]) : line[i];
            UNROLLED (int k = 0; k < pairs; k++) {
                const int u = i - k * step;
                if (u >= 0 && u < GROUP) sums[u] = add_pair(shape.vnni, sums[u], pair, row[k]);
            }
        }
    }
}

/* The last group overlaps the one before it. */
INLINE void sum_row(struct shape shape, const vi *const lines[], const vi *weights, vi bias, int64_t count, int32_t *to,
                    int64_t pitch) {
    vi sums[GROUP];
    if (count < GROUP) {
        sum_group(shape, lines, weights, bias, 0, sums);
        UNROLLED (int u = 0; u < GROUP - 1; u++)
            if (u < count) vi_store(to + u * pitch, sums[u]);
        return;
    }
    for (int64_t next = 0; next < count; next += GROUP) {
        const int64_t x = min(next, count - GROUP);
        sum_group(shape, lines, weights, bias, x, sums);
        UNROLLED (int u = 0; u < GROUP; u++) vi_store(to + (x + u) * pitch, sums[u]);
    }
}

/* In a pass of its own: at the end of each sum, its long chain of steps would hold up the next ones. */
static __attribute__((noinline)) void requantise_sums(const struct requantiser *shared, char *to, const int32_t *sums,
                                                      int64_t pixels) {
    const struct requantiser q = *shared;
    requantise_pixels(U8, &q, to, VL, sums, VL, pixels, VL);
}

INLINE void convolve_plane(struct shape shape, const struct task *task, const struct columns columns, int64_t n,
                           int64_t channel) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *h = &plan->patch.axes[H];
    const struct box *tile = &task->tile;
    const int side = shape.side, lanes = (int)min(VL, task->channel + task->channels - channel);
    const int64_t image = tile->first[N] + n, count = tile->count[W], pitch = ring_pitch(count),
                  line = columns.width * VL;
    const int64_t width = plan->patch.axes[W].target, height = h->source, rows = tile->count[H];
    const uint8_t *plane = (const uint8_t *)task->args[0] + image_offset(&plan->patch.image, image, channel, 0);
    char *const out = task->finish.out
                          ? (char *)task->finish.out +
                                image_offset(&plan->target, image, channel, tile->first[H] * width + tile->first[W])
                          : NULL;
    const vi bias = task->bias ? load_bytes(task->bias + channel, 4 * lanes) : (vi){0};
    const struct requantiser q = out ? requantiser(&plan->chain, task->args, channel, lanes) : (struct requantiser){0};
    vi weights[WIDEST * (WIDEST + 1) / 2], *const ring = task->scratch, *const zeros = ring + side * pitch,
                                                  *slot = ring;
    pair_weights(side, task, channel, weights);
    const vi *lines[WIDEST] = {0};
    int64_t waiting = 0;
    int64_t source = tile->first[H] * shape.stride + h->starts[0];
    for (int64_t y = 0, missing = side; y < rows; y++, missing = shape.stride) {
        for (; missing; missing--, source++, slot = slot + pitch < zeros ? slot + pitch : ring) {
            const bool is_inside = (uint64_t)source < (uint64_t)height;
            UNROLLED (int i = 0; i < side - 1; i++) lines[i] = lines[i + 1];
            lines[side - 1] = is_inside ? slot : zeros;
            if (is_inside) widen_row(shape.stride, &columns, slot, plane + source * line);
        }
        if (!out) {
            sum_row(shape, lines, weights, bias, count,
                    task->sums + (n * rows + y) * count * task->pitch + channel - task->channel, task->pitch);
            continue;
        }
        sum_row(shape, lines, weights, bias, count, task->sums + waiting * VL, VL), waiting += count;
        if (waiting < HELD && count == width && y + 1 < rows) continue;
        requantise_sums(&q, out + (y * width + count - waiting) * VL, task->sums, waiting), waiting = 0;
    }
    for (int64_t y = 0; lanes < VL && out && y < rows; y++)
        zero_runs(out + y * width * VL + lanes, count, VL, VL - lanes);
}

INLINE void convolve_tile(struct shape shape, const struct task *task) {
    const struct columns columns = find_columns(shape, task);
    memset(task->scratch, 0, 4 * VL * (shape.side + 1) * ring_pitch(task->tile.count[W]));
    for (int64_t n = 0; n < task->tile.count[N]; n++)
        for (int64_t channel = task->channel; channel < task->channel + task->channels; channel += VL)
            convolve_plane(shape, task, columns, n, channel);
}

/* A function each: the compiler's time grows faster than a function's length. */
#define WINDOW_FUNCTION(name, side, stride) \
    static __attribute__((noinline)) void name(const struct task *task) { \
        if (VL == 16 && task->plan->vnni) convolve_tile((struct shape){side, stride, true}, task); \
        else convolve_tile((struct shape){side, stride, false}, task); \
    }
WINDOW_FUNCTION(three_by_one, 3, 1)
WINDOW_FUNCTION(three_by_two, 3, 2)
WINDOW_FUNCTION(five_by_one, 5, 1)
WINDOW_FUNCTION(five_by_two, 5, 2)
WINDOW_FUNCTION(seven_by_one, 7, 1)
WINDOW_FUNCTION(seven_by_two, 7, 2)

void convolve_pairs(const struct task *task) {
    const struct patch_axis *w = &task->plan->patch.axes[W];
    if (w->kernel == 3) w->stride == 1 ? three_by_one(task) : three_by_two(task);
    else if (w->kernel == 5) w->stride == 1 ? five_by_one(task) : five_by_two(task);
    else w->stride == 1 ? seven_by_one(task) : seven_by_two(task);
}
