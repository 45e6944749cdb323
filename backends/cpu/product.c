#include "product.h"

#include "simd/functions.h"

enum { UNROLL = 4, MOST_VECTORS = 4 };

INLINE vi add_words(int dot, vi a, vi b) { return dot <= DEPTHWISE ? (vi)((vf)a + (vf)b) : (vi)((vu)a + (vu)b); }

INLINE vi add_product(int dot, vi sum, vi a, vi b) {
#ifdef ISA_avx512
    if (dot == QUADS) return add_dot_quads(sum, a, b);
#endif
    if (dot <= DEPTHWISE) return (vi)add_times((vf)sum, (vf)a, (vf)b);
    return add_in_place(sum, dot == PAIRS ? dot_pairs(a, b) : count_nibbles(a ^ b));
}

INLINE void add_word(int dot, int rows, int vectors, vi sums[][MOST_VECTORS], const int32_t *const a[], int64_t at,
                     const int32_t *b, int64_t beside) {
    vi weights[MOST_VECTORS];
    UNROLLED (int v = 0; v < vectors; v++) weights[v] = vi_load(v < BLOCK_VECTORS ? b + v * VL : b + beside);
    UNROLLED (int r = 0; r < rows; r++) {
        const vi word = dot == FLOATS ? (vi)vf_splat(((const float *)a[r])[at]) : vi_splat(a[r][at]);
        UNROLLED (int v = 0; v < vectors; v++)
            sums[r][v] =
                add_product(dot, sums[r][v], dot == DEPTHWISE ? vi_load(a[r] + at + v * VL) : word, weights[v]);
    }
}

#define EACH_SUM(r, v) \
    UNROLLED (int r = 0; r < rows; r++) \
        UNROLLED (int v = 0; v < vectors; v++)

INLINE void finish(int dot, int rows, int vectors, int last_bytes, vi sums[][MOST_VECTORS], const struct product *p,
                   const struct row_place *places) {
#define BYTES(v) (v == vectors - 1 ? last_bytes : 4 * VL)
    if (dot == NIBBLES) {
        EACH_SUM (r, v)
            sums[r][v] = dot_pairs((sums[r][v] & 0xff00ff) + (sums[r][v] >> 8 & 0xff00ff), vi_splat(0x10001));
    }
    if (p->continues) {
        EACH_SUM (r, v)
            sums[r][v] = add_words(dot, sums[r][v], load_bytes(p->partial + places[r].partial + v * VL, BYTES(v)));
    }
    const bool final = dot <= DEPTHWISE && p->out;
    if (final && p->residual) {
        EACH_SUM (r, v)
            sums[r][v] =
                (vi)((vf)sums[r][v] + p->scale * (vf)load_bytes(p->residual + places[r].out + v * VL, BYTES(v)));
    }
    if (final && (p->low > -INFINITY || p->high < INFINITY)) {
        EACH_SUM (r, v) sums[r][v] = (vi)vf_clamp((vf)sums[r][v], vf_splat(p->low), vf_splat(p->high));
    }
    int32_t *const base = final ? p->out : p->partial;
    UNROLLED (int r = 0; r < rows; r++) {
        int32_t *to = base + (final ? places[r].out : places[r].partial);
        UNROLLED (int v = 0; v < vectors; v++) store_bytes(to + v * VL, sums[r][v], BYTES(v));
    }
}

/* Rare enough to be one loop for every shape of block. */
static __attribute__((noinline)) void finish_ragged(int rows, int vectors, vi sums[][MOST_VECTORS],
                                                    const struct product *p, const struct row_place *places) {
    for (int v = 0; v < vectors; v++) {
        const struct product one = {.continues = p->continues,

                                    .partial = p->partial + v * VL,
                                    .out = p->out ? p->out + v * VL : NULL,
                                    .residual = p->residual ? p->residual + v * VL : NULL,
                                    .scale = p->scale,
                                    .low = p->low,
                                    .high = p->high};
        const int dot = p->dot, bytes = 4 * (int)min(VL, p->lanes - v * VL);
        for (int r = 0; r < rows; r++) finish(dot, 1, 1, bytes, &(vi[MOST_VECTORS]){sums[r][v]}, &one, places + r);
    }
}

