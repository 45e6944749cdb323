#include "blocks.h"

#include "simd/interleave.h"

/* `v` with lane `r` of `other`. */
INLINE vi with_lane(vi v, int r, vi other) {
#ifdef ISA_avx2 /* the blend by a constant is one step, where the other is up to three */
#define BLEND(r) \
    case r: return (vi)_mm256_blend_epi32(M(v), M(other), 1 << r);
    switch (r) { BLEND(1) BLEND(2) BLEND(3) BLEND(4) BLEND(5) BLEND(6) BLEND(7) }
#endif
    return vi_select(vi_equal(lane_numbers(), vi_splat(r)), other, v);
}

void split_windows(const struct rows *rows, int64_t step, const struct runs *runs) {
    enum { TAPS = 9, HEIGHT = VL < 8 ? VL : 8 };
    const struct rows to = *rows;
    const struct runs from = *runs;
    for (int64_t i = 0; i < from.count; i++) {
        const int32_t *first = (const int32_t *)from.base + from.offsets[i];
        const char *windows[VL], *row = (const char *)(to.base + to.offsets[i]);
        UNROLLED (int r = 0; r < VL; r++) windows[r] = (const char *)(first + r * TAPS);
        vi v[VL];
        UNROLLED (int tap = 0; tap < TAPS - 1; tap++, row = opaque(row + 4 * step)) {
            if (tap % HEIGHT == 0) load_transposed(S32, HEIGHT, v, windows, tap);
            vi_store((void *)row, v[tap % HEIGHT]);
        }
        vi last = vi_load(first + TAPS - 1); /* window r's last tap is lane r of a load that starts r before it */
        UNROLLED (int r = 1; r < VL; r++) last = with_lane(last, r, vi_load(first + (r + 1) * (TAPS - 1)));
        vi_store((void *)row, last);
    }
}

INLINE void shuffle_windows_of(bool joins, int taps, const struct rows to, int64_t step, const struct runs from) {
    for (int64_t i = 0; i < from.count; i++) {
        const int32_t *source = (const int32_t *)from.base + from.offsets[i];
        int32_t *target = to.base + to.offsets[i];
        vi v[4];
        UNROLLED (int k = 0; k < taps; k++) v[k] = vi_load(source + k * (joins ? step : VL));
        shuffle_ways(v, taps, joins);
        UNROLLED (int k = 0; k < taps; k++) vi_store(target + k * (joins ? VL : step), v[k]);
    }
}

void shuffle_windows(bool joins, int taps, const struct rows *rows, int64_t step, const struct runs *runs) {
#define WITH_TAPS(taps) \
    (joins ? shuffle_windows_of(true, taps, *rows, step, *runs) : shuffle_windows_of(false, taps, *rows, step, *runs))
    taps == 2 ? WITH_TAPS(2) : taps == 3 ? WITH_TAPS(3) : WITH_TAPS(4);
}

/* Planes in fours, whose addresses are a pointer for each four plus one of three steps, and so take no instructions. */
struct planes {
    const char *fours[LINE / 4];
    int64_t steps[4];
};

INLINE struct planes find_planes(int block, const int32_t *first, int64_t plane) {
    struct planes p;
    UNROLLED (int k = 0; k < 4; k++) p.steps[k] = k ? (int64_t)opaque((const void *)(4 * k * plane)) : 0;
    UNROLLED (int k = 0; k < block / 4; k++) p.fours[k] = (const char *)(first + 4 * k * plane);
    return p;
}

/* Hidden each time, or the compiler would work the sum out for its next use. */
INLINE char *plane_at(struct planes *p, int r) {
    return (char *)(p->fours[r / 4] = opaque(p->fours[r / 4])) + p->steps[r % 4];
}

/* `vectors` of each plane are read together, as planes a power of two apart push each other out of the cache. */
INLINE void planes_to_blocks(int block, int vectors, struct planes *p, int32_t *to) {
    UNROLLED (int top = 0; top < block; top += VL)
        UNROLLED (int i = 0; i < vectors * VL; i += VL) {
            vi v[VL];
#ifdef ISA_portable
            UNROLLED (int r = 0; r < VL; r++) v[r] = vi_load(plane_at(p, top + r) + 4 * i);
            transpose(v);
#else
            UNROLLED (int k = 0; k < VL; k += VL / 2) {
                UNROLLED (int r = 0; r < VL / 2; r++)
                    v[k + r] = load_two(plane_at(p, top + r) + 4 * (i + k), plane_at(p, top + r + VL / 2) + 4 * (i + k),
                                        2 * VL);
                transpose_halves(v + k);
            }
#endif
            UNROLLED (int r = 0; r < VL; r++) vi_store(to + (i + r) * block + top, v[r]);
        }
}

/* Half a vector's planes at a time, which leaves the registers to store `vectors` of each together. */
INLINE void blocks_to_planes(int block, int planes, int vectors, struct planes *p, const int32_t *from) {
    enum { HEIGHT = VL == 4 ? 4 : VL / 2 };
    UNROLLED (int top = 0; top < planes; top += HEIGHT) {
        vi v[LINE / VL][VL];
        UNROLLED (int g = 0; g < vectors; g++) {
            const char *pixels[VL];
            UNROLLED (int r = 0; r < VL; r++) pixels[r] = (const char *)(from + (g * VL + r) * block);
            load_transposed(S32, HEIGHT, v[g], pixels, top);
        }
        UNROLLED (int r = 0; r < HEIGHT; r++)
            UNROLLED (int g = 0; g < vectors; g++) vi_store(plane_at(p, top + r) + 4 * g * VL, v[g][r]);
    }
}

