/* 3x3 and 5x5 depthwise layers from blocks of bytes to the same, with VNNI. A strip of four outputs goes down a plane
 * where that lies, so each word of four pixels is made once, and the sums are requantised in their registers. */
#ifdef ISA_avx512
#include "depthwise_words.h"
#include "requantise_lanes.h"

enum { OUTPUTS = 4, SIDE = 5, MOST_WORDS = 4 };

/* Constants, of which each combination has its own loop. It `adjusts` for s8, a clamp, or a block's padding. */
struct shape {
    int side, stride;
    bool adjusts;
};

/* Words start so many pixels apart. Three taps then never span two of them. */
INLINE int spacing(struct shape shape) { return shape.side == 3 ? 2 : 4; }
INLINE int word_count(struct shape shape) {
    return 1 + (int)ceil_div((OUTPUTS - 1) * shape.stride + shape.side - 4, spacing(shape));
}
#define EACH_WORD(i) UNROLLED (int i = 0; i < word_count(shape); i++)

struct plane {
    const char *source; /* at the tile's first tap, which may be padding */
    char *target;
    int64_t top, left, rows, columns;   /* of that tap in the plane; the tile's outputs */
    int64_t height, width, target_line; /* of the source; in bytes */
    int64_t source_ahead, target_ahead; /* to the next plane */
    const struct requantiser *requantiser;
    vi taps[SIDE][SIDE + 3]; /* entry k of a row holds its taps from k - 3 on */
    vi bias, padding, sign, kept;
    struct factors factors;
};

struct strip {
    const char *from;
    int64_t y;
    vmask real[MOST_WORDS];
    vi words[SIDE][MOST_WORDS];
};

INLINE void read_row(struct shape shape, const struct plane *p, struct strip *s, vi words[MOST_WORDS]) {
    if (__builtin_expect((uint64_t)s->y < (uint64_t)p->height, true)) {
        EACH_WORD (i)
            words[i] =
                (vi)_mm512_mask_loadu_epi32(M(p->padding), s->real[i], element(s->from, i * spacing(shape) * VL, U8));
        UNROLLED (int line = 0; line < shape.stride; line++) prefetch(s->from, p->source_ahead + 64 * line);
        EACH_WORD (i) words[i] = as_quads(shape.adjusts ? words[i] ^ p->sign : words[i]);
    } else {
        EACH_WORD (i) words[i] = p->padding ^ p->sign;
    }
    s->from = element(s->from, p->width * VL, U8), s->y++;
}

INLINE void sum_next_row(struct shape shape, const struct plane *p, struct strip *s, vi sums[OUTPUTS]) {
    const int shared = shape.side - shape.stride; /* rows, with the outputs above */
    UNROLLED (int y = shared; y < shape.side; y++) read_row(shape, p, s, s->words[y]);
    EACH (u) sums[u] = p->bias;
    UNROLLED (int y = 0; y < shape.side; y++)
        EACH_WORD (i)
            EACH (u) {
                const int tap = i * spacing(shape) - u * shape.stride; /* that meets the word's first pixel */
                if (shape.side == 3 ? tap == 0 || tap == -1 : tap > -4 && tap < shape.side)
                    sums[u] = add_dot_quads(sums[u], s->words[y][i], p->taps[y][tap + 3]);
            }
    UNROLLED (int y = 0; y < shared; y++)
        EACH_WORD (i) s->words[y][i] = s->words[y + shape.stride][i];
}

