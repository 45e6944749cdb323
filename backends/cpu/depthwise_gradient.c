/* The gradient of weights whose lanes are the source's channels. A depthwise lane meets its own channel of the
 * gradient. In small groups it meets each of its group's, which are spread over the group's lanes in turn. */
#include "depthwise_gradient.h"

#include "product.h"

enum { TAPS = 3 }; /* along the width, which share the loads of the gradient */

/* Constants, of which each combination has its own loop. `vectors` are adjacent channels, or if `spreads`, outputs. */
struct shape {
    int taps, vectors;
    bool spreads;
};

/* Rows of the gradient, each with the row of the source that a row of taps pairs it with. */
struct pairing {
    vi outputs;                       /* if spread: where each lane finds the first, in a vector of the gradient */
    const struct segment *rows, *end; /* their `panel` is the place in the gradient */
    const float *source, *gradient;   /* at the first tap, and the first target */
    float *sums;
    int64_t (*ranges)[2]; /* each tap's targets, outside which it lies in the padding */
    int64_t step, tap_step, pitch, sums_step;
    int64_t ahead, gradient_ahead; /* in bytes, to what is read next; 0 if another pass fetches them */
    int lanes;
};

#define EACH_SUM(k, v) \
    UNROLLED (int v = 0; v < shape.vectors; v++) \
        UNROLLED (int k = 0; k < shape.taps; k++)

INLINE void add_products(struct shape shape, vf sums[][BLOCK_VECTORS], const struct pairing *p, const float *x,
                         const float *g, int64_t first, int64_t end) {
    const int apart = shape.spreads ? 0 : VL;
    const int64_t ahead = p->ahead, gradient_ahead = p->gradient_ahead;
    x = element(x, first * p->step, F32), g += first * p->pitch;
    for (; first < end; first++, x = element(x, p->step, F32), g += p->pitch) {
        UNROLLED (int line = 0; line <= (shape.vectors - 1) * apart; line += LINE)
            if (ahead) prefetch(x + line, ahead);
        UNROLLED (int line = 0; line <= (shape.vectors - 1) * apart; line += LINE)
            if (gradient_ahead) prefetch(g + line, gradient_ahead);
        EACH_SUM (k, v) {
            const vi own = vi_load(g + v * apart);
            sums[k][v] = add_times(sums[k][v], vf_load(x + k * p->tap_step + v * apart),
                                   (vf)(shape.spreads ? vi_permute(own, p->outputs + v) : own));
        }
    }
}

INLINE void sum_taps(struct shape shape, const struct pairing *p) {
    const struct shape one = {1, shape.vectors, shape.spreads};
    const int64_t first = p->ranges[0][0], end = max(p->ranges[shape.taps - 1][1], first);
    vf sums[TAPS][BLOCK_VECTORS] = {0};
    for (const struct segment *row = p->rows; row < p->end; row++) {
        const float *x = element(p->source, row->patch, F32), *g = p->gradient + row->panel;
        add_products(shape, sums, p, x, g, first, end);
        UNROLLED (int k = 0; k < shape.taps; k++, x = element(x, p->tap_step, F32)) {
            if (k) add_products(one, sums + k, p, x, g, p->ranges[k][0], min(first, p->ranges[k][1]));
            if (k < shape.taps - 1) add_products(one, sums + k, p, x, g, end, p->ranges[k][1]);
        }
    }
    EACH_SUM (k, v) {
        float *to = p->sums + k * p->sums_step + v * (shape.spreads ? PANEL : VL);
        vf_store(to, vf_load(to) + vf_where(first_lanes(p->lanes), sums[k][v]));
    }
}

#define TAPS_FUNCTION(name, vectors, spreads) \
    static __attribute__((noinline)) void name(const struct pairing *p, int64_t taps) { \
        if (taps >= TAPS) sum_taps((struct shape){TAPS, vectors, spreads}, p); \
        else if (taps == 2) sum_taps((struct shape){2, vectors, spreads}, p); \
        else sum_taps((struct shape){1, vectors, spreads}, p); \
    }
TAPS_FUNCTION(sum_panel, BLOCK_VECTORS, false)
TAPS_FUNCTION(sum_vector, 1, false)
TAPS_FUNCTION(sum_many_outputs, BLOCK_VECTORS, true)
TAPS_FUNCTION(sum_two_outputs, 2, true)
TAPS_FUNCTION(sum_one_output, 1, true)

/* Each of a group's outputs, for one vector of channels. */
static void sum_outputs(struct pairing p, int64_t outputs, int64_t taps) {
    for (int taken; outputs; outputs -= taken, p.outputs += taken, p.sums += taken * PANEL) {
        taken = outputs >= BLOCK_VECTORS ? BLOCK_VECTORS : (int)min(outputs, 2);
        (taken == BLOCK_VECTORS ? sum_many_outputs : taken == 2 ? sum_two_outputs : sum_one_output)(&p, taps);
        p.ahead = p.gradient_ahead = 0;
    }
}

