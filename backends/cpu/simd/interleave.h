/* Interleaving of two, three, four or eight vectors, and its reverse. */
#pragma once
#include "simd.h"

/* Of `low` and then `high`, but in an order that only in_order knows: AVX2 is slow to cross a vector's halves. */
#if defined(ISA_avx2)
INLINE vf even_lanes(vf low, vf high) { return _mm256_shuffle_ps(low, high, 0x88); }
INLINE vf odd_lanes(vf low, vf high) { return _mm256_shuffle_ps(low, high, 0xdd); }
INLINE vf in_order(vf v) { return (vf)_mm256_permute4x64_epi64(M(v), 0xd8); }
#elif defined(ISA_avx512)
INLINE vf even_lanes(vf low, vf high) { return _mm512_permutex2var_ps(low, M(2 * lane_numbers()), high); }
INLINE vf odd_lanes(vf low, vf high) { return _mm512_permutex2var_ps(low, M(2 * lane_numbers() + 1), high); }
INLINE vf in_order(vf v) { return v; }
#else
INLINE vf even_lanes(vf low, vf high) { return (vf){low[0], low[2], high[0], high[2]}; }
INLINE vf odd_lanes(vf low, vf high) { return (vf){low[1], low[3], high[1], high[3]}; }
INLINE vf in_order(vf v) { return v; }
#endif

INLINE vf add_adjacent(vf low, vf high) { return in_order(even_lanes(low, high) + odd_lanes(low, high)); }

/* The even elements of two vectors' worth of bf16, or the odd ones: less work than widening them in order. */
INLINE vi load_alternate_bf16(const void *from, bool odd) {
    return odd ? vi_load(from) & ~0xffff : (vi)((vu)vi_load(from) << 16);
}

/* The reverse of even_lanes and odd_lanes: from the even lanes and the odd ones, to the low and the high. */
INLINE void alternate_lanes(vf v[2]) {
    const vf even = v[0], odd = v[1];
#if defined(ISA_avx2)
    const vf low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
    v[0] = _mm256_insertf128_ps(low, _mm256_castps256_ps128(high), 1), v[1] = _mm256_permute2f128_ps(low, high, 0x31);
#elif defined(ISA_avx512)
    const vi order = (lane_numbers() >> 1) + (lane_numbers() & 1) * VL;
    v[0] = _mm512_permutex2var_ps(even, M(order), odd), v[1] = _mm512_permutex2var_ps(even, M(order + VL / 2), odd);
#else
    v[0] = (vf){even[0], odd[0], even[1], odd[1]}, v[1] = (vf){even[2], odd[2], even[3], odd[3]};
#endif
}

/* Between `ways` vectors of one channel each, and the same values with the channels innermost. */
INLINE void shuffle_ways(vi v[], int ways, bool interleave) {
    const vi lane = lane_numbers();
    vi in[8];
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
    UNROLLED (int round = 1; round < ways; round *= 2) {
        UNROLLED (int k = 0; k < ways; k++) in[k] = v[k];
        UNROLLED (int k = 0; k < ways / 2; k++) {
            vf pair[2] = {(vf)in[interleave ? k : 2 * k], (vf)in[interleave ? k + ways / 2 : 2 * k + 1]};
            if (interleave) alternate_lanes(pair), v[2 * k] = (vi)pair[0], v[2 * k + 1] = (vi)pair[1];
            else
                v[k] = (vi)in_order(even_lanes(*pair, pair[1])),
                v[k + ways / 2] = (vi)in_order(odd_lanes(*pair, pair[1]));
        }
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

/* The elements of 1, 2 or 4 bytes in the low or the high half of each 16 bytes, from `a` and `b` in turn. */
INLINE vi zip(vi a, vi b, int size, bool high) {
#ifdef ISA_portable
    if (size == 4) return high ? SHUFFLE(vi, a, b, 2, 6, 3, 7) : SHUFFLE(vi, a, b, 0, 4, 1, 5);
    if (size == 2)
        return high ? SHUFFLE(halves8, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
                    : SHUFFLE(halves8, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
    return high ? SHUFFLE(bytes16, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
                : SHUFFLE(bytes16, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
#else
#ifdef ISA_avx512
#define UNPACK(how) ((vi)_mm512_unpack##how(M(a), M(b)))
#else
#define UNPACK(how) ((vi)_mm256_unpack##how(M(a), M(b)))
#endif
    if (size == 4) return high ? UNPACK(hi_epi32) : UNPACK(lo_epi32);
    return size == 2 ? high ? UNPACK(hi_epi16) : UNPACK(lo_epi16) : high ? UNPACK(hi_epi8) : UNPACK(lo_epi8);
#endif
}

/* From pixels of `ways` narrow channels to a vector for each channel, within each 16 bytes. Each round of zips turns
 * the bits of an element's number by one, until its pixel's are the lowest. */
INLINE void zip_to_planes(vi *v, int ways, int size) {
    vi in[16];
    UNROLLED (int round = size; round < 16; round *= 2) {
        UNROLLED (int k = 0; k < ways; k++) in[k] = v[k];
        UNROLLED (int k = 0; k < ways; k++) v[k] = zip(in[k / 2], in[k / 2 + ways / 2], size, k % 2);
    }
}
