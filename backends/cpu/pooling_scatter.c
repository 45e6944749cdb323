/* The gradient of a maximum, at one step for each window whatever its size: work out from the record where the winner
 * lies, and add the window's gradient there. A tile of diff_src is summed in scratch, and drops winners outside it. */
#include "rows.h"

enum { BATCH = 256 }; /* lanes whose places are worked out before any is added */

struct job {
    const struct scatter_plan *plan;
    const void *source, *record;
    void *target;
};

struct tile {
    int64_t block, blocks, lane, lanes;
    int64_t pixel, pixels;                  /* adjacent in a plane */
    int64_t first_window[3], end_window[3]; /* those that reach it */
    vi first_lanes;                         /* which lane and window each of a row's first vector is */
    vu first_windows;
    uint32_t windows_in_vector;
};

struct batch {
    _Alignas(64) int32_t places[BATCH + VL];
    float gradients[BATCH + VL];
};

static void add_batch(float *restrict sums, const struct batch *batch, int64_t count) {
    _Pragma("GCC unroll 8") for (int64_t i = 0; i < count; i++) sums[(uint32_t)batch->places[i]] += batch->gradients[i];
}

/* A row of windows. A tap's code less its window's first is its distance in a plane as small as the window. */
struct row {
    const void *source;
    const uint8_t *record;
    int64_t readable;     /* up to the end of these tensors */
    uint32_t code, pixel; /* of the row of its first taps, the latter from the tile's start */
};

INLINE vu quotient(vu tap, uint32_t reciprocal) { return tap * reciprocal >> 16; }

struct decoder {
    uint32_t row_gap, slice_gap, lanes, first, size, per_row, per_slice;
    bool is_offset;
};

/* Of each window's first tap that is not padding. */
struct firsts {
    vu code, pixel;
};

INLINE struct firsts firsts_in(const struct row *row, vu start) {
    const vu column = (vu)vi_max((vi)start, (vi){0});
    return (struct firsts){column + row->code, column + row->pixel};
}

/* Any record gives a place in the tile. Those outside it add zero to its first pixel. */
INLINE void find_places(int type, int count, const struct decoder *d, const struct row *row, int64_t at,
                        struct firsts first, vi lane, struct batch *batch, int64_t held) {
    const vu tap = ((vu)load_lanes(row->record + at, U8, count) - first.code) & 0xff;
    vu pixel = tap + first.pixel + quotient(tap, d->per_row) * d->row_gap;
    if (__builtin_expect(d->slice_gap != 0, 0)) pixel += quotient(tap, d->per_slice) * d->slice_gap;
    if (__builtin_expect(d->is_offset, 0)) pixel = (vu)load_lanes(element(row->record, at, S32), S32, count) - d->first;
    const vmask inside = vi_less((vi)(pixel & INT32_MAX), vi_splat((int32_t)d->size));
    vi_store(batch->places + held, (vi)((vu)vi_where(inside, (vi)(pixel & INT32_MAX)) * d->lanes) + lane);
    vi_store(batch->gradients + held, vi_where(inside, load_lanes(element(row->source, at, type), type, count)));
}

/* The first `count` lanes from `at` on. Returns how many the batch then holds. */
INLINE int64_t hold(int type, int64_t count, const struct decoder *d, const struct row *row, int64_t at,
                    struct firsts first, vi lane, struct batch *batch, int64_t held, float *restrict sums) {
    if (__builtin_expect(at + VL <= row->readable, 1)) find_places(type, VL, d, row, at, first, lane, batch, held);
    else find_places(type, (int)(row->readable - at), d, row, at, first, lane, batch, held);
    if (__builtin_expect((held += count) < BATCH, 1)) return held;
    add_batch(sums, batch, held);
    return 0;
}

