/* The micro-kernel for one block of rows, which waits for its weights since it uses each of them once. Several panels
 * take turns, because memory serves several streams faster than one, and narrow weights are widened in registers. */
#include "product_block.h"
#include "simd/interleave.h"

enum { BURST = 16 * 4 * PANEL, AHEAD = 1024 }; /* bytes of a stream */
typedef vi panel_sums[BLOCK_ROWS][MOST_VECTORS];

/* The type of the weights, but S32 for quads, which need no widening. */
INLINE int dot_of(int type) { return is_float(type) ? FLOATS : type == S32 ? QUADS : PAIRS; }
INLINE int word_bytes(int type) { return size_of(type) == 4 ? 4 : 2; }

/* Two vectors. Those of bf16 are the even outputs and the odd ones, which is less work. */
INLINE void load_weights(int type, vi weights[2], const char *from, int32_t zero_point) {
    UNROLLED (int v = 0; v < 2; v++) {
        const char *own = from + v * VL * word_bytes(type);
        if (type == BF16) weights[v] = load_alternate_bf16(from, v);
        else
            weights[v] =
                dot_of(type) == PAIRS ? widen_to_pairs(own, type == S8, zero_point) : load_lanes(own, type, VL);
    }
}

/* As many panels at once as make enough sums for none to wait on itself. */
INLINE int panels_together(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

#define EACH_PANEL(k) UNROLLED (int k = 0; k < panels_together(rows); k++)

INLINE void add_burst(int type, int rows, panel_sums *kept, const int32_t *const a[], const char *const b[],
                      int64_t first, int64_t end, int32_t zero_point) {
    const int vectors = BLOCK_VECTORS, dot = dot_of(type);
    const int fetched = rows > 2 ? PANEL * word_bytes(type) : 0; /* so many sums hold up the loads */
    panel_sums sums[STREAMS];
    EACH_PANEL (k)
        EACH_SUM (r, v) sums[k][r][v] = kept[k][r][v];
    _Pragma("GCC unroll 2") for (int64_t at = first; at < end; at++) {
        const int64_t offset = (int64_t)opaque((const void *)(at * PANEL * word_bytes(type)));
        EACH_PANEL (k) {
            vi weights[BLOCK_VECTORS];
            UNROLLED (int v = 0; v < vectors; v += 2)
                load_weights(type, weights + v, b[k] + offset + v * VL * word_bytes(type), zero_point);
            UNROLLED (int line = 0; line < fetched; line += 64) prefetch(b[k] + offset, AHEAD + line);
            EACH_SUM (r, v) sums[k][r][v] = add_product(dot, sums[k][r][v], splat_word(dot, a[r] + at), weights[v]);
        }
    }
    EACH_PANEL (k)
        EACH_SUM (r, v) kept[k][r][v] = sums[k][r][v];
}

/* Where the panels run out, the last is read again for nothing. */
INLINE void add_streams(int type, int rows, panel_sums sums[STREAMS], const struct product *p) {
    const int64_t panels = ceil_div(p->lanes, PANEL);
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++) {
        const int32_t *a[BLOCK_ROWS];
        const char *b[STREAMS];
        UNROLLED (int r = 0; r < rows; r++) a[r] = p->a + p->rows[r].a + segment->patch;
        UNROLLED (int k = 0; k < STREAMS; k++)
            b[k] = (const char *)p->b + (min(k, panels - 1) * p->beside + segment->panel * PANEL) * word_bytes(type);
        const int64_t burst = panels <= panels_together(rows) ? segment->length : BURST / PANEL / word_bytes(type);
        for (int64_t at = 0; at < segment->length; at += burst)
            for (int k = 0; k < panels; k += panels_together(rows))
                add_burst(type, rows, sums + k, a, b + k, at, min(at + burst, segment->length), p->zero_point);
    }
}

INLINE void add_rows(int type, panel_sums sums[STREAMS], const struct product *p) {
    UNROLLED (int rows = 1; rows <= BLOCK_ROWS; rows++)
        if (rows == p->row_count && (word_bytes(type) < 4 || rows <= (VL < 16 ? WIDE_STREAM_ROWS : 1)))
            add_streams(type, rows, sums, p);
}

#ifndef ISA_portable
#define WEIGHT_CASES(...) FLOAT_CASES(__VA_ARGS__) BYTE_CASES(__VA_ARGS__) TYPE_CASE(S32, __VA_ARGS__)
#else
#define WEIGHT_CASES(...) FLOAT_CASES(__VA_ARGS__) BYTE_CASES(__VA_ARGS__)
#endif

void multiply_streams(const struct product *product) {
    const struct product p = *product;
    panel_sums sums[STREAMS];
    for (int k = 0; k < STREAMS; k++) memset(sums[k], 0, p.row_count * sizeof *sums[k]);
    FOR_TYPE(p.dot == QUADS ? S32 : p.type, WEIGHT_CASES, add_rows, sums, product)
    const int dot = p.dot == FLOATS ? FLOATS : PAIRS;
    for (int64_t r = 0; r < p.row_count; r++)
        for (int i = 0; i * VL < p.lanes; i++) {
            vi *sum = &sums[i / BLOCK_VECTORS][r][i % BLOCK_VECTORS];
            if (p.type == BF16 && i % 2 == 0) alternate_lanes((vf *)sum);
            const int bytes = 4 * (int)min(VL, p.lanes - i * VL);
            vi one[1][MOST_VECTORS] = {{p.bias ? add_words(dot, *sum, load_bytes(p.bias + i * VL, bytes)) : *sum}};
            finish(dot, 1, 1, bytes, one, &p,
                   &(struct row_place){0, p.rows[r].partial + i * VL, p.rows[r].out + i * VL});
        }
}
