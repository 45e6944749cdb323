#include "product_block.h"

INLINE void add_word(int dot, int rows, int vectors, vi sums[][MOST_VECTORS], const int32_t *const a[], int64_t at,
                     const int32_t *b, int64_t beside) {
/* Twelve sums leave AVX2 four registers. Free to choose them, the compiler would keep moving the sums out of their way.
 * A named register does not survive a call, so this is for builds that inline the loads and add no checks. */
#if defined(ISA_avx2) && !defined(always_inline) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    if (dot != NIBBLES && vectors > 1) {
        register vi first __asm__("ymm15") = vi_load(b), second __asm__("ymm14") = vi_load(b + VL);
        register vi third __asm__("ymm13") = vectors == 3 ? vi_load(b + beside) : first;
        UNROLLED (int r = 0; r < rows; r++) {
            register vi word __asm__("ymm12") = vi_splat(*(const unaligned_word *)(a[r] + at));
#define ADD(v, weights, code, ...) __asm__(code : "+x"(sums[r][v]) : "x"(word), "x"(weights) : __VA_ARGS__)
#define ADD_FLOATS(v, weights) ADD(v, weights, "vfmadd231ps %2, %1, %0", )
#define ADD_PAIRS(v, weights) ADD(v, weights, "vpmaddwd %2, %1, %%ymm13; vpaddd %%ymm13, %0, %0", "xmm13")
            if (dot == PAIRS) {
                ADD_PAIRS(0, first);
                ADD_PAIRS(1, second);
                continue;
            }
            if (dot == QUADS) {
                ADD(0, first, NEWER("%{vex%} vpdpbusd %2, %1, %0"), );
                ADD(1, second, NEWER("%{vex%} vpdpbusd %2, %1, %0"), );
                continue;
            }
            ADD_FLOATS(0, first);
            ADD_FLOATS(1, second);
            if (vectors == 3) ADD_FLOATS(2, third);
        }
        return;
    }
