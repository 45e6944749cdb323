/* The micro-kernel under every convolution, inner product and recurrent gate: rows of A times one panel of B. */
#pragma once
#include "simd/simd.h"

#define multiply PER_ISA(multiply)
#define multiply_short PER_ISA(multiply_short)
#define multiply_streams PER_ISA(multiply_streams)
#define multiply_lengthwise PER_ISA(multiply_lengthwise)

enum { BLOCK_VECTORS = VL == 16 ? 4 : 2, PANEL = BLOCK_VECTORS * VL };
enum { CHUNK_WORDS = 6144 / PANEL }; /* of a panel, which stay in the first-level cache while the rows pass */
enum { MOST_NIBBLE_WORDS = 63 };     /* in one product, whose counts are bytes until it ends */

typedef int32_t unaligned_word __attribute__((aligned(1))); /* as narrow elements may be, where they lie */

INLINE bool sums_floats(int dot) { return dot == FLOATS || dot == BF16_PAIRS; }

/* Of `out` and `residual`. */
INLINE int out_type(int dot) { return dot == BF16_PAIRS ? BF16 : F32; }

/* Where one row starts, in words: in A, in `partial`, and in `out` and `residual`. */
struct row_place {
    int64_t a, partial, out;
};

/* For each row, out = clamp(sum over the segments + bias + partial + scale * residual). Null terms are left out, and
 * with no `out`, the sum goes to `partial`, which it adds to if `continues`. */
struct product {
    int dot, lanes;
    const int32_t *a, *b;
    const struct row_place *rows;
    const struct segment *segments;
    int64_t row_count, segment_count, step;
    int64_t width;  /* of B's panel, if that is not PANEL; it holds the lanes in whole vectors */
    int64_t beside; /* how far on in B the next panel is, if the lanes go on into it: by one vector, or as streams */
    int type, zero_point; /* of streams, whose B is as it lies in memory */
    int64_t lengthwise;   /* for that kernel, whose B is (outputs, words): the step between outputs */
    bool dense;           /* each segment of B follows the one before, wherever it says that it is */
    bool continues;
    bool stream;   /* `out` may be written past the cache: it is f32 in whole, aligned vectors */
    bool is_uncut; /* it has the same rows whatever the number of threads */
    const int32_t *bias;
    int32_t *partial, *out;
    const float *residual;
    float scale, low, high;
    const void *next;   /* the B that the next product reads, fetched meanwhile */
    int64_t next_bytes; /* that each of its words takes in memory */
};

void multiply(const struct product *product);
void multiply_streams(const struct product *product); /* up to BLOCK_ROWS rows and STREAMS panels, with a step of 1 */
void multiply_lengthwise(const struct product *product);
