/* Depthwise convolution of u8. Each vector of channels is copied into a plane of bytes with its padding. A run of
 * outputs widens pairs of adjacent pixels from that, so that one multiplication takes two taps. The source's zero point
 * goes into the bias. */
#include "convolution.h"

enum { WIDEST = 7, LONGEST = 8 }; /* of a window, and of a run */
enum { BUNDLE = 64 / VL };        /* vectors of channels-last data that are copied together: a cache line */
enum { HELD = 2048 / VL };        /* vectors of sums that wait to be requantised */

/* Constants, of which each combination has its own loop. */
struct shape {
    int side, stride, outputs;
    bool vnni;
};

/* A tile's planes, in bytes. Its runs may read past the ends of rows. */
struct planes {
    int64_t line, size;
};

INLINE struct planes planes_of(const struct patch *patch, int64_t rows, int64_t columns) {
    const int64_t side = patch->axes[W].kernel, stride = patch->axes[W].stride;
    const int64_t line = VL * ((columns - 1) * stride + side);
    return (struct planes){line, round_up(((rows - 1) * stride + side) * line + 2 * LONGEST * VL, 128) + 64};
}

INLINE int bundle_of(const struct convolution_plan *plan) { return plan->by_planes ? 1 : BUNDLE; }

size_t pairs_bytes(const struct convolution_plan *plan) {
    return bundle_of(plan) * planes_of(&plan->patch, plan->patch.axes[H].tile, plan->patch.axes[W].tile).size;
}

/* The part of a tile's planes that is not padding. */
struct inside {
    int64_t rows, columns, pixel, place; /* where it starts in the source, and in a plane */
};

INLINE struct inside find_inside(const struct task *task, struct planes planes) {
    int64_t origin[AXES], first[AXES], count[AXES];
    UNROLLED (int axis = H; axis < AXES; axis++) {
        const struct patch_axis *a = &task->plan->patch.axes[axis];
        origin[axis] = task->tile.first[axis] * a->stride + a->starts[0], first[axis] = max(origin[axis], 0);
        count[axis] = min(origin[axis] + (task->tile.count[axis] - 1) * a->stride + a->kernel, a->source) - first[axis];
    }
    return (struct inside){count[W] > 0 ? count[H] : 0, count[W],
                           first[H] * task->plan->patch.axes[W].source + first[W],
                           (first[H] - origin[H]) * planes.line + (first[W] - origin[W]) * VL};
}

/* The last vector of a row overlaps the one before it. */
static void copy_planes(const struct patch *patch, struct planes planes, struct inside inside, int vectors, char *to,
                        const char *from) {
    const int64_t step = patch->image.block, line = patch->axes[W].source * step, last = (inside.columns - 4) * VL;
    for (int64_t y = 0; y < inside.rows; y++, to += planes.line, from += line) {
        if (step == VL && last >= 0) {
            for (int64_t i = 0; i < last; i += 4 * VL) vi_store(to + i, vi_load(from + i));
            vi_store(to + last, vi_load(from + last));
        } else if (vectors == BUNDLE) {
            for (int64_t x = 0; x < inside.columns; x++)
                UNROLLED (int v = 0; v < BUNDLE; v++)
                    memcpy(to + v * planes.size + x * VL, from + x * step + v * VL, VL);
        } else {
            for (int v = 0; v < vectors; v++)
                _Pragma("GCC unroll 4") for (int64_t x = 0; x < inside.columns; x++)
                    memcpy(to + v * planes.size + x * VL, from + x * step + v * VL, VL);
        }
    }
}

INLINE vi load_pair(const char *from) {
#if defined(ISA_avx512)
#define PIXEL(at) _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)(at)))
    const __m512i order = M(lane_numbers() * 0x10001),
                  first = _mm512_maskz_shuffle_epi8(0x1111111111111111, PIXEL(from), order);
    return (vi)_mm512_mask_shuffle_epi8(first, 0x4444444444444444, PIXEL(from + VL), order);
#elif defined(ISA_avx2)
    const vi order = (lane_numbers() + 8) << 16 | lane_numbers() | (int32_t)0x80008000;
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from)), M(order));
#else
    return load_lanes(from, U8, VL) | load_lanes(from + VL, U8, VL) << 16;
#endif
}

INLINE vi add_pair(bool vnni, vi sum, vi pair, vi weights) {
#ifdef ISA_avx512
    if (vnni) return add_dot_pairs(sum, pair, weights);
#endif
#ifdef ISA_avx2 /* the compiler would copy the sums from register to register */
    vi product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(pair), "xm"(weights));
    return (void)vnni, sum;
#else
    return (void)vnni, add_in_place(sum, dot_pairs(pair, weights));
#endif
}

/* What one vector of channels needs. */
struct filter {
    vi weights[WIDEST][WIDEST + 1]; /* entry k of a row holds its taps k - 1 and k, or zeros past its ends */
    vi bias;
};

INLINE void prepare(int side, const struct task *task, int64_t channel, int lanes, struct filter *filter) {
    const struct convolution_plan *plan = task->plan;
    const float *panel = (const float *)task->weights + channel / PANEL * side * side * PANEL + channel % PANEL;
    const int64_t step = plan->flip ? -PANEL : PANEL;
    if (plan->flip) panel += (side * side - 1) * PANEL;
    const uint32_t zero_point = plan->weights_zero_point;
    vu total = {0};
    for (int y = 0; y < side; y++) {
        vu before = {0};
        UNROLLED (int k = 0; k < side; k++, panel = element(panel, step, F32)) {
            const vu weight = (vu) __builtin_convertvector(vf_load(panel), vi) - zero_point, high = weight << 16;
            filter->weights[y][k] = (vi)(before | high), before = high >> 16, total += weight;
        }
        filter->weights[y][side] = (vi)before;
    }
    const vi bias = task->bias ? load_bytes(task->bias + channel, 4 * lanes) : (vi){0};
    filter->bias = (vi)((vu)bias + total * (uint32_t)plan->patch.offset);
}