INLINE void multiply_block(int dot, int rows, int vectors, const struct product *p, const struct row_place *places,
                           const struct product *usual, const struct row_place *soon, uintptr_t next,
                           int64_t next_step) {
    const int banks = rows * vectors <= 4 && rows <= BLOCK_ROWS / 2 ? 2 : 1; /* a few sums would wait on themselves */
    const bool is_usual = dot != DEPTHWISE && (dot == FLOATS || vectors == BLOCK_VECTORS); /* so worth unrolling */
    vi sums[BLOCK_ROWS][MOST_VECTORS] = {0};
    if (p->bias) {
        const int rest = p->lanes - (vectors - 1) * VL;
        const int32_t *last = p->bias + (vectors - 1) * VL;
        const vi ragged = rest == VL ? vi_load(last) : load_bytes(last, 4 * rest);
        EACH_SUM (r, v) sums[r][v] = v < vectors - 1 ? vi_load(p->bias + v * VL) : ragged;
    }
    const int32_t *a[BLOCK_ROWS], *b = p->b;
    UNROLLED (int r = 0; r < rows; r++) a[r] = (const int32_t *)opaque(p->a + places[r].a);
    const bool final = dot <= DEPTHWISE && p->out;
    UNROLLED (int r = 0; r < rows; r++) { /* rows of the result are far apart, and often not in the cache yet */
        const int32_t *to = final ? p->out + soon[r].out : p->partial + soon[r].partial;
        UNROLLED (int line = 0; line < vectors * VL; line += 16) __builtin_prefetch(to + line, 1);
        if (final && p->residual) __builtin_prefetch(p->residual + places[r].out);
    }
    const int64_t step = p->step, beside = p->beside;
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++) {
        if (!p->dense) b = p->b + segment->panel * PANEL;
        const int32_t *end = b + segment->length * PANEL;
        int64_t at = segment->patch;
        for (; is_usual && end - b >= UNROLL * PANEL; b += UNROLL * PANEL, next += next_step) {
            __builtin_prefetch((const void *)next, 0, 2);
            UNROLLED (int u = 0; u < UNROLL; u++) {
                add_word(dot, rows, vectors, sums + u % banks * rows, a, at, b + u * PANEL, beside);
                at = (int64_t)opaque((const void *)(at + step));
            }
        }
        _Pragma("GCC unroll 1") for (; b < end; b += PANEL, at += step)
            add_word(dot, rows, vectors, sums, a, at, b, beside);
    }
    if (banks == 2) {
        EACH_SUM (r, v) sums[r][v] = add_words(dot, sums[r][v], sums[r + rows][v]);
    }
    places = (const struct row_place *)opaque(places); /* or their offsets would be kept on the stack meanwhile */
    if (usual) { /* reading the bounds only now leaves the registers to the sums */
        usual = (const struct product *)opaque(usual);
        finish(dot, rows, vectors, 4 * VL, sums,
               &(struct product){.partial = usual->partial, .out = usual->out, .low = usual->low, .high = usual->high},
               places);
    } else if (p->lanes == vectors * VL) {
        finish(dot, rows, vectors, 4 * VL, sums, p, places);
    } else {
        vi spilled[BLOCK_ROWS][MOST_VECTORS];
        EACH_SUM (r, v) spilled[r][v] = sums[r][v];
        finish_ragged(rows, vectors, spilled, p, places);
    }
}

/* A short product spends as long on its options as on its sums, so the usual case has a loop without them. */
INLINE void multiply_usual(int dot, int vectors, bool one_segment, const struct product *p, int64_t blocks,
                           int64_t next_step, int64_t block_step) {
    const struct segment first = p->segments[0];
    const struct product plain = {.lanes = vectors * VL,
                                  .a = p->a,
                                  .b = p->b + (one_segment && !p->dense ? first.panel * PANEL : 0),
                                  .segments = one_segment ? &first : p->segments,
                                  .segment_count = one_segment ? 1 : p->segment_count,
                                  .step = 1,
                                  .dense = one_segment || p->dense,
                                  .bias = p->bias,
                                  .partial = p->partial,
                                  .out = p->out};
    const struct row_place *places = p->rows, *last = p->rows + p->row_count - BLOCK_ROWS;
    for (uintptr_t next = (uintptr_t)(p->next ? p->next : p->b); blocks--; places += BLOCK_ROWS, next += block_step)
        multiply_block(dot, BLOCK_ROWS, vectors, &plain, places, p,
                       places + BLOCK_ROWS < last ? places + BLOCK_ROWS : last, next, next_step);
}

