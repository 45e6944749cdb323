/* Which instruction sets this processor and its operating system can run, and what kind of cache it has. */
#include "adapter.h"

__attribute__((visibility("default"))) int adapter_cpu_features(void) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    /* Every processor with AVX2 and FMA also has F16C and POPCNT. */
    if (!HAS("avx2") || !HAS("fma")) return 0;
    if (!HAS("avx512f") || !HAS("avx512bw") || !HAS("avx512dq") || !HAS("avx512vl")) return HAS_AVX2;
    const int cache = !__builtin_cpu_is("intel") ? 0 : HAS("avx512vbmi") ? HAS_MESH : HAS_MESH | HAS_SLOW_STREAMS;
    return HAS_AVX2 | HAS_AVX512 | (HAS("avx512vnni") ? HAS_VNNI : 0) | cache;
#else
    return 0;
#endif
}
