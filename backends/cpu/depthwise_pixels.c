/* Depthwise convolution of channels-last f32 on planes of a few pixels, whose windows are mostly padding. Each output
 * has a list of its real taps, and follows it for several vectors of channels at once. */
#include "convolution.h"
#include "simd/functions.h"

enum { TOGETHER = 8 }; /* vectors */

struct listed_term {
    int64_t source, weights;
};

/* An output's terms end where the next one's start. */
struct output {
    const struct listed_term *terms;
    int64_t place;
};

size_t pixels_bytes(const struct convolution_plan *plan) {
    return FEW_OUTPUTS * plan->panel_words * sizeof(struct listed_term);
}

/* Of the tile's first image. Returns how many. */
static int list_outputs(const struct task *task, struct output *outputs) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *axes = plan->patch.axes;
    const int64_t *tile = task->tile.count, counts[AXES] = {1, tile[D], tile[H], tile[W]};
    struct listed_term *term = task->scratch;
    int64_t at[AXES] = {0}, first[AXES], end[AXES];
    int count = 0;
    do {
        int64_t origin = 0;
        UNROLLED (int axis = D; axis < AXES; axis++) {
            const struct patch_axis *a = &axes[axis];
            const int64_t start = (task->tile.first[axis] + at[axis]) * a->stride + a->starts[0];
            first[axis] = max(-start, 0), end[axis] = min(a->kernel, a->source - start);
            origin += at[axis] * a->stride * a->pitch;
        }
        outputs[count++] =
            (struct output){term, task->finish.out ? target_offset(task, at) + task->channel : sums_offset(task, at)};
        for (int64_t z = first[D]; z < end[D]; z++)
            for (int64_t y = first[H]; y < end[H]; y++)
                for (int64_t x = first[W]; x < end[W]; x++) {
                    const int64_t tap = (z * axes[H].kernel + y) * axes[W].kernel + x;
                    *term++ = (struct listed_term){origin + z * axes[D].pitch + y * axes[H].pitch + x * axes[W].pitch,
                                                   (plan->flip ? plan->panel_words - 1 - tap : tap) * PANEL};
                }
    } while (next_position(at, counts, AXES));
    outputs[count].terms = term;
    return count;
}

/* Some vectors of one image's channels. */
struct channels {
    const float *source, *weights, *bias, *residual;
    int32_t *to;
    int64_t panel_size;
    struct finish finish;
    bool clamps;
};

#define EACH(v) UNROLLED (int v = 0; v < vectors; v++)

INLINE void sum_outputs(int vectors, struct channels c, const struct output *output, int count) {
    for (; count--; output++) {
        vf sums[TOGETHER];
        EACH (v) sums[v] = c.bias ? vf_load(c.bias + v * VL) : (vf){0};
        const int64_t place = output->place;
        for (const struct listed_term *term = output->terms, *end = output[1].terms; term < end; term++) {
            const float *from = (const float *)opaque(element(c.source, term->source, F32)),
                        *panel = c.weights + term->weights;
            EACH (v) {
                if (v * VL % PANEL == 0) panel = (const float *)opaque(panel + (v ? c.panel_size : 0));
                sums[v] += held(vf_load(from + v * VL)) * vf_load(panel + v * VL % PANEL);
            }
        }
        if (c.residual)
            EACH (v) sums[v] += c.finish.scale * vf_load(c.residual + place + v * VL);
        if (c.clamps)
            EACH (v) sums[v] = vf_clamp(sums[v], vf_splat(c.finish.low), vf_splat(c.finish.high));
        EACH (v) vf_store(c.to + place + v * VL, sums[v]);
    }
}

void convolve_pixels(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct finish *finish = &task->finish;
    struct output outputs[FEW_OUTPUTS + 1];
    const int count = list_outputs(task, outputs);
    const int64_t panel_size = plan->panel_words * PANEL;
    const int64_t image = finish->out ? plan->target.pixels * plan->target.block : count * task->pitch;
    for (int64_t n = 0; n < task->tile.count[N]; n++)
        for (uint64_t c = 0, left = task->channels, taken; left; c += taken, left -= taken) {
            const struct channels channels = {.source = element(task->patch, n * plan->patch.axes[N].pitch + c, F32),
                                              .weights = (const float *)task->weights +
                                                         (task->panel + c / PANEL) * panel_size + c % PANEL,
                                              .bias = task->bias ? (const float *)task->bias + task->channel + c : NULL,
                                              .residual = finish->residual ? finish->residual + n * image + c : NULL,
                                              .to = (finish->out ? finish->out : task->sums) + n * image + c,
                                              .panel_size = panel_size,
                                              .finish = *finish,
                                              .clamps = finish->out && plan->chain.count};
#define SUM(vectors) (taken = vectors * VL, sum_outputs(vectors, channels, outputs, count))
            left >= TOGETHER *VL ? SUM(TOGETHER) : left >= 4 * VL ? SUM(4) : SUM(1);
        }
}
