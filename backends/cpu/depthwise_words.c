/* Depthwise convolution of bytes, and of groups that share a vector. Each vector of channels is copied into a plane of
 * u8 with its padding. A run of outputs makes words from that, of adjacent pixels or of a group's channels, so that
 * one multiplication takes two or four products. The source's zero point goes into the bias. */
#include "depthwise_words.h"
#include "byte_planes.h"

enum { HELD = 2048 / VL }; /* vectors of sums that wait to be requantised */

/* Constants, of which each combination has its own loop. */
struct shape {
    int side, stride, outputs;
    bool has_groups;
    int vnni; /* as in the plan */
};

INLINE int bundle_of(const struct convolution_plan *plan) { return plan->by_planes ? 1 : BUNDLE; }

size_t words_bytes(const struct convolution_plan *plan) {
    return bundle_of(plan) * planes_of(&plan->patch, plan->patch.axes[H].tile, plan->patch.axes[W].tile).size;
}

/* Sixteen bytes, in each part of a vector within which bytes can be shuffled. */
#if defined(ISA_avx512)
#define SPREAD(from) _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)(from)))
#define SHUFFLE _mm512_shuffle_epi8
#elif defined(ISA_avx2)
#define SPREAD(from) _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(from)))
#define SHUFFLE _mm256_shuffle_epi8
#endif

/* In each lane, its own channel of adjacent pixels. */
INLINE vi load_pixels(int vnni, const char *from) {
    const vi lane = lane_numbers();
#if defined(ISA_avx512)
    if (vnni == QUADS) return as_quads(vi_load(from));
    const __m512i order = M(lane * 0x10001), first = _mm512_maskz_shuffle_epi8(0x1111111111111111, SPREAD(from), order);
    return (vi)_mm512_mask_shuffle_epi8(first, 0x4444444444444444, SPREAD(from + VL), order);
#elif defined(ISA_avx2)
    return (void)vnni, (vi)SHUFFLE(SPREAD(from), M((lane + 8) << 16 | lane | (int32_t)0x80008000));
#else
    return (void)vnni, (void)lane, load_lanes(from, U8, VL) | load_lanes(from + VL, U8, VL) << 16;
#endif
}

/* In each lane, adjacent channels from its `first` on. */
INLINE vi load_channels(int vnni, const char *from, vi first) {
#ifdef ISA_portable
    const vi channels = load_lanes(from, U8, VL);
    return (void)vnni, vi_permute(channels, first) | vi_permute(channels, first + 1) << 16;
#else
    const vi order = vnni == QUADS ? first * 0x01010101 + 0x03020100 : first * 0x10001 + (int32_t)0x80018000;
    return (vi)SHUFFLE(SPREAD(from), M(order));
#endif
}

INLINE vi add_word(int vnni, vi sum, vi word, vi weights) {
#ifdef ISA_avx512
    if (vnni) return vnni == QUADS ? add_dot_quads(sum, word, weights) : add_dot_pairs(sum, word, weights);
#endif
#ifdef ISA_avx2 /* the compiler would copy the sums from register to register */
    vi product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(word), "xm"(weights));
    return (void)vnni, sum;
#else
    return (void)vnni, add_in_place(sum, dot_pairs(word, weights));
#endif
}

/* Words start at even columns, whichever column a window starts at. */
INLINE void add_row(struct shape shape, const vi weights[], const char *from, vi sums[LONGEST]) {
    vi held[WIDEST + 1];
    UNROLLED (int k = 0; k <= shape.side; k++) held[k] = weights[k];
    UNROLLED (int column = 0; column < (shape.outputs - 1) * shape.stride + shape.side; column += 2) {
        const vi word = load_pixels(shape.vnni, from + column * VL);
        UNROLLED (int u = 0; u < shape.outputs; u++) {
            const int k = column + 1 - u * shape.stride;
            if (k >= 0 && k <= shape.side && k % per_word(shape.vnni) < 2)
                sums[u] = add_word(shape.vnni, sums[u], word, held[k]);
        }
    }
}

INLINE void add_groups(struct shape shape, const struct filter *filter, const char *from, int64_t line,
                       vi sums[LONGEST]) {
    for (int i = 0; i * per_word(shape.vnni) < filter->group; i++) {
        const vi first = (lane_numbers() & -filter->group) + i * per_word(shape.vnni);
        _Pragma("GCC unroll 1") for (int y = 0; y < 3; y++) {
            const vi *weights = filter->inputs[i][y], held[3] = {weights[0], weights[1], weights[2]};
            UNROLLED (int column = 0; column < (shape.outputs - 1) * shape.stride + 3; column++) {
                const vi word = load_channels(shape.vnni, from + y * line + column * VL, first);
                UNROLLED (int u = 0; u < shape.outputs; u++) {
                    const int k = column - u * shape.stride;
                    if (k >= 0 && k < 3) sums[u] = add_word(shape.vnni, sums[u], word, held[k]);
                }
            }
        }
    }
}

INLINE void sum_run(struct shape shape, const struct filter *filter, const char *from, int64_t line, vi sums[LONGEST]) {
    UNROLLED (int u = 0; u < LONGEST; u++) sums[u] = filter->bias;
    if (shape.has_groups) add_groups(shape, filter, from, line, sums);
    else if (shape.side == 3)
        UNROLLED (int y = 0; y < 3; y++, from = opaque(from + line))
            add_row(shape, (const vi *)opaque(filter->rows[y]), from, sums);
    else
        _Pragma("GCC unroll 1") for (int y = 0; y < shape.side; y++, from += line)
            add_row(shape, filter->rows[y], from, sums);
}

