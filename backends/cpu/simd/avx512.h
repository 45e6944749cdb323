/* Sixteen lanes: AVX-512 F, BW, DQ and VL. */
#define VL 16
#include <immintrin.h>

#include "types.h"

typedef __mmask16 vmask;
#define M(v) ((__m512i)(v))

INLINE vmask vf_less(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE vmask vf_equal(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE vmask vf_not_at_most(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ); }
INLINE vmask vf_either_nan(vf a, vf b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }
INLINE vmask vi_less(vi a, vi b) { return _mm512_cmplt_epi32_mask(M(a), M(b)); }
INLINE vmask vi_equal(vi a, vi b) { return _mm512_cmpeq_epi32_mask(M(a), M(b)); }
INLINE vi vi_select(vmask m, vi yes, vi no) { return (vi)_mm512_mask_mov_epi32(M(no), m, M(yes)); }
INLINE vi vi_where(vmask m, vi yes) { return (vi)_mm512_maskz_mov_epi32(m, M(yes)); }
INLINE unsigned mask_bits(vmask m) { return m; }
INLINE vmask bits_mask(unsigned bits) { return (vmask)bits; }

/* The other lanes are 0, and touch no memory. */
INLINE vf load_where(vmask m, const void *from) { return _mm512_maskz_loadu_ps(m, from); }

INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vi vi_max(vi a, vi b) { return (vi)_mm512_max_epi32(M(a), M(b)); }
INLINE vi vi_min(vi a, vi b) { return (vi)_mm512_min_epi32(M(a), M(b)); }
INLINE vi max_bytes(vi a, vi b) { return (vi)_mm512_max_epu8(M(a), M(b)); }
INLINE vi max_words(vi a, vi b) { return (vi)_mm512_max_epi16(M(a), M(b)); }
INLINE vf vf_sqrt(vf a) { return _mm512_sqrt_ps(a); }
INLINE vf vf_rough_rsqrt(vf a) { return _mm512_rsqrt14_ps(a); }
INLINE vf vf_round(vf a) { return _mm512_roundscale_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

INLINE __m128i quarter(vi v) { return _mm512_castsi512_si128(M(v)); }
INLINE __m256i half(vi v) { return _mm512_castsi512_si256(M(v)); }
INLINE __mmask64 first_bytes(int count) { return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX; }

INLINE vi load_bytes(const void *from, int count) {
    if (__builtin_constant_p(count) && count == 64) return (vi)_mm512_loadu_si512(from);
    if (__builtin_constant_p(count) && count == 32) return (vi)_mm512_zextsi256_si512(_mm256_loadu_si256(from));
    if (__builtin_constant_p(count) && count == 16) return (vi)_mm512_zextsi128_si512(_mm_loadu_si128(from));
    if (__builtin_constant_p(count) && count == 8) return (vi)_mm512_zextsi128_si512(_mm_loadl_epi64(from));
    return (vi)_mm512_maskz_loadu_epi8(first_bytes(count), from);
}

INLINE void store_bytes(void *to, vi v, int count) {
    if (__builtin_constant_p(count) && count == 64) _mm512_storeu_si512(to, M(v));
    else if (__builtin_constant_p(count) && count == 32) _mm256_storeu_si256(to, half(v));
    else if (__builtin_constant_p(count) && count == 16) _mm_storeu_si128(to, quarter(v));
    else if (__builtin_constant_p(count) && count == 8) _mm_storel_epi64(to, quarter(v));
    else _mm512_mask_storeu_epi8(to, first_bytes(count), M(v));
}

/* `count` bytes of each, which is 8, 16 or 32. */
INLINE vi load_two(const void *first, const void *second, int count) {
    if (count == 32)
        return (vi)_mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256(first)), _mm256_loadu_si256(second), 1);
    if (count == 16) return (vi)_mm512_castsi256_si512(_mm256_loadu2_m128i(second, first));
    return (vi)_mm512_castsi128_si512((__m128i)_mm_loadh_pi((__m128)_mm_loadl_epi64(first), second));
}

INLINE void put_half(void *to, vi v, bool is_high, bool stream) {
    const __m256i part = is_high ? _mm512_extracti64x4_epi64(M(v), 1) : half(v);
    stream ? _mm256_stream_si256(to, part) : _mm256_storeu_si256(to, part);
}

INLINE void stream_vector(void *to, vi v) { _mm512_stream_si512(to, M(v)); }

INLINE vi widen_u8(vi v) { return (vi)_mm512_cvtepu8_epi32(quarter(v)); }
INLINE vi widen_s8(vi v) { return (vi)_mm512_cvtepi8_epi32(quarter(v)); }
INLINE vi widen_u16(vi v) { return (vi)_mm512_cvtepu16_epi32(half(v)); }
INLINE vi widen_s16(vi v) { return (vi)_mm512_cvtepi16_epi32(half(v)); }
INLINE vf widen_f16(vi v) { return _mm512_cvtph_ps(half(v)); }

