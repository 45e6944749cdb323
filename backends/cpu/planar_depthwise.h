/* The walk down a column of the source, which a planar depthwise convolution and its weight gradient share. */
#pragma once
#include "planar.h"
#include "simd/interleave.h"

enum { BAND = BAND_PER_8_LANES * VL / 8, EVEN_LANES = 0x5555 };

#define EACH_ROW(r) UNROLLED (int r = 0; r < BAND; r++)

/* The same block of some adjacent planes. */
struct blocks {
    const struct planar_band *band;
    const struct planar_strip *strip;
    int64_t plane, planes, channel;
    uintptr_t next_source, next_target;
};

/* Blocks read and write down columns, which no processor foresees. So each row fetches its share of what
 * comes next, in the order of memory. */
INLINE void fetch_ahead(int stride, const struct planar_depthwise_plan *plan, struct blocks *blocks, int rows) {
    if (!plan->source_fetched) return;
    uintptr_t source = blocks->next_source, target = blocks->next_target;
    const int64_t source_step = plan->source_fetched, target_step = plan->target_fetched;
    for (; rows > 0; rows--, source += source_step, target += target_step) {
        __builtin_prefetch((const void *)source), __builtin_prefetch((const void *)target);
        if (stride == HALVING) __builtin_prefetch((const void *)(source + 64));
    }
    blocks->next_source = source, blocks->next_target = target;
}

/* To the `next` planes, or within a large one, past its first band. */
INLINE void look_ahead(const struct planar_depthwise_plan *plan, struct blocks *blocks, const float *source,
                       const float *target, const struct planar_band *first, int64_t next) {
    const bool is_within = blocks->planes == 1 && plan->band_count > 1;
    const int64_t plane = is_within ? blocks->plane : next;
    blocks->next_source = (uintptr_t)element(
        source, plane * plan->source_pixels + is_within * (first->source + first->end * plan->source_step), F32);
    blocks->next_target = (uintptr_t)element(
        target, plane * plan->target_pixels + is_within * (first->target + first->rows * plan->target_step), F32);
}

INLINE vi each_twice(void) { return lane_numbers() >> 1; }

/* The lanes whose column of taps is in the window. */
INLINE vmask term_lanes(const struct planar_term *term) { return bits_mask(term->taps * EVEN_LANES); }

/* Each row of the source is loaded once, for all the taps that reach it. The products of a tap and a row of the target
 * add up in the row, or if `to_taps`, in the tap. */
INLINE void walk_column(int stride, int height, bool to_taps, vf taps[], vf rows[BAND], const float *plane,
                        int64_t step, const struct planar_band *band, const struct planar_term *term) {
    const int apart = stride == HALVING ? 2 : 1;
    const int first = band->first, end = band->end;
    const vmask loaded = bits_mask(term->loaded), kept = term_lanes(term);
    const char *from = element(plane, band->source + term->source, F32);
    _Pragma("GCC unroll 64") for (int row = 0; row < (BAND - 1) * apart + height;
                                  row++, from = opaque(element(from, step, F32))) {
        if (row < height - 1 && row < first) continue;
        if (__builtin_expect(row >= end, false)) break;
        vf x = load_where(loaded, from);
        if (stride == DOUBLING) x = vf_where(kept, (vf)vi_permute((vi)x, each_twice()));
        UNROLLED (int k = 0; k < height; k++) {
            const int r = (row - k) / apart;
            if (row < k || (row - k) % apart || r >= BAND) continue;
            if (to_taps) taps[k] = add_times(taps[k], x, rows[r]);
            else rows[r] = add_times(rows[r], x, taps[k]);
        }
    }
}

/* Call an INLINE function with a band's taps as a constant first argument. */
#define FOR_HEIGHT(rows, function, ...) \
    switch (rows) { \
    case 1: function(1, __VA_ARGS__); break; \
    case 2: function(2, __VA_ARGS__); break; \
    case 3: function(3, __VA_ARGS__); break; \
    case 4: function(4, __VA_ARGS__); break; \
    case 5: function(5, __VA_ARGS__); break; \
    case 6: function(6, __VA_ARGS__); break; \
    default: function(MOST_PLANAR_TAPS, __VA_ARGS__); \
    }
