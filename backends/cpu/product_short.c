/* The micro-kernel for sums of a few floats, as in a 1x1 layer on an image. A block would spend its time on starting
 * and storing, so all of B stays in registers, and the rows pass one by one. */
#include "product_block.h"

enum { AHEAD = 16 };                             /* rows */
enum { LONGEST = 8, HELD = VL == 16 ? 24 : 12 }; /* words; vectors of B */

INLINE void pass_rows(int words, int vectors, bool only_stores, const struct product p) {
    const int64_t width = panel_width(vectors, &p);
    const int32_t *const a = p.a + p.segments->patch, *const b = p.b + (p.dense ? 0 : p.segments->panel * width);
    const int bytes = last_bytes(vectors, &p);
    vi weights[LONGEST][MOST_VECTORS], bias[MOST_VECTORS];
    load_bias(vectors, bias, &p);
    UNROLLED (int i = 0; i < words; i++)
        UNROLLED (int v = 0; v < vectors; v++) weights[i][v] = vi_load(b + i * width + v * VL);
    int32_t *const result = p.out ? p.out : p.partial;
    const int64_t field = p.out ? offsetof(struct row_place, out) : offsetof(struct row_place, partial);
    const int64_t ahead = p.row_count > 1 ? AHEAD * (field_of(p.rows + 1, field) - field_of(p.rows, field)) : 0;
    for (const struct row_place *row = p.rows; row < p.rows + p.row_count; row++) {
        const int32_t *const from = (const int32_t *)opaque(a + row->a);
        vi sums[1][MOST_VECTORS];
        UNROLLED (int v = 0; v < vectors; v++) {
            vf sum = (vf)bias[v];
            UNROLLED (int i = 0; i < words; i++) sum += (vf)splat_word(FLOATS, from + i) * (vf)weights[i][v];
            sums[0][v] = (vi)sum;
        }
        if (!only_stores) adjust(FLOATS, 1, vectors, bytes, sums, &p, row);
        int32_t *const to = result + field_of(row, field);
        if (streams_result(FLOATS, &p)) {
            UNROLLED (int v = 0; v < vectors; v++) stream_vector(to + v * VL, sums[0][v]);
            continue;
        }
        if (ahead > AHEAD * vectors * VL) fetch_row(FLOATS, vectors, element(to, ahead, F32)); /* they lie apart */
        UNROLLED (int v = 0; v < vectors; v++) store_bytes(to + v * VL, sums[0][v], v == vectors - 1 ? bytes : 4 * VL);
    }
}

INLINE bool pass_if_held(int words, int vectors, const struct product *p) {
    if (vectors > BLOCK_VECTORS || words * vectors > HELD) return false;
    if (needs_no_adjusting(FLOATS, p)) pass_rows(words, vectors, true, *p);
    else pass_rows(words, vectors, false, *p);
    return true;
}

bool multiply_short(const struct product *p) {
    const bool is_one_run = p->dot == FLOATS && p->segment_count == 1 && p->step == 1;
    if (VL < 8 || !is_one_run || p->segments->length > LONGEST || (VL < 16 && p->lanes % VL)) return false;
#define CASE(words, vectors) \
    case words *MOST_VECTORS + vectors: return pass_if_held(words, vectors, p);
#define CASES(words) CASE(words, 1) CASE(words, 2) CASE(words, 3) CASE(words, 4)
    switch (p->segments->length * MOST_VECTORS + ceil_div(p->lanes, VL)) {
        CASES(1) CASES(2) CASES(3) CASES(4) CASES(5) CASES(6) CASES(7) CASES(8) default : return false;
    }
}
