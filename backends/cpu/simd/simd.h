/* What every kernel is written in. The build compiles each kernel once per ISA, and this picks that ISA's header.
 *
 * In all three headers, vf_max and vf_min return their second operand if either is NaN; load_bytes zeroes the bytes
 * past its count and touches no memory there; widen_* and narrow_* use the low bytes, and narrow_* saturates.
 * max_bytes is unsigned, and max_words signed. */
#pragma once
#include "adapter.h"
#include "threads.h"

#if defined(ISA_avx512)
#include "avx512.h"
#define PER_ISA(name) name##_avx512
#elif defined(ISA_avx2)
#include "avx2.h"
#define PER_ISA(name) name##_avx2
#else
#include "portable.h"
#define PER_ISA(name) name##_portable
#endif

#define KERNEL(name) \
    __attribute__((visibility("default"))) int PER_ISA(adapter_##name)(const struct name##_plan *plan, \
                                                                       const uintptr_t *args, int threads)

/* Call an INLINE function with the type as a constant first argument, so that each type gets its own loop. */
#define TYPE_CASE(type, function, ...) \
    case type: function(type, __VA_ARGS__); break;
#define FLOAT_CASES(...) TYPE_CASE(F32, __VA_ARGS__) TYPE_CASE(BF16, __VA_ARGS__) TYPE_CASE(F16, __VA_ARGS__)
#define BYTE_CASES(...) TYPE_CASE(S8, __VA_ARGS__) TYPE_CASE(U8, __VA_ARGS__)
#define NUMBER_CASES(...) \
    FLOAT_CASES(__VA_ARGS__) BYTE_CASES(__VA_ARGS__) TYPE_CASE(S32, __VA_ARGS__) TYPE_CASE(S16, __VA_ARGS__)
#define FOR_TYPE(type, cases, ...) \
    switch (type) { cases(__VA_ARGS__) default : break; }

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* Take the next digit of a task's number. */
INLINE int64_t next_digit(int64_t *number, int64_t base) {
    const int64_t digit = *number % base;
    *number /= base;
    return digit;
}

/* Hand out the next 64-byte aligned piece of scratch. With a null base, `used` just adds up what is needed. */
struct arena {
    void *base;
    size_t used;
};
INLINE void *take(struct arena *arena, size_t bytes) {
    void *piece = (void *)((uintptr_t)arena->base + arena->used);
    arena->used += round_up(bytes, 64);
    return piece;
}

INLINE bool is_float(int type) { return type == F32 || type == BF16 || type == F16; }
INLINE int size_of(int type) { return type == F32 || type == S32 ? 4 : type == S8 || type == U8 ? 1 : 2; }
INLINE void *element(const void *base, int64_t index, int type) {
    return (void *)((uintptr_t)base + index * size_of(type));
}
/* Hide where a pointer came from. The compiler would work out each address of an unrolled loop early, and spill them.
 */
INLINE const char *opaque(const void *pointer) {
    __asm__ volatile("" : "+r"(pointer));
    return pointer;
}
INLINE void prefetch(const void *base, int64_t bytes) { __builtin_prefetch((const void *)((uintptr_t)base + bytes)); }

/* In a register. Otherwise the compiler loads a value, or works it out, again for each use. */
INLINE vf held(vf v) {
#ifndef ISA_portable
    __asm__("" : "+v"(v));
#endif
    return v;
}

INLINE vmask vf_is_nan(vf a) { return vf_either_nan(a, a); }
INLINE vf vf_splat(float x) { return x - (vf){0}; }
INLINE vi vi_splat(int32_t x) { return x + (vi){0}; }
INLINE vf vf_select(vmask m, vf yes, vf no) { return (vf)vi_select(m, (vi)yes, (vi)no); }
INLINE vf vf_where(vmask m, vf yes) { return (vf)vi_where(m, (vi)yes); }
INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi vi_load(const void *from) { return load_bytes(from, 4 * VL); }
INLINE vf vf_load(const void *from) { return (vf)vi_load(from); }
INLINE void vi_store(void *to, vi v) { store_bytes(to, v, 4 * VL); }
INLINE void vf_store(void *to, vf v) { vi_store(to, (vi)v); }

