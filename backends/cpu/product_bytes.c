/* Short VNNI products from bytes to bytes, whose sums are requantised in their registers. The micro-kernel would spend
 * longer on starting and storing them than on their words. */
#ifndef ISA_portable
#include "convolution.h"
#include "requantise_lanes.h"

enum { SUMS = 8 }; /* vectors, which are requantised four at a time */

/* Some adjacent vectors of every row. */
struct strip {
    const struct requantiser *q;
    const struct product *p;
    const int32_t *b;
    char *target;
    int64_t words, offsets[SHORT_WORDS]; /* the latter in A, in bytes */
    int64_t channel, lanes;
};

/* Rows come in order, unless they are so few that some repeat. */
INLINE void store_rows(int vectors, const struct strip *s, const int64_t places[], vi bytes) {
    const int rows = 4 / vectors, size = vectors * VL;
    if (s->lanes == size && s->p->row_count > SUMS && places[rows - 1] - places[0] == (rows - 1) * size)
        return vi_store(s->target + places[0], bytes);
    UNROLLED (int r = 0; r < rows; r++) {
        const vi own = r ? vi_permute(bytes, lane_numbers() + r * size / 4) : bytes;
        if (VL < 16 && s->lanes == size) store_bytes(s->target + places[r], own, size); /* masks are slow there */
        else store_bytes(s->target + places[r], own, (int)s->lanes);
    }
}

/* The last group of rows overlaps the one before it. */
INLINE void multiply_strip(int vectors, bool adjusts, const struct strip *restrict s) {
    const struct product p = *s->p;
    const int rows = SUMS / vectors;
    struct factors f[4];
    vi bias[4];
    UNROLLED (int v = 0; v < vectors; v++) {
        const int lanes = (int)min(VL, s->lanes - v * VL);
        f[v] = factors(s->q, s->channel + v * VL, lanes),
        bias[v] = load_bytes(p.bias + (s->b - p.b) + v * VL, 4 * lanes);
    }
    for (int64_t first = 0; first < p.row_count; first += rows) {
        const struct row_place *row = p.rows + min(first, p.row_count - rows);
        const char *a[SUMS];
        vi sums[SUMS];
        UNROLLED (int r = 0; r < rows; r++) a[r] = opaque(p.a + row[r].a);
        UNROLLED (int u = 0; u < SUMS; u++) sums[u] = bias[u % vectors];
        const int32_t *b = s->b;
        for (const int64_t *offset = s->offsets; offset < s->offsets + s->words; offset++, b += p.width) {
            vi weights[4];
            UNROLLED (int v = 0; v < vectors; v++) weights[v] = (vi)held(vf_load(b + v * VL));
            UNROLLED (int u = 0; u < SUMS; u++)
                sums[u] = add_dot_quads(sums[u], vi_splat(*(const unaligned_word *)(a[u / vectors] + *offset)),
                                        weights[u % vectors]);
        }
        row = (const struct row_place *)opaque(row);
        UNROLLED (int u = 0; u < SUMS; u += 4) {
            int64_t places[4];
            UNROLLED (int r = 0; r < 4 / vectors; r++) places[r] = row[u / vectors + r].out;
            store_rows(vectors, s, places, as_bytes(s->q, f, adjacent_sums(vectors, sums + u), adjusts));
        }
    }
}

void multiply_to_bytes(const struct product *given, const struct requantiser *q, int64_t channel, char *target) {
    struct product filled = *given, *const p = &filled;
    struct row_place few[SUMS]; /* in which the last repeats */
    for (int r = 0; given->row_count < SUMS && r < SUMS; r++) few[r] = given->rows[min(r, given->row_count - 1)];
    if (given->row_count < SUMS) p->rows = few, p->row_count = SUMS;
    struct strip s; /* not zeroed, for its list's sake */
    s.q = q, s.p = p, s.words = 0;
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++)
        for (int64_t i = 0; i < segment->length; i++) s.offsets[s.words++] = 4 * (segment->patch + i);
    for (int lane = 0, vectors; lane < p->lanes; lane += vectors * VL) {
        const int left = p->lanes - lane;
        vectors = BLOCK_VECTORS == 4 && left > 3 * VL ? 4 : left > VL ? 2 : 1;
        s.b = p->b + lane, s.target = target + lane, s.channel = channel + lane, s.lanes = min(left, vectors * VL);
#define STRIP(vectors) (q->adjusts ? multiply_strip(vectors, true, &s) : multiply_strip(vectors, false, &s))
        vectors == 4 ? STRIP(4) : vectors == 2 ? STRIP(2) : STRIP(1);
    }
}
#endif
