/* The gradient of weights whose lanes are the source's channels. A depthwise lane meets its own channel of the
 * gradient. In small groups it meets each of its group's, which are spread over the group's lanes in turn. */
#include "depthwise_gradient.h"

#include "product.h"
#include "simd/interleave.h"

enum { SIDE = 3 }; /* of a set of taps, which share the loads of the gradient */

/* Constants, of which each combination has its own loop. `vectors` are adjacent channels, or if `spreads`, outputs. */
struct shape {
    int type, lines, taps, vectors;
    bool spreads;
};

/* Rows of the gradient, each with the lines of the source that a set of taps pairs it with. */
struct pairing {
    vi outputs; /* if spread: where each lane finds the first, in a vector of the gradient */
    /* Their `panel` is the place in the gradient, and `length` has a bit for each line that is not padding. */
    const struct segment *rows, *end;
    const void *source, *gradient; /* at the first tap, and the first target */
    float *sums;
    int64_t (*ranges)[2]; /* each tap's targets, outside which it lies in the padding */
    int64_t columns, step, tap_step, line_step, pitch, sums_step, sums_line;
    int64_t ahead, gradient_ahead; /* in bytes, to what is read next */
    int fetched;                   /* of the lines, the last so many fetch that; 0 if another pass does */
    int lanes, back;               /* a last vector starts `back` lanes early, to stay within the pixel */
};

typedef vf set_sums[SIDE][SIDE][BLOCK_VECTORS];
#define EACH_VECTOR(v) UNROLLED (int v = 0; v < shape.vectors; v++)

/* Two vectors of bf16 are the even channels and the odd ones, which is less work. */
INLINE bool alternates(struct shape shape) { return shape.type == BF16 && shape.vectors == 2; }

INLINE vf load_channels(struct shape shape, const void *pixel, int v) {
    if (alternates(shape)) return (vf)load_alternate_bf16(pixel, v);
    return (vf)load_lanes(element(pixel, shape.spreads ? 0 : v * VL, shape.type), shape.type, VL);
}

INLINE void add_pixels(struct shape shape, bool checks, set_sums sums, const struct pairing *p,
                       const struct segment *row, int64_t first, int64_t end) {
    const int type = shape.type;
    const bool apart = !shape.spreads && !alternates(shape);
    const void *x = element(p->source, row->patch + first * p->step, type);
    const void *g = element(p->gradient, row->panel + first * p->pitch, type);
    for (; first < end; first++, x = element(x, p->step, type), g = element(g, p->pitch, type)) {
        vf own[BLOCK_VECTORS];
        EACH_VECTOR (v) {
            own[v] = held(shape.spreads ? (vf)vi_permute(vi_load(g), p->outputs + v) : load_channels(shape, g, v));
            if (p->fetched && (apart || !v)) prefetch(g, p->gradient_ahead + 4 * v * VL);
        }
        UNROLLED (int l = 0; l < shape.lines; l++) {
            const void *line = opaque(element(x, l * p->line_step, type));
            EACH_VECTOR (v)
                if (shape.lines - l <= p->fetched && (apart || !v)) prefetch(line, p->ahead + 4 * v * VL);
            if (checks && !(row->length >> l & 1)) continue;
            UNROLLED (int k = 0; k < shape.taps; k++) {
                if (checks && (first < p->ranges[k][0] || first >= p->ranges[k][1])) continue;
                EACH_VECTOR (v)
                    sums[l][k][v] =
                        add_times(sums[l][k][v], load_channels(shape, element(line, k * p->tap_step, type), v), own[v]);
            }
        }
    }
}

INLINE void sum_taps(struct shape shape, const struct pairing p) {
    const int64_t first = p.ranges[0][0], end = max(p.ranges[shape.taps - 1][1], first);
    set_sums sums = {0};
    for (const struct segment *row = p.rows; row < p.end; row++) {
        const bool is_inside = row->length == (1 << shape.lines) - 1;
        add_pixels(shape, true, sums, &p, row, 0, is_inside ? first : end);
        if (is_inside) add_pixels(shape, false, sums, &p, row, first, end);
        add_pixels(shape, true, sums, &p, row, end, p.columns);
    }
    UNROLLED (int i = 0; i < shape.lines * shape.taps; i++)
        EACH_VECTOR (v) {
            const int l = i / shape.taps, k = i % shape.taps;
            if (alternates(shape) && !v) alternate_lanes(sums[l][k]);
            float *to = p.sums + l * p.sums_line + k * p.sums_step + v * (shape.spreads ? PANEL : VL);
            const vf sum = (vf)vi_permute((vi)sums[l][k][v], (lane_numbers() + p.back) & (VL - 1));
            vf_store(to, vf_load(to) + vf_where(first_lanes(p.lanes), sum));
        }
}