/* `count` of a block's planes. The last vector of pixels overlaps the one before. One pixel over, as with 7x7, is not
 * worth a vector. */
INLINE void transpose_slab(int block, int count, bool to_blocks, const int32_t *planes, int32_t *blocks, int64_t pixels,
                           int64_t plane) {
    struct planes p = find_planes(count, planes, plane);
    int32_t *const end = blocks + pixels * block;
#define MOVE_ON(done) \
    blocks += (done) * block; \
    UNROLLED (int k = 0; k < count / 4; k++) p.fours[k] += 4 * (done)
    for (int64_t lines = VL != 8 ? 0 : pixels / LINE; lines > 0; lines--) {
        to_blocks ? planes_to_blocks(block, LINE / VL, &p, blocks)
                  : blocks_to_planes(block, count, LINE / VL, &p, blocks);
        MOVE_ON(LINE);
    }
    for (;;) {
        while (blocks <= end - VL * block) {
            to_blocks ? planes_to_blocks(block, 1, &p, blocks) : blocks_to_planes(block, count, 1, &p, blocks);
            MOVE_ON(VL);
        }
        const int64_t left = (end - blocks) / block;
        if (left <= 1) break;
        MOVE_ON(left - VL);
    }
    if (blocks == end) return;
    UNROLLED (int r = 0; r < count; r++)
        to_blocks ? memcpy(blocks + r, plane_at(&p, r), 4) : memcpy(plane_at(&p, r), blocks + r, 4);
}

enum { FEW_PIXELS = 4 };

/* Adjacent planes of a few pixels: those of VL channels are as many vectors. */
INLINE void shuffle_each(int pixels, bool to_blocks, const struct slabs s) {
    for (int64_t i = 0; i < s.repeat.extent; i++)
        for (int64_t top = 0; top < s.block; top += VL) {
            const int32_t *from = s.from + i * s.repeat.src + top * (to_blocks ? pixels : 1);
            int32_t *to = s.to + i * s.repeat.dst + top * (to_blocks ? 1 : pixels);
            vi v[FEW_PIXELS];
            UNROLLED (int k = 0; k < pixels; k++) v[k] = vi_load(from + k * (to_blocks ? VL : s.block));
            shuffle_ways(v, pixels, !to_blocks);
            UNROLLED (int k = 0; k < pixels; k++) vi_store(to + k * (to_blocks ? s.block : VL), v[k]);
        }
}

/* Or of more, but fewer than VL. A plane's vector runs into the next planes, but never past these VL. */
INLINE void transpose_short_planes(bool to_blocks, const struct slabs s) {
    const int pixels = (int)s.pixels;
    for (int64_t i = 0; i < s.repeat.extent; i++)
        for (int64_t top = 0; top < s.block; top += VL) {
            const int32_t *from = s.from + i * s.repeat.src + top * (to_blocks ? pixels : 1);
            int32_t *to = s.to + i * s.repeat.dst + top * (to_blocks ? 1 : pixels);
            vi v[VL];
            UNROLLED (int r = 0; r < VL; r++) {
                const int lanes = (VL - r) * (FEW_PIXELS + 1) < VL ? pixels : VL;
                v[r] = to_blocks ? load_lanes(from + r * pixels, S32, lanes)
                                 : vi_load(from + (r <= FEW_PIXELS ? r : min(r, pixels - 1)) * s.block);
            }
            transpose(v);
            UNROLLED (int r = 0; r < VL; r++) {
                const int lanes = (VL - r) * (FEW_PIXELS + 1) < VL ? pixels : VL;
                if (!to_blocks) store_bytes(to + r * pixels, v[r], 4 * lanes);
                else if (r <= FEW_PIXELS || r < pixels) vi_store(to + r * s.block, v[r]);
            }
        }
}

INLINE void transpose_each(int block, bool to_blocks, const struct slabs s) {
    for (int64_t i = 0; i < s.repeat.extent; i++) {
        int32_t *const from = (int32_t *)s.from + i * s.repeat.src, *const to = s.to + i * s.repeat.dst;
        if (block == 16 && !to_blocks && s.plane % 1024 == 0) /* sixteen planes in one set would outnumber its ways */
            for (int top = 0; top < 16; top += 8)
                transpose_slab(16, 8, false, to + top * s.plane, from + top, s.pixels, s.plane);
        else transpose_slab(block, block, to_blocks, to_blocks ? from : to, to_blocks ? to : from, s.pixels, s.plane);
    }
}

void transpose_slabs(const struct slabs *s) {
#define SHUFFLE_EACH(pixels) (s->to_blocks ? shuffle_each(pixels, true, *s) : shuffle_each(pixels, false, *s))
    const bool are_adjacent = s->plane == s->pixels && s->pixels >= 2;
    if (are_adjacent && s->pixels <= FEW_PIXELS)
        s->pixels == 2 ? SHUFFLE_EACH(2) : s->pixels == 3 ? SHUFFLE_EACH(3) : SHUFFLE_EACH(4);
    else if (are_adjacent && s->pixels < VL)
        s->to_blocks ? transpose_short_planes(true, *s) : transpose_short_planes(false, *s);
    else if (VL <= 8 && s->block == 8) s->to_blocks ? transpose_each(8, true, *s) : transpose_each(8, false, *s);
    else s->to_blocks ? transpose_each(16, true, *s) : transpose_each(16, false, *s);
}
