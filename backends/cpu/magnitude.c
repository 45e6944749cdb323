#include "adapter.h"

__attribute__((visibility("default"))) int64_t adapter_largest_magnitude(uintptr_t s32, int64_t count) {
    int32_t low = 0, high = 0;
    for (const int32_t *x = (const int32_t *)s32; count > 0; count--, x++)
        low = *x < low ? *x : low, high = *x > high ? *x : high;
    return -(int64_t)low > high ? -(int64_t)low : high;
}