/* The tile's columns, counted from its first, for which a tap lies in the source. */
static void find_range(const struct patch_axis *w, const struct box *tile, int64_t tap, int64_t range[2]) {
    const int64_t origin = tile->first[W] * w->stride + tap * w->dilation - w->before;
    range[0] = origin < 0 ? min(ceil_div(-origin, w->stride), tile->count[W]) : 0;
    range[1] = min(ceil_div(max(w->source - origin, 0), w->stride), tile->count[W]);
}

/* Those for which a row of taps lies in the source. Returns their end. */
static struct segment *list_rows(const struct patch *patch, const struct box *tile, const int64_t taps[AXES],
                                 int64_t pitch, struct segment *to) {
    int64_t at[AXES] = {0};
    do {
        int64_t offset = 0, row = 0;
        bool is_inside = true;
        UNROLLED (int axis = N; axis < W; axis++) {
            const struct patch_axis *a = &patch->axes[axis];
            const int64_t place = (tile->first[axis] + at[axis]) * a->stride + taps[axis] * a->dilation - a->before;
            is_inside &= !patch->in_place || (uint64_t)place < (uint64_t)a->source;
            offset += at[axis] * a->stride * a->pitch;
            row = row * (patch->in_place ? a->target : tile->count[axis]) + at[axis];
        }
        *to = (struct segment){offset, row * (patch->in_place ? patch->axes[W].target : tile->count[W]) * pitch, 0};
        to += is_inside;
    } while (next_position(at, tile->count, W));
    return to;
}

/* A set of taps, from the weights' `tap` on, for the channels from `c` on. */
static void sum_set(const struct weight_gradient_plan *plan, const struct lanewise *part, struct pairing *p,
                    int64_t tap, int64_t taps, uint64_t c) {
    const int64_t outputs = plan->patch.inputs, end = min(c + PANEL, part->channels);
    const int shift = __builtin_ctzll(plan->group_size);
    const bool is_whole = !shift && c + PANEL == (uint64_t)end;
    for (; (int64_t)c < end; c += is_whole ? PANEL : VL) {
        p->source = element(part->source, plan->tap_offsets[tap] + c, F32);
        p->gradient = part->gradient + (c >> shift) * outputs, p->lanes = (int)min(VL, end - c);
        p->sums = part->sums + (c / PANEL * plan->taps + tap) * p->sums_step + c % PANEL;
        if (shift) sum_outputs(*p, outputs, taps);
        else (is_whole ? sum_panel : sum_vector)(p, taps);
    }
}

void sum_depthwise(const struct weight_gradient_plan *plan, const struct box *tile, const struct lanewise *part,
                   struct segment *rows) {
    const struct patch *patch = &plan->patch;
    const struct patch_axis *h = &patch->axes[H], *w = &patch->axes[W];
    int64_t ranges[MOST_IN_PLACE][2], taps[AXES] = {0};
    for (int tap = 0; tap < TAPS; tap++) ranges[tap][0] = 0, ranges[tap][1] = tile->count[W];
    for (int64_t tap = 0; patch->in_place && tap < w->kernel; tap++) find_range(w, tile, tap, ranges[tap]);
    const int64_t kernels[AXES] = {1, patch->axes[D].kernel, h->kernel};
    const int64_t below = patch->in_place ? 4 * tile->count[H] * (tile->count[H] < h->target ? 1 : tile->count[N]) : 0;
    struct pairing p = {.outputs = (lane_numbers() >> __builtin_ctzll(plan->group_size)) * (int32_t)patch->inputs,
                        .rows = rows,
                        .step = w->stride * w->pitch,
                        .tap_step = w->kernel > 1 ? plan->tap_offsets[1] - plan->tap_offsets[0] : 0,
                        .pitch = part->pitch,
                        .sums_step = patch->inputs * PANEL};
    for (int64_t c = 0; c < part->channels; c += PANEL) {
        int64_t first = 0, ahead = below * h->stride * h->pitch, gradient_ahead = below * w->target * part->pitch;
        if (below && PANEL <= (int)LINE) { /* a narrow panel fetches the next, and the last the next tile's first */
            if (c + PANEL < part->channels) ahead = gradient_ahead = 4 * LINE;
            else ahead -= 4 * c, gradient_ahead -= 4 * c;
        }
        do {
            p.end = list_rows(patch, tile, taps, part->pitch, rows);
            p.ahead = taps[H] >= h->kernel - h->stride ? ahead : 0;
            p.gradient_ahead = taps[H] == (h->kernel - 1) / 2 ? gradient_ahead : 0;
            for (int64_t tap = 0; p.end > rows && tap < w->kernel; tap += TAPS, p.ahead = p.gradient_ahead = 0)
                p.ranges = ranges + tap * patch->in_place, sum_set(plan, part, &p, first + tap, w->kernel - tap, c);
        } while (first += w->kernel, next_position(taps, kernels, W));
    }
}
