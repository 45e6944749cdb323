/* The micro-kernel for 24 lanes of f32 or fewer on AVX-512, where loading A would take longer than multiplying it.
 * Words go in twins: one load spreads both, a vector holds eight lanes' sums of each, and those are added last. */
#include "product_block.h"

#ifdef ISA_avx512
enum { MOST_TWINS = CHUNK_WORDS * BLOCK_VECTORS }; /* vectors of B */

/* The list of `usual` has the place of each twin. */
INLINE void multiply_twin_block(int eights, const struct usual *usual, const vi *b, const struct row_place *places,
                                uintptr_t next) {
    const int rows = BLOCK_ROWS, vectors = (eights + 1) / 2;
    vi sums[BLOCK_ROWS][MOST_VECTORS] = {0};
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < eights; v++) sums[r][v] = (vi)held((vf)usual->bias[v]); /* or some spill */
    const int32_t *a[BLOCK_ROWS];
    const struct row_place *soon = places + rows < usual->last ? places + rows : usual->last;
    UNROLLED (int r = 0; r < rows; r++) {
        a[r] = (const int32_t *)opaque(usual->p.a + places[r].a);
        fetch_usual(FLOATS, vectors, usual, soon + r);
    }
    const int64_t next_step = usual->next_step;
    for (const int64_t *at = usual->listed, *end = at + usual->words; at < end; at += UNROLL / 2, next += next_step) {
        fetch_weights(2, next, next_step);
        UNROLLED (int u = 0; u < UNROLL / 2; u++, b += eights) {
            vi weights[MOST_VECTORS];
            UNROLLED (int v = 0; v < eights; v++) weights[v] = b[v];
            UNROLLED (int r = 0; r < rows; r++) {
                const vi twins = (vi)_mm512_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)(a[r] + at[u])));
                UNROLLED (int v = 0; v < eights; v++) sums[r][v] = add_product(FLOATS, sums[r][v], twins, weights[v]);
            }
        }
    }
    const __m512i even = M(2 * lane_numbers()), odd = M(2 * lane_numbers() + 1);
    EACH_SUM (r, v) {
        const vf low = (vf)sums[r][2 * v], high = (vf)sums[r][2 * v + 1];
        sums[r][v] = (vi)(_mm512_permutex2var_ps(low, even, high) + _mm512_permutex2var_ps(low, odd, high));
    }
    store_usual(FLOATS, vectors, false, sums, usual, places);
}

INLINE void multiply_twins(int eights, const struct product *p, int64_t words) {
    struct usual usual;
    const int64_t width = panel_width(1, p), blocks = p->row_count / BLOCK_ROWS;
    const int64_t next_step = fetch_step(2, p, width, blocks);
    prepare_usual(FLOATS, (eights + 1) / 2, width, p, words / 2, next_step, &usual);
    UNROLLED (int v = eights - 1; v >= 0; v--) /* the first word's sums start from the bias, as a first bank does */
        usual.bias[v] = vi_permute(usual.bias[v / 2], lane_numbers() / 2 + v % 2 * 8) & (lane_numbers() % 2 - 1);
    int64_t *end = usual.listed;
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++)
        for (int64_t i = 0; i < segment->length; i += 2) *end++ = segment->patch + i;
    vi b[MOST_TWINS], *to = b;
    const vi first = lane_numbers() / 2 + lane_numbers() % 2 * VL;
    for (const int32_t *from = usual.p.b; from < usual.p.b + words * width; from += 2 * width)
        UNROLLED (int v = 0; v < eights; v++)
            *to++ = (vi)_mm512_permutex2var_epi32(M(vi_load(from + v / 2 * VL)), M(first + v % 2 * 8),
                                                  M(vi_load(from + width + v / 2 * VL)));
    uintptr_t next = (uintptr_t)(p->next ? p->next : p->b);
    for (const struct row_place *places = p->rows; places <= usual.last;
         places += BLOCK_ROWS, next += words / UNROLL * next_step)
        multiply_twin_block(eights, (const struct usual *)opaque(&usual), b, places, next);
}

/* Adding the twins takes words to repay, and pairing B takes rows. Four eights would not repay it on Zen 5. */
int64_t twin_words(const struct product *p) {
    const int64_t eights = ceil_div(p->lanes, 8);
    int64_t words = 0;
    for (int64_t i = 0; i < p->segment_count; words += p->segments[i++].length)
        if (p->segments[i].length % 2 || (!p->dense && p->segments[i].panel != p->segments->panel + words)) return 0;
    return p->step == 1 && words >= 16 && words % UNROLL == 0 && words / 2 * eights <= MOST_TWINS ? words : 0;
}

int64_t multiply_thin(const struct product *p, int64_t words) {
    const int64_t eights = ceil_div(p->lanes, 8), blocks = p->row_count / BLOCK_ROWS;
    if (blocks < 3) return 0;
    eights == 3 ? multiply_twins(3, p, words) : eights == 2 ? multiply_twins(2, p, words) : multiply_twins(1, p, words);
    return blocks * BLOCK_ROWS;
}
#endif
