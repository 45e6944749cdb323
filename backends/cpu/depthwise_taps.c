/* Depthwise convolution with any window: long, dilated, widely strided, or one phase of a gradient; small groups too.
 * The taps that are not padding are listed, so the source may be a staged patch, or lie channels-last or in blocks. */
#include "depthwise_runs.h"

enum { STRIP = 32 }; /* runs whose sets are listed at a time */

INLINE int64_t channels_at_once(const struct convolution_plan *plan) {
    return plan->by_planes || plan->panel_words > FEW_TAPS ? VL : plan->tile_panels * PANEL;
}

size_t taps_bytes(const struct convolution_plan *plan) {
    return plan->panel_words * (4 * channels_at_once(plan) + sizeof(struct line)) +
           STRIP * (plan->patch.axes[W].kernel + 1) * sizeof(struct set);
}

/* A phase's weights for some channels, less their zero point, in the order that they are used. */
static void copy_weights(const struct task *task, const struct phase *phase, uint64_t channel, int64_t channels,
                         float *to) {
    const struct convolution_plan *plan = task->plan;
    const int64_t group_size = plan->group_size;
    const float zero_point = (float)plan->weights_zero_point;
    for (uint64_t c = channel; c < channel + channels; c += VL) {
        const float *panel = (const float *)task->weights + c / PANEL * plan->panel_words * PANEL + c % PANEL;
        for (const struct tap *z = phase->taps[D]; z < phase->taps[D] + phase->tap_counts[D]; z++)
            for (const struct tap *y = phase->taps[H]; y < phase->taps[H] + phase->tap_counts[H]; y++)
                for (int64_t input = 0; input < group_size; input++)
                    for (const struct tap *x = phase->taps[W]; x < phase->taps[W] + phase->tap_counts[W]; x++, to += VL)
                        vf_store(to, vf_load(panel + ((z->word + y->word + x->word) * group_size + input) * PANEL) -
                                         zero_point);
    }
}

/* How many positions that are a stride apart lie in a span that starts with the first, up to `most`. */
INLINE int64_t steps_within(int64_t span, int64_t stride, int64_t most) {
    return span <= 0 ? 0 : span > (most - 1) * stride ? most : stride == 1 ? span : ceil_div(span, stride);
}

/* `origin` is the column from which the taps of the tile's first output count. */
static void list_sets(const struct patch_axis *w, const struct phase *phase, const struct row *row, int64_t origin,
                      int64_t outputs, int size, struct set *to) {
    for (int64_t next = row->first; next < row->end; next += outputs, to++->inside = 0)
        for (int64_t i = 0, x = min(next, row->count - outputs); i < phase->tap_counts[W];) {
            const struct tap *tap = phase->taps[W] + i;
            const int64_t first = origin + x * w->stride + tap->offset, columns = outputs + tap->together - 1;
            const uint32_t inside = (1 << steps_within(w->source - first, w->stride, columns)) -
                                    (1 << steps_within(-first, w->stride, columns));
            const uint32_t all = (1u << columns) - 1, middle = all >> END_COLUMNS & all << END_COLUMNS;
            const enum edges edges = inside == all ? NO_EDGE : middle & ~inside ? ANYWHERE : ENDS;
            *to = (struct set){x * row->step + tap->place * size, i * 4 * VL, inside,
                               (int32_t)(EDGE_KINDS * tap->together + edges)};
            to += inside != 0, i += tap->together;
        }
}

/* `origin` is where the offsets of a row's taps count from. Returns how many rows, from this one on, have them. */
INLINE int64_t list_lines(const struct patch_axis *axes, const struct phase *phase, const int64_t origin[AXES],
                          int size, struct row *row) {
    struct line *to = row->lines;
    int64_t weights = 0, to_edge = axes[H].target * axes[H].stride;
    for (const struct tap *z = phase->taps[D]; z < phase->taps[D] + phase->tap_counts[D]; z++)
        for (const struct tap *y = phase->taps[H]; y < phase->taps[H] + phase->tap_counts[H]; y++) {
            const int64_t at = origin[H] + y->offset;
            if (at < axes[H].source) to_edge = min(to_edge, at < 0 ? -at : axes[H].source - at);
            const bool is_inside =
                (uint64_t)(origin[D] + z->offset) < (uint64_t)axes[D].source && at >= 0 && at < axes[H].source;
            for (int32_t input = 0; input < row->group_size; input++, to += is_inside)
                *to = (struct line){(z->place + y->place + (row->group_size == VL) * input) * size, weights, input},
                weights += phase->tap_counts[W] * 4 * VL;
        }
    row->lines_end = to;
    return steps_within(to_edge, axes[H].stride, axes[H].target);
}

