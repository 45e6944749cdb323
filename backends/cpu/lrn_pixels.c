/* The usual LRN on channels that fill whole vectors, without AVX-512. Shifting a vector's neighbours into it takes more
 * steps than loading them, so squares go to scratch, with zeros between pixels, and a window is some unaligned loads.
 */
#include "lrn_pipeline.h"

#ifndef ISA_avx512
/* Two banks of scratch take turns. Their parts lie a constant apart, which saves registers. */
enum { PART = 4 * MOST_SPACED + 512, SQUARES = 0, SPREAD = PART, SCALED = 2 * PART, BANK = 3 * PART };

/* A line is a few pixels. One loop squares the next, scales this one, and finishes the gradient of the last. */
struct lines {
    const char *next_x, *x, *last_x, *gradient;
    char *out;
    char *read, *written; /* banks */
    const struct lrn_pair *pairs, *end;
    int64_t before, after, ahead;
    float alpha, k;
    bool stream;
};

INLINE int delay(struct loop_shape shape) { return shape.backward ? 2 : LONGEST_DELAY; }

/* The vector that starts a lane after `low`, given the one that starts two after. */
INLINE vf between(vf low, vf high) {
#ifdef ISA_avx2
    return _mm256_shuffle_ps(low, high, _MM_SHUFFLE(2, 1, 2, 1));
#else
    return (vf){low[1], low[2], high[1], high[2]};
#endif
}

/* Only every other tap is loaded, since those between them add up to what lies between two of their sums. */
INLINE void sum_windows(struct loop_shape shape, int64_t before, int64_t after, const char *part, struct lrn_pair pair,
                        vf sums[2]) {
    if (shape.reach) before = after = shape.reach;
    const int64_t taps = before + after + 1, last = taps & -2;
    const float *first[2];
    vf inner[2] = {0};
    BOTH (u) first[u] = (const float *)(part + pair.places[u]) - before;
    if (last > 2)
        BOTH (u) inner[u] = held(vf_load(first[u] + 2));
    for (int64_t t = 4; t < last; t += 2)
        BOTH (u) inner[u] += vf_load(first[u] + t);
    BOTH (u) {
        const vf end = held(vf_load(first[u] + last));
        vf low = vf_load(first[u]), high = end;
        if (shape.reach != 1) low += inner[u], high += inner[u];
        sums[u] = (taps % 2 ? low + end : low) + between(low, high);
    }
}

INLINE vf load(const char *line, struct lrn_pair pair, int u) { return vf_load(line + pair.at + 4 * VL * u); }

INLINE void fetch(const struct lines *l, const char *line, struct lrn_pair pair) {
    prefetch(opaque(line + pair.at), l->ahead);
}

INLINE void square(const struct lines *l, struct lrn_pair pair) {
    BOTH (u) {
        const vf x = held(load(l->next_x, pair, u));
        vf_store(l->written + SQUARES + pair.places[u], x * x);
    }
}

INLINE void put(const struct lines *l, struct lrn_pair pair, const vf out[2]) {
    if (__builtin_expect(l->stream, false)) {
        BOTH (u) stream_vector(l->out + pair.at + 4 * VL * u, (vi)out[u]);
    } else {
        BOTH (u) vf_store(l->out + pair.at + 4 * VL * u, out[u]);
        fetch(l, l->out, pair);
    }
}

INLINE void scale(struct loop_shape shape, const struct lines *l, struct lrn_pair pair, const struct pipeline *p) {
    const char *from = (shape.backward ? l->gradient : l->x) + pair.at;
    vf scaled[2];
    scale_both(p, delay(shape), from, from + 4 * VL, scaled);
    if (!shape.backward) return put(l, pair, scaled);
    fetch(l, l->gradient, pair);
    BOTH (u) {
        const vf share = load(l->x, pair, u) / p->base[delay(shape) - 1][u];
        vf_store(l->written + SCALED + pair.places[u], scaled[u]);
        vf_store(l->written + SPREAD + pair.places[u], scaled[u] * share);
    }
}

