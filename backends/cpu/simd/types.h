/* Vectors of VL lanes. C's arithmetic operators work on them, and a cast between them keeps the bits. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32") for

typedef float vf __attribute__((vector_size(4 * VL)));
typedef int32_t vi __attribute__((vector_size(4 * VL)));
typedef uint32_t vu __attribute__((vector_size(4 * VL)));
typedef double vd __attribute__((vector_size(8 * VL))); /* two registers */

/* memcpy for fewer than 32 bytes, without the call. */
INLINE void copy_short(void *destination, const void *source, int count) {
    char *to = destination;
    const char *from = source;
    UNROLLED (int piece = 2 * VL < 16 ? 2 * VL : 16; piece; piece /= 2) {
        if (count & piece) memcpy(to, from, piece), to += piece, from += piece;
    }
}