INLINE vi lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vi_load(numbers);
}
INLINE vmask first_lanes(int count) { return vi_less(lane_numbers(), vi_splat(count)); }

/* Round half to even and saturate; NaN gives 0. */
INLINE vi to_integer(vf v) {
    const vf safe = vf_max(vf_select(vf_is_nan(v), (vf){0}, v), vf_splat(-0x1p31f));
    const vi whole = __builtin_convertvector(vf_round(vf_min(safe, vf_splat(0x1.fffffep30f))), vi);
    return vi_select(vf_less(safe, vf_splat(0x1p31f)), whole, vi_splat(INT32_MAX));
}

/* round(steps) + zero_point, for a type of 16 bits or fewer, whose store then saturates. NaN gives the zero point.
 * Adding 1.5 * 2^23 rounds half to even, and leaves the result in the low bits. */
INLINE vi quantise_narrow(vf steps, vi zero_point) {
    const vf small = vf_min(vf_max(vf_where(vf_equal(steps, steps), steps), vf_splat(-131072)), vf_splat(131072));
    return (vi)(small + 0x1.8p23f) - 0x4b400000 + zero_point;
}

/* Two halves as f32, or as s32. */
INLINE vi narrow_halves(const vd v[2], bool floats) {
    union halves parts;
    UNROLLED (int half = 0; half < 2; half++)
        if (floats) parts.floats[half] = __builtin_convertvector(v[half], half_vf);
        else parts.integers[half] = __builtin_convertvector(v[half], half_vi);
    return parts.whole;
}

/* In every lane. */
INLINE vf sum_lanes(vf v) {
    UNROLLED (int half = VL / 2; half; half /= 2) v += (vf)vi_permute((vi)v, lane_numbers() ^ half);
    return v;
}

/* sum + a b, in the sum's own register: the compiler would rotate an unrolled loop's registers, and spill one. */
INLINE vf add_times(vf sum, vf a, vf b) {
#if defined(ISA_avx2) || defined(ISA_avx512)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

/* sum + x in the lanes of `m`. GCC's intrinsic would pass the mask through an integer register. */
INLINE vf add_where(vf sum, vmask m, vf x) {
#ifdef ISA_avx512
    __asm__("vaddps %2, %0, %0%{%1%}" : "+v"(sum) : "Yk"(m), "vm"(x));
    return sum;
#else
    return sum + vf_where(m, x);
#endif
}

/* As add_times for integers, whose unrolled sums the compiler would also regroup. */
INLINE vi add_in_place(vi sum, vi term) {
#if defined(ISA_avx2) || defined(ISA_avx512)
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
#else
    sum = (vi)((vu)sum + (vu)term);
#endif
#if defined(ISA_portable) && defined(__x86_64__)
    __asm__("" : "+v"(sum));
#endif
    return sum;
}

/* The first VL elements as lanes, which are f32 for a float type and s32 for an integer one. */
INLINE vi widen(vi raw, int type) {
    switch (type) {
    case BF16: return (vi)((vu)widen_u16(raw) << 16);
    case F16: return (vi)widen_f16(raw);
    case S16: return widen_s16(raw);
    case S8: return widen_s8(raw);
    case U8: return widen_u8(raw);
    default: return raw;
    }
}

/* The lanes past `count` are 0. */
INLINE vi load_lanes(const void *from, int type, int count) {
    return widen(load_bytes(from, count * size_of(type)), type);
}

/* In the low half of each lane. */
INLINE vi round_to_bf16(vf v) {
    const vu bits = (vu)v, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (vi)((vu)vi_select(vf_is_nan(v), (vi)(bits | 0x400000), (vi)rounded) >> 16);
}

INLINE void store_lanes(void *to, vi v, int type, int count) {
    switch (type) {
    case BF16: v = narrow_u16(round_to_bf16((vf)v)); break;
    case F16: v = narrow_f16((vf)v); break;
    case S16: v = narrow_s16(v); break;
    case S8: v = narrow_s8(v); break;
    case U8: v = narrow_u8(v); break;
    default: break;
    }
    store_bytes(to, v, count * size_of(type));
}
