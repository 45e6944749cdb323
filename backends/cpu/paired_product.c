/* The micro-kernel of the paired algorithm. */
#include "paired.h"

#ifdef ISA_avx512
enum { HEIGHT = 4 }; /* rows in a block */

#define EACH_ROW(r) UNROLLED (int r = 0; r < rows; r++)
#define EACH_VECTOR(v) UNROLLED (int v = 0; v < vectors; v++)

/* Less the sum so far. In one piece, or the compiler would work out the factors early and spill them. */
INLINE vf add_pair(vf sum, vf a0, vf a1, vf b0, vf b1) {
    vf one, other;
    __asm__ volatile("vaddps %6, %3, %1; vaddps %5, %4, %2; vfmsub231ps %2, %1, %0"
                     : "+v"(sum), "=&v"(one), "=&v"(other)
                     : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sum;
}

INLINE void add_word(int rows, int vectors, const float *const a[], int64_t at, const float *b,
                     vf sums[][BLOCK_VECTORS]) {
    vf weights[BLOCK_VECTORS];
    EACH_VECTOR (v) weights[v] = held(vf_load(b + v * VL));
    EACH_ROW (r) {
        const vf word = held(vf_splat(a[r][at]));
        EACH_VECTOR (v) sums[r][v] = add_times(sums[r][v], word, weights[v]);
    }
}

INLINE void add_triple(int rows, int vectors, const float *const a[], int64_t at, const float *b,
                       vf sums[][BLOCK_VECTORS]) {
    vf weights[TRIPLE][BLOCK_VECTORS];
    UNROLLED (int k = 0; k < TRIPLE; k++)
        EACH_VECTOR (v) weights[k][v] = held(vf_load(b + k * PANEL + v * VL));
    EACH_ROW (r) {
        const vf a0 = held(vf_splat(a[r][at])), a1 = held(vf_splat(a[r][at + 1]));
        EACH_VECTOR (v) sums[r][v] = add_pair(sums[r][v], a0, a1, weights[0][v], weights[1][v]);
        const vf a2 = held(vf_splat(a[r][at + 2]));
        EACH_VECTOR (v) sums[r][v] = add_times(sums[r][v], a2, weights[2][v]);
    }
}

INLINE void end_row(int vectors, struct ending *e, const struct row_place *place, vf sums[]) {
    struct row_state *row = e->rows + (uint64_t)place->partial / PANEL;
    EACH_VECTOR (v) sums[v] = held(sums[v] * e->factors[v]);
    vf largest = sums[0]; /* of the whole vectors */
    UNROLLED (int v = 1; v < vectors; v++)
        if (v < vectors - 1 || e->last == 4 * VL) largest = larger_magnitude(largest, sums[v]);
    if (__builtin_expect(vf_less(vf_splat((row->squares + e->squares) * e->least), _mm512_abs_ps(largest)), true))
        write_sums(vectors, e, place->out, sums);
    else row->is_plain = true, e->doubts++;
}

/* If `count` is less than its rows, it repeats the last. Returns where the prefetching has got to. */
INLINE uintptr_t multiply_block(int rows, int vectors, const struct product *p, const float *row_pairs,
                                struct ending *ending, const struct row_place *places, int64_t count, uintptr_t next,
                                int64_t step) {
    vf sums[HEIGHT][BLOCK_VECTORS];
    const float *a[HEIGHT], *b = (const float *)p->b;
#define PLACE(r) places[count < rows ? min(r, count - 1) : r]
    EACH_ROW (r) {
        a[r] = (const float *)opaque(p->a + PLACE(r).a);
        EACH_VECTOR (v) {
            sums[r][v] = vf_load(p->bias + v * VL);
            if (ending) prefetch(ending->finish.out, 4 * (PLACE(r).out + v * VL));
            if (ending && ending->finish.residual) prefetch(ending->finish.residual, 4 * (PLACE(r).out + v * VL));
        }
    }
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++) {
        int64_t at = segment->patch;
        const int64_t end = at + segment->length;
        for (; at <= end - TRIPLE;
             at = (int64_t)opaque((const void *)(at + TRIPLE)), b += TRIPLE * PANEL, next += step) {
            __builtin_prefetch((const void *)next, 0, 2), __builtin_prefetch((const void *)(next + 64), 0, 2);
            add_triple(rows, vectors, a, at, b, sums);
        }
        if ((uint32_t)segment->length / TRIPLE % 2)
            EACH_ROW (r)
                EACH_VECTOR (v) __asm__("vxorps %1, %0, %0" : "+v"(sums[r][v]) : "v"(vf_splat(-0.0f)));
        for (; at < end; at = (int64_t)opaque((const void *)(at + 1)), b += PANEL)
            add_word(rows, vectors, a, at, b, sums);
    }
    places = (const struct row_place *)opaque(places);
    EACH_ROW (r) {
        if (r >= count) break;
        float *partial = (float *)p->partial + places[r].partial;
        if (p->continues)
            EACH_VECTOR (v) sums[r][v] += vf_load(partial + v * VL);
        if (row_pairs)
            EACH_VECTOR (v) sums[r][v] -= row_pairs[(uint64_t)places[r].partial / PANEL];
        if (ending) end_row(vectors, ending, places + r, sums[r]);
        else
            EACH_VECTOR (v) vf_store(partial + v * VL, sums[r][v]);
    }
    return next;
}

/* Blocks are as even as they can be. */
INLINE void multiply_rows(int vectors, const struct product *p, const float *row_pairs, struct ending *ending) {
    const int64_t blocks = ceil_div(p->row_count, HEIGHT), larger = p->row_count - blocks * (HEIGHT - 1);
    const int64_t step = min(128, ceil_div(4 * TRIPLE * PANEL, blocks));
    const struct row_place *places = p->rows, *const end = places + p->row_count;
    uintptr_t next = (uintptr_t)p->next;
    for (int64_t block = 0; block < larger; block++, places += HEIGHT)
        next = multiply_block(HEIGHT, vectors, p, row_pairs, ending, places, HEIGHT, next, step);
    for (; places < end; places += HEIGHT - 1)
        next = multiply_block(HEIGHT - 1, vectors, p, row_pairs, ending, places, end - places, next, step);
}

#define ROWS_FUNCTION(name, vectors) \
    static __attribute__((noinline)) void name(const struct product *p, const float *row_pairs, \
                                               struct ending *ending) { \
        multiply_rows(vectors, p, row_pairs, ending); \
    }
ROWS_FUNCTION(multiply_two, 2)
ROWS_FUNCTION(multiply_three, 3)
ROWS_FUNCTION(multiply_four, 4)

void multiply_triples(const struct product *p, const float *row_pairs, struct ending *ending) {
    (p->lanes > 3 * VL ? multiply_four : p->lanes > 2 * VL ? multiply_three : multiply_two)(p, row_pairs, ending);
}
#endif