INLINE void descend(struct shape shape, const struct plane *restrict p) {
    for (int64_t x = 0; x < p->columns; x += OUTPUTS) {
        struct strip s = {element(p->source, x * shape.stride * VL, U8), p->top, {0}, {{{0}}}};
        EACH_WORD (i) {
            const int64_t first = min(max(p->left + x * shape.stride + i * spacing(shape), -4), p->width);
            s.real[i] = (vmask)((0xffffu << 4 * max(-first, 0)) & ~(0xffffu << 4 * min(p->width - first, 4)));
        }
        const vmask written = (vmask) ~(0xffffu << 4 * min(p->columns - x, OUTPUTS));
        UNROLLED (int y = 0; y < shape.side - shape.stride; y++) read_row(shape, p, &s, s.words[y]);
        char *to = p->target + x * VL;
        vi sums[OUTPUTS];
        sum_next_row(shape, p, &s, sums);
        /* Each step of requantising waits on the last, so the next row is summed meanwhile. */
        for (int64_t left = p->rows; left--; to = element(to, p->target_line, U8)) {
            const struct terms terms = adjacent_sums(1, sums);
            vw pairs[2];
            estimate(&p->factors, terms, 0, pairs);
            if (left) sum_next_row(shape, p, &s, sums);
            prefetch(to, p->target_ahead);
            const vi bytes = from_estimate(p->requantiser, &p->factors, terms, pairs, shape.adjusts);
            _mm512_mask_storeu_epi32(to, written, M(shape.adjusts ? bytes & p->kept : bytes));
        }
    }
}

INLINE void convolve_plane(int side, int stride, const struct task *task, int64_t image, int64_t channel) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *h = &plan->patch.axes[H], *w = &plan->patch.axes[W];
    const int64_t *first = task->tile.first, *count = task->tile.count;
    const int lanes = (int)min(VL, task->channel + task->channels - channel);
    const bool is_signed = plan->patch.image.type == S8;
    struct filter filter;
    struct plane p; /* not zeroed, for its taps' sake */
    prepare(side, task, channel, lanes, &filter);
    UNROLLED (int y = 0; y < side; y++)
        UNROLLED (int k = 0; k < side + 3; k++)
            p.taps[y][k] = k < 3 ? (vi)((vu)filter.rows[y][1] << 8 * (3 - k)) : filter.rows[y][k - 2];
    p.top = first[H] * stride + h->starts[0], p.left = first[W] * stride + w->starts[0];
    p.rows = count[H], p.columns = count[W], p.height = h->source, p.width = w->source, p.target_line = w->target * VL;
    p.source = element((const void *)task->args[0],
                       image_offset(&plan->patch.image, image, channel, p.top * p.width + p.left), U8);
    p.target =
        element(task->finish.out, image_offset(&plan->target, image, channel, first[H] * w->target + first[W]), U8);
    p.source_ahead = plan->patch.image.pixels * VL, p.target_ahead = plan->target.pixels * VL;
    p.requantiser = &task->requantiser, p.factors = factors(p.requantiser, channel, lanes), p.bias = filter.bias;
    p.sign = in_each_byte(128 * is_signed), p.padding = in_each_byte(zero_point(&plan->patch)) ^ p.sign;
    p.kept = (vi)_mm512_movm_epi8(((UINT64_C(1) << lanes) - 1) * UINT64_C(0x0001000100010001));
    if (is_signed || lanes < VL || task->requantiser.adjusts) descend((struct shape){side, stride, true}, &p);
    else descend((struct shape){side, stride, false}, &p);
}

typedef void window(const struct task *task, int64_t image, int64_t channel);
#define WINDOW_FUNCTION(name, side, stride) \
    static void name(const struct task *task, int64_t image, int64_t channel) { \
        convolve_plane(side, stride, task, image, channel); \
    }
WINDOW_FUNCTION(three_by_one, 3, 1)
WINDOW_FUNCTION(three_by_two, 3, 2)
WINDOW_FUNCTION(five_by_one, 5, 1)
WINDOW_FUNCTION(five_by_two, 5, 2)

void descend_planes(const struct task *task) {
    static window *const windows[][2] = {{three_by_one, three_by_two}, {five_by_one, five_by_two}};
    const struct patch_axis *w = &task->plan->patch.axes[W];
    for (int64_t n = 0; n < task->tile.count[N]; n++)
        for (int64_t channel = task->channel; channel < task->channel + task->channels; channel += VL)
            windows[w->kernel / 2 - 1][w->stride - 1](task, task->tile.first[N] + n, channel);
}
#endif
