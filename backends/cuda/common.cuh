// The form that a kernel is compiled for, indices, and reductions over a team of threads.
#pragma once
#include "plans.h"

#include "hardware.cuh"

using Form = FORM_TYPE;
using Plan = PLAN_TYPE;
using Index = INDEX; // int, unless a tensor of the call is too large for that
using Wrapping = unsigned INDEX;
using real = REAL; // float, or double where an s32 must stay exact
FIXED Form form = {FORM};
[[maybe_unused]] FIXED bool is_aligned = ALIGNED; // every address is a multiple of PACK_BYTES

#define KERNEL(name) DEVICE void name(const Plan &p, const arguments &args)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

template <class T> DEVICE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T greater(T a, T b) { return b > a ? b : a; }
template <class T> DEVICE T clamp(T x, T low, T high) { return x < low ? low : x > high ? high : x; } // keeps NaN

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE Index thread_index() { return (Index)blockIdx.x * THREADS + (int)threadIdx.x; }

// Where a thread takes several turns, a block's are still adjacent.
DEVICE Index turn_index(int turn, int turns) { return ((Index)blockIdx.x * turns + turn) * THREADS + (int)threadIdx.x; }

DEVICE int divide(int n, const divisor &d) { return (__umulhi(n, d.magic) + n) >> d.shift; }
DEVICE i64 divide(i64 n, const divisor &d) { return (n | d.value) >> 31 ? n / d.value : divide((int)n, d); }

// Takes the fastest digit off an index.
template <class T> DEVICE T peel(T &index, const divisor &d) {
    T rest = divide(index, d), digit = index - rest * (T)d.value;
    index = rest;
    return digit;
}

// ---- Teams

DEVICE int member_of(const team &t) { return threadIdx.x / t.step % t.size; }

DEVICE Index team_index(const team &t, Index block) {
    return block * (THREADS / t.size) + (int)(threadIdx.x / (t.step * t.size) * t.step + threadIdx.x % t.step);
}

// Gives every member the join of all their values. Every thread of the block must call it.
template <class T, class Join> DEVICE T across(const team &t, T value, Join join) {
    UNROLL
    for (int distance = t.step; distance < lesser(t.step * t.size, 32); distance *= 2) {
        T other;
        unsigned words[sizeof(T) / 4];
        memcpy(words, &value, sizeof(T));
        EACH (i, (int)sizeof(T) / 4) words[i] = __shfl_xor_sync(0xffffffff, words[i], distance);
        memcpy(&other, words, sizeof(T));
        value = join(value, other);
    }
    if (t.size == 1 || t.step * t.size <= 32) return value;
    __shared__ T exchange[THREADS];
    int apart = greater(t.step, 32), span = t.step * t.size, first = threadIdx.x / span * span + threadIdx.x % apart;
    exchange[threadIdx.x] = value;
    __syncthreads();
    value = exchange[first];
    EACH (i, span / apart - 1) value = join(value, exchange[first + (i + 1) * apart]);
    __syncthreads();
    return value;
}

template <class T> DEVICE T team_sum(const team &t, T value) {
    return across(t, value, [](T a, T b) { return a + b; });
}
