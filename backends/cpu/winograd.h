/* What Winograd's transforms of the source and the target share with the products between them. */
#pragma once
#include "convolution.h"

#define multiply_compact PER_ISA(multiply_compact)

#define P 0.625f
#define Q 1.5f

enum { COMPACT_TILES = 4, COMPACT_WORDS = 64 }; /* that winograd_compact.c takes at a time */

/* They are (points, tiles, groups, pieces, words) and (points, tiles, channels). The odd line between points keeps them
 * in different cache sets. For compact weights the first is (chunks, points, tiles, COMPACT_WORDS). */
struct transformed {
    int32_t *sources, *products;
    struct row_place *rows;
    int64_t source_pitch, source_point, source_chunk, product_pitch, product_point;
};

void multiply_compact(const struct task *task, const struct transformed *t); /* only with AVX-512 */
