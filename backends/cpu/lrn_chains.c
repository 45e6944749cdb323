/* The usual LRN on channels that lie in lanes, with nothing stored but the result. That takes AVX-512's 32 registers.
 * A chain is the vectors that hold a pixel's channels in order, or a packed line's. Two chains go side by side. */
#include "lrn_lanes.h"

#ifdef ISA_avx512
enum { CHAINS = 2, VECTORS_AHEAD = 24 };
#define EACH_CHAIN(c) UNROLLED (int c = 0; c < CHAINS; c++)

/* A vector's work is a hundred cycles of steps that wait on each other, and the processor does not look far enough
 * ahead to overlap them. So each turn of the loop takes a different vector through each of these. */
enum { FIND_BASES, HALVE, FIND_ROOTS, SCALE, JOIN_WINDOW, FINISH, PHASES };

struct chains {
    const char *x, *gradient;
    char *out;
    int64_t length, step, apart; /* a chain's vectors; bytes from each to the next, and to the chain beside it */
    int64_t turn, last;          /* bytes from a chain's end to its successor's start; where the last one starts */
    int64_t reach, ahead;
    const vmask *inside;
    float alpha, k, pull;
    bool stream;
};

/* A chain's last two vectors. A window of five keeps the earlier one's lanes added in pairs, which saves two steps. */
struct window {
    vf before, own;
};

/* What each phase leaves for the next. */
struct pipeline {
    struct {
        int64_t at, number;
    } places[PHASES];
    struct window squares[CHAINS], spread[CHAINS];
    vf bases[SCALE][CHAINS], half[CHAINS], root[CHAINS], next_spread[CHAINS], next_scaled[CHAINS], scaled[CHAINS];
};

INLINE bool keeps_pairs(struct shape shape) { return shape.taps == 5 && shape.lines != PACKED_LINES; }

INLINE struct window first_window(struct shape shape, vf own) {
    return (struct window){keeps_pairs(shape) ? SHIFTED((vf){0}, own, 1) : (vf){0}, own};
}

/* Sums the windows of a chain's vector of this `number`, and moves on to `next`, which may start another chain. */
INLINE vf slide(struct shape shape, const struct chains *chains, int64_t number, struct window *window, vf next,
                bool ends) {
    const vf before = window->before, own = window->own, after = ends ? (vf){0} : next;
    const vf kept = keeps_pairs(shape) ? own + SHIFTED(own, after, 1) : own;
    *window = ends ? first_window(shape, next) : (struct window){kept, next};
    return keeps_pairs(shape) ? kept + SHIFTED(own, after, 2) + SHIFTED(before, kept, VL - 2)
                              : sum_neighbours(shape, chains->reach, chains->inside, number, before, own, after);
}

INLINE vf load(const struct chains *chains, const char *from, int64_t at, int chain) {
    return vf_load(opaque(from + at) + chain * chains->apart);
}

INLINE void fetch(const struct chains *chains, const char *from, int64_t at) {
    from = opaque((const void *)((uintptr_t)from + at));
    EACH_CHAIN (c) prefetch(from, c * chains->apart);
}

INLINE vf square_at(const struct chains *chains, int64_t at, int chain) {
    const vf x = held(load(chains, chains->x, at, chain));
    return held(x * x);
}

INLINE void put(const struct chains *chains, int64_t at, const vf out[CHAINS]) {
    char *to = (char *)opaque(chains->out + at);
    if (chains->stream) {
        EACH_CHAIN (c) stream_vector(to + c * chains->apart, (vi)out[c]);
    } else {
        EACH_CHAIN (c) vf_store(to + c * chains->apart, out[c]), prefetch(to, chains->ahead + c * chains->apart);
    }
}

/* After the last chains it goes round them again, so the loop needs no other ending. */
INLINE void find_bases(struct shape shape, bool backward, const struct chains *chains, struct pipeline *p) {
    int64_t at = p->places[FIND_BASES].at, number = p->places[FIND_BASES].number;
    const int64_t soon = (int64_t)opaque((const void *)(at + chains->ahead));
    vf *const base = p->bases[FIND_BASES];
    fetch(chains, chains->x, soon);
    if (backward) fetch(chains, chains->gradient, soon);
    if (__builtin_expect(number + 1 < chains->length, true)) {
        at = (int64_t)opaque((const void *)(at + chains->step));
        EACH_CHAIN (c) base[c] = slide(shape, chains, number, p->squares + c, square_at(chains, at, c), false);
        number++;
    } else {
        at = min(at + chains->turn, chains->last);
        EACH_CHAIN (c) base[c] = slide(shape, chains, number, p->squares + c, square_at(chains, at, c), true);
        number = 0;
    }
    p->places[FIND_BASES].at = at, p->places[FIND_BASES].number = number;
}

INLINE void find_roots(const struct chains *chains, struct pipeline *p) {
    EACH_CHAIN (c) p->root[c] = vf_rough_rsqrt(p->half[c]), p->bases[FIND_ROOTS][c] = p->bases[HALVE][c];
    EACH_CHAIN (c) p->bases[HALVE][c] = chains->k + chains->alpha * p->bases[FIND_BASES][c];
    EACH_CHAIN (c) p->half[c] = half_power(p->bases[HALVE][c]);
}

