#include "product.h"

#include "simd/functions.h"

enum { UNROLL = 4, MOST_VECTORS = 4, MOST_LISTED = 768 };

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
#ifdef ISA_avx512
        if (dot == FLOATS && vectors == 1) { /* one instruction, where a word of A serves one product */
            __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums[r][0]) : "v"(weights[0]), "m"(a[r][at]));
            continue;
        }
#endif
        const vi word = dot == FLOATS ? (vi)vf_splat(((const float *)a[r])[at]) : vi_splat(a[r][at]);
        UNROLLED (int v = 0; v < vectors; v++)
            sums[r][v] =
                add_product(dot, sums[r][v], dot == DEPTHWISE ? vi_load(a[r] + at + v * VL) : word, weights[v]);
    }
}

/* Where a word of A serves one product, an index in its address would double the work, so the rows' pointers move. */
INLINE void add_segment(int rows, vi sums[][MOST_VECTORS], vi others[][MOST_VECTORS], const int32_t *a[],
                        const int32_t *b, int64_t left, uintptr_t *next, int64_t next_step) {
    for (; left > 0; left -= 3 * UNROLL, b += 3 * UNROLL * VL) {
        UNROLLED (int u = 0; u < 3 * UNROLL; u++) {
            if (u % UNROLL == UNROLL - 1) __builtin_prefetch((const void *)*next, 0, 2), *next += next_step;
            add_word(FLOATS, rows, 1, u % 2 ? others : sums, a, u, b + u * VL, 0);
            if (left == u + 1) return;
        }
        UNROLLED (int r = 0; r < rows; r++) a[r] = (const int32_t *)opaque(a[r] + 3 * UNROLL);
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

INLINE int64_t panel_width(int vectors, const struct product *p) {
    return vectors < BLOCK_VECTORS && p->width ? p->width : PANEL;
}

/* AVX-512 masks the last vector for nothing. */
INLINE bool finishes_inline(int vectors, const struct product *p) { return VL == 16 || p->lanes == vectors * VL; }

/* Rows of the result are far apart, and often not in the cache yet. */
INLINE void fetch_result(bool final, int vectors, const struct product *p, const struct row_place *place) {
    const int32_t *to = final ? p->out + place->out : p->partial + place->partial;
    UNROLLED (int line = 0; line < vectors * VL; line += 16) __builtin_prefetch(to + line, 1);
}

/* If the words of A are `listed`, the segments count through that list. */
INLINE void multiply_block(int dot, int rows, int vectors, bool moves, const struct product *p, const int64_t *listed,
                           const struct row_place *places, const struct product *usual, const struct row_place *soon,
                           uintptr_t next, int64_t next_step) {
    const bool unrolls = dot != DEPTHWISE && (dot == FLOATS || dot == QUADS || vectors == BLOCK_VECTORS);
    const int banks = unrolls && rows * vectors <= 6 ? 2 : 1; /* a few sums would wait on themselves */
    const int last_bytes = VL == 16 ? 4 * (p->lanes - (vectors - 1) * VL) : 4 * VL;
    vi sums[BLOCK_ROWS][MOST_VECTORS] = {0}, others[BLOCK_ROWS][MOST_VECTORS] = {0};
    if (p->bias) {
        const int rest = p->lanes - (vectors - 1) * VL;
        const int32_t *last = p->bias + (vectors - 1) * VL;
        const vi ragged = rest == VL ? vi_load(last) : load_bytes(last, 4 * rest);
        EACH_SUM (r, v) sums[r][v] = v < vectors - 1 ? vi_load(p->bias + v * VL) : ragged;
    }
    const int32_t *a[BLOCK_ROWS], *b = p->b;
    UNROLLED (int r = 0; r < rows; r++)
        if (!moves) a[r] = (const int32_t *)opaque(p->a + places[r].a);
    const bool final = dot <= DEPTHWISE && p->out;
    const bool paces = unrolls && vectors * VL > 2 * 16; /* asking for so many lines at once would stall the sums */
    const struct row_place *const fetched = soon + rows;
    UNROLLED (int r = 0; r < rows; r++) {
        if (!paces) fetch_result(final, vectors, p, soon + r);
        if (final && p->residual) __builtin_prefetch(p->residual + places[r].out);
    }
    const int64_t step = p->step, beside = p->beside, width = panel_width(vectors, p);
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++) {
        if (!p->dense) b = p->b + segment->panel * width;
        int64_t at = segment->patch, left = segment->length;
        if (moves) {
            UNROLLED (int r = 0; r < rows; r++) a[r] = (const int32_t *)opaque(p->a + at + places[r].a);
            add_segment(rows, sums, others, a, b, left, &next, next_step), b += left * VL;
            continue;
        }
        for (; unrolls && left >= UNROLL; left -= UNROLL, next += next_step) {
            __builtin_prefetch((const void *)next, 0, 2);
            if (paces && soon < fetched) fetch_result(final, vectors, p, soon++);
            UNROLLED (int u = 0; u < UNROLL; u++) {
                add_word(dot, rows, vectors, u % banks ? others : sums, a, listed ? listed[at] : at, b, beside);
                at += step, b += width;
                if (!__builtin_constant_p(step) || u == UNROLL - 1) at = (int64_t)opaque((const void *)at);
                if (!__builtin_constant_p(width)) b = (const int32_t *)opaque(b);
            }
        }
        _Pragma("GCC unroll 1") for (; left > 0; left--, b += width, at = (int64_t)opaque((const void *)(at + step)))
            add_word(dot, rows, vectors, sums, a, listed ? listed[at] : at, b, beside);
    }
    while (paces && soon < fetched) fetch_result(final, vectors, p, soon++);
    if (banks == 2) {
        EACH_SUM (r, v) sums[r][v] = add_words(dot, sums[r][v], others[r][v]);
    }
    places = (const struct row_place *)opaque(places); /* or their offsets would be kept on the stack meanwhile */
    if (usual) { /* reading the bounds only now leaves the registers to the sums */
        usual = (const struct product *)opaque(usual);
        const struct product bounds = {
            .partial = usual->partial, .out = usual->out, .low = usual->low, .high = usual->high};
        finish(dot, rows, vectors, last_bytes, sums, listed || vectors == 1 ? usual : &bounds, places);
    } else if (finishes_inline(vectors, p)) {
        finish(dot, rows, vectors, last_bytes, sums, p, places);
    } else {
        vi spilled[BLOCK_ROWS][MOST_VECTORS];
        EACH_SUM (r, v) spilled[r][v] = sums[r][v];
        finish_ragged(rows, vectors, spilled, p, places);
    }
}

enum walk { ONE_SEGMENT, LISTED, MOVING };

/* A short product spends as long on its options and segments as on its sums, so the usual case has a loop without. */
INLINE void multiply_usual(int dot, int vectors, int walk, int64_t width, const struct product *p, int64_t words,
                           int64_t blocks, int64_t next_step) {
    const bool lists = walk == LISTED;
    int64_t listed[MOST_LISTED], *end = listed;
    for (const struct segment *segment = p->segments; lists && end < listed + words; segment++)
        for (int64_t i = 0; i < segment->length; i++) *end++ = segment->patch + i * p->step;
    const struct product plain = {
        .lanes = VL == 16 && vectors < BLOCK_VECTORS ? p->lanes : vectors * VL,
        .a = p->a,
        .b = p->b + (p->dense ? 0 : p->segments->panel * width),
        .segments = walk == MOVING ? p->segments : &(struct segment){lists ? 0 : p->segments->patch, 0, words},
        .segment_count = walk == MOVING ? p->segment_count : 1,
        .step = 1,
        .width = width,
        .dense = true,
        .bias = p->bias,
        .partial = p->partial,
        .out = p->out};
    const int64_t block_step = words / UNROLL * next_step;
    const struct row_place *places = p->rows, *last = p->rows + p->row_count - BLOCK_ROWS;
    for (uintptr_t next = (uintptr_t)(p->next ? p->next : p->b); blocks--; places += BLOCK_ROWS, next += block_step)
        multiply_block(dot, BLOCK_ROWS, vectors, walk == MOVING, &plain, lists ? listed : NULL, places, p,
                       places + BLOCK_ROWS < last ? places + BLOCK_ROWS : last, next, next_step);
}

INLINE void multiply_rows(int dot, int vectors, const struct product *p) {
    /* Blocks are as even as they can be: 49 rows are 6s and 5s. */
    const int64_t blocks = ceil_div(p->row_count, BLOCK_ROWS), short_by = blocks * BLOCK_ROWS - p->row_count;
    const int64_t fewer = short_by <= blocks ? BLOCK_ROWS - 1 : p->row_count / blocks,
                  larger = p->row_count - fewer * blocks;
    const int64_t width = panel_width(vectors, p);
    const int64_t next_step = p->next ? min(64, ceil_div(UNROLL * width * p->next_bytes, blocks)) : 0;
    int64_t words = 0, block = 0;
    bool adjoin = true; /* in B */
    for (int64_t i = 0; i < p->segment_count; words += p->segments[i++].length)
        adjoin &= p->dense || p->segments[i].panel == p->segments[0].panel + words;
    const int64_t block_step = words / UNROLL * next_step;
    const bool fits = vectors < BLOCK_VECTORS ? finishes_inline(vectors, p) : p->lanes == PANEL;
    if ((dot == FLOATS || dot == PAIRS || dot == QUADS) && words && fits && adjoin && fewer == BLOCK_ROWS - 1) {
#define USUAL(walk, width) multiply_usual(dot, vectors, walk, width, p, words, block = larger, next_step)
        const bool is_narrow = dot == FLOATS && vectors == 1 && width == VL;
        if (VL == 16 && is_narrow && p->step == 1 && words >= 2 * UNROLL * p->segment_count) {
            USUAL(MOVING, VL);
        } else if (p->segment_count == 1 && p->step == 1) {
            if (VL < 16 && is_narrow) USUAL(ONE_SEGMENT, VL);
            else if (vectors == 1 || (!p->continues && !p->residual)) USUAL(ONE_SEGMENT, width);
        } else if (words <= MOST_LISTED && larger > 3) {
            is_narrow ? USUAL(LISTED, VL) : USUAL(LISTED, width);
        }
    }
    for (const struct row_place *places = p->rows + block * BLOCK_ROWS; block < blocks; block++) {
        const int64_t rows = fewer + (block < larger);
        const uintptr_t next = (uintptr_t)(p->next ? p->next : p->b) + block * block_step;
        const struct row_place *soon = p->rows + min(places + rows - p->rows, p->row_count - rows);
#define BLOCK_OF(count) \
    case count: multiply_block(dot, count, vectors, false, p, NULL, places, NULL, soon, next, next_step); break;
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
        if ((rows = p->row_count - i < 4 ? 1 : 4) == 4)
            multiply_block(FLOATS, 4, 3, false, p, NULL, places, NULL, places, next, 64);
        else multiply_block(FLOATS, 1, 3, false, p, NULL, places, NULL, places, next, 0);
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
