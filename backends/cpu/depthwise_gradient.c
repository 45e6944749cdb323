/* The gradient of depthwise weights does one product for each load, so it reads both tensors where they lie. */
#include "depthwise_gradient.h"

#include "product.h"

enum { TAPS = 3 }; /* along the width, which share the loads of the gradient */

/* One row of the gradient, and a row of the source that a row of taps pairs it with. */
struct pairing {
    const float *source, *gradient; /* at the first target, and its first tap */
    float *sums;
    int64_t step, tap_step, pitch;
    int64_t ahead, gradient_ahead; /* in bytes, to the rows that are read next */
};

#define EACH_SUM(k, v) \
    UNROLLED (int k = 0; k < taps; k++) \
        UNROLLED (int v = 0; v < vectors; v++)

INLINE void add_products(int taps, int vectors, vf sums[][BLOCK_VECTORS], const struct pairing *row, int64_t tap,
                         int64_t first, int64_t end) {
    const float *x = element(row->source, first * row->step + tap * row->tap_step, F32),
                *g = row->gradient + first * row->pitch;
    for (; first < end; first++, x = element(x, row->step, F32), g += row->pitch) {
        UNROLLED (int line = 0; line < vectors * VL; line += LINE)
            if (taps > 1) prefetch(x + line, row->ahead), prefetch(g + line, row->gradient_ahead);
        EACH_SUM (k, v)
            sums[k][v] = add_times(sums[k][v], vf_load(x + k * row->tap_step + v * VL), vf_load(g + v * VL));
    }
}

/* Each tap has its own range of targets, outside which it lies in the padding. */
INLINE void sum_taps(int taps, int vectors, const struct pairing *row, int64_t tap, int64_t (*ranges)[2]) {
    const int64_t first = ranges[0][0], end = max(ranges[taps - 1][1], first);
    vf sums[TAPS][BLOCK_VECTORS] = {0};
    add_products(taps, vectors, sums, row, tap, first, end);
    UNROLLED (int k = 0; k < taps; k++) {
        if (k) add_products(1, vectors, sums + k, row, tap + k, ranges[k][0], min(first, ranges[k][1]));
        if (k < taps - 1) add_products(1, vectors, sums + k, row, tap + k, end, ranges[k][1]);
    }
    EACH_SUM (k, v) {
        float *to = row->sums + (tap + k) * PANEL + v * VL;
        vf_store(to, vf_load(to) + sums[k][v]);
    }
}

INLINE void sum_channels(int taps, const struct weight_gradient_plan *plan, const struct pairing *first, int64_t tap,
                         int64_t (*ranges)[2]) {
    for (uint64_t c = 0, left; (left = plan->outputs - c); c += left < PANEL ? VL : PANEL) {
        struct pairing row = *first;
        row.source = element(row.source, c, F32), row.gradient += c,
        row.sums += c / PANEL * plan->taps * PANEL + c % PANEL;
        left < PANEL ? sum_taps(taps, 1, &row, tap, ranges) : sum_taps(taps, BLOCK_VECTORS, &row, tap, ranges);
    }
}

/* The tile's columns, counted from its first, for which a tap lies in the source. */
static void find_range(const struct patch_axis *w, const struct box *tile, int64_t tap, int64_t range[2]) {
    const int64_t origin = tile->first[W] * w->stride + tap * w->dilation - w->before;
    range[0] = min(ceil_div(max(-origin, 0), w->stride), tile->count[W]);
    range[1] = min(ceil_div(max(w->source - origin, 0), w->stride), tile->count[W]);
}

void sum_depthwise(const struct weight_gradient_plan *plan, const struct box *tile, const float *source,
                   const float *gradient, float *sums) {
    const struct patch_axis *axes = plan->patch.axes, *w = &axes[W];
    int64_t at[AXES] = {0}, ranges[MOST_IN_PLACE][2];
    for (int64_t tap = 0; tap < w->kernel; tap++) find_range(w, tile, tap, ranges[tap]);
    struct pairing row = {.step = w->stride * w->pitch,
                          .tap_step = w->dilation * w->pitch,
                          .pitch = w->pitch,
                          .ahead = 4 * axes[H].stride * axes[H].pitch,
                          .gradient_ahead = 4 * w->target * w->pitch};
    do {
        const int64_t image = tile->first[N] + at[N];
        row.gradient = gradient + (image * plan->gradient.pixels + target_pixel(&plan->patch, tile, at)) * w->pitch;
        for (int64_t line = 0; line < axes[D].kernel * axes[H].kernel; line++) {
            const int64_t taps[AXES] = {0, line / axes[H].kernel, line % axes[H].kernel};
            int64_t offset = 0;
            bool is_inside = true;
            for (int axis = N; axis < AXES; axis++) {
                const struct patch_axis *a = &axes[axis];
                const int64_t place = (tile->first[axis] + at[axis]) * a->stride + taps[axis] * a->dilation - a->before;
                offset += place * a->pitch, is_inside &= axis == W || (uint64_t)place < (uint64_t)a->source;
            }
            row.source = element(source, offset, F32), row.sums = sums + line * w->kernel * PANEL;
            for (int64_t tap = 0; is_inside && tap < w->kernel;) {
                if (w->kernel - tap >= TAPS) sum_channels(TAPS, plan, &row, tap, ranges + tap), tap += TAPS;
                else if (w->kernel - tap == 2) sum_channels(2, plan, &row, tap, ranges + tap), tap += 2;
                else sum_channels(1, plan, &row, tap, ranges + tap), tap++;
            }
        }
    } while (next_position(at, tile->count, W));
}