INLINE vi narrow_u16(vi v) { return (vi)_mm512_castsi256_si512(_mm512_cvtepi32_epi16(M(v))); }
INLINE vi narrow_s16(vi v) { return (vi)_mm512_castsi256_si512(_mm512_cvtsepi32_epi16(M(v))); }
INLINE vi narrow_s8(vi v) { return (vi)_mm512_castsi128_si512(_mm512_cvtsepi32_epi8(M(v))); }
INLINE vi narrow_u8(vi v) { return (vi)_mm512_castsi128_si512(_mm512_cvtusepi32_epi8(M(vi_max(v, (vi){0})))); }
INLINE vi narrow_f16(vf v) { return (vi)_mm512_castsi256_si512(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

INLINE vi vi_permute(vi v, vi index) { return (vi)_mm512_permutexvar_epi32(M(index), M(v)); }

/* Each half of eight vectors, by itself. */
INLINE void transpose_halves(vi r[8]) {
    __m512i pairs[8], fours[8];
    UNROLLED (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm512_unpacklo_epi32(M(r[i]), M(r[i + 1]));
        pairs[i + 1] = _mm512_unpackhi_epi32(M(r[i]), M(r[i + 1]));
    }
    UNROLLED (int i = 0; i < 4; i++) {
        const int first = i / 2 * 4 + i % 2;
        fours[2 * i] = _mm512_unpacklo_epi64(pairs[first], pairs[first + 2]);
        fours[2 * i + 1] = _mm512_unpackhi_epi64(pairs[first], pairs[first + 2]);
    }
    UNROLLED (int i = 0; i < 4; i++) {
        r[i] = (vi)_mm512_permutex2var_epi64(fours[i], _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13), fours[i + 4]);
        r[i + 4] = (vi)_mm512_permutex2var_epi64(fours[i], _mm512_setr_epi64(2, 3, 10, 11, 6, 7, 14, 15), fours[i + 4]);
    }
}

INLINE void transpose(vi r[VL]) {
    transpose_halves(r), transpose_halves(r + 8);
    UNROLLED (int i = 0; i < 8; i++) {
        const __m512i first = M(r[i]), second = M(r[i + 8]);
        r[i] = (vi)_mm512_shuffle_i32x4(first, second, 0x44), r[i + 8] = (vi)_mm512_shuffle_i32x4(first, second, 0xee);
    }
}

INLINE vi dot_pairs(vi a, vi b) { return (vi)_mm512_madd_epi16(M(a), M(b)); }

/* In assembly, so that the compiler uses VNNI nowhere else: only plans for a processor that has it come here. */
INLINE vi add_dot_quads(vi sum, vi unsigned_bytes, vi signed_bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

INLINE vi add_dot_pairs(vi sum, vi a, vi b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(b), "vm"(a));
    return sum;
}

/* These two take subnormals as zero. */
INLINE vi add_dot_bf16_pairs(vi sum, vi a, vi b) {
    __asm__(NEWER("vdpbf16ps %2, %1, %0") : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vi to_bf16_pairs(vi low, vi high) {
    vi both;
    __asm__(NEWER("vcvtne2ps2bf16 %1, %2, %0") : "=v"(both) : "v"(low), "v"(high));
    return both;
}

INLINE vi count_nibbles(vi v) {
    return (vi)_mm512_shuffle_epi8(_mm512_set4_epi32(0x04030302, 0x03020201, 0x03020201, 0x02010100), M(v));
}

INLINE vi widen_to_pairs(const void *from, bool is_signed, int16_t zero_point) {
    const __m256i bytes = _mm256_loadu_si256(from);
    return (vi)_mm512_sub_epi16(is_signed ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes),
                                _mm512_set1_epi16(zero_point));
}

/* Four vectors of f32 or s32 and a zero point as one of bytes, in half the steps that they take one by one. */
INLINE vi narrow_four(const int32_t *lanes, bool floats, bool is_signed, int16_t zero_point) {
    __m512i v[4];
    UNROLLED (int k = 0; k < 4; k++) {
        const vf x = (vf)load_bytes(lanes + k * VL, 64); /* below the range of s32, the conversion gives its lowest */
        v[k] = floats ? _mm512_maskz_cvtps_epi32(vf_equal(x, x), vf_min(x, (vf){0} + 512)) : M(x);
    }
    __m512i a = _mm512_packs_epi32(v[0], v[1]), b = _mm512_packs_epi32(v[2], v[3]);
    if (!__builtin_constant_p(zero_point) || zero_point)
        a = _mm512_adds_epi16(a, _mm512_set1_epi16(zero_point)),
        b = _mm512_adds_epi16(b, _mm512_set1_epi16(zero_point));
    return vi_permute((vi)(is_signed ? _mm512_packs_epi16(a, b) : _mm512_packus_epi16(a, b)),
                      (vi){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
}

/* The low half of each vector; and the low half of each of their lanes, whose high half is 0. */
INLINE vi join_halves(vi a, vi b) { return (vi)_mm512_inserti64x4(M(a), half(b), 1); }
INLINE vi join_words(vi a, vi b) {
    return (vi)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packus_epi32(M(a), M(b)));
}
