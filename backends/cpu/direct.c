/* The direct algorithm: the micro-kernel's rows are target positions, and its segments the taps. */
#include "convolution.h"

enum { LEAD = 8192 }; /* bytes of the source, that are on their way from memory */

/* Of one output, if `lengthwise`. The last vector that is widened may pass the end. */
INLINE int64_t widened_length(const struct convolution_plan *plan) { return round_up(plan->chunk_words, VL) + VL; }

INLINE int64_t widened_words(const struct convolution_plan *plan) {
    return (plan->lengthwise ? widened_length(plan) : plan->chunk_words + 1) * plan->width;
}

size_t direct_bytes(const struct convolution_plan *plan) {
    return 4 * widened_words(plan) + 2 * tile_size(&plan->patch) * sizeof(struct row_place);
}

/* Of the target, if the micro-kernel writes it. */
INLINE int64_t in_words(const struct convolution_plan *plan, int64_t elements) {
    return out_type(plan->patch.dot) == BF16 ? elements / 2 : elements;
}

/* Places are counted from the tile's first, so tiles of one shape can share them. */
static void list_rows(const struct task *task, const struct phase *phase, const int64_t count[AXES],
                      struct row_place *rows) {
    const struct patch_axis *axes = task->plan->patch.axes;
    const int64_t period = axes[W].period, first = target_offset(task, (int64_t[AXES]){0});
    const struct row_place step = {axes[W].stride * axes[W].pitch, period * task->pitch,
                                   in_words(task->plan, period * task->plan->target.block)};
    int64_t cycle[AXES] = {0}, at[AXES];
    do {
        struct row_place row = {.a = locate_cycle(axes, phase, cycle, at)};
        row.partial = sums_offset(task, at), row.out = in_words(task->plan, target_offset(task, at) - first);
        for (int64_t i = count[W]; i; i--, row.a += step.a, row.partial += step.partial, row.out += step.out)
            *rows++ = row;
    } while (next_position(cycle, count, W));
}

INLINE void widen_pairs(int type, int32_t *to, const char *from, int64_t words, int32_t zero_point) {
    for (int64_t i = 0; i < 2 * words; i += 2 * VL)
        vi_store(to + i / 2, widen_to_pairs(from + i, type == S8, zero_point));
}

/* Binary weights are (outputs / block, height, inputs / 32, width, block) words, and a segment is one tap's. */
static void split_nibbles(const struct task *task, int32_t *to, int64_t panel, const struct segment *segment) {
    const struct convolution_plan *plan = task->plan;
    const int64_t block = plan->bit_block, words = plan->patch.words / 2, width = plan->patch.axes[W].kernel;
    const int64_t tap = segment->panel / 2 / words, first = segment->panel / 2 % words, run = min(block, VL);
    for (int64_t lane = 0; lane < min(PANEL, plan->outputs - panel * PANEL); lane += run) {
        const int64_t output = panel * PANEL + lane,
                      word = output / block * (plan->panel_words / 2) + tap / width * words * width + tap % width;
        for (int64_t i = 0; i < segment->length / 2; i++) {
            vi bits = load_bytes((const int32_t *)task->weights + (word + (first + i) * width) * block + output % block,
                                 4 * (int)run);
            if (first + i == words - 1) bits &= (int32_t)(~UINT32_C(0) >> (-plan->patch.inputs & 31));
            store_bytes(to + 2 * i * PANEL + lane, bits & 0x0f0f0f0f, 4 * (int)run);
            store_bytes(to + (2 * i + 1) * PANEL + lane, bits >> 4 & 0x0f0f0f0f, 4 * (int)run);
        }
    }
}

/* The bytes that one word of one output takes in memory. */
static int word_bytes(const struct convolution_plan *plan) {
    return plan->weights_type == F32 || plan->patch.dot == QUADS || plan->patch.dot == BF16_PAIRS ? 4 : 2;
}

