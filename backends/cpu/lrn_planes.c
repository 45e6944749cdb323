/* The usual LRN on planes, read where they lie. Two channels go side by side, since their windows share all but a tap.
 */
#include "lrn_pipeline.h"

enum { DELAY = LONGEST_DELAY };
enum { SKEW = 256 }; /* floats that prefetching trails by: planes may share a cache set, which the taps fill */

/* Some pixels of two channels. A gradient's `out` is `before` channels back, where the mirrored windows are complete.
 */
struct channels {
    const float *const *x; /* from the first one's first tap to the second one's last */
    const float *gradient[2];
    float *out[2];
    int64_t before, after, ahead;
    float alpha, k;
};

/* For each vector of pixels, a gradient carries on the sums of its unfinished windows, and then their first terms. */
INLINE int64_t carried_vectors(int64_t before, int64_t after) { return 2 * before + after; }

INLINE vf add_square(vf sum, const float *from) {
    const vf v = held(vf_load(from));
    return add_times(sum, v, v);
}

INLINE void find_bases(const struct channels *c, int64_t i, struct pipeline *p) {
    const int64_t taps = c->before + c->after + 1;
    const vf first = held(vf_load(c->x[1] + i));
    vf shared = first * first;
    advance(p);
    for (int64_t t = 2; t < taps; t++) shared = add_square(shared, c->x[t] + i);
    BOTH (u) p->base[0][u] = c->k + c->alpha * add_square(shared, c->x[u * taps] + i);
}

/* Two leave the front of a queue, and two join it. Those that stay may gain the first. */
INLINE void move_up(vf *queue, int64_t length, bool adds, vf first, vf second) {
    for (int64_t i = 0; i < length - 2; i++) queue[i] = adds ? queue[i + 2] + first : queue[i + 2];
    if (length > 1) queue[length - 2] = first;
    if (length > 0) queue[length - 1] = second;
}

INLINE void finish_gradients(const struct channels *c, int64_t i, const vf spread[2], vf *sums, vf scaled[2]) {
    const int64_t unfinished = c->before + c->after;
    vf out[2], *const terms = sums + unfinished;
    const vf both = spread[0] + spread[1], windows[2] = {sums[0] + spread[0], unfinished > 1 ? sums[1] + both : both};
    BOTH (u) {
        const vf term = u < c->before ? terms[u] : c->before ? scaled[0] : scaled[u];
        out[u] = term - held(1.5f * c->alpha * vf_load(c->x[u] + i)) * windows[u];
    }
    move_up(sums, unfinished, true, both, spread[1]), move_up(terms, c->before, false, scaled[0], scaled[1]);
    BOTH (u) scaled[u] = out[u];
}

INLINE void finish(struct loop_shape shape, const struct channels *c, int64_t i, const struct pipeline *p,
                   vf **carried) {
    const float *const *from = shape.backward ? c->gradient : c->x + c->before;
    vf out[2];
    scale_both(p, DELAY, from[0] + i, from[1] + i, out);
    if (shape.backward) {
        vf spread[2]; /* held, or the loop and its tail might fuse different products, and round apart */
        BOTH (u) out[u] = held(out[u]);
        BOTH (u) spread[u] = held(out[u] * (vf_load(c->x[c->before + u] + i) / p->base[DELAY - 1][u]));
        finish_gradients(c, i, spread, *carried, out);
        *carried += carried_vectors(c->before, c->after);
    }
    BOTH (u) vf_store(c->out[u] + i, out[u]);
}

