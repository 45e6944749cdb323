// Indices, loads and stores, and sums over a team of threads. Nothing here needs a header from the CUDA toolkit.
// CuPy compiles with -ftz=true, so conversions that must keep subnormals work on the bits.
#pragma once
#include "plans.h"

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

#define KERNEL(name, plan) \
    extern "C" __global__ void __launch_bounds__(THREADS, 2) \
        name(const __grid_constant__ plan p, const __grid_constant__ arguments args)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

template <bool first, class A, class B> struct Choice {
    using type = A;
};
template <class A, class B> struct Choice<false, A, B> {
    using type = B;
};
using real = Choice<TYPE == WIDE || TYPE == INTEGER, double, float>::type;

template <class T> struct Four {
    T v[4];
};
template <class T> struct alignas(4 * sizeof(T)) Vector {
    T v[4];
};
using Bits = Four<unsigned>;
using Quad = Four<real>;

template <class T> DEVICE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T greater(T a, T b) { return b > a ? b : a; }
template <class T> DEVICE T clamp(T x, T low, T high) { return x < low ? low : x > high ? high : x; } // keeps NaN

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE i64 thread_index() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
DEVICE int quad_count(i64 left) { return (int)clamp<i64>(left, 0, 4); }

DEVICE i64 divide(i64 n, const divisor &d) {
    if ((n | d.value) >> 31) return n / d.value;
    return (__umulhi((unsigned)n, d.magic) + (unsigned)n) >> d.shift;
}

// Takes the fastest digit off an index.
DEVICE i64 peel(i64 &index, const divisor &d) {
    i64 rest = divide(index, d), digit = index - rest * d.value;
    index = rest;
    return digit;
}

// ---- Elements as they are stored

DEVICE int fixed(int type) { return TYPE < BIN ? TYPE : type; }
DEVICE bool is_float(int type) { return type <= F16; }
DEVICE int width_of(int type) { return type == F32 || type == S32 ? 4 : type >= S8 ? 1 : 2; }

DEVICE unsigned load_bits(const char *base, int type, i64 at) {
    if (width_of(type) == 4) return ((const unsigned *)base)[at];
    return width_of(type) == 2 ? ((const unsigned short *)base)[at] : ((const unsigned char *)base)[at];
}

DEVICE void store_bits(char *base, int type, i64 at, unsigned bits) {
    if (width_of(type) == 4) ((unsigned *)base)[at] = bits;
    else if (width_of(type) == 2) ((unsigned short *)base)[at] = bits;
    else ((unsigned char *)base)[at] = bits;
}

template <class T> DEVICE bool is_vector(const T *first, i64 stride, int count) {
    return stride == 1 && count == 4 && (u64)first % sizeof(Vector<T>) == 0;
}

template <class T> DEVICE Bits gather(const T *first, i64 stride, int count) {
    Bits bits;
    if (is_vector(first, stride, count)) {
        Vector<T> vector = *(const Vector<T> *)first;
        EACH (i, 4) bits.v[i] = vector.v[i];
    } else {
        EACH (i, 4) bits.v[i] = i < count ? first[i * stride] : 0;
    }
    return bits;
}

template <class T> DEVICE void scatter(T *first, i64 stride, int count, Bits bits) {
    if (is_vector(first, stride, count)) {
        *(Vector<T> *)first = {{(T)bits.v[0], (T)bits.v[1], (T)bits.v[2], (T)bits.v[3]}};
    } else {
        EACH (i, 4)
            if (i < count) first[i * stride] = bits.v[i];
    }
}

// Up to four elements, in one access where they are adjacent and aligned. Those past `count` are zero.
DEVICE Bits load_bits(const char *base, int type, i64 at, i64 stride, int count) {
    if (width_of(type) == 4) return gather((const unsigned *)base + at, stride, count);
    if (width_of(type) == 2) return gather((const unsigned short *)base + at, stride, count);
    return gather((const unsigned char *)base + at, stride, count);
}

DEVICE void store_bits(char *base, int type, i64 at, i64 stride, int count, Bits bits) {
    if (width_of(type) == 4) scatter((unsigned *)base + at, stride, count, bits);
    else if (width_of(type) == 2) scatter((unsigned short *)base + at, stride, count, bits);
    else scatter((unsigned char *)base + at, stride, count, bits);
}

// ---- Elements as numbers

DEVICE int integer_of(unsigned bits, int type) {
    return type == S16 ? (short)bits : type == S8 ? (signed char)bits : (int)bits;
}

DEVICE real decode(unsigned bits, int type) {
    if (type == F16) return from_half(bits);
    if (is_float(type)) return __uint_as_float(type == BF16 ? bits << 16 : bits);
    return (real)integer_of(bits, type);
}

DEVICE unsigned saturate(i64 value, int type) {
    i64 high = type == S32 ? 0x7fffffff : type == S16 ? 0x7fff : type == S8 ? 0x7f : 0xff;
    return (unsigned)clamp<i64>(value, type == U8 ? 0 : -high - 1, high);
}

// Half to even. NaN gives 0, and a huge value something past the range of every type.
DEVICE i64 round_to_integer(float x) { return x == x ? llrintf(clamp(x, -1e12f, 1e12f)) : 0; }
DEVICE i64 round_to_integer(double x) { return x == x ? llrint(clamp(x, -1e12, 1e12)) : 0; }

DEVICE unsigned encode(real value, int type) {
    if (!is_float(type)) return saturate(round_to_integer(value), type);
    if (type == F16) return to_half((float)value);
    unsigned bits = __float_as_uint((float)value);
    if (type == F32) return bits;
    return (bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE real load(const char *base, int type, i64 at) { return decode(load_bits(base, fixed(type), at), fixed(type)); }

DEVICE void store(char *base, int type, i64 at, real value) {
    store_bits(base, fixed(type), at, encode(value, fixed(type)));
}

DEVICE Quad load(const char *base, int type, i64 at, i64 stride, int count) {
    Bits bits = load_bits(base, fixed(type), at, stride, count);
    Quad quad;
    EACH (i, 4) quad.v[i] = decode(bits.v[i], fixed(type));
    return quad;
}

DEVICE void store(char *base, int type, i64 at, i64 stride, int count, Quad quad) {
    Bits bits;
    EACH (i, 4) bits.v[i] = encode(quad.v[i], fixed(type));
    store_bits(base, fixed(type), at, stride, count, bits);
}

// ---- Teams

DEVICE int member_of(const team &t) { return threadIdx.x / t.step & (t.size - 1); }

DEVICE i64 team_index(const team &t, i64 block) {
    return block * (THREADS / t.size) + (t.step == 1 ? threadIdx.x / t.size : threadIdx.x & (t.step - 1));
}

// Gives every member the join of all their values. Every thread of the block must call it.
template <class T, class Join> DEVICE T across(const team &t, T value, Join join) {
    __shared__ T exchange[THREADS];
    for (int distance = t.step; distance < t.step * t.size; distance *= 2) {
        T other;
        if (distance < 32) {
            unsigned words[sizeof(T) / 4];
            memcpy(words, &value, sizeof(T));
            EACH (i, (int)sizeof(T) / 4) words[i] = __shfl_xor_sync(0xffffffff, words[i], distance);
            memcpy(&other, words, sizeof(T));
        } else {
            exchange[threadIdx.x] = value;
            __syncthreads();
            other = exchange[threadIdx.x ^ distance];
            __syncthreads();
        }
        value = join(value, other);
    }
    return value;
}

template <class T> DEVICE T team_sum(const team &t, T value) {
    return across(t, value, [](T a, T b) { return a + b; });
}