static const char *weights_at(const struct task *task, int64_t panel, int64_t word) {
    return (const char *)task->weights +
           (panel * task->plan->panel_words + word) * task->plan->width * word_bytes(task->plan);
}

/* For an unfolded patch: a word is two adjacent inputs of a row of taps, or its last and 0. */
INLINE void pair_up(int type, const struct task *task, int32_t *to, int64_t panel, const struct segment *segment) {
    const struct convolution_plan *plan = task->plan;
    const int64_t width = plan->width, words = plan->patch.words;
    const int64_t inputs = plan->patch.inputs * plan->patch.unfolded.kernel;
    const int32_t zero_point = plan->weights_zero_point;
    int64_t row = panel * plan->panel_words + segment->panel, input = 2 * next_digit(&row, words);
    const char *from = element(task->weights, (row * inputs + input) * width, U8);
    for (int64_t left = segment->length; left--; to += width) {
        const int taken = input + 1 < inputs ? 2 : 1;
        for (int64_t i = 0; i < width; i += VL) {
            const vi second = taken == 2 ? load_lanes(from + width + i, type, VL) - zero_point : (vi){0};
            vi_store(to + i, ((load_lanes(from + i, type, VL) - zero_point) & 0xffff) | second * 0x10000);
        }
        from += taken * width, input = input + 2 < inputs ? input + 2 : 0;
    }
}

/* Weights that are plain, or narrower than the micro-kernel's words, are staged a chunk at a time. */
static void widen_chunk(const struct task *task, int32_t *to, int64_t panel, const struct segment *segment,
                        int64_t count) {
    const int type = task->plan->weights_type;
    for (int64_t words; count--; to += words, segment++) {
        words = segment->length * task->plan->width;
        if (task->plan->plain_steps[0]) {
            pack_segment(task, to, panel, segment);
            continue;
        }
        if (task->plan->patch.unfolded.kernel) {
            FOR_TYPE(type, BYTE_CASES, pair_up, task, to, panel, segment)
            continue;
        }
        const char *from = weights_at(task, panel, segment->panel);
        if (type == BIN) split_nibbles(task, to, panel, segment);
        if (is_float(type)) read_runs(to, 0, &(struct runs){from, NULL, 0, 1, words, type, 0});
        FOR_TYPE(type, BYTE_CASES, widen_pairs, to, from, words, task->plan->weights_zero_point)
    }
}

/* Likewise for each output's own run of bytes, which ends anywhere. */
static void widen_lengthwise(const struct task *task, int32_t *to, int64_t panel, const struct segment *segment,
                             int64_t count) {
    const struct convolution_plan *plan = task->plan;
    for (; count--; to += segment++->length)
        for (int64_t output = 0; output < plan->width; output++)
            for (int64_t i = 0; i < segment->length; i += VL) {
                const char *from = weights_at(task, panel, 0) + 2 * (output * plan->panel_words + segment->panel + i);
                const vi bytes = load_bytes(from, 2 * (int)min(VL, segment->length - i));
                vi_store(to + output * widened_length(plan) + i,
                         widen_to_pairs(&bytes, plan->weights_type == S8, plan->weights_zero_point));
            }
}

/* VNNI's source is unsigned and keeps its zero point, which adds that times the sum of each output's weights. */
static const int32_t *correct_bias(const struct task *task, int64_t panel, const int32_t *bias, int lanes,
                                   int32_t *corrected) {
    const int32_t *sums =
        (const int32_t *)((const char *)task->weights + task->plan->sums_offset) + panel * task->plan->width;
    for (int i = 0; i < lanes; i += VL) {
        const int bytes = 4 * (int)min(VL, lanes - i);
        const vu correction = (vu)(load_bytes(sums + i, bytes) >> 7) * (task->plan->patch.fill & 0xffu);
        vi_store(corrected + i, (vi)(correction + (vu)(bias ? load_bytes(bias + i, bytes) : (vi){0})));
    }
    return corrected;
}

