/* The micro-kernel for so few outputs that most lanes would be idle. Here a vector holds adjacent words, of A
 * or of one output's weights, and each sum's lanes are added last. */
#include "product_block.h"
#include "simd/interleave.h"

enum { MOST_ROWS = 8, MOST_OUTPUTS = 4 }; /* of a block */

INLINE int rows_for(int outputs) { return outputs == 3 || (outputs == 4 && VL == 16) ? 4 : MOST_ROWS / outputs; }

/* Leaves the total of `v[i]` in lane i % VL of `v[i / VL]`. */
INLINE void add_lanes(int dot, vi v[], int count) {
    UNROLLED (int lanes = VL; lanes > 1; lanes /= 2, count = (count + 1) / 2)
        UNROLLED (int i = 0; i < count; i += 2) {
            const vf a = (vf)v[i], b = (vf)v[i + (i + 1 < count)];
            v[i / 2] = (vi)in_order((vf)add_words(dot, (vi)even_lanes(a, b), (vi)odd_lanes(a, b)));
        }
}

INLINE void add_vector(int dot, int outputs, int bytes, vi sums[][MOST_OUTPUTS], const int32_t *const a[], int64_t at,
                       const int32_t *b, int64_t pitch) {
    vi weights[MOST_OUTPUTS];
    UNROLLED (int o = 0; o < outputs; o++) weights[o] = load_bytes(b + o * pitch, bytes);
    UNROLLED (int r = 0; r < rows_for(outputs); r++) {
        const vi words = load_bytes(a[r] + at, bytes);
        UNROLLED (int o = 0; o < outputs; o++) sums[r][o] = add_product(dot, sums[r][o], words, weights[o]);
    }
}

/* A block that lacks rows sums its last again. */
INLINE void multiply_block(int dot, int outputs, const struct product *p, vi bias, const struct row_place *places,
                           int64_t count) {
    const int rows = rows_for(outputs), padded = outputs == 3 ? 4 : outputs;
    vi sums[MOST_ROWS][MOST_OUTPUTS] = {0}, totals[MOST_ROWS * 2];
    const int32_t *a[MOST_ROWS];
    UNROLLED (int r = 0; r < rows; r++) a[r] = (const int32_t *)opaque(p->a + places[min(r, count - 1)].a);
    const int64_t pitch = p->lengthwise;
    const int32_t *next = p->b;
    for (const struct segment *segment = p->segments; segment < p->segments + p->segment_count; segment++) {
        const int32_t *b = p->dense ? next : p->b + segment->panel;
        next += segment->length;
        int64_t at = segment->patch;
        const int64_t end = at + segment->length;
        for (; at + VL <= end; at = (int64_t)opaque((const void *)(at + VL)), b += VL)
            add_vector(dot, outputs, 4 * VL, sums, a, at, b, pitch);
        if (at < end) add_vector(dot, outputs, 4 * (int)(end - at), sums, a, at, b, pitch);
    }
    UNROLLED (int i = 0; i < rows * padded; i++) totals[i] = sums[i / padded][min(i % padded, outputs - 1)];
    add_lanes(dot, totals, rows * padded);
    p = (const struct product *)opaque(p);
    UNROLLED (int r = 0; r < rows; r++) {
        if (r >= count) break;
        const vi own = vi_permute(totals[r * padded / VL], (lane_numbers() + r * padded) & (VL - 1));
        finish(dot, 1, 1, 4 * outputs, &(vi[MOST_VECTORS]){add_words(dot, own, bias)}, p, places + r);
    }
}

INLINE void multiply_outputs(int dot, int outputs, const struct product *p) {
    const vi bias = p->bias ? load_bytes(p->bias, 4 * outputs) : (vi){0};
    for (int64_t row = 0; row < p->row_count; row += rows_for(outputs))
        multiply_block(dot, outputs, p, bias, p->rows + row, p->row_count - row);
}

void multiply_lengthwise(const struct product *product) {
    for (int first = 0; first < product->lanes; first += MOST_OUTPUTS) {
        struct product p = *product;
        p.b += first * p.lengthwise, p.partial += first;
        if (p.bias) p.bias += first;
        if (p.out) p.out += first;
        if (p.residual) p.residual += first;
#define OUTPUTS(count) \
    (p.dot == FLOATS             ? multiply_outputs(FLOATS, count, &p) \
     : VL >= 8 && p.dot == QUADS ? multiply_outputs(QUADS, count, &p) \
                                 : multiply_outputs(PAIRS, count, &p))
        switch (p.lanes - first) {
        case 1: OUTPUTS(1); break;
        case 2: OUTPUTS(2); break;
        case 3: OUTPUTS(3); break;
        default: OUTPUTS(MOST_OUTPUTS);
        }
    }
}
