/* The usual LRN on blocks of one AVX-512 vector. It goes along one block at a time, with those on either side: to go
 * across them all would read as many streams at once, which often share the sets of the caches. */
#include "lrn_lanes.h"
#include "lrn_pipeline.h"

#ifdef ISA_avx512
enum { DELAY = LONGEST_DELAY, PAIR = 2 * VL };

/* Some pixels of one block. A gradient's `out` is the block before, whose mirrored windows this one completes. */
struct block {
    const float *before, *own, *after, *gradient;
    const float *soon[3]; /* what the next block will first touch: of the source, the gradient and the result */
    float *out;
    float *scaled, *spread, *earlier_spread; /* of the block before, and for the last, of the one before that */
    int64_t reach;
    float alpha, k;
};

/* A window reaches under half a vector, so one holds what it needs of both neighbours. */
INLINE vf neighbours(vf before, vf after) { return vf_select(first_lanes(VL / 2), after, before); }

/* In the order of lrn_chains.c, whose bits this must give. */
INLINE vf window_sums(struct loop_shape shape, const struct block *b, vf own, vf others) {
    if (shape.reach == 2)
        return own + SHIFTED(own, others, 1) + SHIFTED(own, others, 2) +
               (SHIFTED(others, own, VL - 2) + SHIFTED(others, own, VL - 1));
    return sum_neighbours((struct shape){BLOCK_LINES, shape.reach ? 2 * shape.reach + 1 : 0}, b->reach, NULL, 0, others,
                          own, others);
}

INLINE void find_bases(struct loop_shape shape, const struct block *b, const int64_t at[2], struct pipeline *p) {
    advance(p);
    BOTH (u) {
        const vf own = held(vf_load(b->own + at[u])),
                 others = neighbours(vf_load(b->before + at[u]), vf_load(b->after + at[u]));
        p->base[0][u] = b->k + b->alpha * window_sums(shape, b, held(own * own), held(others * others));
    }
}

INLINE vf gradient_before(struct loop_shape shape, const struct block *b, int64_t i, int64_t at, vf spread) {
    const vf sums = window_sums(shape, b, vf_load(b->spread + i), neighbours(vf_load(b->earlier_spread + i), spread));
    return vf_load(b->scaled + i) - held(1.5f * b->alpha * vf_load(b->before + at)) * sums;
}

/* `i` is the pair's place in scratch. */
INLINE void finish(struct loop_shape shape, const struct block *b, int64_t i, const int64_t at[2],
                   const struct pipeline *p, bool stream) {
    const float *from = shape.backward ? b->gradient : b->own;
    vf out[2];
    scale_both(p, DELAY, from + at[0], from + at[1], out);
    if (shape.backward)
        BOTH (u) {
            const vf scaled = out[u], spread = held(scaled * (vf_load(b->own + at[u]) / p->base[DELAY - 1][u]));
            out[u] = gradient_before(shape, b, i + u * VL, at[u], spread);
            vf_store(b->scaled + i + u * VL, scaled), vf_store(b->earlier_spread + i + u * VL, spread);
        }
    BOTH (u) put_lanes((int32_t *)b->out + at[u], (vi)out[u], false, stream);
}

INLINE void fetch_pair(struct loop_shape shape, const struct block *b, int64_t i, bool stream) {
    UNROLLED (int t = 0; t < 3 - stream; t++)
        BOTH (u)
            if (t != 1 || shape.backward) prefetch(b->soon[t], 4 * (i + u * VL));
}

/* An odd last pixel is both of its pair. */
INLINE void run_block(struct loop_shape shape, const struct block *b, int64_t length, bool stream) {
#define WHOLE_PAIR(i) (const int64_t[]){i, (i) + VL}
#define ANY_PAIR(i) \
    (const int64_t[]) { min(i, length - VL), min((i) + VL, length - VL) }
    struct pipeline p = empty_pipeline();
    int64_t i = 0;
    UNROLLED (; i < DELAY * PAIR; i += PAIR) fetch_pair(shape, b, i, stream), find_bases(shape, b, ANY_PAIR(i), &p);
    for (; i + PAIR <= length; i = (int64_t)opaque((const void *)(i + PAIR))) {
        fetch_pair(shape, b, i, stream);
        finish(shape, b, i - DELAY * PAIR, WHOLE_PAIR(i - DELAY * PAIR), &p, stream),
            find_bases(shape, b, WHOLE_PAIR(i), &p);
    }
    for (; i < length + DELAY * PAIR; i += PAIR) {
        finish(shape, b, i - DELAY * PAIR, ANY_PAIR(i - DELAY * PAIR), &p, stream);
        i < length ? find_bases(shape, b, ANY_PAIR(i), &p) : advance(&p);
    }
}

enum { ZEROS_LINE, UNWANTED_LINE, SCALED_LINE, SPREAD_LINES, SCRATCH_LINES = SPREAD_LINES + 2 };

static int64_t line_floats(const struct lrn_plan *plan) { return round_up(plan->segments.tile * VL, PAIR); }

static struct work blocks_work(struct job *job) {
    const size_t line = 4 * line_floats(job->plan);
    return (struct work){.scratch = SCRATCH_LINES * line, .zeroed = SCRATCH_LINES * line};
}

INLINE void run_tile(struct loop_shape shape, const struct job *job, void *memory, const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const int64_t plane = plan->lanes.stride, blocks = plan->lanes.extent / VL, length = tile->segments * VL,
                  line = line_floats(plan);
    float *const scratch = memory, *const zeros = scratch + ZEROS_LINE * line,
                 *const spreads = scratch + SPREAD_LINES * line;
    const bool streams = plan->stream && (uintptr_t)job->out % (4 * VL) == 0;
    struct block b = {
        .scaled = scratch + SCALED_LINE * line, .reach = plan->along[0], .alpha = job->alpha, .k = job->k};
    if (shape.backward) memset(spreads + line, 0, 4 * line);
#define BLOCK(tensor, number, otherwise) \
    ((number) >= 0 && (number) < blocks ? (float *)(tensor) + tile->offset + (number) * plane : (otherwise))
#define SOON(tensor, number) \
    element(tensor, tile->offset + ((number) < blocks ? (number) * plane : ((number) - blocks) * plane + onward), F32)
    const int64_t onward =
        (tile->offset + length) % plane ? length : (blocks - 1) * plane + length; /* to the next tile */
    for (int64_t n = 0; n < blocks + shape.backward; n++) {
        b.before = BLOCK(job->src, n - 1, zeros), b.own = BLOCK(job->src, n, zeros),
        b.after = BLOCK(job->src, n + 1, zeros);
        b.soon[0] = SOON(job->src, n + 2), b.soon[1] = SOON(job->diff_dst, n + 1),
        b.soon[2] = SOON(job->out, n + !shape.backward);
        if (shape.backward) b.gradient = BLOCK(job->diff_dst, n, zeros);
        b.out = BLOCK(job->out, n - shape.backward, scratch + UNWANTED_LINE * line);
        b.earlier_spread = spreads + n % 2 * line, b.spread = spreads + (n + 1) % 2 * line;
        if (n < blocks && streams && n >= shape.backward) run_block(shape, &b, length, true);
        else if (n < blocks) run_block(shape, &b, length, false);
        else
            for (int64_t i = 0; i < length; i += VL)
                put_lanes((int32_t *)b.out + i, (vi)gradient_before(shape, &b, i, i, (vf){0}), false, streams);
    }
}

DEFINE_NORMALISE(normalise_blocks, along)

const struct method in_blocks = {blocks_work, normalise_blocks};
#endif
