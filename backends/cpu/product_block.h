/* How a block of the micro-kernel's sums starts and ends, whichever loop adds them up. */
#pragma once
#include "product.h"
#include "simd/functions.h"

enum { UNROLL = 4, MOST_VECTORS = 4, MOST_LISTED = 768 };

INLINE vi add_words(int dot, vi a, vi b) { return sums_floats(dot) ? (vi)((vf)a + (vf)b) : (vi)((vu)a + (vu)b); }

INLINE vi add_product(int dot, vi sum, vi a, vi b) {
#ifdef ISA_avx512
    if (dot == BF16_PAIRS) return add_dot_bf16_pairs(sum, a, b);
#endif
#ifndef ISA_portable
    if (dot == QUADS) return add_dot_quads(sum, a, b);
#endif
    if (dot != FLOATS) return add_in_place(sum, dot == PAIRS ? dot_pairs(a, b) : count_nibbles(a ^ b));
#ifdef ISA_portable
    return (vi)((vf)sum + (vf)a * (vf)b);
#else /* add_times, less the casts, for which the compiler would copy the sums and spill some */
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
}

INLINE vi splat_word(int dot, const int32_t *word) {
    return dot == FLOATS ? (vi)vf_splat(*(const float *)word) : vi_splat(*(const unaligned_word *)word);
}

#define EACH_SUM(r, v) \
    UNROLLED (int r = 0; r < rows; r++) \
        UNROLLED (int v = 0; v < vectors; v++)

#define BYTES(v) (v == vectors - 1 ? last_bytes : 4 * VL)

/* Everything between the sums and their store. */
INLINE void adjust(int dot, int rows, int vectors, int last_bytes, vi sums[][MOST_VECTORS], const struct product *p,
                   const struct row_place *places) {
    if (dot == NIBBLES) {
        EACH_SUM (r, v)
            sums[r][v] = dot_pairs((sums[r][v] & 0xff00ff) + (sums[r][v] >> 8 & 0xff00ff), vi_splat(0x10001));
    }
    if (p->continues) {
        EACH_SUM (r, v)
            sums[r][v] = add_words(dot, sums[r][v], load_bytes(p->partial + places[r].partial + v * VL, BYTES(v)));
    }
    const bool final = sums_floats(dot) && p->out;
    if (final && p->residual) {
        const int type = out_type(dot), share = 4 / size_of(type);
        EACH_SUM (r, v) {
            const vi residual = load_bytes(p->residual + places[r].out + v * VL / share, BYTES(v) / share);
            sums[r][v] = (vi)((vf)sums[r][v] + p->scale * (vf)widen(residual, type));
        }
    }
    if (final && (p->low > -INFINITY || p->high < INFINITY)) {
        EACH_SUM (r, v) sums[r][v] = (vi)vf_clamp((vf)sums[r][v], vf_splat(p->low), vf_splat(p->high));
    }
}

INLINE bool needs_no_adjusting(int dot, const struct product *p) {
    return !p->continues && !(sums_floats(dot) && p->out && (p->residual || p->low > -INFINITY || p->high < INFINITY));
}

#ifdef ISA_avx512
INLINE void store_as_bf16(int rows, int vectors, int last_bytes, vi sums[][MOST_VECTORS], int32_t *out,
                          const struct row_place *places) {
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < vectors; v += 2) {
            const int next = v + (v + 1 < vectors), bytes = ((next - v) * 4 * VL + BYTES(next)) / 2;
            store_bytes(out + places[r].out + v * VL / 2, to_bf16_pairs(sums[r][v], sums[r][next]), bytes);
        }
}
#endif

INLINE void finish(int dot, int rows, int vectors, int last_bytes, vi sums[][MOST_VECTORS], const struct product *p,
                   const struct row_place *places) {
    const bool final = sums_floats(dot) && p->out;
    adjust(dot, rows, vectors, last_bytes, sums, p, places);
#ifdef ISA_avx512
    if (dot == BF16_PAIRS && final) return store_as_bf16(rows, vectors, last_bytes, sums, p->out, places);
#endif
    int32_t *const base = final ? p->out : p->partial;
    UNROLLED (int r = 0; r < rows; r++) {
        int32_t *to = base + (final ? places[r].out : places[r].partial);
        UNROLLED (int v = 0; v < vectors; v++) store_bytes(to + v * VL, sums[r][v], BYTES(v));
    }
}

/* A panel and one more vector leave registers for fewer rows. */
INLINE int block_rows(int vectors) { return vectors > BLOCK_VECTORS ? 4 : BLOCK_ROWS; }

INLINE int64_t panel_width(int vectors, const struct product *p) {
    return vectors < BLOCK_VECTORS && p->width ? p->width : PANEL;
}

INLINE int last_bytes(int vectors, const struct product *p) {
    return VL == 16 ? 4 * (p->lanes - (vectors - 1) * VL) : 4 * VL;
}

/* Rows of the result are far apart, and often not in the cache yet. */
INLINE void fetch_row(int dot, int vectors, const int32_t *row) {
    UNROLLED (int line = 0; line < vectors * VL * size_of(out_type(dot)) / 4; line += 16)
        __builtin_prefetch(row + line, 1);
}

