/* Vectors of VL lanes. C's arithmetic operators work on them, and a cast between them keeps the bits. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32") for

/* With an assembler that lacks the instruction, features.c tells no plan to come here. */
#ifdef ASSEMBLES_NEWER_PRODUCTS
#define NEWER(instruction) instruction
#else
#define NEWER(instruction) "ud2"
#endif

typedef float vf __attribute__((vector_size(4 * VL)));
typedef int32_t vi __attribute__((vector_size(4 * VL)));
typedef uint32_t vu __attribute__((vector_size(4 * VL)));
typedef uint16_t vw __attribute__((vector_size(4 * VL)));
typedef int16_t signed_vw __attribute__((vector_size(4 * VL)));

/* Half as many lanes. GCC would move a vector of two registers by way of the stack, which stalls. */
typedef double vd __attribute__((vector_size(4 * VL)));
typedef float half_vf __attribute__((vector_size(2 * VL)));
typedef int32_t half_vi __attribute__((vector_size(2 * VL)));
union halves {
    vi whole;
    half_vf floats[2];
    half_vi integers[2];
};

INLINE vd widen_half(vi v, int half, bool floats) {
    const union halves parts = {v};
    return floats ? __builtin_convertvector(parts.floats[half], vd) : __builtin_convertvector(parts.integers[half], vd);
}

/* memcpy for fewer than 32 bytes, without the call. */
INLINE void copy_short(void *destination, const void *source, int count) {
    char *to = destination;
    const char *from = source;
    UNROLLED (int piece = 2 * VL < 16 ? 2 * VL : 16; piece; piece /= 2) {
        if (count & piece) memcpy(to, from, piece), to += piece, from += piece;
    }
}