/* If a block is not whole vectors, and the tile has all its lanes, vectors run on from each window into the next. */
INLINE int64_t scatter_row(int type, int64_t lanes, const struct scatter_plan *restrict plan,
                           const struct tile *restrict tile, struct decoder d, struct row row, struct batch *batch,
                           int64_t held, float *restrict sums) {
    const int64_t first = tile->first_window[2], end = tile->end_window[2], block = plan->block;
    const uint32_t stride = (uint32_t)plan->axes[2].stride,
                   origin = (uint32_t)first * stride - (uint32_t)plan->axes[2].before;
    d.lanes = (uint32_t)lanes;
    if (__builtin_constant_p(lanes) ? lanes != VL : lanes == block && lanes % VL) {
        vi lane = lanes == 1 ? (vi){0} : tile->first_lanes;
        vu start = (lanes == 1 ? (vu)lane_numbers() : tile->first_windows) * stride + origin;
        const uint32_t whole = lanes == 1 ? VL : tile->windows_in_vector;
        for (int64_t at = first * lanes; at < end * lanes; at += VL) {
            held = hold(type, min(end * lanes - at, VL), &d, &row, at, firsts_in(&row, start), lane, batch, held, sums);
            start += whole * stride;
            if (lanes == 1) continue;
            lane += (int32_t)(VL - whole * lanes);
            const vmask carries = vi_less(vi_splat((int32_t)lanes - 1), lane);
            lane -= vi_where(carries, vi_splat((int32_t)lanes)),
                start += (vu)vi_where(carries, vi_splat((int32_t)stride));
        }
        return held;
    }
    vu start = (vu)vi_splat((int32_t)origin);
    for (int64_t w = first; w < end; w++, start += stride)
        for (int64_t lane = 0; lane < lanes; lane += VL)
            held = hold(type, min(lanes - lane, VL), &d, &row, w * block + lane, firsts_in(&row, start),
                        lane_numbers() + (int32_t)lane, batch, held, sums);
    return held;
}

INLINE struct decoder decoder_of(const struct scatter_plan *plan, const struct tile *tile) {
    return (struct decoder){plan->gaps[1],          plan->gaps[0],     (uint32_t)tile->lanes, (uint32_t)tile->pixel,
                            (uint32_t)tile->pixels, plan->per_code[1], plan->per_code[0],     plan->record_type == S32};
}

INLINE void scatter_block(int type, const struct job *job, const struct tile *tile, int64_t block, float *sums) {
    const struct scatter_plan *plan = job->plan;
    const struct window_axis *deep = &plan->axes[0], *high = &plan->axes[1], *wide = &plan->axes[2];
    const struct decoder decoder = decoder_of(plan, tile);
    struct batch batch;
    int64_t held = 0;
    for (int64_t d = tile->first_window[0]; d < tile->end_window[0]; d++)
        for (int64_t h = tile->first_window[1]; h < tile->end_window[1]; h++) {
            const int64_t at = ((block * deep->out + d) * high->out + h) * wide->out * plan->block + tile->lane;
            const int64_t z = max(0, d * deep->stride - deep->before), y = max(0, h * high->stride - high->before);
            const struct row row = {element(job->source, at, type), element(job->record, at, plan->record_type),
                                    plan->blocks * plan->block * deep->out * high->out * wide->out - at,
                                    (uint32_t)z * plan->code[0] + (uint32_t)y * plan->code[1],
                                    (uint32_t)((z * high->size + y) * wide->size - tile->pixel)};
#define SCATTER(lanes) scatter_row(type, lanes, plan, tile, decoder, row, &batch, held, sums)
            held = plan->block == 1                   ? SCATTER(1)
                   : type == F32 && tile->lanes == VL ? SCATTER(VL)
                                                      : SCATTER(tile->lanes);
        }
    add_batch(sums, &batch, held);
}

/* Small planes, whose vectors run on from row to row and from plane to plane. */
INLINE void scatter_listed(int type, const struct job *job, const struct tile *tile, float *sums) {
    const struct scatter_plan *plan = job->plan;
    const int64_t windows = plan->axes[0].out * plan->axes[1].out * plan->axes[2].out, end = tile->block + tile->blocks;
    const struct row all = {job->source, job->record, plan->blocks * windows, 0, 0};
    struct decoder d = decoder_of(plan, tile);
    struct batch batch;
    d.lanes = 1, d.is_offset = false;
    for (int64_t plane = tile->block; plane < end; plane += plan->listed_planes, sums += d.size) {
        const int64_t planes = min(plan->listed_planes, end - plane);
        int64_t held = 0;
        d.size = (uint32_t)(planes * tile->pixels);
        memset(sums, 0, 4 * d.size);
        for (int64_t i = 0; i < planes * windows; i += VL) {
            const struct firsts first = {(vu)vi_load(plan->first_code + i), (vu)vi_load(plan->first_pixel + i)};
            held = hold(type, min(planes * windows - i, VL), &d, &all, plane * windows + i, first, (vi){0}, &batch,
                        held, sums);
        }
        add_batch(sums, &batch, held);
    }
}