/* Lines at a time. With few rows, a panel is used up faster than single lines would bring the next. */
INLINE int most_fetched(int vectors) { return vectors * VL > 2 * 16 ? 6 : vectors > 1 && VL > 4 ? 2 : 1; }

/* The bytes of the next weights to fetch for every UNROLL words of every block. */
INLINE int64_t fetch_step(int vectors, const struct product *p, int64_t width, int64_t blocks) {
    const int most = blocks > 1 ? most_fetched(vectors) : 1; /* one block waits on its own loads */
    return p->next ? min(64 * most, ceil_div(UNROLL * width * p->next_bytes, blocks)) : 0;
}

/* One line, two, or all: a test before each of the others would cost more than fetching it twice. */
INLINE void fetch_weights(int vectors, uintptr_t next, int64_t step) {
    UNROLLED (int line = 0; line < most_fetched(vectors); line++) {
        if ((line == 1 || line == 2) && step <= 64 * line) return;
        __builtin_prefetch((const void *)(next + 64 * line), 0, 2);
    }
}

INLINE void load_bias(int vectors, vi bias[], const struct product *p) {
    const int rest = p->lanes - (vectors - 1) * VL;
    UNROLLED (int v = 0; v < vectors; v++)
        bias[v] = !p->bias                        ? (vi){0}
                  : v < vectors - 1 || rest == VL ? vi_load(p->bias + v * VL)
                                                  : load_bytes(p->bias + v * VL, 4 * rest);
}

/* A product's options, worked out once. Each block reads them afresh, which leaves the registers to its sums. */
struct usual {
    vi bias[MOST_VECTORS];
    struct product p;
    const struct row_place *last; /* the rows of the last block */
    int32_t *result;
    int64_t field, words, unrolled_words, next_step; /* `field` is the offset in a row_place of the result's place */
    const int32_t *fetched;                          /* with `fetched_field`: the result, or if that is streamed, A */
    int64_t fetched_field;
    bool only_stores, stream;
    int64_t listed[MOST_LISTED];
};

INLINE int64_t field_of(const struct row_place *place, int64_t field) {
    return *(const int64_t *)((const char *)place + field);
}

INLINE void fetch_usual(int dot, int vectors, const struct usual *usual, const struct row_place *place) {
    fetch_row(dot, vectors, usual->fetched + field_of(place, usual->fetched_field));
}

INLINE bool streams_result(int dot, const struct product *p) { return dot == FLOATS && p->stream && p->out; }

INLINE void prepare_usual(int dot, int vectors, int64_t width, const struct product *p, int64_t words,
                          int64_t next_step, struct usual *usual) {
    const bool final = sums_floats(dot) && p->out;
    load_bias(vectors, usual->bias, p);
    usual->p = *p, usual->last = p->rows + p->row_count - block_rows(vectors);
    usual->words = words, usual->unrolled_words = words & -UNROLL, usual->next_step = next_step;
    usual->result = final ? p->out : p->partial;
    usual->field = final ? offsetof(struct row_place, out) : offsetof(struct row_place, partial);
    usual->only_stores = needs_no_adjusting(dot, p), usual->stream = streams_result(dot, p);
    usual->fetched = usual->stream ? p->a : usual->result;
    usual->fetched_field = usual->stream ? (int64_t)offsetof(struct row_place, a) : usual->field;
    if (!p->dense) usual->p.b += p->segments->panel * width;
}

INLINE void store_usual(int dot, int vectors, bool ragged, vi sums[][MOST_VECTORS], const struct usual *usual,
                        const struct row_place *places) {
    const int rows = block_rows(vectors);
    places = (const struct row_place *)opaque(places), usual = (const struct usual *)opaque(usual);
    const int bytes = ragged                    ? 4 * (usual->p.lanes & (VL - 1))
                      : vectors < BLOCK_VECTORS ? last_bytes(vectors, &usual->p)
                                                : 4 * VL;
    if (!usual->only_stores) adjust(dot, rows, vectors, bytes, sums, &usual->p, places);
#ifdef ISA_avx512
    if (dot == BF16_PAIRS && usual->p.out) return store_as_bf16(rows, vectors, bytes, sums, usual->p.out, places);
#endif
    int32_t *result[MOST_VECTORS];
    const int64_t field = usual->field;
    UNROLLED (int v = 0; v < vectors; v++) result[v] = (int32_t *)opaque(usual->result + v * VL);
    if (dot == FLOATS && !ragged && usual->stream) {
        EACH_SUM (r, v) stream_vector(result[v] + places[r].out, sums[r][v]);
        return;
    }
    UNROLLED (int r = 0; r < rows; r++) {
        const int64_t place = field_of(places + r, field);
        UNROLLED (int v = 0; v < vectors; v++)
            store_bytes(result[v] + place, sums[r][v], v == vectors - 1 ? bytes : 4 * VL);
    }
}

/* False if its sums are too long. */
bool multiply_short(const struct product *p);

/* Only with AVX-512. The product's words if they suit twins, or 0; and how many of the first rows it then took. */
int64_t twin_words(const struct product *p);
int64_t multiply_thin(const struct product *p, int64_t words);
