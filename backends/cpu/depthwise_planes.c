/* Depthwise convolution of blocked channels, read where they lie, one plane at a time. Each column of the source is
 * loaded once for two rows of outputs, whose sums move along the registers as the window passes. */
#include "convolution.h"
#include "requantise.h"

enum { WIDEST = 7, HELD = 128 }; /* vectors of sums that wait to be requantised */

/* Two rows of outputs, or a last one. */
struct band {
    const char *lines[WIDEST + 2]; /* of the source */
    const char *soon;
    const float *weights, *residual;
    int32_t *to;
    int64_t pitch, row_pitch;    /* of `to` and the residual */
    int64_t first, count, width; /* the first output's first column, the outputs, and the source's columns */
    vi bias;
    vf padding[WIDEST], excess; /* integers keep their zero point: what it adds in each column of taps, and in all */
};

#define EACH_ROW(r) UNROLLED (int r = 0; r < rows; r++)

INLINE void pass_along(int type, int side, int stride, int rows, bool finishes, const struct task *task,
                       const struct band *restrict band) {
    const int open = (side + stride - 1) / stride; /* windows that cover a column */
    const vf start = type == F32 ? (vf)band->bias : (finishes ? to_float(band->bias) : (vf){0}) - band->excess;
    vf sums[2][WIDEST];
    UNROLLED (int j = 0; j < open; j++) sums[0][j] = sums[1][j] = start;
    int64_t column = band->first;
    for (int64_t x = 1 - open; x < band->count; x++) {
        UNROLLED (int line = 0; line < rows * stride * stride * VL * size_of(type); line += 64)
            prefetch(band->soon, rows * stride * VL * size_of(type) * column + line);
        UNROLLED (int phase = 0; phase < stride; phase++, column++) {
            if (__builtin_expect((uint64_t)column >= (uint64_t)band->width, 0)) {
                UNROLLED (int tap = phase; tap < side; tap += stride)
                    EACH_ROW (r)
                        if (type != F32) sums[r][tap / stride] += band->padding[tap];
                continue;
            }
            const float *weights = (const float *)opaque(band->weights); /* or they would be copied to the stack */
            vf values[WIDEST + 2];
            UNROLLED (int y = 0; y < side; y++) {
                EACH_ROW (r) {
                    if (r < rows - 1 && y >= stride) continue;
                    const vi lanes = load_lanes(element(band->lines[y + r * stride], column * VL, type), type, VL);
                    values[y + r * stride] = type == F32 ? (vf)lanes : to_float(lanes);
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
            if (type != F32 && !finishes) done = (vf)((vu) __builtin_convertvector(done, vi) + (vu)band->bias);
            if (type == F32 && finishes) {
                if (band->residual) done += task->finish.scale * vf_load(band->residual + at);
                done = vf_clamp(done, vf_splat(task->finish.low), vf_splat(task->finish.high));
            }
            vf_store(band->to + at, done);
        }
    }
}

/* In a pass of its own: at the end of each sum, the division would hold up the next ones. */
static void requantise_rows(const struct task *task, const struct requantiser *shared, char *to, int64_t rows) {
    const struct requantiser q = *shared;
    const int64_t count = task->tile.count[W], width = task->plan->patch.axes[W].target;
    const int64_t together = count == width ? rows : 1;
    for (int64_t y = 0; y < rows; y += together)
        requantise_pixels(U8, true, &q, to + y * width * VL, VL, task->sums + y * count * VL, VL, together * count, VL);
}

size_t planes_bytes(const struct convolution_plan *plan) {
    return 4 * VL * (WIDEST * WIDEST + plan->patch.axes[W].source);
}

/* One vector of channels' weights, to the start of the scratch in the order that they are used. */
INLINE void copy_weights(int type, int side, const struct task *task, uint64_t channel) {
    const struct convolution_plan *plan = task->plan;
    const float *panel = (const float *)task->weights + channel / PANEL * side * side * PANEL + channel % PANEL;
    const int64_t step = plan->flip ? -PANEL : PANEL;
    const vf zero_point = vf_splat((float)plan->weights_zero_point);
    float *to = task->scratch;
    if (plan->flip) panel += (side * side - 1) * PANEL;
    UNROLLED (int tap = 0; tap < side * side; tap++, panel = (const float *)opaque(panel + step))
        vf_store(to + tap * VL, type == F32 ? vf_load(panel) : vf_load(panel) - zero_point);
}

INLINE void weigh_zero_point(int side, float zero_point, struct band *band) {
    band->excess = (vf){0};
    UNROLLED (int x = 0; x < side; x++) {
        vf sum = vf_load(band->weights + x * VL);
        UNROLLED (int y = 1; y < side; y++) sum += vf_load(band->weights + (y * side + x) * VL);
        band->excess += band->padding[x] = sum * zero_point;
    }
}

/* The tile's planes of one image. */
INLINE void convolve_image(int type, int side, int stride, const struct task *task, int64_t n) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *h = &plan->patch.axes[H], *w = &plan->patch.axes[W];
    const struct box *tile = &task->tile;
    const struct finish *finish = &task->finish;
    const int most = side < WIDEST || stride == 2 || VL == 16 ? 2 : 1; /* rows whose sums fit the registers */
    const int64_t image = tile->first[N] + n, line = w->source * VL, height = h->source, rows = tile->count[H];
    const bool finishes = finish->out && plan->chain.count, requantises = type != F32 && finishes;
    const char *plane =
        element((const void *)task->args[0], image_offset(&plan->patch.image, image, task->channel, 0), type);
    float *weights = task->scratch;
    struct band band = {.weights = weights,
                        .first = tile->first[W] * stride + w->starts[0],
                        .count = tile->count[W],
                        .width = w->source,
                        .pitch = finish->out ? VL : task->pitch};
    const int64_t row_pitch = band.pitch * (finish->out ? w->target : band.count);
    band.row_pitch = requantises ? band.count * VL : row_pitch;
    int64_t first = finish->out
                        ? image_offset(&plan->target, image, task->channel, tile->first[H] * w->target + tile->first[W])
                        : n * rows * row_pitch;
    for (uint64_t c = task->channel, end = c + task->channels; c < end; c += VL) {
        const int lanes = (int)min(VL, end - c);
        copy_weights(type, side, task, c);
        if (type != F32) weigh_zero_point(side, (float)-plan->patch.offset, &band);
        if (task->bias) band.bias = load_bytes(task->bias + c, 4 * lanes);
        struct requantiser q;
        if (requantises) q = requantiser(&plan->chain, task->args, c, lanes);
        int64_t top = tile->first[H] * stride + h->starts[0], held = 0;
        for (int64_t y = 0, at = first; y < rows; y += most, at += most * row_pitch, top += most * stride) {
            const char *from = element(plane, top * line, type);
            UNROLLED (int i = 0; i < side + (most - 1) * stride; i++, from = opaque(element(from, line, type)))
                band.lines[i] =
                    (uint64_t)(top + i) < (uint64_t)height ? from : (const char *)(weights + WIDEST * WIDEST * VL);
            band.soon = from;
            band.to = requantises ? task->sums + held * band.row_pitch : (finish->out ? finish->out : task->sums) + at;
            band.residual = finishes && finish->residual ? finish->residual + at : NULL;
            if (y + most > rows) pass_along(type, side, stride, 1, finishes, task, &band);
            else if (finishes) pass_along(type, side, stride, most, true, task, &band);
            else pass_along(type, side, stride, most, false, task, &band);
            if (!requantises) continue;
            const int64_t made = min(most, rows - y);
            if ((held += made) * band.count < HELD && y + made < rows) continue;
            requantise_rows(task, &q, element(finish->out, at + (made - held) * row_pitch, U8), held), held = 0;
        }
        for (int64_t y = 0; lanes < VL && finish->out && y < rows; y++)
            zero_runs(element(finish->out, first + y * row_pitch + lanes, type), band.count, VL * size_of(type),
                      (VL - lanes) * size_of(type));
        plane = element(plane, height * line, type), first += finish->out ? plan->target.pixels * VL : VL;
    }
}

INLINE void convolve_planes_of(int type, const struct task *task) {
    const struct patch_axis *w = &task->plan->patch.axes[W];
    const vi padding = vi_splat(type == F32 ? 0 : (int32_t)((-task->plan->patch.offset & 0xff) * 0x01010101u));
    for (int64_t x = 0; x < w->source; x++) vi_store((int32_t *)task->scratch + (WIDEST * WIDEST + x) * VL, padding);
    for (int64_t n = 0; n < task->tile.count[N]; n++) {
        if (w->kernel == 3 && w->stride == 1) convolve_image(type, 3, 1, task, n);
        else if (w->kernel == 3) convolve_image(type, 3, 2, task, n);
        else if (w->kernel == 5 && w->stride == 1) convolve_image(type, 5, 1, task, n);
        else if (w->kernel == 5) convolve_image(type, 5, 2, task, n);
        else if (w->stride == 1) convolve_image(type, 7, 1, task, n);
        else convolve_image(type, 7, 2, task, n);
    }
}

void convolve_planes(const struct task *task) {
    if (task->plan->patch.image.type == U8) convolve_planes_of(U8, task);
    else convolve_planes_of(F32, task);
}