/* A gradient gathers over the mirrored window. */
INLINE void finish(struct loop_shape shape, const struct lines *l, struct lrn_pair pair) {
    vf sums[2], out[2];
    sum_windows(shape, l->after, l->before, l->read + SPREAD, pair, sums);
    BOTH (u)
        out[u] =
            vf_load(l->read + SCALED + pair.places[u]) - held(1.5f * l->alpha * load(l->last_x, pair, u)) * sums[u];
    put(l, pair, out);
}

INLINE void start(struct loop_shape shape, bool finishes, const struct lines *l, struct lrn_pair pair,
                  struct pipeline *p) {
    vf sums[2];
    advance(p), sum_windows(shape, l->before, l->after, l->read + SQUARES, pair, sums);
    BOTH (u) p->base[0][u] = l->k + l->alpha * sums[u];
    fetch(l, l->next_x, pair), square(l, pair);
    if (finishes) finish(shape, l, pair);
}

INLINE void run_lines(struct loop_shape shape, bool finishes, const struct lines *l) {
    struct pipeline p = empty_pipeline();
    const struct lrn_pair *pair = l->pairs;
    UNROLLED (int i = 0; i < delay(shape); i++, pair++) start(shape, finishes, l, *pair, &p);
    for (; pair < l->end; pair++) {
        /* Both before any store: where speculation is restricted, a load waits for the addresses of earlier stores. */
        const struct lrn_pair ready = pair[-delay(shape)], next = *pair;
        scale(shape, l, ready, &p), start(shape, finishes, l, next, &p);
    }
    UNROLLED (int i = -delay(shape); i < 0; i++) scale(shape, l, pair[i], &p), advance(&p);
}

INLINE void swap_banks(struct lines *l) {
    char *const written = l->written;
    l->written = l->read, l->read = written;
}

static char *find_banks(const struct lrn_plan *plan, char *scratch) {
    for (int bank = 0; bank < 2 && !*scratch; bank++)
        for (int part = 0; part <= plan->backward; part++)
            memset(scratch + 64 + bank * BANK + part * PART, 0, 4 * plan->pitch);
    *scratch = true;
    return scratch + 64;
}

static struct work pixels_work(struct job *job) {
    return (void)job, (struct work){.scratch = 64 + 2 * BANK, .zeroed = 1};
}

/* The last line overlaps the one before it. */
INLINE void run_tile(struct loop_shape shape, const struct job *job, void *scratch, const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const int64_t step = 4 * plan->line_pixels * plan->block;
    const int64_t first = 4 * tile->offset, last = first + 4 * tile->segments * plan->block - step;
    char *const banks = find_banks(plan, scratch);
    struct lines l = {.next_x = (const char *)job->src + first,
                      .read = banks,
                      .written = banks + BANK,
                      .pairs = plan->pairs,
                      .end = plan->pairs + plan->pair_count,
                      .before = plan->along[0],
                      .after = plan->along[1],
                      .ahead = 2 * step,
                      .alpha = job->alpha,
                      .k = job->k,
                      .stream = plan->stream && (uintptr_t)job->out % (4 * VL) == 0};
    for (const struct lrn_pair *pair = l.pairs; pair < l.end; pair++) square(&l, *pair);
    for (int64_t at = first, next;; at = next) {
        next = min(at + step, last), swap_banks(&l);
        l.x = l.next_x, l.next_x = (const char *)job->src + next, l.gradient = element(job->diff_dst, at, U8);
        if (!shape.backward) l.out = (char *)job->out + at;
        shape.backward &&at > first ? run_lines(shape, true, &l) : run_lines(shape, false, &l);
        l.last_x = l.x, l.out = (char *)job->out + at;
        if (at == last) break;
    }
    swap_banks(&l);
    for (const struct lrn_pair *pair = l.pairs; shape.backward && pair < l.end; pair++) finish(shape, &l, *pair);
}

DEFINE_NORMALISE(normalise_pixels, along)

const struct method in_pixels = {pixels_work, normalise_pixels};
#endif