/* Planes that are one window each, whose record is the winner's place. Those with records of a byte are listed. */
INLINE void scatter_planes(int type, const struct job *job, const struct tile *tile, float *sums) {
    memset(sums, 0, 4 * tile->blocks * tile->pixels);
    for (int64_t i = tile->block; i < tile->block + tile->blocks; i++, sums += tile->pixels) {
        const uint32_t place = ((const uint32_t *)job->record)[i];
        if (place < tile->pixels) sums[place] += ((vf)load_lanes(element(job->source, i, type), type, 1))[0];
    }
}

static bool is_staged(const struct scatter_plan *plan) {
    return plan->type != F32 || plan->stream || plan->tile_lanes < plan->block;
}

static void scatter_tile(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct scatter_plan *plan = job->plan;
    struct tile tile = {.pixels = 1};
    tile.lane = next_digit(&task, ceil_div(plan->block, plan->tile_lanes)) * plan->tile_lanes;
    for (int64_t axis = 2, pitch = 1; axis >= 0; pitch *= plan->axes[axis--].size) {
        const struct window_axis *a = &plan->axes[axis];
        const int64_t first = next_digit(&task, ceil_div(a->size, plan->tile[axis])) * plan->tile[axis];
        const int64_t end = min(first + plan->tile[axis], a->size);
        tile.pixel += first * pitch, tile.pixels *= end - first;
        tile.first_window[axis] = ceil_div(max(0, first + a->before - a->kernel + 1), a->stride);
        tile.end_window[axis] = min((end - 1 + a->before) / a->stride + 1, a->out);
    }
    tile.block = task * plan->tile_blocks, tile.blocks = min(plan->tile_blocks, plan->blocks - tile.block);
    tile.lanes = min(plan->tile_lanes, plan->block - tile.lane);
    tile.windows_in_vector = (uint32_t)(VL / tile.lanes);
    for (int i = 0, lane = 0, window = 0; i < VL; i++) {
        tile.first_lanes[i] = lane, tile.first_windows[i] = window;
        if (++lane == tile.lanes) lane = 0, window++;
    }
    const int64_t plane = plan->axes[0].size * plan->axes[1].size * plan->axes[2].size, each = tile.pixels * tile.lanes;
    void *to = element(job->target, (tile.block * plane + tile.pixel) * plan->block + tile.lane, plan->type);
    const bool staged = is_staged(plan);
    const int64_t real = max(0, plan->tail - tile.lane);
    const bool is_global = each == plane && plan->block == 1 && !plan->gaps[0] && !plan->gaps[1] &&
                           plan->axes[0].out * plan->axes[1].out * plan->axes[2].out == 1;
    if (plan->listed_planes) FOR_TYPE(plan->type, FLOAT_CASES, scatter_listed, job, &tile, staged ? scratch : to)
    else if (is_global) FOR_TYPE(plan->type, FLOAT_CASES, scatter_planes, job, &tile, staged ? scratch : to)
    for (int64_t i = 0; !plan->listed_planes && !is_global && i < tile.blocks; i++) {
        float *sums = (float *)(staged ? scratch : to) + i * each;
        memset(sums, 0, 4 * each);
        FOR_TYPE(plan->type, FLOAT_CASES, scatter_block, job, &tile, tile.block + i, sums)
        if (real < tile.lanes && (tile.block + i + 1) % plan->image_blocks == 0)
            zero_runs(sums + real, tile.pixels, 4 * tile.lanes, 4 * (tile.lanes - real));
    }
    if (tile.lanes < plan->block)
        write_runs(to, plan->type, scratch, true, tile.pixels, tile.lanes, plan->block, tile.lanes);
    else if (staged) write_row(to, plan->type, scratch, true, tile.blocks * each, plan->stream);
}

KERNEL(scatter) {
    const struct job job = {plan, (const void *)args[0], (const void *)args[2], (void *)args[1]};
    int64_t tiles = ceil_div(plan->blocks, plan->tile_blocks) * ceil_div(plan->block, plan->tile_lanes);
    int64_t sums = plan->tile_blocks * plan->tile_lanes;
    for (int axis = 0; axis < 3; axis++)
        tiles *= ceil_div(plan->axes[axis].size, plan->tile[axis]), sums *= plan->tile[axis];
    return parallel(threads, (struct work){scatter_tile, &job, tiles, 4 * (is_staged(plan) * sums + VL), 0});
}
