/* F(4,3)'s products for four tiles. So few would wait for transformed weights, which are four times as large, so this
 * reads the nine taps of each input, and transforms them in registers for one row of points at a time. */
#include "winograd.h"

#ifdef ISA_avx512
enum { SIDE = 6, LAST = SIDE - 1, TAPS = 9 };
enum { ALL = 15, TOP = 3, LEFT = 5 }; /* sets of tiles, which lie two by two */

struct inputs {
    const float *sources, *weights;
    int64_t words, tap_step; /* which is negative if the window is reversed */
};

/* Three taps as a polynomial. At 0 and at infinity, that is just one of them. */
INLINE vf evaluate(bool is_inner, const float *tap, int64_t step, vf at) {
    return is_inner ? (vf_load(tap + 2 * step) * at + vf_load(tap + step)) * at + vf_load(tap) : held(vf_load(tap));
}

/* For some `tiles`, of which only the `wide` ones need the column at infinity. */
INLINE void multiply_row(bool is_inner, int tiles, int wide, int y, const struct inputs *in,
                         vf kept[SIDE][COMPACT_TILES]) {
    static const float points[SIDE] = {0, P, -P, Q, -Q};
    const vf at = vf_splat(points[y]);
    const int64_t step = in->tap_step;
    const float *a = in->sources + y * SIDE * COMPACT_TILES * COMPACT_WORDS, *const end = a + in->words;
    const float *b = in->weights + (y == LAST) * 6 * step;
    int64_t ahead = 4 * VL * (TAPS + max(2 * y - 1, 0)) * in->words; /* each row fetches some of the next weights */
#define EACH_TILE(x) \
    UNROLLED (int i = 0; i < COMPACT_TILES; i++) \
        if ((x == LAST ? wide : tiles) >> i & 1)
#define ACCUMULATE(x, weight) \
    u = held(weight); \
    EACH_TILE (x) sums[x][i] += u * a[(x * COMPACT_TILES + i) * COMPACT_WORDS]
    vf sums[SIDE][COMPACT_TILES], u;
    UNROLLED (int x = 0; x < SIDE; x++)
        EACH_TILE (x) sums[x][i] = kept[x][i];
    for (; a < end; a++, b += TAPS * VL) {
        UNROLLED (int line = 0; line <= is_inner; line++) prefetch(in->weights, ahead), ahead += 4 * VL;
        const vf first = evaluate(is_inner, b, 3 * step, at), last = evaluate(is_inner, b + 2 * step, 3 * step, at);
        ACCUMULATE(0, first);
        ACCUMULATE(LAST, last);
        const vf p_even = first + P * P * last, q_even = first + Q * Q * last;
        const vf middle = evaluate(is_inner, b + step, 3 * step, at);
        ACCUMULATE(1, p_even + P * middle);
        ACCUMULATE(2, p_even - P * middle);
        ACCUMULATE(3, q_even + Q * middle);
        ACCUMULATE(4, q_even - Q * middle);
    }
    UNROLLED (int x = 0; x < SIDE; x++)
        EACH_TILE (x) kept[x][i] = sums[x][i];
}

/* Only a tile's fourth targets need infinity. If the task `is_cut`, its right and lower tiles have none. */
static void multiply_inputs(const struct inputs *in, vf sums[SIDE][SIDE][COMPACT_TILES], bool is_cut) {
    for (int y = 0; y < SIDE; y++)
        if (y > 0 && y < LAST && is_cut) multiply_row(true, ALL, LEFT, y, in, sums[y]);
        else if (y > 0 && y < LAST) multiply_row(true, ALL, ALL, y, in, sums[y]);
        else if (y == LAST && is_cut) multiply_row(false, TOP, TOP & LEFT, y, in, sums[y]);
        else multiply_row(false, ALL, ALL, y, in, sums[y]);
}

/* What the transform of the weights multiplies a point's polynomial by. */
INLINE float scale_at(const struct winograd_weights_plan *plan, int point) {
    return plan->matrix[point][point == LAST ? 2 : 0];
}

void multiply_compact(const struct task *task, const struct transformed *t) {
    const struct winograd_weights_plan *plan = task->plan->winograd;
    const int64_t words = task->plan->patch.words, *count = task->tile.count, corner = plan->pieces->taps[0][0];
    const bool is_cut = min(count[H], count[W]) > 4 && max(count[H], count[W]) < 8;
    for (int64_t i = 0; i < task->channels; i += VL) {
        const float *weights = element(task->weights, (task->channel + i) * words * TAPS + corner * VL, F32);
        const float *sources = (const float *)t->sources;
        vf sums[SIDE][SIDE][COMPACT_TILES] = {0};
        for (int64_t word = 0; word < words; word += COMPACT_WORDS, sources += t->source_chunk) {
            const struct inputs in = {sources, weights + word * TAPS * VL, min(COMPACT_WORDS, words - word),
                                      corner ? -VL : VL};
            multiply_inputs(&in, sums, is_cut);
        }
        int32_t *to = t->products + i;
        for (int y = 0; y < SIDE; y++)
            for (int x = 0; x < SIDE; x++, to += t->product_point)
                UNROLLED (int tile = 0; tile < COMPACT_TILES; tile++)
                    vf_store(to + tile * t->product_pitch, scale_at(plan, y) * scale_at(plan, x) * sums[y][x][tile]);
    }
}
#endif