/* Pairs start at even columns, whichever column a window starts at. */
INLINE void add_row(struct shape shape, const vi weights[], const char *from, vi sums[LONGEST]) {
    vi held[WIDEST + 1];
    UNROLLED (int k = 0; k <= shape.side; k++) held[k] = weights[k];
    UNROLLED (int column = 0; column < (shape.outputs - 1) * shape.stride + shape.side; column += 2) {
        const vi pair = load_pair(from + column * VL);
        UNROLLED (int u = 0; u < shape.outputs; u++) {
            const int k = column + 1 - u * shape.stride;
            if (k >= 0 && k <= shape.side) sums[u] = add_pair(shape.vnni, sums[u], pair, held[k]);
        }
    }
}

INLINE void sum_run(struct shape shape, const struct filter *filter, const char *from, int64_t line, vi sums[LONGEST]) {
    UNROLLED (int u = 0; u < LONGEST; u++) sums[u] = filter->bias;
    if (shape.side == 3)
        UNROLLED (int y = 0; y < 3; y++, from = opaque(from + line))
            add_row(shape, (const vi *)opaque(filter->weights[y]), from, sums);
    else
        _Pragma("GCC unroll 1") for (int y = 0; y < shape.side; y++, from += line)
            add_row(shape, filter->weights[y], from, sums);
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

/* A function each: the compiler's time grows faster than a function's length. */
typedef void window(bool vnni, const struct filter *filter, const struct band *band);
#define SUM_BAND(side, stride, outputs) \
    (VL == 16 && vnni ? sum_band((struct shape){side, stride, outputs, true}, filter, *band) \
                      : sum_band((struct shape){side, stride, outputs, false}, filter, *band))
#define WINDOW_FUNCTION(name, side, stride) \
    static void name(bool vnni, const struct filter *filter, const struct band *band) { \
        const bool takes_sevens = round_up(band->count, 7) < round_up(band->count, LONGEST); \
        takes_sevens ? SUM_BAND(side, stride, 7) : SUM_BAND(side, stride, LONGEST); \
    }
WINDOW_FUNCTION(three_by_one, 3, 1)
WINDOW_FUNCTION(three_by_two, 3, 2)
WINDOW_FUNCTION(five_by_one, 5, 1)
WINDOW_FUNCTION(five_by_two, 5, 2)
WINDOW_FUNCTION(seven_by_one, 7, 1)
WINDOW_FUNCTION(seven_by_two, 7, 2)

/* Sums are requantised in a pass of their own, whose long chains of steps would hold up the next sums. */
INLINE void convolve_plane(const struct task *task, int64_t n, int64_t channel, struct band band, int64_t most) {
    static window *const windows[][2] = {
        {three_by_one, three_by_two}, {five_by_one, five_by_two}, {seven_by_one, seven_by_two}};
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *w = &plan->patch.axes[W];
    window *const sum = windows[w->kernel / 2 - 1][w->stride - 1];
    const int lanes = (int)min(VL, task->channel + task->channels - channel);
    struct filter filter;
    w->kernel == 3 ? prepare(3, task, channel, lanes, &filter) : prepare((int)w->kernel, task, channel, lanes, &filter);
    if (!task->finish.out) {
        band.sums += n * band.rows * band.count * task->pitch + channel - task->channel, band.pitch = task->pitch;
        sum(plan->vnni, &filter, &band);
        return;
    }
    const int64_t *first = task->tile.first, step = plan->target.block;
    char *to =
        (char *)task->finish.out + image_offset(&plan->target, first[N] + n, channel, first[H] * w->target + first[W]);
    for (int64_t left = band.rows; left > 0;
         left -= most, band.from += most * w->stride * band.line, to += most * w->target * step) {
        band.rows = min(left, most);
        sum(plan->vnni, &filter, &band);
        const struct piece piece = {
            .pixels = band.rows * band.count, .channel = channel, .channels = lanes, .pitch = VL};
        requantise(&task->requantiser, &piece, band.sums, to, step);
        if (lanes < VL) zero_runs(to + lanes, piece.pixels, VL, VL - lanes);
    }
}

void convolve_pairs(const struct task *task) {
    const struct patch *patch = &task->plan->patch;
    const int64_t rows = task->tile.count[H], count = task->tile.count[W];
    const int64_t most =
        count == patch->axes[W].target ? ceil_div(rows, ceil_div(rows * count, HELD)) : 1; /* adjacent rows */
    const struct planes planes = planes_of(patch, rows, count);
    const struct inside inside = find_inside(task, planes);
    const int64_t bundle = bundle_of(task->plan), end = task->channel + task->channels;
    char *const scratch =
        memset(task->scratch, -patch->offset, min(bundle, ceil_div(task->channels, VL)) * planes.size);
    for (int64_t n = 0; n < task->tile.count[N]; n++)
        for (int64_t first = task->channel; first < end; first += bundle * VL) {
            const int vectors = (int)min(bundle, ceil_div(end - first, VL));
            const int64_t source = image_offset(&patch->image, task->tile.first[N] + n, first, inside.pixel);
            copy_planes(patch, planes, inside, vectors, element(scratch, inside.place, U8),
                        element((const void *)task->args[0], source, U8));
            for (int v = 0; v < vectors; v++) {
                const struct band band = {scratch + v * planes.size, task->sums, rows, count, planes.line, VL};
                convolve_plane(task, n, first + v * VL, band, most);
            }
        }
}
