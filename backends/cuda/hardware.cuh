// All that only NVRTC understands. Nothing here needs a header from the CUDA toolkit.
#pragma once

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#define FIXED static __device__ constexpr
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#define ENTRY(name) \
    struct Parameters { \
        Plan plan; \
        arguments args; \
    }; \
    extern "C" __global__ void __launch_bounds__(BOUNDS) kernel(const __grid_constant__ Parameters all) { \
        name(all.plan, all.args); \
    }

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

DEVICE unsigned short to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Stated so, two conversions and their joining become one instruction.
DEVICE unsigned halves(unsigned short low, unsigned short high) {
    unsigned word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
    return word;
}

// NaN if either is.
DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a >= b || a != a ? a : b;
#endif
}

DEVICE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// An address in the GPU's memory, which the compiler must keep rather than work out again.
template <class Byte> DEVICE Byte *in_registers(Byte *address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

// As many bytes as the launch asked for.
DEVICE char *shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

// ---- Counters, by which the blocks of a launch wait for one another

DEVICE int count_up(int *counter) { return atomicAdd(counter, 1); }

// After a barrier, a block that awaits this count sees all that this one wrote.
DEVICE void publish_and_count_up(int *counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE void await_count(const int *counter, int count) {
    for (int seen = 0; seen < count;)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
}

// ---- Copies of 4, 8 or 16 bytes into shared memory, which pass no register. Before sm_80 they are ordinary ones.

// Where it is not wanted, nothing is read and zeros are written.
template <int BYTES> DEVICE void begin_copy(char *shared, const char *source, bool is_wanted) {
#if __CUDA_ARCH__ >= 800
    unsigned target = __cvta_generic_to_shared(shared), read = is_wanted ? BYTES : 0;
    if (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(read));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source), "r"(read), "n"(BYTES));
#else
    for (int i = 0; i < BYTES / 4; i++) ((unsigned *)shared)[i] = is_wanted ? ((const unsigned *)source)[i] : 0;
#endif
}

// Closes a group of this thread's copies, and waits for all groups but the last few.
DEVICE void await_copies(int groups_left) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
    if (groups_left == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
    else if (groups_left == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    else asm volatile("cp.async.wait_group 2;" ::: "memory");
#endif
}

// ---- Tensor cores, from sm_80 on. Each of these is one instruction of a whole warp.

// Four matrices of 8 lines of 16 bytes from shared memory. Each thread names one line, and gets a word of each matrix.
DEVICE void load_matrices(unsigned *words, const void *line, bool transposed) {
#define LOAD_MATRICES(option) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) \
                 : "r"((unsigned)__cvta_generic_to_shared(line)) \
                 : "memory")
    if (transposed) LOAD_MATRICES(".trans");
    else LOAD_MATRICES("");
}

#define MULTIPLY(instruction, kind) \
    asm volatile("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums (16 x 8) += a (16 x 32 bytes) times b (32 bytes x 8).
DEVICE void multiply_matrices(float *sums, const unsigned *a, int a_type, const unsigned *b, int) {
    if (a_type == F16) MULTIPLY("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    else MULTIPLY("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

DEVICE void multiply_matrices(int *sums, const unsigned *a, int a_type, const unsigned *b, int b_type) {
    if (a_type == U8 && b_type == U8) MULTIPLY("m16n8k32.row.col.s32.u8.u8.s32", "+r");
    else if (a_type == U8) MULTIPLY("m16n8k32.row.col.s32.u8.s8.s32", "+r");
    else if (b_type == U8) MULTIPLY("m16n8k32.row.col.s32.s8.u8.s32", "+r");
    else MULTIPLY("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

DEVICE void multiply_matrices(double *, const unsigned *, int, const unsigned *, int) {} // never planned
#endif