/* The last vector overlaps the one before it. */
INLINE void run_channels(struct loop_shape shape, const struct channels *c, int64_t length, vf *carried) {
    const int64_t last = length - VL;
    struct pipeline p = empty_pipeline();
    int64_t i = 0;
    UNROLLED (; i < DELAY * VL; i += VL) find_bases(c, i, &p);
    for (; i + LINE <= last; i = (int64_t)opaque((const void *)(i + LINE))) {
        const int64_t soon = (int64_t)opaque((const void *)(i + c->ahead));
        BOTH (u) {
            prefetch(c->x[c->before + c->after + u], 4 * soon), prefetch(c->out[u], 4 * soon);
            if (shape.backward) prefetch(c->gradient[u], 4 * soon);
        }
        UNROLLED (int64_t at = i, n = 0; n < LINE / VL; n++, at += VL)
            finish(shape, c, at - DELAY * VL, &p, &carried), find_bases(c, at, &p);
    }
    for (; i < length + DELAY * VL; i += VL) {
        finish(shape, c, min(i - DELAY * VL, last), &p, &carried);
        i < length ? find_bases(c, min(i, last), &p) : advance(&p);
    }
}

/* Past the last channel there are only windows to finish. */
INLINE void run_out(const struct channels *c, int64_t length, vf *carried) {
    for (int64_t next = 0; next < length; next += VL, carried += carried_vectors(c->before, c->after)) {
        const int64_t i = min(next, length - VL);
        vf out[2] = {0};
        finish_gradients(c, i, (vf[2]){0}, carried, out);
        BOTH (u) vf_store(c->out[u] + i, out[u]);
    }
}

struct scratch {
    float *zeros, *unwanted; /* for channels that the image lacks, and results that the tile does */
    vf *carried;
    const float **x;
};

static size_t carried_bytes(const struct lrn_plan *plan) {
    return plan->backward * 4 * round_up(plan->pitch, VL) * carried_vectors(plan->across[0], plan->across[1]);
}

static struct scratch carve(const struct lrn_plan *plan, struct arena *arena) {
    struct scratch scratch;
    scratch.zeros = take(arena, 4 * plan->pitch), scratch.unwanted = take(arena, 4 * plan->pitch);
    scratch.carried = take(arena, carried_bytes(plan));
    scratch.x = take(arena, (plan->across[0] + plan->across[1] + 2) * sizeof *scratch.x);
    return scratch;
}

static struct work planes_work(struct job *job) {
    struct arena needed = {0};
    carve(job->plan, &needed);
    return (struct work){.scratch = needed.used, .zeroed = 4 * job->plan->pitch};
}

/* Every tile pairs the same channels, or their rounding would depend on the number of threads. */
INLINE void run_tile(struct loop_shape shape, const struct job *job, void *memory, const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const struct scratch scratch = carve(plan, &(struct arena){memory, 0});
    const int64_t before = shape.reach ? shape.reach : plan->across[0],
                  after = shape.reach ? shape.reach : plan->across[1];
    const int64_t plane = plan->lines.stride, lag = shape.backward * before;
    const float *in_registers[2 * MOST_FIXED_REACH + 2], **x = shape.reach ? in_registers : scratch.x;
    struct channels c = {.x = x,
                         .before = before,
                         .after = after,
                         .ahead = 2 * plane - min(plane / 2, SKEW),
                         .alpha = job->alpha,
                         .k = job->k};
    if (shape.backward) memset(scratch.carried, 0, carried_bytes(plan));
#define PLANE(tensor, channel, first, end, otherwise) \
    ((channel) >= (first) && (channel) < (end) ? (float *)(tensor) + tile->offset + (channel) * plane : (otherwise))
#define READ(tensor, channel) PLANE(tensor, channel, 0, plan->lines.extent, scratch.zeros)
    for (int64_t channel = max(tile->first - shape.backward * after, 0) & -2; channel < tile->end + lag; channel += 2) {
        for (int64_t t = 0; t < before + after + 2; t++) x[t] = READ(job->src, channel - before + t);
        BOTH (u) {
            if (shape.backward) c.gradient[u] = READ(job->diff_dst, channel + u);
            c.out[u] = PLANE(job->out, channel - lag + u, tile->first, tile->end, scratch.unwanted);
        }
        if (shape.backward && channel >= plan->lines.extent) run_out(&c, tile->lanes, scratch.carried);
        else run_channels(shape, &c, tile->lanes, scratch.carried);
    }
}

DEFINE_NORMALISE(normalise_planes, across)

const struct method in_planes = {planes_work, normalise_planes};
