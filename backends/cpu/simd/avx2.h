/* Eight lanes: AVX2, FMA and F16C. */
#define VL 8
#include <immintrin.h>

#include "types.h"

typedef vi vmask;
#define M(v) ((__m256i)(v))

INLINE vmask vf_less(vf a, vf b) { return a < b; }
INLINE vmask vf_equal(vf a, vf b) { return a == b; }
INLINE vmask vf_not_at_most(vf a, vf b) { return (vi)_mm256_cmp_ps(a, b, _CMP_NLE_UQ); }
INLINE vmask vf_either_nan(vf a, vf b) { return (vi)_mm256_cmp_ps(a, b, _CMP_UNORD_Q); }
INLINE vmask vi_less(vi a, vi b) { return a < b; }
INLINE vmask vi_equal(vi a, vi b) { return a == b; }
INLINE vi vi_select(vmask m, vi yes, vi no) {
    vi chosen; /* GCC would compare the mask with zero again before the intrinsic */
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(chosen) : "x"(no), "xm"(yes), "x"(m));
    return chosen;
}
INLINE vi vi_where(vmask m, vi yes) { return yes & m; }
INLINE unsigned mask_bits(vmask m) { return _mm256_movemask_ps((vf)m); }
INLINE vmask bits_mask(unsigned bits) { return (vi)(bits << (vu){31, 30, 29, 28, 27, 26, 25, 24}) >> 31; }

/* The other lanes are 0, and touch no memory. */
INLINE vf load_where(vmask m, const void *from) { return _mm256_maskload_ps(from, M(m)); }

INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vi vi_max(vi a, vi b) { return (vi)_mm256_max_epi32(M(a), M(b)); }
INLINE vi vi_min(vi a, vi b) { return (vi)_mm256_min_epi32(M(a), M(b)); }
INLINE vi max_bytes(vi a, vi b) { return (vi)_mm256_max_epu8(M(a), M(b)); }
INLINE vi max_words(vi a, vi b) { return (vi)_mm256_max_epi16(M(a), M(b)); }
INLINE vf vf_sqrt(vf a) { return _mm256_sqrt_ps(a); }
INLINE vf vf_rough_rsqrt(vf a) { return _mm256_rsqrt_ps(a); }
INLINE vf vf_round(vf a) { return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

INLINE __m128i low(vi v) { return _mm256_castsi256_si128(M(v)); }
INLINE __m128i high(vi v) { return _mm256_extracti128_si256(M(v), 1); }
INLINE vi from_low(__m128i v) { return (vi)_mm256_castsi128_si256(v); }

INLINE vi load_bytes(const void *from, int count) {
    if (count == 32) return (vi)_mm256_loadu_si256(from);
    if (__builtin_constant_p(count) && count == 16) return (vi)_mm256_zextsi128_si256(_mm_loadu_si128(from));
    if (__builtin_constant_p(count) && count == 8) return (vi)_mm256_zextsi128_si256(_mm_loadl_epi64(from));
    if (__builtin_constant_p(count) && count == 4) return (vi)_mm256_zextsi128_si256(_mm_loadu_si32(from));
    const vi lanes = {0, 1, 2, 3, 4, 5, 6, 7}, words = (vi)_mm256_maskload_epi32(from, M(lanes < count / 4));
    if (!(count & 3)) return words;
    const uint8_t *rest = (const uint8_t *)from + (count & ~3);
    const int32_t last = rest[0] | (count & 2 ? rest[1] << 8 : 0) | ((count & 3) == 3 ? rest[2] << 16 : 0);
    return words | ((lanes == count / 4) & last);
}

/* Piece by piece, since a masked store takes tens of cycles on AMD processors. */
INLINE void store_bytes(void *destination, vi v, int count) {
    if (count == 32) {
        _mm256_storeu_si256(destination, M(v));
        return;
    }
    char *to = destination;
    __m128i rest = low(v);
    if (count & 16) _mm_storeu_si128(destination, rest), rest = high(v), to += 16;
    if (count & 8) memcpy(to, &rest, 8), rest = _mm_srli_si128(rest, 8), to += 8;
    uint64_t word = _mm_cvtsi128_si64(rest);
    if (count & 4) memcpy(to, &word, 4), word >>= 32, to += 4;
    if (count & 2) memcpy(to, &word, 2), word >>= 16, to += 2;
    if (count & 1) *to = (char)word;
}

/* The compiler would go by way of the stack. */
INLINE void store_quarter(void *to, vi v, int quarter) {
    const __m128 half = (__m128)(quarter < 2 ? low(v) : high(v));
    quarter % 2 ? _mm_storeh_pi(to, half) : _mm_storel_pi(to, half);
}

/* `count` bytes of each, which is 16. */
INLINE vi load_two(const void *first, const void *second, int count) {
    return (void)count, (vi)_mm256_loadu2_m128i(second, first);
}

INLINE void stream_vector(void *to, vi v) { _mm256_stream_si256(to, M(v)); }

INLINE vi widen_u8(vi v) { return (vi)_mm256_cvtepu8_epi32(low(v)); }
INLINE vi widen_s8(vi v) { return (vi)_mm256_cvtepi8_epi32(low(v)); }
INLINE vi widen_u16(vi v) { return (vi)_mm256_cvtepu16_epi32(low(v)); }
INLINE vi widen_s16(vi v) { return (vi)_mm256_cvtepi16_epi32(low(v)); }
INLINE vf widen_f16(vi v) { return _mm256_cvtph_ps(low(v)); }

INLINE vi narrow_u16(vi v) { return from_low(_mm_packus_epi32(low(v), high(v))); }
INLINE vi narrow_s16(vi v) { return from_low(_mm_packs_epi32(low(v), high(v))); }
INLINE vi narrow_s8(vi v) { return from_low(_mm_packs_epi16(low(narrow_s16(v)), _mm_setzero_si128())); }
INLINE vi narrow_u8(vi v) { return from_low(_mm_packus_epi16(low(narrow_s16(v)), _mm_setzero_si128())); }
INLINE vi narrow_f16(vf v) { return from_low(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

INLINE vi vi_permute(vi v, vi index) { return (vi)_mm256_permutevar8x32_epi32(M(v), M(index)); }

/* Each half of four vectors, by itself. */
INLINE void transpose_halves(vi r[4]) {
    const __m256i pairs[4] = {_mm256_unpacklo_epi32(M(r[0]), M(r[1])), _mm256_unpackhi_epi32(M(r[0]), M(r[1])),
                              _mm256_unpacklo_epi32(M(r[2]), M(r[3])), _mm256_unpackhi_epi32(M(r[2]), M(r[3]))};
    UNROLLED (int i = 0; i < 2; i++) {
        r[2 * i] = (vi)_mm256_unpacklo_epi64(pairs[i], pairs[i + 2]);
        r[2 * i + 1] = (vi)_mm256_unpackhi_epi64(pairs[i], pairs[i + 2]);
    }
}

INLINE void transpose(vi r[VL]) {
    transpose_halves(r), transpose_halves(r + 4);
    UNROLLED (int i = 0; i < 4; i++) {
        const vi first = r[i];
        r[i] = (vi)_mm256_inserti128_si256(M(first), low(r[i + 4]), 1);
        r[i + 4] = (vi)_mm256_permute2x128_si256(M(first), M(r[i + 4]), 0x31);
    }
}

INLINE vi dot_pairs(vi a, vi b) { return (vi)_mm256_madd_epi16(M(a), M(b)); }

/* Only plans for a processor with AVX-VNNI come here. */
INLINE vi add_dot_quads(vi sum, vi unsigned_bytes, vi signed_bytes) {
    __asm__(NEWER("%{vex%} vpdpbusd %2, %1, %0") : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sum;
}

/* The set bits of each byte, which is a nibble; 0 for a byte whose top bit is set. */
INLINE vi count_nibbles(vi v) {
    const vi table = {0x02010100, 0x03020201, 0x03020201, 0x04030302, 0x02010100, 0x03020201, 0x03020201, 0x04030302};
    return (vi)_mm256_shuffle_epi8(M(table), M(v));
}

/* 2 VL bytes, less their zero point, as s16. */
INLINE vi widen_to_pairs(const void *from, bool is_signed, int16_t zero_point) {
    const __m128i bytes = _mm_loadu_si128(from);
    return (vi)_mm256_sub_epi16(is_signed ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes),
                                _mm256_set1_epi16(zero_point));
}

/* Four vectors of f32 or s32 and a zero point as one of bytes, in a third of the steps that they take one by one. */
INLINE vi narrow_four(const int32_t *lanes, bool floats, bool is_signed, int16_t zero_point) {
    __m256i v[4];
    UNROLLED (int k = 0; k < 4; k++) {
        const vf x = (vf)load_bytes(lanes + k * VL, 32); /* below the range of s32, the conversion gives its lowest */
        v[k] = floats ? _mm256_cvtps_epi32(vf_min((vf)((vi)x & (x == x)), (vf){0} + 512)) : M(x);
    }
    __m256i a = _mm256_packs_epi32(v[0], v[1]), b = _mm256_packs_epi32(v[2], v[3]);
    if (!__builtin_constant_p(zero_point) || zero_point)
        a = _mm256_adds_epi16(a, _mm256_set1_epi16(zero_point)),
        b = _mm256_adds_epi16(b, _mm256_set1_epi16(zero_point));
    return vi_permute((vi)(is_signed ? _mm256_packs_epi16(a, b) : _mm256_packus_epi16(a, b)),
                      (vi){0, 4, 1, 5, 2, 6, 3, 7});
}

/* The low half of each vector; and the low half of each of their lanes, whose high half is 0. */
INLINE vi join_halves(vi a, vi b) { return (vi)_mm256_inserti128_si256(M(a), low(b), 1); }
INLINE vi join_words(vi a, vi b) { return (vi)_mm256_permute4x64_epi64(_mm256_packus_epi32(M(a), M(b)), 0xd8); }
