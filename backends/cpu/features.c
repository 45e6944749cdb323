/* Which instruction sets this processor and its operating system can run, and what kind of cache it has. */
#include "adapter.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Compilers learnt these names later than assemblers did the instructions. */
static int newer_products(void) {
    unsigned eax = 0, ebx, ecx, edx;
#ifdef ASSEMBLES_NEWER_PRODUCTS
    __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
#else
    (void)ebx, (void)ecx, (void)edx;
#endif
    return (eax >> 4 & 1 ? HAS_AVX_VNNI : 0) | (eax >> 5 & 1 && __builtin_cpu_is("amd") ? HAS_BF16_PAIRS : 0);
}
#endif

__attribute__((visibility("default"))) int adapter_cpu_features(void) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    /* Every processor with AVX2 and FMA also has F16C and POPCNT. */
    if (!HAS("avx2") || !HAS("fma")) return 0;
    const int newer = newer_products();
    if (!HAS("avx512f") || !HAS("avx512bw") || !HAS("avx512dq") || !HAS("avx512vl"))
        return HAS_AVX2 | (newer & HAS_AVX_VNNI);
    const int cache = !__builtin_cpu_is("intel") ? 0 : HAS("avx512vbmi") ? HAS_MESH : HAS_MESH | HAS_SLOW_STREAMS;
    return HAS_AVX2 | HAS_AVX512 | (HAS("avx512vnni") ? HAS_VNNI : 0) | newer | cache;
#else
    return 0;
#endif
}