#endif
    vi weights[MOST_VECTORS];
    UNROLLED (int v = 0; v < vectors; v++) weights[v] = vi_load(v < BLOCK_VECTORS ? b + v * VL : b + beside);
    UNROLLED (int r = 0; r < rows; r++) {
#ifdef ISA_avx512
        if (dot == FLOATS && vectors == 1) { /* one instruction, where a word of A serves one product */
            __asm__("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums[r][0]) : "v"(weights[0]), "m"(a[r][at]));
            continue;
        }
#endif
        const vi word = splat_word(dot, a[r] + at);
        UNROLLED (int v = 0; v < vectors; v++) sums[r][v] = add_product(dot, sums[r][v], word, weights[v]);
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

/* AVX-512 masks the last vector for nothing. */
INLINE bool finishes_inline(int vectors, const struct product *p) { return VL == 16 || p->lanes == vectors * VL; }

INLINE bool unrolls(int dot, int vectors) { return sums_floats(dot) || dot == QUADS || vectors == BLOCK_VECTORS; }

/* A few sums would wait on themselves, so every other word goes to a second bank. That changes how floats are rounded,
 * so there it may not depend on the block's rows, which vary with the number of threads. */
INLINE bool are_few(int dot, int rows, int vectors) { return unrolls(dot, vectors) && rows * vectors <= 6; }
INLINE bool has_two_banks(int dot, int rows, int vectors, bool as_twins) {
    return as_twins || are_few(dot, sums_floats(dot) ? BLOCK_ROWS : rows, vectors);
}

/* After a segment of odd length. */
INLINE void swap_banks(int rows, int vectors, vi sums[][MOST_VECTORS], vi others[][MOST_VECTORS]) {
    EACH_SUM (r, v) {
        const vi sum = sums[r][v];
        sums[r][v] = others[r][v], others[r][v] = sum;
    }
}

/* Asking for so many lines of the result at once would stall the sums. */
INLINE bool paces(int dot, int vectors) { return unrolls(dot, vectors) && vectors * VL > 2 * 16; }

INLINE void multiply_block(int dot, int rows, int vectors, bool two_banks, const struct product *p,
                           const struct row_place *places, const struct row_place *soon, uintptr_t next,
                           int64_t next_step) {
    const bool final = sums_floats(dot) && p->out;
    vi sums[BLOCK_ROWS][MOST_VECTORS], others[BLOCK_ROWS][MOST_VECTORS] = {0}, bias[MOST_VECTORS];
    load_bias(vectors, bias, p);
    EACH_SUM (r, v) sums[r][v] = bias[v];
    const int32_t *a[BLOCK_ROWS], *b = p->b;
    const struct row_place *const fetched = soon + rows;
#define FETCH_NEXT_ROW fetch_row(dot, vectors, final ? p->out + soon->out : p->partial + soon->partial), soon++
    UNROLLED (int r = 0; r < rows; r++) {
        a[r] = (const int32_t *)opaque(p->a + places[r].a);
        if (!paces(dot, vectors)) FETCH_NEXT_ROW;
        if (final && p->residual) __builtin_prefetch(p->residual + places[r].out);
    }
    const int64_t step = p->step, beside = p->beside, width = panel_width(vectors, p);
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++) {
        if (!p->dense) b = p->b + segment->panel * width;
        int64_t at = segment->patch, left = segment->length;
        for (; unrolls(dot, vectors) && left >= UNROLL; left -= UNROLL, next += next_step) {
            fetch_weights(vectors, next, next_step);
            if (paces(dot, vectors) && soon < fetched) FETCH_NEXT_ROW;
            UNROLLED (int u = 0; u < UNROLL; u++) {
                add_word(dot, rows, vectors, two_banks && u % 2 ? others : sums, a, at, b, beside);
                at = (int64_t)opaque((const void *)(at + step)), b += width;
                if (!__builtin_constant_p(width)) b = (const int32_t *)opaque(b);
            }
        }
        UNROLLED (int u = 0; u < (UNROLL - 1) * two_banks; u++) {
            if (u == left) break;
            add_word(dot, rows, vectors, u % 2 ? others : sums, a, at, b, beside), at += step, b += width;
        }
        if (two_banks && left % 2) swap_banks(rows, vectors, sums, others);
        _Pragma("GCC unroll 1") for (; !two_banks && left > 0;
                                     left--, b += width, at = (int64_t)opaque((const void *)(at + step)))
            add_word(dot, rows, vectors, sums, a, at, b, beside);
    }
    while (paces(dot, vectors) && soon < fetched) FETCH_NEXT_ROW;
    if (two_banks) {
        EACH_SUM (r, v) sums[r][v] = add_words(dot, sums[r][v], others[r][v]);
    }
    places = (const struct row_place *)opaque(places); /* or their offsets would be kept on the stack meanwhile */
    if (finishes_inline(vectors, p)) {
        finish(dot, rows, vectors, last_bytes(vectors, p), sums, p, places);
    } else {
        vi spilled[BLOCK_ROWS][MOST_VECTORS];
        EACH_SUM (r, v) spilled[r][v] = sums[r][v];
        finish_ragged(rows, vectors, spilled, p, places);
    }
}

enum walk { ONE_SEGMENT, LISTED, MOVING };

/* Returns where the prefetching of the next weights has got to. */
INLINE uintptr_t multiply_usual_block(int dot, int vectors, bool ragged, bool two_banks, int walk, int64_t width,
                                      const struct usual *usual, const struct row_place *places, uintptr_t next) {
    const int rows = block_rows(vectors);
    const struct product *p = &usual->p;
    vi sums[BLOCK_ROWS][MOST_VECTORS], others[BLOCK_ROWS][MOST_VECTORS] = {0};
    EACH_SUM (r, v) sums[r][v] = usual->bias[v];
    const struct row_place *soon = places + rows < usual->last ? places + rows : usual->last, *fetched = soon + rows;
    const int32_t *a[BLOCK_ROWS], *b = p->b;
    UNROLLED (int r = 0; r < rows; r++) {
        if (walk != MOVING) a[r] = (const int32_t *)opaque(p->a + places[r].a);
        if (!paces(dot, vectors)) fetch_usual(dot, vectors, usual, soon + r);
    }
    for (int64_t i = 0; walk == MOVING && i < p->segment_count; b += p->segments[i++].length * VL) {
        UNROLLED (int r = 0; r < rows; r++) a[r] = (const int32_t *)opaque(p->a + p->segments[i].patch + places[r].a);
        add_segment(rows, sums, others, a, b, p->segments[i].length, &next, usual->next_step);
        if (p->segments[i].length % 2) swap_banks(rows, 1, sums, others);
    }
    const int64_t beside = p->beside;
    int64_t at = 0;
    for (; walk != MOVING && unrolls(dot, vectors) && at < usual->unrolled_words; next += usual->next_step) {
        fetch_weights(vectors, next, usual->next_step);
        if (paces(dot, vectors) && soon < fetched) fetch_usual(dot, vectors, usual, soon++);
        UNROLLED (int u = 0; u < UNROLL; u++, b += width) {
            if (!__builtin_constant_p(width)) b = (const int32_t *)opaque(b);
            add_word(dot, rows, vectors, two_banks && u % 2 ? others : sums, a,
                     walk == LISTED ? usual->listed[at + u] : at + u, b, beside);
        }
        at = (int64_t)opaque((const void *)(at + UNROLL));
    }
    UNROLLED (int u = 0; u < (UNROLL - 1) * (walk != MOVING && two_banks); u++) {
        if (at + u == usual->words) break;
        add_word(dot, rows, vectors, u % 2 ? others : sums, a, walk == LISTED ? usual->listed[at + u] : at + u,
                 b + u * width, beside);
    }
    for (; walk != MOVING && !two_banks && at < usual->words; b += width) {
        add_word(dot, rows, vectors, sums, a, walk == LISTED ? usual->listed[at] : at, b, beside);
        at = (int64_t)opaque((const void *)(at + 1));
    }
    while (paces(dot, vectors) && soon < fetched) fetch_usual(dot, vectors, usual, soon++);
    if (two_banks) {
        EACH_SUM (r, v) sums[r][v] = add_words(dot, sums[r][v], others[r][v]);
    }
    store_usual(dot, vectors, ragged, sums, usual, places);
    return next;
}

/* A short product spends as long on its options and segments as on its sums, so the usual case has a loop without. */
INLINE void multiply_usual(int dot, int vectors, bool ragged, bool two_banks, int walk, int64_t width,
                           const struct product *p, int64_t words, int64_t blocks, int64_t next_step) {
    struct usual usual; /* not zeroed, for its list's sake */
    prepare_usual(dot, vectors, width, p, words, next_step, &usual);
    if (walk == ONE_SEGMENT) usual.p.a += p->segments->patch;
    int64_t *end = usual.listed;
    for (const struct segment *segment = p->segments; walk == LISTED && end < usual.listed + words; segment++)
        for (int64_t i = 0; i < segment->length; i++) *end++ = segment->patch + i * p->step;
    uintptr_t next = (uintptr_t)(p->next ? p->next : p->b);
    for (const struct row_place *places = p->rows; blocks--; places += block_rows(vectors))
        next = multiply_usual_block(dot, vectors, ragged, two_banks, walk, width, (const struct usual *)opaque(&usual),
                                    places, next);
}

/* RAGGED takes only the usual blocks, and stores their last vector piece by piece. */
enum manner { PLAIN, AS_TWINS, RAGGED };

/* Returns how many of the first rows it took. */
INLINE int64_t multiply_rows(int dot, int vectors, enum manner manner, const struct product *p) {
    const bool as_twins = manner == AS_TWINS, ragged = manner == RAGGED;
    const int height = block_rows(vectors);
    /* Blocks are as even as they can be: 49 rows are 6s and 5s. */
    const int64_t blocks = ceil_div(p->row_count, height), short_by = blocks * height - p->row_count;
    const int64_t fewer = short_by <= blocks ? height - 1 : p->row_count / blocks,
                  larger = p->row_count - fewer * blocks;
    const int64_t width = panel_width(vectors, p);
    const int64_t next_step = fetch_step(vectors, p, width, blocks);
    int64_t words = 0, block = 0;
    bool adjoin = true; /* in B */
    for (int64_t i = 0; i < p->segment_count; words += p->segments[i++].length)
        adjoin &= p->dense || p->segments[i].panel == p->segments[0].panel + words;
    const int64_t block_step = words / UNROLL * next_step;
    const bool fits = ragged || (vectors < BLOCK_VECTORS ? finishes_inline(vectors, p) : p->lanes == vectors * VL);
    if (dot != NIBBLES && words && fits && adjoin && fewer == height - 1) {
#define USUAL(walk, width) \
    multiply_usual(dot, vectors, ragged, has_two_banks(dot, height, vectors, as_twins), walk, width, p, words, \
                   block = larger, next_step)
        const bool is_narrow = dot == FLOATS && vectors == 1 && width == VL;
        if (VL == 16 && is_narrow && p->step == 1 && words >= 2 * UNROLL * p->segment_count) {
            USUAL(MOVING, VL);
        } else if (p->segment_count == 1 && p->step == 1) {
            if (VL < 16 && is_narrow) USUAL(ONE_SEGMENT, VL);
            else USUAL(ONE_SEGMENT, width);
        } else if (words <= MOST_LISTED && larger > 3) {
            is_narrow ? USUAL(LISTED, VL) : USUAL(LISTED, width);
        }
    }
    if (ragged) return block * height;
    for (const struct row_place *places = p->rows + block * height; block < blocks; block++) {
        const int64_t rows = fewer + (block < larger);
        const uintptr_t next = (uintptr_t)(p->next ? p->next : p->b) + block * block_step;
        const struct row_place *soon = p->rows + min(places + rows - p->rows, p->row_count - rows);
#define BLOCK(count, two_banks) multiply_block(dot, count, vectors, two_banks, p, places, soon, next, next_step)
#define BLOCK_OF(count) \
    case count: \
        if (count > height) break; \
        if (has_two_banks(dot, count, vectors, as_twins) || (are_few(dot, count, vectors) && p->is_uncut)) \
            BLOCK(count, true); \
        else BLOCK(count, false); \
        break;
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
    return p->row_count;
}

/* A panel and one more vector. On its own, that vector would load a word of A for every product. */
static __attribute__((noinline)) void multiply_three(const struct product *p) { multiply_rows(FLOATS, 3, PLAIN, p); }

#define PRODUCT(name, dot) \
    static __attribute__((noinline)) void name(const struct product *p) { \
        const int64_t vectors = ceil_div(p->lanes, VL); \
        if (vectors == BLOCK_VECTORS) multiply_rows(dot, BLOCK_VECTORS, PLAIN, p); \
        else if (vectors == 1 || BLOCK_VECTORS == 2) multiply_rows(dot, 1, PLAIN, p); \
        else if (vectors == 2) multiply_rows(dot, 2, PLAIN, p); \
        else multiply_rows(dot, BLOCK_VECTORS - 1, PLAIN, p); \
    }
PRODUCT(multiply_floats, FLOATS)
PRODUCT(multiply_pairs, PAIRS)
PRODUCT(multiply_nibbles, NIBBLES)
#ifndef ISA_portable
PRODUCT(multiply_quads, QUADS)
#endif
#ifdef ISA_avx512
PRODUCT(multiply_bf16_pairs, BF16_PAIRS)

/* The rows that twins leave are summed in the same order, as one vector always is. */
static __attribute__((noinline)) void multiply_in_twins(struct product p, int64_t words) {
    const int64_t done = multiply_thin(&p, words);
    if (done) p.rows += done, p.row_count -= done, p.next = NULL;
    if (p.row_count) p.lanes > VL ? (void)multiply_rows(FLOATS, 2, AS_TWINS, &p) : multiply_floats(&p);
}
#endif

#ifdef ISA_avx2
/* Apart from the loops for whole vectors, whose registers one more way to finish would upset. */
static __attribute__((noinline)) void multiply_ragged(struct product p) {
    const int64_t done = p.beside       ? multiply_rows(FLOATS, 3, RAGGED, &p)
                         : p.lanes > VL ? multiply_rows(FLOATS, 2, RAGGED, &p)
                                        : multiply_rows(FLOATS, 1, RAGGED, &p);
    if (done) p.rows += done, p.row_count -= done, p.next = NULL;
    if (p.row_count) p.beside ? multiply_three(&p) : multiply_floats(&p);
}
#endif

void multiply(const struct product *product) {
    if (!product->row_count || multiply_short(product)) return;
#ifdef ISA_avx2
    if (product->dot == FLOATS && product->lanes % VL) return multiply_ragged(*product);
#endif
#ifdef ISA_avx512
    const int64_t words = product->dot == FLOATS && product->lanes <= 24 ? twin_words(product) : 0;
    if (words) return multiply_in_twins(*product, words);
#endif
    switch (product->dot) {
    case FLOATS: BLOCK_VECTORS == 2 && product->beside ? multiply_three(product) : multiply_floats(product); break;
    case PAIRS: multiply_pairs(product); break;
    case NIBBLES: multiply_nibbles(product); break;
#ifndef ISA_portable
    case QUADS: multiply_quads(product); break;
#endif
#ifdef ISA_avx512
    case BF16_PAIRS: multiply_bf16_pairs(product); break;
#endif
    }
}