INLINE void scale(bool backward, const struct chains *chains, struct pipeline *p) {
    const int64_t at = p->places[SCALE].at;
    const vf *const base = p->bases[FIND_ROOTS];
    EACH_CHAIN (c) {
        const vf v = load(chains, backward ? chains->gradient : chains->x, at, c);
        const vf scaled = times_three_quarter_factor(v, base[c], p->half[c], p->root[c]);
        p->scaled[c] = p->next_scaled[c], p->next_scaled[c] = scaled;
        if (backward) p->next_spread[c] = held(scaled * (load(chains, chains->x, at, c) / base[c]));
    }
}

INLINE void finish(struct shape shape, const struct chains *chains, struct pipeline *p, vf sum[CHAINS]) {
    const int64_t at = p->places[FINISH].at, number = p->places[FINISH].number;
    if (__builtin_expect(p->places[JOIN_WINDOW].number != 0, true))
        EACH_CHAIN (c) sum[c] = slide(shape, chains, number, p->spread + c, p->next_spread[c], false);
    else
        EACH_CHAIN (c) sum[c] = slide(shape, chains, number, p->spread + c, p->next_spread[c], true);
    EACH_CHAIN (c) sum[c] = held(p->scaled[c]) - held(chains->pull * load(chains, chains->x, at, c)) * sum[c];
}

/* `furthest` is the phase that the first vector has reached. */
INLINE void take_turn(struct shape shape, bool backward, const struct chains *chains, struct pipeline *p,
                      int furthest) {
    const int64_t at = p->places[furthest].at;
    vf gradient[CHAINS];
    if (furthest == FINISH) finish(shape, chains, p, gradient);
    if (furthest == JOIN_WINDOW)
        EACH_CHAIN (c) p->spread[c] = first_window(shape, p->next_spread[c]);
    if (furthest >= SCALE) scale(backward, chains, p);
    find_roots(chains, p);
    UNROLLED (int phase = FINISH; phase > FIND_BASES; phase--) p->places[phase] = p->places[phase - 1];
    find_bases(shape, backward, chains, p);
    /* Last, because a later load with the same place in its page would wait for it. */
    if (furthest == (backward ? FINISH : SCALE)) put(chains, at, backward ? gradient : p->next_scaled);
}

INLINE void run_chains(struct shape shape, bool backward, const struct job *job, const vmask *inside, int64_t offset,
                       int64_t count) {
    const struct lrn_plan *plan = job->plan;
    const bool in_blocks = shape.lines == BLOCK_LINES;
    const int64_t length = (in_blocks ? plan->lanes.extent : plan->pitch) / VL,
                  step = 4 * (in_blocks ? plan->lanes.stride : VL);
    const int64_t apart = 4 * (in_blocks ? VL : count < CHAINS ? 0 : plan->pitch);
    const struct chains chains = {.x = element(job->src, offset, F32),
                                  .gradient = element(job->diff_dst, offset, F32),
                                  .out = element(job->out, offset, F32),
                                  .length = length,
                                  .step = step,
                                  .apart = apart,
                                  .turn = CHAINS * apart - (length - 1) * step,
                                  .last = (count - CHAINS) * apart,
                                  .reach = plan->along[0],
                                  .ahead =
                                      in_blocks ? 4 * VL * CHAINS * ceil_div(VECTORS_AHEAD, CHAINS * length) : 4096,
                                  .inside = inside,
                                  .alpha = job->alpha,
                                  .k = job->k,
                                  .pull = 1.5f * job->alpha,
                                  .stream = plan->stream && (uintptr_t)job->out % (4 * VL) == 0};
    struct pipeline p = {0};
    EACH_CHAIN (c) p.squares[c] = first_window(shape, square_at(&chains, 0, c));
    const int last_phase = backward ? FINISH : SCALE;
    UNROLLED (int phase = FIND_BASES; phase < last_phase; phase++) take_turn(shape, backward, &chains, &p, phase);
    for (int64_t left = ceil_div(count, CHAINS) * length; left > 0; left--)
        take_turn(shape, backward, &chains, &p, last_phase);
}

void normalise_chains(const struct job *job, const vmask *inside, int64_t offset, int64_t count) {
    if (!count) return;
    const int64_t taps = 2 * job->plan->along[0] + 1;
#define RUN_TAPS(kind, taps) \
    (job->plan->backward ? run_chains((struct shape){kind, taps}, true, job, inside, offset, count) \
                         : run_chains((struct shape){kind, taps}, false, job, inside, offset, count))
#define RUN(kind) \
    case kind: taps == 5 ? RUN_TAPS(kind, 5) : taps == 3 ? RUN_TAPS(kind, 3) : RUN_TAPS(kind, 0); break;
    switch (job->plan->direct) {
        RUN(BLOCK_LINES)
        RUN(PIXEL_LINES)
        RUN(PACKED_LINES)
    }
}

static struct work no_scratch(struct job *job) { return (void)job, (struct work){0}; }

static void normalise_pixels(const struct job *job, void *scratch, const struct tile *tile) {
    (void)scratch, normalise_chains(job, NULL, tile->offset, tile->segments);
}

const struct method in_pixels = {no_scratch, normalise_pixels};
#endif
