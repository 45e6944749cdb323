/* One recurrent layer in one direction. A task owns a panel of hidden units in every gate, so it can finish them. */
#include "eltwise.h"
#include "product.h"
#include "rows.h"

enum { ROWS_AT_ONCE = 96 };
enum { X, LAYER_WEIGHTS, ITER_WEIGHTS, BIAS, HIDDEN, CELL, GATES, RESET, X_WORDS, HIDDEN_WORDS };

struct job {
    const struct rnn_plan *plan;
    const uintptr_t *args;
    int64_t step, steps; /* the current one; and for the input's products, how many are taken together */
    bool second_half;    /* of a GRU's step */
};

static int64_t words_of(const struct rnn_plan *plan, int64_t values) {
    return plan->data_scale ? ceil_div(values, 2) : values;
}
static float *floats(const struct job *job, int arg, int64_t offset) { return (float *)job->args[arg] + offset; }
static float *gates_at(const struct job *job) {
    return floats(job, GATES,
                  job->step % job->plan->gate_steps * job->plan->batch * job->plan->slots * job->plan->hidden);
}

/* Gates first..end of one panel, for `count` rows of `a`. The recurrent part of an LBR_GRU's last gate stays apart. */
static void multiply_gates(const struct job *job, int weights, int64_t panel, int first, int end, const void *a,
                           int64_t row, int64_t count) {
    const struct rnn_plan *plan = job->plan;
    const int64_t words = words_of(plan, weights == LAYER_WEIGHTS ? plan->inputs : plan->hidden);
    const int64_t chunk = count <= BLOCK_ROWS ? words : ceil_div(words, ceil_div(words, CHUNK_WORDS));
    struct row_place rows[ROWS_AT_ONCE];
    for (int64_t i = 0; i < count; i++)
        rows[i] = (struct row_place){(row + i) * words, (row + i) * plan->slots * plan->hidden, 0};
    struct segment segment;
    struct product p = {.dot = plan->data_scale ? PAIRS : FLOATS,
                        .lanes = (int)min(PANEL, plan->hidden - panel * PANEL),
                        .a = a,
                        .rows = rows,
                        .row_count = count,
                        .segments = &segment,
                        .segment_count = 1,
                        .step = 1,
                        .dense = true,
                        .is_uncut = true,
                        .next_bytes = 4};
    for (int gate = first; gate < end; gate++)
        for (int64_t word = 0; word < words; word += chunk) {
            const bool apart = weights == ITER_WEIGHTS && plan->cell == LBR_GRU && gate == 2;
            segment = (struct segment){word, 0, min(chunk, words - word)};
            p.b = (const int32_t *)job->args[weights] + ((panel * plan->gates + gate) * words + word) * PANEL,
            p.next = p.b + segment.length * PANEL;
            p.partial = (int32_t *)gates_at(job) + (gate + apart) * plan->hidden + panel * PANEL;
            p.continues = word || (weights == ITER_WEIGHTS && !apart);
            multiply(&p);
        }
}

static void multiply_inputs(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct rnn_plan *plan = job->plan;
    (void)scratch;
    const int64_t rows = job->steps * plan->batch, tiles = ceil_div(rows, ROWS_AT_ONCE),
                  tile = next_digit(&task, tiles);
    const void *a = floats(job, plan->data_scale ? X_WORDS : X, job->step * plan->batch * words_of(plan, plan->inputs));
    multiply_gates(job, LAYER_WEIGHTS, task, 0, plan->gates, a, rows * tile / tiles,
                   rows * (tile + 1) / tiles - rows * tile / tiles);
}

/* The u8 that stands for each value, less its shift. */
INLINE vi quantise(const struct rnn_plan *plan, vf v) {
    return vi_min(vi_max(quantise_narrow(v * plan->data_scale + (float)plan->data_shift, (vi){0}), (vi){0}),
                  vi_splat(255)) -
           plan->data_shift;
}

static void quantise_rows(const struct rnn_plan *plan, int16_t *to, const void *from, int type, int64_t rows,
                          int64_t width) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < width; i += VL) {
            const int n = (int)min(VL, width - i);
            const vi v = load_lanes(element(from, row * width + i, type), type, n);
            store_lanes(to + row * round_up(width, 2) + i, type == U8 ? v - plan->data_shift : quantise(plan, (vf)v),
                        S16, n);
        }
}

#define READ(pointer) ((vf)load_bytes(pointer, 4 * lanes))
#define WRITE(pointer, v) store_bytes(pointer, (vi)(v), 4 * lanes)

