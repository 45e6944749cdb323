/* Four lanes, in the compiler's vector extensions: SSE2 on x86-64 and NEON on Arm. */
#define VL 4
#include "types.h"
#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

typedef vi vmask;
#define SHUFFLE(type, a, b, ...) SHUFFLE_WITH(type, a, b, __VA_ARGS__)
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE_WITH(type, a, b, ...) ((vi)__builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__))
#else
#define SHUFFLE_WITH(type, a, b, ...) ((vi)__builtin_shuffle((type)(a), (type)(b), (type){__VA_ARGS__}))
#endif
typedef uint8_t bytes16 __attribute__((vector_size(16)));
typedef uint16_t halves8 __attribute__((vector_size(16)));

INLINE vmask vf_less(vf a, vf b) { return a < b; }
INLINE vmask vf_equal(vf a, vf b) { return a == b; }
INLINE vmask vf_not_at_most(vf a, vf b) { return ~(a <= b); }
INLINE vmask vf_either_nan(vf a, vf b) { return (a != a) | (b != b); }
INLINE vmask vi_less(vi a, vi b) { return a < b; }
INLINE vmask vi_equal(vi a, vi b) { return a == b; }
INLINE vi vi_select(vmask m, vi yes, vi no) { return (yes & m) | (no & ~m); }
INLINE vi vi_where(vmask m, vi yes) { return yes & m; }
INLINE unsigned mask_bits(vmask m) { return (m[0] & 1) | (m[1] & 2) | (m[2] & 4) | (m[3] & 8); }

INLINE vf vf_max(vf a, vf b) { return (vf)vi_select(a > b, (vi)a, (vi)b); }
INLINE vf vf_min(vf a, vf b) { return (vf)vi_select(a < b, (vi)a, (vi)b); }
INLINE vi vi_max(vi a, vi b) { return vi_select(a > b, a, b); }
INLINE vi vi_min(vi a, vi b) { return vi_select(a < b, a, b); }

#if defined(__SSE2__)
INLINE vi max_bytes(vi a, vi b) { return (vi)_mm_max_epu8((__m128i)a, (__m128i)b); }
INLINE vi max_words(vi a, vi b) { return (vi)_mm_max_epi16((__m128i)a, (__m128i)b); }
#else
INLINE vi max_bytes(vi a, vi b) { return vi_select((vi)((bytes16)a > (bytes16)b), a, b); }
INLINE vi max_words(vi a, vi b) { return vi_select((vi)((signed_vw)a > (signed_vw)b), a, b); }
#endif

