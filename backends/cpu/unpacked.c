/* Products with a plain matrix of float weights. Packing it all first would take longer than a few rows do.
 * Up to UNPACKED_ROWS rows read it where it lies; for more, the micro-kernel's chunks are packed as they are needed. */
#include "convolution.h"
#include "simd/interleave.h"

enum { TOGETHER = 4 }; /* lines of the matrix that are read at once */

void pack_segment(const struct task *task, int32_t *to, int64_t panel, const struct segment *segment) {
    const struct convolution_plan *plan = task->plan;
    const int per_word = plan->patch.dot == BF16_PAIRS ? 2 : 1, type = per_word > 1 ? S32 : plan->weights_type;
    const int64_t input_step = plan->plain_steps[0], output_step = plan->plain_steps[1] / per_word;
    const int64_t first = segment->panel, words = segment->length, outputs = min(PANEL, plan->outputs - panel * PANEL);
    const void *from = element(task->weights, panel * PANEL * output_step + first * input_step, type);
    const int64_t ahead =
        first + words < plan->patch.words ? words * input_step : PANEL * output_step - first * input_step;
    if (input_step > 1)
        return read_runs(to, plan->width, &(struct runs){from, NULL, input_step, words, outputs, type, ahead});
    transpose_runs(&(struct rows){.base = to, .stride = plan->width, .width = round_up(outputs, VL), .is_cached = true},
                   &(struct runs){from, NULL, output_step, outputs, words, type, ahead});
}

/* Constants, of which each combination has its own loops. */
struct shape {
    int type, rows;
};

/* Rows past the last repeat it. */
struct few_rows {
    const float *source[UNPACKED_ROWS];
    float *sums[UNPACKED_ROWS];
};

#define EACH_ROW(r) UNROLLED (int r = 0; r < shape.rows; r++)
#define EACH_LINE(k) UNROLLED (int k = 0; k < TOGETHER; k++)

INLINE void add_inputs(struct shape shape, int lanes, vf sums[][TOGETHER], const struct few_rows *rows,
                       const char *const lines[TOGETHER], int64_t input, int64_t ahead) {
    vf weights[TOGETHER];
    EACH_LINE (k) {
        weights[k] = (vf)load_lanes(element(lines[k], input, shape.type), shape.type, lanes);
        prefetch(element(lines[k], input, shape.type), ahead);
    }
    EACH_ROW (r) {
        const vf x = (vf)load_bytes(rows->source[r] + input, 4 * lanes);
        EACH_LINE (k) sums[r][k] = add_times(sums[r][k], x, weights[k]);
    }
}

/* Each line is an output's weights, and the lanes of its sums are added last. */
INLINE void sum_along_lines(struct shape shape, const struct task *task, const struct few_rows *rows) {
    const int64_t inputs = task->plan->patch.inputs, step = task->plan->plain_steps[1];
    const int64_t ahead = TOGETHER * step * size_of(shape.type);
    for (int64_t first = 0; first < task->channels; first += TOGETHER) {
        const char *lines[TOGETHER];
        EACH_LINE (k)
            lines[k] = element(task->weights, (task->channel + min(first + k, task->channels - 1)) * step, shape.type);
        vf sums[UNPACKED_ROWS][TOGETHER] = {0};
        int64_t input = 0;
        for (; input + VL <= inputs; input += VL) add_inputs(shape, VL, sums, rows, lines, input, ahead);
        if (input < inputs) add_inputs(shape, (int)(inputs - input), sums, rows, lines, input, ahead);
        EACH_ROW (r) {
            vf totals = add_adjacent(add_adjacent(sums[r][0], sums[r][1]), add_adjacent(sums[r][2], sums[r][3]));
            UNROLLED (int lanes = VL; lanes > TOGETHER; lanes /= 2) totals = add_adjacent(totals, totals);
            store_bytes(rows->sums[r] + first, (vi)totals, 4 * TOGETHER);
        }
    }
}

INLINE void add_outputs(struct shape shape, int count, int lanes, vf x[][TOGETHER], const struct few_rows *rows,
                        const char *line, int64_t step, int64_t output) {
    vf sums[UNPACKED_ROWS];
    EACH_ROW (r) sums[r] = vf_load(rows->sums[r] + output);
    UNROLLED (int k = 0; k < count; k++) {
        const void *from = element(line, k * step + output, shape.type);
        const vf weights = (vf)load_lanes(from, shape.type, lanes);
        prefetch(from, TOGETHER * step * size_of(shape.type));
        EACH_ROW (r) sums[r] = add_times(sums[r], x[r][k], weights);
    }
    EACH_ROW (r) vf_store(rows->sums[r] + output, sums[r]);
}

INLINE void add_lines(struct shape shape, int count, const struct task *task, const struct few_rows *rows,
                      int64_t input) {
    const int64_t step = task->plan->plain_steps[0], outputs = task->channels;
    const char *line = element(task->weights, input * step + task->channel, shape.type);
    vf x[UNPACKED_ROWS][TOGETHER];
    EACH_ROW (r)
        UNROLLED (int k = 0; k < count; k++) x[r][k] = vf_splat(rows->source[r][input + k]);
    int64_t output = 0;
    for (; output + VL <= outputs; output += VL) add_outputs(shape, count, VL, x, rows, line, step, output);
    if (output < outputs) add_outputs(shape, count, (int)(outputs - output), x, rows, line, step, output);
}

/* Each line is an input's weights, and the sums stay in scratch. */
INLINE void sum_across_lines(struct shape shape, const struct task *task, const struct few_rows *rows) {
    const int64_t inputs = task->plan->patch.inputs;
    int64_t input = 0;
    for (; input + TOGETHER <= inputs; input += TOGETHER) add_lines(shape, TOGETHER, task, rows, input);
    for (; input < inputs; input++) add_lines(shape, 1, task, rows, input);
}

INLINE void sum_rows(int type, const struct task *task, const struct few_rows rows, int64_t count) {
#define SUM(height) \
    (task->plan->plain_steps[0] == 1 ? sum_along_lines((struct shape){type, height}, task, &rows) \
                                     : sum_across_lines((struct shape){type, height}, task, &rows))
    count == 1 ? SUM(1) : count == 2 ? SUM(2) : SUM(UNPACKED_ROWS);
}

void multiply_unpacked(const struct task *task, const struct row_place *places, int64_t count) {
    struct few_rows rows;
    for (int r = 0; r < UNPACKED_ROWS; r++) {
        const struct row_place *place = places + min(r, count - 1);
        rows.source[r] = (const float *)task->patch + place->a, rows.sums[r] = (float *)task->sums + place->partial;
    }
    memset(task->sums, 0, 4 * count * task->pitch);
    FOR_TYPE(task->plan->weights_type, FLOAT_CASES, sum_rows, task, rows, count)
    for (int64_t i = 0; task->bias && i < task->channels; i += VL) {
        const vf bias = (vf)load_bytes(task->bias + task->channel + i, 4 * (int)min(VL, task->channels - i));
        for (int r = 0; r < count; r++) vf_store(rows.sums[r] + i, vf_load(rows.sums[r] + i) + bias);
    }
}