/* Turn one vector of each gate's sums into its activation, which replaces them, and step the state. */
INLINE void finish_units(int cell, int lanes, const struct job *job, float *gates, int64_t row, int64_t unit) {
    const struct rnn_plan *plan = job->plan;
    const int64_t width = plan->hidden, size = plan->batch * width, at = row * width + unit;
    const int first = cell == GRU && job->second_half ? 2 : 0, end = cell == VANILLA    ? 1
                                                                     : cell != GRU      ? 4
                                                                     : job->second_half ? 3
                                                                                        : 2;
    gates += row * plan->slots * width + unit;
    float *previous = floats(job, HIDDEN, job->step * size + at);
    vf g[4] = {0}, h;
    UNROLLED (int i = 0; i < 4; i++) {
        if (i < first || i >= end) continue;
        const vf sum = READ(gates + i * width);
        g[i] =
            (cell == LSTM && plan->data_scale ? to_float((vi)sum) * READ(plan->gate_scales + i * width + unit) : sum) +
            READ(floats(job, BIAS, i * width + unit));
    }
    if (cell == VANILLA) {
        h = g[0] = plan->activation == TANH   ? vf_tanh(g[0])
                   : plan->activation == RELU ? vf_max((vf){0}, g[0])
                                              : vf_logistic(g[0]);
    } else if (cell == LSTM) {
        float *state = floats(job, CELL, job->step * plan->keeps * size + at);
        g[0] = vf_logistic(g[0]), g[1] = vf_logistic(g[1]), g[2] = vf_tanh(g[2]), g[3] = vf_logistic(g[3]);
        const vf c = g[1] * READ(state) + g[0] * g[2];
        WRITE(state + plan->keeps * size, c);
        h = g[3] * vf_tanh(c);
    } else {
        if (!first) g[0] = vf_logistic(g[0]), g[1] = vf_logistic(g[1]);
        else g[0] = READ(gates);
        if (end > 2) g[2] = vf_tanh(cell == LBR_GRU ? g[2] + g[1] * g[3] : g[2]);
        h = end > 2 ? g[0] * READ(previous) + (1.0f - g[0]) * g[2] : g[1] * READ(previous);
    }
    UNROLLED (int i = 0; i < 4; i++) {
        if (i >= first && i < end && (plan->keeps || cell == GRU)) WRITE(gates + i * width, g[i]);
    }
    WRITE(cell == GRU && !first ? floats(job, RESET, job->step * plan->keeps * size + at) : previous + size, h);
    if (cell == LSTM && plan->data_scale)
        store_lanes((int16_t *)job->args[HIDDEN_WORDS] + ((job->step + 1) * plan->batch + row) * round_up(width, 2) +
                        unit,
                    quantise(plan, h), S16, lanes);
}

INLINE void finish_rows(int cell, const struct job *job, int64_t panel, int64_t first, int64_t end) {
    float *gates = gates_at(job);
    for (int64_t row = first; row < end; row++)
        for (int64_t unit = panel * PANEL, stop = min(unit + PANEL, job->plan->hidden); unit < stop; unit += VL) {
            if (unit + VL <= stop) finish_units(cell, VL, job, gates, row, unit);
            else finish_units(cell, (int)(stop - unit), job, gates, row, unit);
        }
}

#define CELL_CASES(...) \
    TYPE_CASE(VANILLA, __VA_ARGS__) \
    TYPE_CASE(LSTM, __VA_ARGS__) TYPE_CASE(GRU, __VA_ARGS__) TYPE_CASE(LBR_GRU, __VA_ARGS__)

static void step_panel(const void *context, void *scratch, int64_t panel) {
    const struct job *job = context;
    const struct rnn_plan *plan = job->plan;
    (void)scratch;
    const int64_t size = plan->batch * words_of(plan, plan->hidden);
    const void *a = job->second_half ? floats(job, RESET, job->step * plan->keeps * size)
                                     : floats(job, plan->data_scale ? HIDDEN_WORDS : HIDDEN, job->step * size);
    for (int64_t row = 0; row < plan->batch; row += ROWS_AT_ONCE) {
        const int64_t count = min(ROWS_AT_ONCE, plan->batch - row);
        multiply_gates(job, ITER_WEIGHTS, panel, 2 * job->second_half,
                       plan->gates - (plan->cell == GRU && !job->second_half), a, row, count);
        FOR_TYPE(plan->cell, CELL_CASES, finish_rows, job, panel, row, row + count)
    }
}

KERNEL(rnn) {
    struct job job = {.plan = plan, .args = args};
    const int64_t panels = ceil_div(plan->hidden, PANEL);
    if (plan->data_scale) {
        quantise_rows(plan, (int16_t *)args[X_WORDS], (void *)args[X], plan->x_type, plan->steps * plan->batch,
                      plan->inputs);
        quantise_rows(plan, (int16_t *)args[HIDDEN_WORDS], (void *)args[HIDDEN], F32, plan->batch, plan->hidden);
    }
    for (; job.step < plan->steps; job.step++) {
        job.steps = min(plan->gate_steps, plan->steps - job.step);
        const int64_t tasks =
            job.step % plan->gate_steps ? 0 : panels * ceil_div(job.steps * plan->batch, ROWS_AT_ONCE);
        if (parallel(threads, (struct work){multiply_inputs, &job, tasks, 0, 0})) return 1;
        for (int half = 0; half <= (plan->cell == GRU); half++) {
            job.second_half = half;
            if (parallel(threads, (struct work){step_panel, &job, panels, 0, 0})) return 1;
        }
    }
    return 0;
}
