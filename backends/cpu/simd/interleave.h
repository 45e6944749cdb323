/* Interleaving of two to four vectors. */
#pragma once
#include "simd.h"

/* Between `ways` vectors of one channel each, and the same values with the channels innermost. */
INLINE void shuffle_ways(vi v[4], int ways, bool interleave) {
    const vi lane = lane_numbers();
    vi in[4];
    UNROLLED (int k = 0; k < ways; k++) in[k] = v[k];
    if (ways == 3) { /* 3 and VL share no factor, so a channel has each lane in just one vector: one permute will do */
        UNROLLED (int k = 0; k < 3 && interleave; k++) {
            const vi holder = (k + 3 - lane % 3) * (VL % 3) % 3;
            in[k] = vi_permute(in[k], (holder * VL + lane) / 3);
        }
        UNROLLED (int k = 0; k < 3; k++) {
            const vi choice = interleave ? (k * VL + lane) % 3 : (k + 3 - lane % 3) * (VL % 3) % 3;
            v[k] =
                vi_select(vi_equal(choice, vi_splat(0)), in[0], vi_select(vi_equal(choice, vi_splat(1)), in[1], in[2]));
            if (!interleave) v[k] = vi_permute(v[k], (lane * 3 + k) % VL);
        }
        return;
    }
    UNROLLED (int k = 0; k < ways; k++) {
        const vi place = interleave ? lane + k * VL : lane * ways + k;
        const vi vector = interleave ? place % ways : place / VL, index = interleave ? place / ways : place % VL;
        v[k] = vi_permute(in[0], index);
        UNROLLED (int i = 1; i < ways; i++)
            v[k] = vi_select(vi_equal(vector, vi_splat(i)), vi_permute(in[i], index), v[k]);
    }
}

/* The channels of VL pixels of three or four unsigned bytes, as images have them. */
INLINE void split_bytes(vi v[4], int ways, const uint8_t *from) {
    vu pixels;
    if (ways == 4) {
        pixels = (vu)vi_load(from);
    } else {
#ifdef ISA_avx2
        const vi order = {0x020100, 0x050403, 0x080706, 0x0b0a09, 0x060504, 0x090807, 0x0c0b0a, 0x0f0e0d};
        pixels = (vu)_mm256_shuffle_epi8(_mm256_loadu2_m128i((const void *)(from + 8), (const void *)from), M(order));
#else
        const vi raw = load_bytes(from, 3 * VL), word = 3 * lane_numbers() >> 2;
        const vu skipped = (vu)(3 * lane_numbers() & 3) * 8;
        pixels = (vu)vi_permute(raw, word) >> skipped | (vu)vi_permute(raw, word + 1) << 8 << (24 - skipped);
#endif
    }
    UNROLLED (int k = 0; k < ways; k++) v[k] = (vi)(pixels >> 8 * k & 0xff);
}