/* Every row of a strip, for the task's channels from `c` on. `first` is the tile's first cycle. */
INLINE void sum_strip(const struct task *task, const struct phase *phase, const struct row_loop *loop, struct row *row,
                      const int64_t first[AXES], const int64_t count[AXES], int64_t c) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *axes = plan->patch.axes;
    const struct finish *finish = &task->finish;
    const int type = loop->reading == BYTES ? U8 : F32;
    row->bias = task->bias ? task->bias + task->channel + c : NULL;
    row->channels = min(channels_at_once(plan), task->channels - c);
    copy_weights(task, phase, task->channel + c, row->channels, (float *)row->weights);
    const void *source = element(task->patch, plan->by_planes ? c * plan->patch.image.pixels : c, type);
    const int64_t target = finish->out ? image_offset(&plan->target, task->tile.first[N], task->channel + c, 0) : c;
    const int64_t row_pitch =
        axes[H].period * (finish->out ? axes[W].target * plan->target.block : task->tile.count[W] * task->pitch);
    int64_t cycle[AXES] = {0}, at[AXES], origin[AXES];
    do {
        row->source = element(source, locate_cycle(axes, phase, cycle, at), type);
        UNROLLED (int axis = D; axis < W; axis++) origin[axis] = (first[axis] + cycle[axis]) * axes[axis].stride;
        const int64_t rows = min(list_lines(axes, phase, origin, size_of(type), row), count[H] - cycle[H]);
        const int64_t pixel = at[N] * plan->target.pixels + target_pixel(&plan->patch, &task->tile, at);
        int64_t place = target + (finish->out ? pixel * plan->target.block : sums_offset(task, at));
        for (int64_t i = 0; i < rows; i++, place += row_pitch, row->source = element(row->source, row->below, U8)) {
            row->to = (finish->out ? finish->out : task->sums) + place;
            row->residual = finish->residual ? finish->residual + place : NULL;
            loop->sum_row(row);
        }
        cycle[H] += rows - 1;
    } while (next_position(cycle, count, W));
}

void convolve_taps(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *axes = plan->patch.axes, *w = &axes[W];
    const int size = plan->patch.in_place ? size_of(plan->patch.image.type) : 4;
    float *const weights = task->scratch;
    struct line *const lines = (struct line *)(weights + plan->panel_words * channels_at_once(plan));
    struct set *const sets = (struct set *)(lines + plan->panel_words);
    struct row row = {.lines = lines,
                      .sets = sets,
                      .weights = weights,
                      .finish = task->finish.out && plan->chain.count ? &task->finish : NULL,
                      .step = size * w->stride * w->pitch,
                      .pitch = 4 * w->period * (task->finish.out ? plan->target.block : task->pitch),
                      .fetched_lines = plan->prefetch ? axes[H].stride * plan->group_size : 0,
                      .below = size * axes[H].stride * axes[H].pitch,
                      .column = max(64, size * w->pitch),
                      .group_size = plan->group_size,
                      .offset = plan->patch.offset,
                      .zeroes = plan->by_planes,
                      .stream = task->finish.stream};
    const enum reading reading = size == 1                ? BYTES
                                 : plan->group_size == VL ? ONE_GROUP
                                 : plan->group_size > 1   ? plan->integers ? INTEGER_GROUPS : GROUPS
                                 : plan->integers         ? STAGED_INTEGERS
                                 : row.step == 4 * VL     ? DENSE
                                                          : SPACED;
    int64_t first[AXES], count[AXES];
    for (int axis = D; axis < AXES; axis++) first[axis] = first_cycle(task, axis);
    for (const struct phase *phase = plan->phases; phase < plan->phases + plan->phase_count; phase++) {
        if (!phase_counts(task, phase, count)) continue;
        const struct row_loop *loop = choose_row_loop(reading, row.count = count[W]);
        row.weights_pitch =
            plan->group_size * phase->tap_counts[D] * phase->tap_counts[H] * phase->tap_counts[W] * 4 * VL;
        for (row.first = 0; row.first < row.count; row.first = row.end) {
            row.end = min(row.first + STRIP * loop->outputs, row.count);
            list_sets(w, phase, &row, first[W] * w->stride, loop->outputs, size, sets);
            for (int64_t c = 0; c < task->channels; c += channels_at_once(plan))
                sum_strip(task, phase, loop, &row, first, count, c);
        }
    }
}
