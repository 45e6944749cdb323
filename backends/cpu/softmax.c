/* Softmax along a piece's channels, or down its pixels. */
#include "image.h"
#include "simd/functions.h"

struct job {
    const struct softmax_plan *plan;
    const uintptr_t *args;
    size_t piece_bytes;
};

/* For x <= 0 or NaN. A result that would be subnormal is 0, as it is beside the largest term, 1. */
INLINE vf exp_of_gap(vf x) {
    vi n;
    const vf r = reduce_by_ln2(x, &n), power = two_to_the(n);
    return vf_where(vf_not_at_most(x, vf_splat(-87.3f)), expm1_small(r) * power + power);
}

INLINE vf max_lanes(vf v) {
    UNROLLED (int half = VL / 2; half; half /= 2) v = vf_max(v, (vf)vi_permute((vi)v, lane_numbers() ^ half));
    return v;
}

/* One set of `count` vectors `step` apart. If `across`, their lanes are one softmax too, and the last has `rest`. */
INLINE void normalise(bool across, int32_t *x, int64_t count, int64_t step, int rest, struct prefetcher *next) {
    int32_t *const end = x + count * step;
    if (across) vf_store(end - step, vf_select(first_lanes(rest), vf_load(end - step), vf_splat(-INFINITY)));
    vf tops[2] = {vf_load(x), vf_load(end - step)}, total = {0};
    for (int32_t *at = x; at + step < end; at += 2 * step)
        tops[0] = vf_max(vf_load(at), tops[0]), tops[1] = vf_max(vf_load(at + step), tops[1]);
    const vf top = across ? max_lanes(vf_max(tops[0], tops[1])) : vf_max(tops[0], tops[1]);
    for (int32_t *at = x; at < end;) { /* in batches, so that a long sum stays accurate */
        vf sum = {0};
        for (int i = 0; i < 32 && at + step < end; i++, at += 2 * step) {
            const vf a = exp_of_gap(vf_load(at) - top), b = exp_of_gap(vf_load(at + step) - top);
            vf_store(at, a), vf_store(at + step, b), sum += a + b;
            prefetch_lines(next, ceil_div(2 * VL, LINE));
        }
        if (at + step == end) {
            const vf a = exp_of_gap(vf_load(at) - top);
            vf_store(at, a), sum += a, at = end;
        }
        total += sum;
    }
    const vf factor = 1.0f / (across ? sum_lanes(total) : total);
    for (int32_t *at = x; at < end; at += step) vf_store(at, vf_load(at) * factor);
}

INLINE void find_gradient(bool across, int32_t *y, const int32_t *dy, int64_t count, int64_t step, int rest) {
    vf total = {0};
    for (int64_t i = 0; i < count; i++)
        total += vf_where(first_lanes(i == count - 1 ? rest : VL), vf_load(y + i * step) * vf_load(dy + i * step));
    if (across) total = sum_lanes(total);
    for (int64_t i = 0; i < count * step; i += step) vf_store(y + i, vf_load(y + i) * (vf_load(dy + i) - total));
}

static void run_piece(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct softmax_plan *plan = job->plan;
    const struct image *image = &plan->image;
    struct piece piece;
    piece.channel = next_digit(&task, ceil_div(image->channels, plan->tile_channels)) * plan->tile_channels;
    piece.pixel = next_digit(&task, ceil_div(image->pixels, plan->tile_pixels)) * plan->tile_pixels, piece.image = task;
    piece.channels = min(plan->tile_channels, image->channels - piece.channel),
    piece.pitch = round_up(piece.channels, VL);
    piece.pixels = min(plan->tile_pixels, image->pixels - piece.pixel);
    int32_t *x = scratch, *dy = (int32_t *)((char *)scratch + job->piece_bytes);
    read_pixels(x, &piece, image, (void *)job->args[0]);
    if (plan->backward) read_pixels(dy, &piece, image, (void *)job->args[1]);
    struct prefetcher next = after_piece(image, (void *)job->args[0], &piece);
    const int rest = (int)(piece.channels - piece.pitch + VL);
    for (int64_t i = 0; plan->along_channels && i < piece.pixels * piece.pitch; i += piece.pitch) {
        if (plan->backward) find_gradient(true, x + i, dy + i, piece.pitch / VL, VL, rest);
        else normalise(true, x + i, piece.pitch / VL, VL, rest, &next);
    }
    for (int64_t i = 0; !plan->along_channels && i < piece.pitch; i += VL) {
        if (plan->backward) find_gradient(false, x + i, dy + i, piece.pixels, piece.pitch, VL);
        else normalise(false, x + i, piece.pixels, piece.pitch, VL, &next);
    }
    write_pixels((void *)job->args[2], image, &piece, x, true);
}

KERNEL(softmax) {
    const struct job job = {plan, args, round_up(4 * plan->tile_pixels * round_up(plan->tile_channels, VL), 64)};
    const int64_t tasks = plan->images * ceil_div(plan->image.pixels, plan->tile_pixels) *
                          ceil_div(plan->image.channels, plan->tile_channels);
    return parallel(threads, (struct work){run_piece, &job, tasks, (1 + plan->backward) * job.piece_bytes, 0});
}
