/* What the kernels share that pool float planes where they lie, with AVX-512's masks for their edges. */
#pragma once
#include "pooling.h"

#ifdef ISA_avx512
#define EACH_OF_FOUR(u) UNROLLED (int u = 0; u < TOGETHER; u++)

enum { ALL_LANES = 0xffff };
enum { AHEAD = 1536 }; /* bytes, for prefetching */

/* The other lanes are 0, and touch no memory. */
INLINE vf load_some(int type, const void *from, vmask lanes) {
    if (type == F32) return load_where(lanes, from);
    return (vf)widen((vi)_mm512_castsi256_si512(_mm256_maskz_loadu_epi16(lanes, from)), type);
}

INLINE void store_some(int type, void *to, vmask lanes, vf v) {
    if (type == F32) _mm512_mask_storeu_ps(to, lanes, v);
    else _mm256_mask_storeu_epi16(to, lanes, half(type == BF16 ? narrow_u16(round_to_bf16(v)) : narrow_f16(v)));
}

INLINE vf pick(vf low, vf high, vi lanes) { return _mm512_permutex2var_ps(low, M(lanes), high); }

INLINE vf start_of(int op) { return vf_splat(op == MAX ? -INFINITY : 0); }

/* A plain maximum drops NaN. Rather than test each tap, a kernel adds their products to a probe. If that ends as NaN,
 * it does the tile again, and `keeps_nan`. */
INLINE vf join(int op, bool keeps_nan, vf value, vmask lanes, vf x) {
    if (op != MAX) return add_where(value, lanes, x);
    if (__builtin_constant_p(lanes) && lanes == ALL_LANES) value = vf_max(x, value);
    else
        __asm__("vmaxps %0, %1, %0%{%2%}"
                : "+v"(value)
                : "v"(x), "Yk"(lanes)); /* GCC's intrinsic moves the mask about */
    return keeps_nan ? vf_select(lanes & vf_is_nan(x), x, value) : value;
}

INLINE bool holds_nan(const vf probe[TOGETHER]) { return vf_is_nan(probe[0] + probe[1] + probe[2] + probe[3]); }
#endif