INLINE void multiply_rows(int dot, int vectors, const struct product *p) {
    /* Blocks are as even as they can be: 49 rows are 6s and 5s. */
    const int64_t blocks = ceil_div(p->row_count, BLOCK_ROWS), short_by = blocks * BLOCK_ROWS - p->row_count;
    const int64_t fewer = short_by <= blocks ? BLOCK_ROWS - 1 : p->row_count / blocks,
                  larger = p->row_count - fewer * blocks;
    const int64_t next_step = p->next ? min(64, ceil_div(UNROLL * PANEL * p->next_bytes, blocks)) : 0;
    int64_t words = 0, block = 0;
    for (int64_t i = 0; i < p->segment_count; i++) words += p->segments[i].length;
    const int64_t block_step = words / UNROLL * next_step;
    if ((dot == FLOATS || dot == PAIRS) && words && p->lanes == vectors * VL && p->step == 1 && !p->continues &&
        !p->residual && fewer == BLOCK_ROWS - 1) {
        if (p->segment_count == 1) multiply_usual(dot, vectors, true, p, block = larger, next_step, block_step);
        else if (vectors > 1) multiply_usual(dot, vectors, false, p, block = larger, next_step, block_step);
    }
    for (const struct row_place *places = p->rows + block * BLOCK_ROWS; block < blocks; block++) {
        const int64_t rows = fewer + (block < larger);
        const uintptr_t next = (uintptr_t)(p->next ? p->next : p->b) + block * block_step;
        const struct row_place *soon = p->rows + min(places + rows - p->rows, p->row_count - rows);
#define BLOCK_OF(count) \
    case count: multiply_block(dot, count, vectors, p, places, NULL, soon, next, next_step); break;
        switch (rows) {
            BLOCK_OF(1)
            BLOCK_OF(2)
            BLOCK_OF(3)
            BLOCK_OF(4)
            BLOCK_OF(5)
            BLOCK_OF(6)
        }
        places += rows;
    }
}

/* A panel and one more vector. On its own, that vector would load a word of A for every product. */
static __attribute__((noinline)) void multiply_three(const struct product *p) {
    for (int64_t i = 0, rows; i < p->row_count; i += rows) {
        const struct row_place *places = p->rows + i;
        const uintptr_t next = (uintptr_t)(p->a + places->a + 8 * p->segments->length);
        if ((rows = p->row_count - i < 4 ? 1 : 4) == 4) multiply_block(FLOATS, 4, 3, p, places, NULL, places, next, 64);
        else multiply_block(FLOATS, 1, 3, p, places, NULL, places, next, 0);
    }
}

#define PRODUCT(name, dot) \
    static __attribute__((noinline)) void name(const struct product *p) { \
        const int64_t vectors = ceil_div(p->lanes, VL); \
        if (vectors == BLOCK_VECTORS) multiply_rows(dot, BLOCK_VECTORS, p); \
        else if (vectors == 1 || BLOCK_VECTORS == 2) multiply_rows(dot, 1, p); \
        else if (vectors == 2) multiply_rows(dot, 2, p); \
        else multiply_rows(dot, BLOCK_VECTORS - 1, p); \
    }
PRODUCT(multiply_floats, FLOATS)
PRODUCT(multiply_depthwise, DEPTHWISE)
PRODUCT(multiply_pairs, PAIRS)
PRODUCT(multiply_nibbles, NIBBLES)
#ifdef ISA_avx512
PRODUCT(multiply_quads, QUADS)
#endif

void multiply(const struct product *product) {
    if (!product->row_count) return;
    switch (product->dot) {
    case FLOATS: BLOCK_VECTORS == 2 && product->beside ? multiply_three(product) : multiply_floats(product); break;
    case DEPTHWISE: multiply_depthwise(product); break;
    case PAIRS: multiply_pairs(product); break;
    case NIBBLES: multiply_nibbles(product); break;
#ifdef ISA_avx512
    case QUADS: multiply_quads(product); break;
#endif
    }
}
