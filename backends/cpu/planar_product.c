/* 1x1 convolution of float nchw: the micro-kernel's block, with outputs for rows and pixels for lanes. The weights may
 * be plain or in panels. The first block of outputs stages the source for the others, since planes may share a few
 * cache sets. */
#ifndef ISA_portable
#include "planar.h"
#include "product.h"
#include "rows.h"

enum { FEWER_ROWS = 4 }; /* with which blocks fill any even number of outputs */
enum { AHEAD = 512 };    /* bytes of each plane, from those read to those fetched */

struct job {
    const struct planar_product_plan *plan;
    const float *source;
    struct ending ending;
    bool stream;
};

/* Up to a panel of pixels, for a task's outputs. */
struct panel {
    const float *source, *bias;
    const int64_t *places; /* in the weights */
    float *staged, *target;
    int64_t outputs;
    int last_lanes;
};

/* Constants, of which each combination has its own loop. */
struct shape {
    int rows, vectors;
    bool stages;
};

#define EACH_VECTOR(v) UNROLLED (int v = 0; v < shape.vectors; v++)

INLINE void store_block(struct shape shape, bool stream, const struct job *job, const struct panel *panel,
                        int64_t output, vf sums[BLOCK_ROWS][BLOCK_VECTORS]) {
    const int64_t pixels = job->plan->pixels;
    float *to = panel->target + output * pixels;
    UNROLLED (int r = 0; r < shape.rows; r++, to = (float *)opaque(element(to, pixels, F32))) {
        if (output + r == panel->outputs) break;
        EACH_VECTOR (v) {
            const int lanes = v < shape.vectors - 1 ? VL : panel->last_lanes;
            if (!job->ending.only_stores)
                sums[r][v] = adjusted(&job->ending, sums[r][v], to + v * VL - job->ending.target, lanes);
            if (stream) stream_vector(to + v * VL, (vi)sums[r][v]);
            else store_bytes(to + v * VL, (vi)sums[r][v], 4 * lanes);
            if (!stream && v * VL % LINE == 0) __builtin_prefetch(element(to, (shape.vectors + v) * VL, F32), 1, 2);
        }
    }
}

/* Rows past the last output repeat it. Each input also fetches every other line of a later panel, `ahead` bytes on. */
INLINE void multiply_block(struct shape shape, const struct job *job, const struct panel *panel, int64_t output,
                           int64_t ahead) {
    const int64_t pixels = job->plan->pixels, step = job->plan->input_step;
    const vmask tail = first_lanes(panel->last_lanes);
    const float *weights[BLOCK_ROWS], *from = panel->source;
    const char *next = (const char *)panel->source + ahead;
    float *staged = panel->staged;
    vf sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLLED (int r = 0; r < shape.rows; r++) {
        const int64_t row = min(output + r, panel->outputs - 1);
        weights[r] = (const float *)opaque(job->ending.weights + panel->places[row]);
        EACH_VECTOR (v) sums[r][v] = vf_splat(panel->bias ? panel->bias[row] : 0);
    }
    const bool is_alone = shape.stages && shape.rows == FEWER_ROWS; /* or nearly */
    const int64_t next_step = ahead ? pixels : 0;
    _Pragma("GCC unroll 2") for (int64_t at = 0, end = job->plan->inputs * step; at != end; at += step) {
        vf x[BLOCK_VECTORS];
        EACH_VECTOR (v) {
            x[v] = !shape.stages           ? vf_load(staged + v * VL)
                   : v < shape.vectors - 1 ? vf_load(from + v * VL)
                                           : load_where(tail, from + v * VL);
            if (shape.stages) vf_store(staged + v * VL, x[v]);
        }
        UNROLLED (int line = 0; line < 4 * PANEL; line += is_alone ? 64 : 128) __builtin_prefetch(next + line, 0, 2);
        from = element(from, pixels, F32), next = element(next, next_step, F32), staged += PANEL;
        UNROLLED (int r = 0; r < shape.rows; r++) {
            const vf weight = vf_splat(weights[r][at]);
            EACH_VECTOR (v) sums[r][v] = add_times(sums[r][v], x[v], weight);
        }
    }
    job = (const struct job *)opaque(job), panel = (const struct panel *)opaque(panel);
    if (job->stream) store_block(shape, true, job, panel, output, sums);
    else store_block(shape, false, job, panel, output, sums);
}

INLINE void multiply_panel(int vectors, const struct job *job, const struct panel *panel) {
    for (int64_t output = 0, rows, line = 0; output < panel->outputs; output += rows, line += 64) {
        const int64_t left = panel->outputs - output, ahead = line < 2 * PANEL ? AHEAD + line : 0;
        rows = left <= FEWER_ROWS || left == 2 * FEWER_ROWS ? FEWER_ROWS : BLOCK_ROWS;
#define BLOCK(rows, stages) multiply_block((struct shape){rows, vectors, stages}, job, panel, output, ahead)
        if (rows == BLOCK_ROWS) output ? BLOCK(BLOCK_ROWS, false) : BLOCK(BLOCK_ROWS, true);
        else output ? BLOCK(FEWER_ROWS, false) : BLOCK(FEWER_ROWS, true);
    }
}

static void run_task(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct planar_product_plan *plan = job->plan;
    const int64_t output = next_digit(&task, ceil_div(plan->outputs, plan->tile_outputs)) * plan->tile_outputs;
    const int64_t first = next_digit(&task, ceil_div(plan->pixels, plan->tile_pixels)) * plan->tile_pixels;
    const int64_t group = task % plan->groups, end = min(first + plan->tile_pixels, plan->pixels);
    struct panel panel = {.source = job->source + task * plan->inputs * plan->pixels + first,
                          .places = plan->output_places + group * plan->outputs + output,
                          .bias = job->ending.bias ? job->ending.bias + group * plan->outputs + output : NULL,
                          .staged = scratch,
                          .target = job->ending.target + (task * plan->outputs + output) * plan->pixels + first,
                          .outputs = min(plan->tile_outputs, plan->outputs - output)};
    for (int64_t left = end - first, lanes; left; left -= lanes, panel.source += lanes, panel.target += lanes) {
        const int64_t all = ceil_div(left, VL),
                      vectors = all == BLOCK_VECTORS + 1 ? all - all / 2 : min(all, BLOCK_VECTORS);
        lanes = min(left, vectors * VL), panel.last_lanes = (int)(lanes - (vectors - 1) * VL);
        if (vectors == BLOCK_VECTORS) multiply_panel(BLOCK_VECTORS, job, &panel);
        else if (vectors == 1 || BLOCK_VECTORS == 2) multiply_panel(1, job, &panel);
        else if (vectors == 2) multiply_panel(2, job, &panel);
        else multiply_panel(BLOCK_VECTORS - 1, job, &panel);
    }
}

KERNEL(planar_product) {
    const struct job job = {plan, (const float *)args[0], ending_of(&plan->ending, args),
                            plan->stream && args[1] % (4 * VL) == 0};
    const int64_t tiles = ceil_div(plan->outputs, plan->tile_outputs) * ceil_div(plan->pixels, plan->tile_pixels);
    const size_t bytes = 4 * plan->inputs * PANEL;
    return parallel(threads, (struct work){run_task, &job, plan->images * plan->groups * tiles, bytes, 0});
}
#endif