/* Some rows of one plane's outputs. */
struct band {
    const char *from;
    int32_t *sums;
    int64_t rows, count, line, pitch; /* the last two from row to row of the plane, and from sum to sum */
};

/* Each row's last run overlaps the one before it. */
INLINE void sum_band(struct shape shape, const struct filter *filter, struct band band) {
    const int64_t last = max(band.count - shape.outputs, 0);
    for (; band.rows--; band.from += shape.stride * band.line, band.sums += band.count * band.pitch)
        for (int64_t next = 0; next < band.count; next += shape.outputs) {
            const int64_t x = min(next, last);
            vi sums[LONGEST];
            sum_run(shape, filter, band.from + x * shape.stride * VL, band.line, sums);
            const char *to = (const char *)(band.sums + x * band.pitch);
            UNROLLED (int u = 0; u < shape.outputs; u++, to = opaque(to + 4 * band.pitch))
                if (__builtin_expect(band.count >= shape.outputs, true) || u < band.count)
                    vi_store((void *)to, sums[u]);
        }
}

INLINE void sum_with(int vnni, struct shape shape, const struct filter *filter, const struct band *band) {
    if (VL < 16 || !vnni) sum_band(shape, filter, *band);
    else if (vnni == PAIRS) shape.vnni = PAIRS, sum_band(shape, filter, *band);
    else shape.vnni = QUADS, sum_band(shape, filter, *band);
}

/* A function each: the compiler's time grows faster than a function's length. */
typedef void window(int vnni, const struct filter *filter, const struct band *band);
#define WINDOW_FUNCTION(name, side, stride, has_groups) \
    static void name(int vnni, const struct filter *filter, const struct band *band) { \
        const bool takes_sevens = round_up(band->count, 7) < round_up(band->count, LONGEST); \
        if (takes_sevens) sum_with(vnni, (struct shape){side, stride, 7, has_groups, 0}, filter, band); \
        else sum_with(vnni, (struct shape){side, stride, LONGEST, has_groups, 0}, filter, band); \
    }
WINDOW_FUNCTION(groups_by_one, 3, 1, true)
WINDOW_FUNCTION(groups_by_two, 3, 2, true)
WINDOW_FUNCTION(three_by_one, 3, 1, false)
WINDOW_FUNCTION(three_by_two, 3, 2, false)
WINDOW_FUNCTION(five_by_one, 5, 1, false)
WINDOW_FUNCTION(five_by_two, 5, 2, false)
WINDOW_FUNCTION(seven_by_one, 7, 1, false)
WINDOW_FUNCTION(seven_by_two, 7, 2, false)

/* Sums are requantised in a pass of their own, whose long chains of steps would hold up the next sums. */
INLINE void convolve_plane(const struct task *task, int64_t n, int64_t channel, struct band band, int64_t most) {
    static window *const windows[][2] = {{groups_by_one, groups_by_two},
                                         {three_by_one, three_by_two},
                                         {five_by_one, five_by_two},
                                         {seven_by_one, seven_by_two}};
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *w = &plan->patch.axes[W];
    window *const sum = windows[plan->group_size > 1 ? 0 : w->kernel / 2][w->stride - 1];
    const int lanes = (int)min(VL, task->channel + task->channels - channel);
    struct filter filter;
    w->kernel == 3 ? prepare(3, task, channel, lanes, &filter) : prepare((int)w->kernel, task, channel, lanes, &filter);
    if (!task->finish.out) {
        band.sums += n * band.rows * band.count * task->pitch + channel - task->channel, band.pitch = task->pitch;
        sum(plan->vnni, &filter, &band);
        return;
    }
    const int64_t *first = task->tile.first;
    struct piece piece = {first[N] + n, first[H] * w->target + first[W], 0, channel, lanes, VL};
    for (int64_t left = band.rows; left > 0;
         left -= most, band.from += most * w->stride * band.line, piece.pixel += most * w->target) {
        band.rows = min(left, most), piece.pixels = band.rows * band.count;
        sum(plan->vnni, &filter, &band);
        requantise(&task->requantiser, &piece, band.sums);
    }
}

void convolve_words(const struct task *task) {
    const struct patch *patch = &task->plan->patch;
#ifdef ISA_avx512
    if (descends(task)) return descend_planes(task);
#endif
    const int64_t rows = task->tile.count[H], count = task->tile.count[W];
    const int64_t most =
        count == patch->axes[W].target ? ceil_div(rows, ceil_div(rows * count, HELD)) : 1; /* adjacent rows */
    const struct planes planes = planes_of(patch, rows, count);
    const struct inside inside = find_inside(task, planes);
    const int64_t bundle = bundle_of(task->plan), end = task->channel + task->channels;
    char *const scratch =
        memset(task->scratch, zero_point(patch), min(bundle, ceil_div(task->channels, VL)) * planes.size);
    for (int64_t n = 0; n < task->tile.count[N]; n++)
        for (int64_t first = task->channel; first < end; first += bundle * VL) {
            const int vectors = (int)min(bundle, ceil_div(end - first, VL));
            const int64_t source = image_offset(&patch->image, task->tile.first[N] + n, first, inside.pixel);
            FOR_TYPE(patch->image.type, BYTE_CASES, copy_planes, patch, planes, inside, vectors,
                     element(scratch, inside.place, U8), element((const void *)task->args[0], source, U8))
            for (int v = 0; v < vectors; v++) {
                const struct band band = {scratch + v * planes.size, task->sums, rows, count, planes.line, VL};
                convolve_plane(task, n, first + v * VL, band, most);
            }
        }
}