INLINE vf vf_sqrt(vf a) {
#if defined(__SSE2__)
    return _mm_sqrt_ps(a);
#elif defined(__aarch64__)
    return (vf)vsqrtq_f32((float32x4_t)a);
#else
    return (vf){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
#endif
}
INLINE vf vf_rough_rsqrt(vf a) { return 1.0f / vf_sqrt(a); }

INLINE vf vf_round(vf a) {
    const vi sign = (vi)a & INT32_MIN;
    const vf size = (vf)((vi)a ^ sign), rounded = size + 0x1p23f - 0x1p23f;
    return (vf)(vi_select(size < 0x1p23f, (vi)rounded, (vi)size) | sign);
}

/* For long sequences that the unrolled loops would repeat hundreds of times, which takes minutes to compile. */
#define CALLED static __attribute__((noinline, unused))

CALLED vi load_few(const void *from, int count) {
    vi v = {0};
    copy_short(&v, from, count);
    return v;
}

CALLED void store_few(void *to, vi v, int count) { copy_short(to, &v, count); }

INLINE vi load_bytes(const void *from, int count) {
    if (!__builtin_constant_p(count) && count != 16) return load_few(from, count);
    vi v = {0};
    memcpy(&v, from, count);
    return v;
}

INLINE void store_bytes(void *to, vi v, int count) {
    if (__builtin_constant_p(count) || count == 16) memcpy(to, &v, count);
    else store_few(to, v, count);
}

INLINE void stream_vector(void *to, vi v) {
#ifdef __SSE2__
    _mm_stream_si128(to, (__m128i)v);
#else
    memcpy(to, &v, 16);
#endif
}

INLINE vi widen_u16(vi v) { return SHUFFLE(halves8, v, (vi){0}, 0, 8, 1, 9, 2, 10, 3, 11); }
INLINE vi widen_u8(vi v) {
    return widen_u16(SHUFFLE(bytes16, v, (vi){0}, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}
INLINE vi widen_s16(vi v) { return (vi)((vu)widen_u16(v) << 16) >> 16; }
INLINE vi widen_s8(vi v) { return (vi)((vu)widen_u8(v) << 24) >> 24; }

INLINE vi clamp_lanes(vi v, int32_t low, int32_t high) { return vi_min(vi_max(v, (vi){0} + low), (vi){0} + high); }
INLINE vi narrow_u16(vi v) { return SHUFFLE(halves8, v, v, 0, 2, 4, 6, 8, 10, 12, 14); }
INLINE vi low_bytes(vi v) {
    v = narrow_u16(v);
    return SHUFFLE(bytes16, v, v, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}
INLINE vi narrow_s16(vi v) { return narrow_u16(clamp_lanes(v, INT16_MIN, INT16_MAX)); }
INLINE vi narrow_s8(vi v) { return low_bytes(clamp_lanes(v, INT8_MIN, INT8_MAX)); }
INLINE vi narrow_u8(vi v) { return low_bytes(clamp_lanes(v, 0, UINT8_MAX)); }

#ifdef __aarch64__
INLINE vf widen_f16(vi v) { return (vf)vcvt_f32_f16(vget_low_f16((float16x8_t)v)); }
INLINE vi narrow_f16(vf v) { return (vi)vcombine_f16(vcvt_f16_f32((float32x4_t)v), (float16x4_t){0}); }
#else
CALLED vf widen_f16(vi v) {
    const vi half = widen_u16(v), size = half & 0x7fff;
    const vi normal = (size << 13) + ((127 - 15) << 23), special = (size << 13) | 0x7f800000;
    const vi subnormal = (vi)(__builtin_convertvector(size, vf) * 0x1p-24f);
    return (vf)(vi_select(size < 0x400, subnormal, vi_select(size < 0x7c00, normal, special)) |
                (vi)((vu)(half & 0x8000) << 16));
}

CALLED vi narrow_f16(vf v) {
    const vi size = (vi)v & INT32_MAX, finite = vi_min(size, (vi){0} + 0x47800000); /* 65536 becomes infinity */
    const vi normal = (finite - ((127 - 15) << 23) + 0xfff + (finite >> 13 & 1)) >> 13;
    const vi subnormal = (vi)((vf)finite + 0.5f) - 0x3f000000; /* the sum's last place is f16's smallest step */
    const vi half = vi_select(size > 0x7f800000, (vi){0} + 0x7e00, vi_select(size < 0x38800000, subnormal, normal));
    return narrow_u16(half | ((vi)v >> 16 & 0x8000));
}
#endif

INLINE vi vi_permute(vi v, vi index) {
    return (vi){v[index[0] & 3], v[index[1] & 3], v[index[2] & 3], v[index[3] & 3]};
}

INLINE void transpose(vi r[VL]) {
    const vi a = SHUFFLE(vi, r[0], r[1], 0, 4, 1, 5), b = SHUFFLE(vi, r[0], r[1], 2, 6, 3, 7);
    const vi c = SHUFFLE(vi, r[2], r[3], 0, 4, 1, 5), d = SHUFFLE(vi, r[2], r[3], 2, 6, 3, 7);
    r[0] = SHUFFLE(vi, a, c, 0, 1, 4, 5), r[1] = SHUFFLE(vi, a, c, 2, 3, 6, 7);
    r[2] = SHUFFLE(vi, b, d, 0, 1, 4, 5), r[3] = SHUFFLE(vi, b, d, 2, 3, 6, 7);
}

INLINE vi dot_pairs(vi a, vi b) {
#ifdef __SSE2__
    return (vi)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return (vi)((vu)((a >> 16) * (b >> 16)) + (vu)(((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16)));
#endif
}

INLINE vi count_nibbles(vi v) {
    const vu bits = (vu)((bytes16)v & (bytes16)((bytes16)v < 16)), twos = bits - (bits >> 1 & 0x05050505);
    return (vi)((twos & 0x03030303) + (twos >> 2 & 0x03030303));
}

INLINE vi widen_to_pairs(const void *from, bool is_signed, int16_t zero_point) {
    const uint16_t sign = is_signed ? 0x80 : 0;
    const vi wide =
        SHUFFLE(bytes16, load_bytes(from, 8), (vi){0}, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    return (vi)(((halves8)wide ^ sign) - (uint16_t)(sign + zero_point));
}