/* The rows that a product takes: a phase's, which are `count` on each axis, or with no padding, some of those. */
struct batch {
    const struct row_place *rows;
    int64_t row_count;
    const int64_t *count;
    struct row_place *spare;
    uintptr_t fetched; /* if the plan prefetches: what the first panel does, and each one's bytes */
    int64_t share;
};

/* Leave out the rows for which a chunk lies in the padding. */
static void choose_rows(const struct task *task, const struct chunk *chunk, const struct batch *batch,
                        struct product *p) {
    const int64_t *all = batch->count;
    int64_t first[AXES] = {0}, count[AXES] = {all[N]}, at[AXES] = {0};
    p->rows = batch->rows, p->row_count = batch->row_count;
    if (!chunk->skips) return;
    for (int axis = D; axis < AXES; axis++) {
        const int64_t origin = first_cycle(task, axis);
        first[axis] = max(chunk->first[axis] - origin, 0);
        count[axis] = max(min(chunk->end[axis] - origin, all[axis]) - first[axis], 0);
    }
    p->row_count = count[N] * count[D] * count[H] * count[W];
    if (p->row_count == batch->row_count || !p->row_count) return;
    struct row_place *to = batch->spare;
    p->rows = to;
    do {
        const int64_t row = (at[N] * all[D] + first[D] + at[D]) * all[H] + first[H] + at[H];
        memcpy(to, batch->rows + row * all[W] + first[W], count[W] * sizeof *to);
    } while (to += count[W], next_position(at, count, W));
}

/* Where the weights stay in the cache, the products fetch a channels-last source instead, for the rows after a batch.
 * Each panel takes its share. One alone that reads it in place need only keep just ahead. */
static void fetch_source(const struct task *task, int64_t first_row, struct batch *batch, struct product *p) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *axes = plan->patch.axes, *h = axes + H;
    const int64_t pixel_bytes = plan->patch.image.block * size_of(plan->patch.image.type);
    const int64_t row_bytes = pixel_bytes * h->stride * axes[W].stride, panels = plan->groups * panels_per_group(plan);
    const int64_t shared_lines = max((h->kernel - 1) * h->dilation + 1 - h->stride, 0); /* with the rows before */
    int64_t pixel = 0, lead = batch->row_count;
    UNROLLED (int axis = N; axis < AXES; axis++)
        pixel = pixel * axes[axis].source + task->tile.first[axis] * axes[axis].stride;
    if (plan->patch.in_place && panels == 1) lead = min(lead, 2 * BLOCK_ROWS + LEAD / row_bytes);
    batch->fetched = task->args[0] + (pixel + (shared_lines - h->before) * axes[W].source) * pixel_bytes +
                     (first_row + lead) * row_bytes;
    batch->share = batch->row_count * row_bytes / panels;
    p->next_bytes = ceil_div(batch->share, plan->panel_words * plan->width);
}

/* `first` is the tile's place in the target. Returns the panels done: several as streams, and otherwise
 * a last one of one vector goes with this one. */