typedef void set_function(const struct pairing *p, int64_t taps);
#define SET_FUNCTION(name, type, lines, vectors, spreads) \
    static __attribute__((noinline)) void name(const struct pairing *p, int64_t taps) { \
        if (taps >= SIDE) sum_taps((struct shape){type, lines, SIDE, vectors, spreads}, *p); \
        else if (taps == 2) sum_taps((struct shape){type, lines, 2, vectors, spreads}, *p); \
        else sum_taps((struct shape){type, lines, 1, vectors, spreads}, *p); \
    }
#define LINE_FUNCTIONS(name, type, vectors) \
    SET_FUNCTION(name##_in_one_line, type, 1, vectors, false) \
    SET_FUNCTION(name##_in_two_lines, type, 2, vectors, false) \
    SET_FUNCTION(name##_in_three_lines, type, 3, vectors, false)
#define BY_LINES(name) {name##_in_one_line, name##_in_two_lines, name##_in_three_lines}
LINE_FUNCTIONS(sum_one, F32, 1)
LINE_FUNCTIONS(sum_two, F32, 2)
LINE_FUNCTIONS(sum_one_of_bf16, BF16, 1)
LINE_FUNCTIONS(sum_two_of_bf16, BF16, 2)
SET_FUNCTION(sum_many_outputs, F32, 1, BLOCK_VECTORS, true)
SET_FUNCTION(sum_two_outputs, F32, 1, 2, true)
SET_FUNCTION(sum_one_output, F32, 1, 1, true)

/* Each of a group's outputs, for one vector of channels. */
static void sum_outputs(struct pairing p, int64_t outputs, int64_t taps) {
    for (int taken; outputs; outputs -= taken, p.outputs += taken, p.sums += taken * PANEL, p.fetched = 0) {
        taken = outputs >= BLOCK_VECTORS ? BLOCK_VECTORS : (int)min(outputs, 2);
        (taken == BLOCK_VECTORS ? sum_many_outputs : taken == 2 ? sum_two_outputs : sum_one_output)(&p, taps);
    }
}

/* The tile's columns, counted from its first, for which a tap lies in the source. */
static void find_range(const struct patch_axis *w, const struct box *tile, int64_t tap, int64_t range[2]) {
    const int64_t origin = tile->first[W] * w->stride + tap * w->dilation - w->before;
    range[0] = origin < 0 ? min(ceil_div(-origin, w->stride), tile->count[W]) : 0;
    range[1] = min(ceil_div(max(w->source - origin, 0), w->stride), tile->count[W]);
}

/* Those for which some of these lines of taps lie in the source. Returns their end. */
static struct segment *list_rows(const struct patch *patch, const struct box *tile, int64_t slice, int64_t line,
                                 int lines, int64_t pitch, struct segment *to) {
    const struct patch_axis *d = &patch->axes[D], *h = &patch->axes[H];
    int64_t at[AXES] = {0};
    do {
        const int64_t z = (tile->first[D] + at[D]) * d->stride + slice * d->dilation - d->before;
        int64_t y = (tile->first[H] + at[H]) * h->stride + line * h->dilation - h->before, offset = 0, row = 0,
                bits = 0;
        for (int l = 0; l < lines; l++, y += h->dilation)
            bits |= (!patch->in_place || ((uint64_t)z < (uint64_t)d->source && (uint64_t)y < (uint64_t)h->source)) << l;
        UNROLLED (int axis = N; axis < W; axis++) {
            const struct patch_axis *a = &patch->axes[axis];
            offset += at[axis] * a->stride * a->pitch;
            row = row * (patch->in_place ? a->target : tile->count[axis]) + at[axis];
        }
        *to = (struct segment){offset, row * (patch->in_place ? patch->axes[W].target : tile->count[W]) * pitch, bits};
        to += bits > 0;
    } while (next_position(at, tile->count, W));
    return to;
}

/* A set of taps, from the weights' `tap` on, for the panel from `c` on. */
static void sum_set(const struct weight_gradient_plan *plan, const struct lanewise *part, struct pairing *p,
                    int64_t tap, int lines, int64_t taps, int64_t c) {
    static set_function *const functions[][2][SIDE] = {{BY_LINES(sum_one), BY_LINES(sum_two)},
                                                       {BY_LINES(sum_one_of_bf16), BY_LINES(sum_two_of_bf16)}};
    const int type = part->type;
    const int64_t outputs = plan->patch.inputs, end = min(c + PANEL, part->channels);
    const int shift = __builtin_ctzll(plan->group_size);
    for (int vectors; c < end; c += vectors * VL) {
        vectors = !shift && end - c >= 2 * VL && (VL == 16 || lines < 3) ? 2 : 1;
        p->lanes = (int)min(VL, end - c), p->back = plan->patch.in_place ? VL - p->lanes : 0;
        p->source = element(part->source, plan->tap_offsets[tap] + c - p->back, type);
        p->gradient = element(part->gradient, (c >> shift) * outputs - p->back, type);
        p->sums = part->sums + (c / PANEL * plan->taps + tap) * p->sums_step + c % PANEL;
        if (shift) sum_outputs(*p, outputs, taps);
        else functions[type == BF16][vectors - 1][lines - 1](p, taps);
    }
}

/* Lines of taps go together, unless the registers are needed for spread outputs, or to use up each cache line at once:
 * pixels that fall in a few sets would not stay for a second walk. */
static void sum_panel(const struct weight_gradient_plan *plan, const struct box *tile, const struct lanewise *part,
                      struct pairing p, struct segment *rows, int64_t c) {
    const struct patch *patch = &plan->patch;
    const struct patch_axis *h = &patch->axes[H], *w = &patch->axes[W];
    int64_t (*const ranges)[2] = p.ranges;
    const int most = plan->group_size > 1 || (VL < 16 && w->pitch % 128 == 0) ? 1 : SIDE;
    for (int64_t slice = 0; slice < patch->axes[D].kernel; slice++)
        for (int64_t line = 0, lines; line < h->kernel; line += lines) {
            lines = min(most, h->kernel - line);
            p.rows = rows, p.end = list_rows(patch, tile, slice, line, (int)lines, part->pitch, rows);
            p.fetched = patch->in_place ? (int)max(min(line + lines + h->stride - h->kernel, lines), 0) : 0;
            for (int64_t tap = 0; p.end > rows && tap < w->kernel; tap += SIDE, p.fetched = 0) {
                p.ranges = ranges + tap * patch->in_place;
                sum_set(plan, part, &p, (slice * h->kernel + line) * w->kernel + tap, (int)lines, w->kernel - tap, c);
            }
        }
}

void sum_depthwise(const struct weight_gradient_plan *plan, const struct box *tile, const struct lanewise *part,
                   struct segment *rows) {
    const struct patch *patch = &plan->patch;
    const struct patch_axis *h = &patch->axes[H], *w = &patch->axes[W];
    int64_t ranges[MOST_IN_PLACE][2];
    for (int tap = 0; tap < SIDE; tap++) ranges[tap][0] = 0, ranges[tap][1] = tile->count[W];
    for (int64_t tap = 0; patch->in_place && tap < w->kernel; tap++) find_range(w, tile, tap, ranges[tap]);
    const int64_t size = size_of(part->type);
    const int64_t below = size * tile->count[H] * (tile->count[H] < h->target ? 1 : tile->count[N]);
    struct pairing p = {.outputs = (lane_numbers() >> __builtin_ctzll(plan->group_size)) * (int32_t)patch->inputs,
                        .ranges = ranges,
                        .columns = tile->count[W],
                        .step = w->stride * w->pitch,
                        .tap_step = w->kernel > 1 ? plan->tap_offsets[1] - plan->tap_offsets[0] : 0,
                        .line_step = h->kernel > 1 ? plan->tap_offsets[w->kernel] - plan->tap_offsets[0] : 0,
                        .pitch = part->pitch,
                        .sums_step = patch->inputs * PANEL,
                        .sums_line = w->kernel * patch->inputs * PANEL};
    for (int64_t c = 0; c < part->channels; c += PANEL) {
        p.ahead = below * h->stride * h->pitch, p.gradient_ahead = below * w->target * part->pitch;
        if (PANEL <= (int)LINE) { /* a narrow panel fetches the next, and the last the next tile's first */
            if (c + PANEL < part->channels) p.ahead = p.gradient_ahead = size * PANEL;
            else p.ahead -= size * c, p.gradient_ahead -= size * c;
        }
        sum_panel(plan, tile, part, p, rows, c);
    }
}
