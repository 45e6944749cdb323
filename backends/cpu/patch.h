/* The part of a convolution's source that one tile reads, staged as words with its padding in place. */
#pragma once
#include "image.h"

#define stage_patch PER_ISA(stage_patch)
#define unfold PER_ISA(unfold)

enum { N, D, H, W, AXES };

/* A range of positions on each axis. */
struct box {
    int64_t first[AXES], count[AXES];
};

/* Activations that hold the positions of `box`, and the channels from `channel` on. */
struct source {
    const void *data;
    struct image image;
    struct box box;
    int64_t channel;
};

/* Count through the positions of a box on the axes before `end`. Start with `at` zeroed. */
INLINE bool next_position(int64_t at[AXES], const int64_t count[AXES], int end) {
    for (int axis = end - 1; axis >= 0; axis--) {
        if (++at[axis] < count[axis]) return true;
        at[axis] = 0;
    }
    return false;
}

INLINE int64_t box_size(const struct box *box) { return box->count[N] * box->count[D] * box->count[H] * box->count[W]; }

INLINE int64_t tile_count(const struct patch *patch) {
    int64_t tiles = 1;
    for (int axis = N; axis < AXES; axis++) tiles *= ceil_div(patch->axes[axis].target, patch->axes[axis].tile);
    return tiles;
}

INLINE int64_t tile_size(const struct patch *patch) {
    return patch->axes[N].tile * patch->axes[D].tile * patch->axes[H].tile * patch->axes[W].tile;
}

INLINE struct box tile_box(const struct patch *patch, int64_t tile) {
    struct box box;
    for (int axis = W; axis >= N; axis--) {
        const struct patch_axis *a = &patch->axes[axis];
        box.first[axis] = a->tile < a->target ? next_digit(&tile, ceil_div(a->target, a->tile)) * a->tile : 0;
        box.count[axis] = min(a->tile, a->target - box.first[axis]);
    }
    return box;
}

/* The pixel of the target's image at a position in a tile. */
INLINE int64_t target_pixel(const struct patch *patch, const struct box *tile, const int64_t at[AXES]) {
    const int64_t plane = tile->first[D] + at[D], row = plane * patch->axes[H].target + tile->first[H] + at[H];
    return row * patch->axes[W].target + tile->first[W] + at[W];
}

INLINE struct source whole_source(const struct patch *patch, uintptr_t data) {
    struct source source = {.data = (const void *)data, .image = patch->image};
    for (int axis = N; axis < AXES; axis++) source.box.count[axis] = patch->axes[axis].source;
    return source;
}

/* The patch, and after it one row of lanes for integers or pairs of bf16 to pass through. A row to unfold takes half of
 * that, and a quarter as s16, each with a vector or two to spare. */
INLINE size_t patch_bytes(const struct patch *patch) {
    const struct patch_axis *n = &patch->axes[N], *w = &patch->axes[W];
    const bool has_lanes = size_of(patch->image.type) == 1 || patch->dot == BF16_PAIRS;
    return patch->in_place
               ? 0
               : 4 * (round_up(n->length * n->pitch, LINE) +
                      has_lanes * w->length * max(4 * patch->words, (patch->dot == BF16_PAIRS ? 2 : 1) * w->pitch) +
                      4 * LINE);
}

/* At least a vector of words, the last of which overlaps the one before it. Quads are offset by 0 or 128. */
INLINE void read_words(int type, int staged, int offset, char *to, const char *from, int64_t count) {
    const int step = 4 * VL / size_of(staged);
    for (int64_t next = 0; next < count; next += step) {
        const int64_t i = min(next, count - step);
        vi_store(element(to, i, staged), staged == S16 ? widen_to_pairs(from + i, type == S8, (int16_t)-offset)
                                                       : vi_load(from + i) ^ (int32_t)(offset * 0x01010101u));
    }
}

/* Stage some windows of a `row` of the source, from the `first` on. */
void unfold(const struct patch *patch, int32_t *to, struct piece row, int64_t first, int64_t windows,
            const struct source *source, int32_t *lanes);

/* Stage `channels` channels, which for integers and bits are whole groups. Returns where the tile's first word is. */
const int32_t *stage_patch(const struct patch *patch, const struct source *source, const struct box *tile,
                           int64_t channel, int64_t channels, int32_t *scratch);
