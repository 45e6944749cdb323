/* Scales each column of a panel to be as large as a row of the source. Scales are powers of two, so that is exact. */
#include "paired.h"

#ifdef ISA_avx512
#define EACH_VECTOR(v) UNROLLED (int v = 0; v < BLOCK_VECTORS; v++)
#define EACH_SEGMENT(s) for (const struct segment *s = p->segments; s < p->segments + p->segment_count; s++)

bool choose_scales(struct columns *c, const struct product *p, const float *panel, float mean_square) {
    vf peaks[BLOCK_VECTORS] = {0}, all = {0};
    EACH_SEGMENT(segment)
    for (int64_t word = segment->panel; word < segment->panel + segment->length; word++)
        EACH_VECTOR (v) peaks[v] = larger_magnitude(peaks[v], vf_load(panel + word * PANEL + v * VL));
    EACH_VECTOR (v) all = vf_max(all, vf_where(first_lanes(c->lanes - v * VL), peaks[v]));
    const vf highest = vf_splat(_mm512_reduce_max_ps(all)),
             wanted = vf_sqrt(vf_splat(mean_square)) * 4; /* a peak is about three times the rest */
    EACH_VECTOR (v) {
        const vf peak = vf_select(vf_equal(peaks[v], (vf){0}), highest, peaks[v]);
        const vf scale = vf_clamp(wanted / peak, vf_splat(0x1p-126f), vf_splat(0x1p126f));
        c->scales[v] = (vf)((vi)scale & 0x7f800000), c->squares[v] = (vf){0}, c->bits[v] = (vi){0};
    }
    return highest[0] > 0;
}

void scale_chunk(struct columns *c, const struct product *p, const float *panel, float *to) {
    vf scales[BLOCK_VECTORS], pairs[BLOCK_VECTORS] = {0}, squares[TRIPLE][BLOCK_VECTORS] = {0};
    vi bits[BLOCK_VECTORS];
    EACH_VECTOR (v) scales[v] = c->scales[v], bits[v] = c->bits[v];
    EACH_SEGMENT(segment) {
        const float *from = panel + segment->panel * PANEL, *const end = from + segment->length * PANEL;
        vf b[TRIPLE];
#define SCALE(k, v, sign) \
    b[k] = held(vf_load(from + k * PANEL + v * VL)), bits[v] |= (vi)b[k], b[k] *= sign > 0 ? scales[v] : -scales[v], \
    squares[k][v] += b[k] * b[k], vf_store(to + k * PANEL + v * VL, b[k])
        while (end - from >= TRIPLE * PANEL)
            UNROLLED (int sign = -1; sign <= 1; sign += 2) {
                if (end - from < TRIPLE * PANEL) break;
                EACH_VECTOR (v) {
                    UNROLLED (int k = 0; k < TRIPLE; k++) SCALE(k, v, sign);
                    pairs[v] -= sign > 0 ? b[0] * b[1] : -b[0] * b[1];
                }
                from += TRIPLE * PANEL, to += TRIPLE * PANEL;
            }
        for (; from < end; from += PANEL, to += PANEL)
            EACH_VECTOR (v) SCALE(0, v, 1);
    }
    EACH_VECTOR (v)
        c->pairs[v] = pairs[v], c->bits[v] = bits[v], c->squares[v] += squares[0][v] + squares[1][v] + squares[2][v];
}

/* A usual row's largest sum is 1 / sqrt(words) of the squares of its terms. Its errors are about 2^-24 of those, or up
 * to eight times that if its words repeat in step with the signs, and so all round alike. */
static float least_share(int64_t words) { return 1 / fminf(16 * sqrtf((float)words), 400); }

bool settle_columns(const struct columns *c, int64_t words, float usual, struct ending *ending) {
    vf most = {0}, factor = {0};
    vmask skewed = 0;
    EACH_VECTOR (v) {
        const vmask counts = first_lanes(c->lanes - v * VL) & ~vi_equal(c->bits[v] & INT32_MAX, (vi){0});
        skewed |= counts & ~is_near(c->squares[v], usual), most = vf_max(most, vf_where(counts, c->squares[v]));
        ending->factors[v] = vf_where(counts, 1 / c->scales[v]), factor = vf_max(factor, ending->factors[v]);
    }
    ending->squares = _mm512_reduce_max_ps(most), ending->least = _mm512_reduce_max_ps(factor) * least_share(words);
    return !skewed;
}
#endif
