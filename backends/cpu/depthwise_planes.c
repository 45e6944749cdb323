/* Depthwise convolution of blocked f32, read where they lie, one plane at a time. Each column of the source is
 * loaded once for two rows of outputs, whose sums move along the registers as the window passes. */
#include "convolution.h"
#include "simd/functions.h"

enum { WIDEST = 7 };

/* Two rows of outputs, or a last one. */
struct band {
    const char *lines[WIDEST + 2]; /* of the source */
    const char *soon;
    const float *weights, *residual;
    int32_t *to;
    int64_t pitch, row_pitch;    /* of `to` and the residual */
    int64_t first, count, width; /* the first output's first column, the outputs, and the source's columns */
    vf bias;
};

#define EACH_ROW(r) UNROLLED (int r = 0; r < rows; r++)

INLINE void pass_along(int side, int stride, int rows, bool finishes, const struct task *task,
                       const struct band *restrict band) {
    const int open = (side + stride - 1) / stride; /* windows that cover a column */
    const vf start = band->bias;
    vf sums[2][WIDEST];
    UNROLLED (int j = 0; j < open; j++) sums[0][j] = sums[1][j] = start;
    int64_t column = band->first;
    for (int64_t x = 1 - open; x < band->count; x++) {
        UNROLLED (int line = 0; line < rows * stride * stride * VL * 4; line += 64)
            prefetch(band->soon, rows * stride * VL * 4 * column + line);
        UNROLLED (int phase = 0; phase < stride; phase++, column++) {
            if (__builtin_expect((uint64_t)column >= (uint64_t)band->width, 0)) continue;
            const float *weights = (const float *)opaque(band->weights); /* or they would be copied to the stack */
            vf values[WIDEST + 2];
            UNROLLED (int y = 0; y < side; y++) {
                EACH_ROW (r) {
                    if (r < rows - 1 && y >= stride) continue;
                    values[y + r * stride] = vf_load(element(band->lines[y + r * stride], column * VL, F32));
                }
                UNROLLED (int tap = phase; tap < side; tap += stride) {
                    const vf weight = vf_load(weights + (y * side + tap) * VL);
                    EACH_ROW (r)
                        sums[r][tap / stride] = add_times(sums[r][tap / stride], values[y + r * stride], weight);
                }
            }
        }
        EACH_ROW (r) {
            vf done = sums[r][open - 1];
            UNROLLED (int j = open - 1; j > 0; j--) sums[r][j] = sums[r][j - 1];
            sums[r][0] = start;
            if (x < 0) continue;
            const int64_t at = r * band->row_pitch + x * band->pitch;
            if (finishes) {
                if (band->residual) done += task->finish.scale * vf_load(band->residual + at);
                done = vf_clamp(done, vf_splat(task->finish.low), vf_splat(task->finish.high));
            }
            vf_store(band->to + at, done);
        }
    }
}

size_t planes_bytes(const struct convolution_plan *plan) {
    return 4 * VL * (WIDEST * WIDEST + plan->patch.axes[W].source);
}

/* One vector of channels' weights, to the start of the scratch in the order that they are used. */
INLINE void copy_weights(int side, const struct task *task, uint64_t channel) {
    const struct convolution_plan *plan = task->plan;
    const float *panel = (const float *)task->weights + channel / PANEL * side * side * PANEL + channel % PANEL;
    const int64_t step = plan->flip ? -PANEL : PANEL;
    float *to = task->scratch;
    if (plan->flip) panel += (side * side - 1) * PANEL;
    UNROLLED (int tap = 0; tap < side * side; tap++, panel = (const float *)opaque(panel + step))
        vf_store(to + tap * VL, vf_load(panel));
}

/* The tile's planes of one image. */
INLINE void convolve_image(int side, int stride, const struct task *task, int64_t n) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *h = &plan->patch.axes[H], *w = &plan->patch.axes[W];
    const struct box *tile = &task->tile;
    const struct finish *finish = &task->finish;
    const int most = side < WIDEST || stride == 2 || VL == 16 ? 2 : 1; /* rows whose sums fit the registers */
    const int64_t image = tile->first[N] + n, line = w->source * VL, height = h->source, rows = tile->count[H];
    const bool finishes = finish->out && plan->chain.count;
    const char *plane =
        element((const void *)task->args[0], image_offset(&plan->patch.image, image, task->channel, 0), F32);
    float *weights = task->scratch;
    struct band band = {.weights = weights,
                        .first = tile->first[W] * stride + w->starts[0],
                        .count = tile->count[W],
                        .width = w->source,
                        .pitch = finish->out ? VL : task->pitch};
    const int64_t row_pitch = band.pitch * (finish->out ? w->target : band.count);
    band.row_pitch = row_pitch;
    int64_t first = finish->out
                        ? image_offset(&plan->target, image, task->channel, tile->first[H] * w->target + tile->first[W])
                        : n * rows * row_pitch;
    for (uint64_t c = task->channel, end = c + task->channels; c < end; c += VL) {
        const int lanes = (int)min(VL, end - c);
        copy_weights(side, task, c);
        if (task->bias) band.bias = (vf)load_bytes(task->bias + c, 4 * lanes);
        int64_t top = tile->first[H] * stride + h->starts[0];
        for (int64_t y = 0, at = first; y < rows; y += most, at += most * row_pitch, top += most * stride) {
            const char *from = element(plane, top * line, F32);
            UNROLLED (int i = 0; i < side + (most - 1) * stride; i++, from = opaque(element(from, line, F32)))
                band.lines[i] =
                    (uint64_t)(top + i) < (uint64_t)height ? from : (const char *)(weights + WIDEST * WIDEST * VL);
            band.soon = from;
            band.to = (finish->out ? finish->out : task->sums) + at;
            band.residual = finishes && finish->residual ? finish->residual + at : NULL;
            if (y + most > rows) pass_along(side, stride, 1, finishes, task, &band);
            else if (finishes) pass_along(side, stride, most, true, task, &band);
            else pass_along(side, stride, most, false, task, &band);
        }
        for (int64_t y = 0; lanes < VL && finish->out && y < rows; y++)
            zero_runs(element(finish->out, first + y * row_pitch + lanes, F32), band.count, VL * 4, (VL - lanes) * 4);
        plane = element(plane, height * line, F32), first += finish->out ? plan->target.pixels * VL : VL;
    }
}

void convolve_planes(const struct task *task) {
    const struct patch_axis *w = &task->plan->patch.axes[W];
    memset((float *)task->scratch + WIDEST * WIDEST * VL, 0, 4 * VL * w->source); /* a row of the padding */
#define SIDE(side) \
    case side: w->stride == 1 ? convolve_image(side, 1, task, n) : convolve_image(side, 2, task, n); break;
    for (int64_t n = 0; n < task->tile.count[N]; n++) {
        switch (w->kernel) {
            SIDE(2)
            SIDE(3)
            SIDE(4)
            SIDE(5)
            SIDE(7)
        }
    }
}
