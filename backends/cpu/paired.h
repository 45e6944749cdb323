/* Winograd's inner product of 1968: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The last two terms belong to a
 * row and to a column, so two products take two additions and one FMA. Where the adders would otherwise stand idle, a
 * triple of words, which is such a pair and a plain product, takes the time of two. Only with AVX-512.
 *
 * On data of one sign, the a0 a1 would pile up and swamp the sum's last bits. So each pair negates the sum, and the
 * weights of a segment's first, third and later odd triples are negated to match. Their last two terms then count as
 * negative. */
#pragma once
#include "convolution.h"
#include "simd/functions.h"

#ifdef ISA_avx512
enum { TRIPLE = 3 }; /* a segment's words go in these, and its last one or two plainly */

/* A row's `partial` is PANEL times its number. */
struct row_state {
    float squares;
    bool is_plain; /* in the present panel */
};

/* A panel's, as they are scaled. */
struct columns {
    vf scales[BLOCK_VECTORS];
    vf pairs[BLOCK_VECTORS];   /* minus the sum of b0 b1, in the last chunk */
    vf squares[BLOCK_VECTORS]; /* so far */
    vi bits[BLOCK_VECTORS];    /* that any word has had */
    int lanes;
};

/* How a panel's sums end. */
struct ending {
    vf factors[BLOCK_VECTORS], bias[BLOCK_VECTORS];
    struct finish finish;
    int last;      /* the bytes of its last vector */
    float squares; /* of its largest column */
    float least;   /* times a row's squares and those, what its largest result must reach to be trusted */
    struct row_state *rows;
    int64_t doubts; /* how many rows have turned plain */
};

INLINE vf larger_magnitude(vf a, vf b) { return _mm512_range_ps(a, b, 0xb); }

/* Whether rows or columns are within 16 times the usual size, going by their squares. NaN is not. */
INLINE vmask is_near(vf squares, float usual) {
    return vf_less(squares, vf_splat(usual * 256)) & vf_less(vf_splat(usual / 256), squares);
}

INLINE void write_sums(int vectors, const struct ending *e, int64_t place, const vf sums[]) {
    const struct finish finish = e->finish;
    UNROLLED (int v = 0; v < vectors; v++) {
        const int bytes = v == vectors - 1 ? e->last : 4 * VL;
        vf x = sums[v] + e->bias[v];
        if (finish.residual) x += finish.scale * (vf)load_bytes(finish.residual + place + v * VL, bytes);
        store_bytes(finish.out + place + v * VL, (vi)vf_clamp(x, vf_splat(finish.low), vf_splat(finish.high)), bytes);
    }
}

/* These take the chunk that is the product's segments. The scales come from a panel's first; false if that is zeros. */
bool choose_scales(struct columns *columns, const struct product *p, const float *panel, float mean_square);
void scale_chunk(struct columns *columns, const struct product *p, const float *panel, float *to);

/* After the last chunk, completes the ending. False if the scales did not suit the whole of some column. */
bool settle_columns(const struct columns *columns, int64_t words, float usual, struct ending *ending);

/* As `multiply`, on dense weights, with the columns' `pairs` for a bias. Each row then loses its sum of a0 a1 in
 * `row_pairs`, if given. With an ending, it writes those rows whose sums it can trust, and marks the others as plain.
 */
void multiply_triples(const struct product *p, const float *row_pairs, struct ending *ending);
#endif