static int multiply_panel(const struct task *task, const struct phase *phase, const struct batch *batch, int64_t panel,
                          int64_t first, struct product *p) {
    const struct convolution_plan *plan = task->plan;
    const int64_t channel = panel_channel(plan, panel), group = plan->groups == 1 ? 0 : channel / plan->outputs;
    int32_t *widened = task->scratch;
    const int64_t in_task = task->channel + task->channels - channel,
                  left = min(in_task, (group + 1) * plan->outputs - channel);
    const bool takes_last = BLOCK_VECTORS == 2 && p->dot == FLOATS && !p->dense && left > PANEL && left <= PANEL + VL;
    const int panels = plan->streams ? STREAMS : 1 + takes_last;
    p->beside = panels > 1 ? plan->panel_words * PANEL : 0;
    p->lanes = (int)min(panels * PANEL, left);
    /* A whole vector is quicker to store. The next group overwrites its extra lanes. */
    if (VL < 16 && round_up(p->lanes, VL) <= in_task && !task->finish.residual && !p->lengthwise)
        p->lanes = (int)round_up(p->lanes, VL);
    p->a = task->patch + (group ? (group - task->channel / plan->outputs) * plan->patch.words : 0);
    p->b = p->dense ? widened : (const int32_t *)weights_at(task, panel, 0);
    p->bias = task->bias ? task->bias + channel : NULL;
    if (p->dot == QUADS) p->bias = correct_bias(task, panel, p->bias, p->lanes, widened);
    p->partial = task->sums + (channel - task->channel), p->continues = false;
    p->residual = task->finish.residual ? task->finish.residual + in_words(plan, first + channel) : NULL;
    for (int64_t i = 0; i < phase->chunk_count; i++, p->bias = NULL, p->continues = true) {
        const bool last = i == phase->chunk_count - 1;
        const struct chunk *chunk = phase->chunks + i, *next = last ? phase->chunks : chunk + 1;
        choose_rows(task, chunk, batch, p);
        if (!p->row_count) continue;
        p->segments = phase->segments + chunk->segment, p->segment_count = chunk->segment_count;
#ifndef ISA_portable
        if (plan->in_kernel && p->dot == QUADS) {
            multiply_to_bytes(p, &task->requantiser, channel, element(task->finish.out, first + channel, U8));
            break;
        }
#endif
        p->out = last && task->finish.out ? task->finish.out + in_words(plan, first + channel) : NULL;
        if (p->dense)
            (p->lengthwise ? widen_lengthwise : widen_chunk)(task, widened, panel, p->segments, p->segment_count);
        if (plan->prefetch)
            p->next =
                (const void *)(batch->fetched + panel * batch->share + (i ? i * batch->share / phase->chunk_count : 0));
        else if (p->segment_count && p->dot != NIBBLES && !plan->plain_steps[0])
            p->next = weights_at(task, panel + last * panels, phase->segments[next->segment].panel);
        (p->lengthwise ? multiply_lengthwise : plan->streams ? multiply_streams : multiply)(p);
    }
    return panels;
}

void convolve_direct(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct finish *finish = &task->finish;
    struct row_place *rows = (struct row_place *)((int32_t *)task->scratch + widened_words(plan));
    struct product p = {.dot = plan->patch.dot,
                        .step = 1,
                        .width = plan->width,
                        .lengthwise = !plan->lengthwise       ? 0
                                      : word_bytes(plan) == 4 ? plan->panel_words
                                                              : widened_length(plan),
                        .dense = (word_bytes(plan) != 4 && !plan->streams) || plan->plain_steps[0],
                        .type = plan->weights_type,
                        .zero_point = plan->weights_zero_point,
                        .is_uncut = is_uncut(task, tile_size(&plan->patch)),
                        .stream = finish->stream,
                        .next_bytes = word_bytes(plan),
                        .scale = finish->scale,
                        .low = finish->low,
                        .high = finish->high};
    const int64_t place = target_offset(task, (int64_t[AXES]){0});
    for (const struct phase *phase = plan->phases; phase < plan->phases + plan->phase_count; phase++) {
        int64_t counts[AXES];
        if (!phase_counts(task, phase, counts)) continue;
        if (task->new_shape || plan->phase_count > 1) list_rows(task, phase, counts, rows);
        const int64_t count = counts[N] * counts[D] * counts[H] * counts[W];
        if (plan->weights_in_place) return multiply_unpacked(task, rows, count);
        /* With few weights, take few enough rows for the later panels to find them in the first-level cache. */
        const int64_t most =
            plan->in_batches && task->panels > 1 ? BLOCK_ROWS * max(VL == 16 ? 16 : 4, 512 / plan->patch.words) : count;
        for (int64_t first = 0; first < count; first += most) {
            struct batch batch = {rows + first, min(most, count - first), counts, rows + tile_size(&plan->patch), 0, 0};
            if (plan->prefetch) fetch_source(task, first, &batch, &p);
            for (int64_t panel = task->panel; panel < task->panel + task->panels;)
                panel += multiply_panel(task, phase, &batch, panel, place, &p);
        }
    }
}
