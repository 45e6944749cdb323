// The tensor cores of sm_90, which four warps drive together. They read both factors straight from shared memory, and
// work while the threads go on.
#pragma once
#include "common.cuh"

// Where a factor's matrix is, from its address in chunks of 16 bytes. Its panels have lines of `line_bytes`.
DEVICE u64 describe_matrix(unsigned chunk, int line_bytes, int panel_bytes) {
    u64 swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
    return (chunk + (panel_bytes / 16 << 16)) | (u64)(8 * line_bytes / 16) << 32 | swizzle << 62;
}

#ifdef __CUDACC__
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ON_SM_90(...) asm volatile(__VA_ARGS__)
#else
#define ON_SM_90(...) __trap() // never planned
#endif

#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, " \
    "%23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 \
    NAMES_32 \
    ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
    "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_4(kind, i) kind(sums[i]), kind(sums[i + 1]), kind(sums[i + 2]), kind(sums[i + 3])
#define SUMS_16(kind, i) SUMS_4(kind, i), SUMS_4(kind, i + 4), SUMS_4(kind, i + 8), SUMS_4(kind, i + 12)
#define SUMS_32(kind, i) SUMS_16(kind, i), SUMS_16(kind, i + 16)
#define FACTORS "l"(a), "l"(b), "n"(!form.source.along_depth), "n"(!form.weights.along_depth)
#define START_PRODUCT(types, kind, options_64, options_128) \
    if (columns == 64) \
        ON_SM_90("wgmma.mma_async.sync.aligned.m64n64" types " {" NAMES_32 "}, %32, %33, 1" options_64 \
                 ";" : SUMS_32(kind, 0) : FACTORS); \
    else \
        ON_SM_90("wgmma.mma_async.sync.aligned.m64n128" types " {" NAMES_64 "}, %64, %65, 1" options_128 \
                 ";" : SUMS_32(kind, 0), \
                 SUMS_32(kind, 32) : FACTORS)
#define START_FLOATS(types) START_PRODUCT("k16.f32." types, "+f", ", 1, 1, %34, %35", ", 1, 1, %66, %67")
#define START_INTEGERS(types) START_PRODUCT("k32.s32." types, "+r", "", "")

// sums (64 x 64 or 128) += a (64 x 32 bytes) times b (32 bytes x columns). Each warp holds 16 of the rows.
DEVICE void start_product(float *sums, int columns, u64 a, const factor_form &x, u64 b, const factor_form &) {
    if (x.type == F16) START_FLOATS("f16.f16");
    else START_FLOATS("bf16.bf16");
}

DEVICE void start_product(int *sums, int columns, u64 a, const factor_form &x, u64 b, const factor_form &w) {
    if (x.type == U8 && w.type == U8) START_INTEGERS("u8.u8");
    else if (x.type == U8) START_INTEGERS("u8.s8");
    else if (w.type == U8) START_INTEGERS("s8.u8");
    else START_INTEGERS("s8.s8");
}

DEVICE void start_product(double *, int, u64, const factor_form &, u64, const factor_form &) {} // never planned

DEVICE unsigned shared_address(const char *place) { return __cvta_generic_to_shared(place); }

// Tells the compiler so, and it then works the value out once for the warp.
DEVICE unsigned same_in_warp(unsigned value) { return __shfl_sync(0xffffffff, value, 0); }

// Lets the tensor cores see what this thread wrote to shared memory, or has waited for.
DEVICE void publish_to_tensor_cores() { ON_SM_90("fence.proxy.async.shared::cta;" :: : "memory"); }

DEVICE void open_products() { ON_SM_90("wgmma.fence.sync.aligned;" :: : "memory"); }
DEVICE void close_products() { ON_SM_90("wgmma.commit_group.sync.aligned;" :: : "memory"); }

// Waits for all the groups of products, or all but the last.
DEVICE void await_products(int groups_left) {
    if (groups_left) ON_SM_90("wgmma.wait_group.sync.aligned 1;" :: : "memory");
    else ON_SM_90("wgmma.wait_group.sync.aligned 0;" :: : "memory");
}

// Keeps the compiler from reading a sum before this point.
DEVICE void settle(float &sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void settle(int &sum) { asm volatile("" : "+r"(sum)::"memory"); }
DEVICE void settle(double &) {}

// ---- How the halves of a block work apart

// A block of 512 threads starts with 128 registers for each.
DEVICE void give_registers() { ON_SM_90("setmaxnreg.dec.sync.aligned.u32 72;"); }
DEVICE void take_registers() { ON_SM_90("setmaxnreg.inc.sync.aligned.u32 184;"); }

DEVICE void meet_warp_group() { ON_SM_90("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }

// In shared memory. A phase of it ends when the expected number of threads have arrived, and the next begins.
using Barrier = u64;

DEVICE void expect(Barrier &barrier, int threads) {
    ON_SM_90("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address((char *)&barrier)), "r"(threads) : "memory");
}

DEVICE void arrive(Barrier &barrier) {
    ON_SM_90("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address((char *)&barrier)) : "memory");
}

// The thread goes on at once, and counts as arrived when the copies that it has begun have ended.
DEVICE void arrive_when_copied(Barrier &barrier) {
    ON_SM_90("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address((char *)&barrier)) : "memory");
}

// Waits while the phase has this parity.
DEVICE void await_phase(Barrier &barrier, int parity) {
    ON_SM_90(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }" ::"r"(
            shared_address((char *)&barrier)),
        "r"(parity) : "memory");
}
#endif
