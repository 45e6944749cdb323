/* The usual problem: f32 across channels with beta 3/4. Lines are read where they lie, and written in their place. */
#include "lrn_lanes.h"

/* At least STRIDE floats. Its windows lie in `terms`: all their planes, or a block and its neighbours, or the line. */
struct line {
    const float *const *terms;
    int64_t term_count, length, reach;
    const vmask *inside;
    const float *x, *gradient;
    float *scaled, *spread, *out; /* as in lrn.c */
    int64_t ahead;                /* in bytes, from `x` to what is read soon */
    bool stream;
};

struct scratch {
    bool *has_masks;
    float *zeros, *scaled, *spread; /* a line, and two rings of them */
    float *ragged;                  /* a line each of the source, the gradient and the result */
    vmask *inside;
    const float **terms;
};

INLINE void sum_shifted(struct shape shape, bool squares, const struct line *line, int64_t i, vf sum[TOGETHER]) {
    vf v[3 * TOGETHER];
    const int step = shape.lines == BLOCK_LINES ? 3 : 1; /* in pixels, one vector's neighbour is the next one's own */
    if (shape.lines == BLOCK_LINES) {
        UNROLLED (int k = 0; k < 3 * TOGETHER; k++) v[k] = vf_load(line->terms[k % 3] + i + k / 3 * VL);
    } else {
        v[0] = i ? vf_load(line->terms[0] + i - VL) : (vf){0};
        EACH (u) v[u + 1] = vf_load(line->terms[0] + i + u * VL);
        v[TOGETHER + 1] = i + STRIDE < line->length ? vf_load(line->terms[0] + i + STRIDE) : (vf){0};
    }
    EACH (u) {
        vf *own = v + step * u + 1;
        UNROLLED (int k = -1; k <= 1; k++)
            if (squares && (k == 1 || u == 0 || step > 1)) own[k] = held(own[k] * own[k]);
        sum[u] = sum_neighbours(shape, line->reach, line->inside, (uint64_t)i / VL + u, own[-1], *own, own[1]);
    }
}

INLINE void sum_windows(struct shape shape, bool squares, const struct line *line, int64_t i, vf sum[TOGETHER]) {
    EACH (u) sum[u] = (vf){0};
    if (shape.lines != PLANE_LINES) sum_shifted(shape, squares, line, i, sum);
    else add_terms(squares, shape.taps ? shape.taps : line->term_count, line->terms, i, sum);
}

INLINE void put_group(struct shape shape, const struct line *line, int64_t i, const vf out[TOGETHER]) {
    if (shape.lines != PLANE_LINES && line->stream)
        EACH (u) stream_vector(line->out + i + u * VL, (vi)out[u]);
    else
        EACH (u) vf_store(line->out + i + u * VL, out[u]);
}

struct bases {
    vf base[TOGETHER], half[TOGETHER];
};

INLINE struct bases find_bases(struct shape shape, float alpha, float k, const struct line *line, int64_t i) {
    struct bases b;
    sum_windows(shape, true, line, i, b.base);
    EACH (u) b.base[u] = k + alpha * b.base[u], b.half[u] = half_power(b.base[u]);
    return b;
}

INLINE void scale_group(int stage, struct shape shape, const struct line *line, int64_t i, const struct bases *b) {
    UNROLLED (int at = 0; at < STRIDE; at += LINE) {
        prefetch(line->x + i + at, line->ahead);
        if (stage == PREPARE_GRADIENT) prefetch(line->gradient + i + at, line->ahead);
        if (!line->stream) prefetch(line->out + i + at, stage == NORMALISE ? 1024 : 0);
    }
    vf scaled[TOGETHER];
    three_quarter_factors(b->base, b->half, scaled);
    EACH (u) scaled[u] *= vf_load((stage == NORMALISE ? line->x : line->gradient) + i + u * VL);
    if (stage == NORMALISE) put_group(shape, line, i, scaled);
    else
        EACH (u) {
            vf_store(line->scaled + i + u * VL, scaled[u]);
            vf_store(line->spread + i + u * VL, scaled[u] * (vf_load(line->x + i + u * VL) / b->base[u]));
        }
}

/* The last group overlaps the one before it. Each group's bases are found a step early: the processor does not look
 * far enough ahead to overlap such long chains by itself. */
INLINE void run_line(int stage, struct shape shape, const struct lrn_plan *plan, struct line line) {
    const float alpha = plan->alpha, k = plan->k;
    const int64_t last = line.length - STRIDE, terms = shape.lines == PLANE_LINES   ? shape.taps
                                                       : shape.lines == BLOCK_LINES ? 3
                                                                                    : 1;
    const float *near[5]; /* a copy that can stay in registers */
    UNROLLED (int t = 0; t < terms; t++) near[t] = line.terms[t];
    if (terms) line.terms = near;
    if (stage == FINISH_GRADIENT) {
        for (int64_t next = 0; next < line.length; next += STRIDE) {
            const int64_t i = min(next, last);
            vf sum[TOGETHER];
            sum_windows(shape, false, &line, i, sum);
            EACH (u) sum[u] = vf_load(line.scaled + i + u * VL) - 1.5f * alpha * vf_load(line.x + i + u * VL) * sum[u];
            put_group(shape, &line, i, sum);
        }
        return;
    }
    struct bases now = find_bases(shape, alpha, k, &line, 0);
    for (int64_t i = 0; i < last; i += STRIDE) {
        const struct bases next = find_bases(shape, alpha, k, &line, min(i + STRIDE, last));
        scale_group(stage, shape, &line, i, &now), now = next;
    }
    scale_group(stage, shape, &line, last, &now);
}

/* A tile's lines are `first` to `end` of `count`, and a window reaches over some before its own and some after. */
struct lines {
    int64_t first, end, count, stride, length, before, after;
};

INLINE void run_lines(struct shape shape, bool backward, const struct job *job, const struct scratch *scratch,
                      const struct tile *tile, const struct lines l) {
    const struct lrn_plan *plan = job->plan;
    const float *src = (const float *)job->src + tile->offset, *gradient = element(job->diff_dst, tile->offset, F32);
    float *out = (float *)job->out + tile->offset;
    const int64_t taps = l.before + l.after + 1, pitch = job->line_floats, lag = backward ? l.before : 0;
    const bool is_aligned = (uintptr_t)out % (4 * VL) == 0 && (shape.lines == BLOCK_LINES || l.length % STRIDE == 0);
    struct line line = {.terms = scratch->terms,
                        .term_count = taps,
                        .length = l.length,
                        .reach = plan->along[0],
                        .inside = scratch->inside,
                        .ahead = shape.lines >= PIXEL_LINES ? 4096 : 4 * (l.after + 1) * l.stride,
                        .stream = shape.lines != PLANE_LINES && plan->stream && is_aligned};
    /* The gradient's second stage trails the first by the lines that its mirrored window reaches ahead. */
    for (int64_t i = backward ? max(0, l.first - l.after) : l.first, slot = 0; i < l.end + lag; i++) {
        for (int64_t t = 0, at = i - l.before; t < taps; t++, at++)
            scratch->terms[t] = (uint64_t)at < (uint64_t)l.count ? src + at * l.stride : scratch->zeros;
        line.x = element(src, i * l.stride, F32), line.out = element(out, (i - lag) * l.stride, F32);
        if (!backward) {
            run_line(NORMALISE, shape, plan, line);
            continue;
        }
        line.gradient = element(gradient, i * l.stride, F32);
        line.scaled = scratch->scaled + slot * pitch, line.spread = scratch->spread + slot * pitch;
        if (i < l.count) run_line(PREPARE_GRADIENT, shape, plan, line);
        slot = slot + 1 < taps ? slot + 1 : 0;
        if (i - lag < l.first) continue;
        for (int64_t t = 0, at = i - taps + 1, from = slot; t < taps;
             t++, at++, from = from + 1 < taps ? from + 1 : 0) {
            scratch->terms[t] = (uint64_t)at < (uint64_t)l.count ? scratch->spread + from * pitch : scratch->zeros;
            if (t == l.after) line.scaled = scratch->scaled + from * pitch;
        }
        line.x = src + (i - lag) * l.stride;
        run_line(FINISH_GRADIENT, shape, plan, line);
    }
}

static struct scratch carve(const struct job *job, struct arena *arena) {
    const size_t line = 4 * job->line_floats, ring = job->plan->backward * line * job->ring;
    const bool is_packed = job->plan->direct == PACKED_LINES;
    struct scratch scratch;
    scratch.has_masks = take(arena, 1), scratch.zeros = take(arena, line);
    scratch.scaled = take(arena, ring), scratch.spread = take(arena, ring);
    scratch.ragged = take(arena, is_packed * 3 * line);
    scratch.inside = take(arena, is_packed * job->line_floats / VL * 2 * job->plan->along[0] * sizeof(vmask));
    scratch.terms = take(arena, job->ring * sizeof *scratch.terms);
    return scratch;
}

struct work direct_work(struct job *job) {
    const struct lrn_plan *plan = job->plan;
    const int64_t length = plan->direct == BLOCK_LINES ? plan->segments.tile * VL : plan->pitch;
    job->line_floats = round_up(length, LINE) + LINE; /* so that a ring's lines fall in different cache sets */
    job->ring = plan->direct == BLOCK_LINES ? 3 : plan->across[0] + plan->across[1] + 1;
    struct arena needed = {0};
    carve(job, &needed);
    return (struct work){.scratch = needed.used, .zeroed = 4 * (LINE + (job->ring > 1) * job->line_floats)};
}

static void run_tile(const struct job *job, const struct scratch *scratch, const struct tile *tile, int64_t first,
                     int64_t end) {
    const struct lrn_plan *plan = job->plan;
    const int64_t taps = plan->direct == PLANE_LINES ? job->ring : 2 * plan->along[0] + 1;
#define RUN_TAPS(kind, taps, ...) \
    (plan->backward ? run_lines((struct shape){kind, taps}, true, job, scratch, tile, (struct lines){__VA_ARGS__}) \
                    : run_lines((struct shape){kind, taps}, false, job, scratch, tile, (struct lines){__VA_ARGS__}))
#define RUN(kind, ...) \
    case kind: \
        taps == 5   ? RUN_TAPS(kind, 5, __VA_ARGS__) \
        : taps == 3 ? RUN_TAPS(kind, 3, __VA_ARGS__) \
                    : RUN_TAPS(kind, 0, __VA_ARGS__); \
        break;
    switch (plan->direct) {
        RUN(PLANE_LINES, first, end, plan->lines.extent, plan->lines.stride, tile->lanes, plan->across[0],
            plan->across[1])
#ifdef ISA_avx512
    default: normalise_chains(job, scratch->inside, tile->offset, plan->direct == PACKED_LINES ? end : tile->segments);
#else
        RUN(BLOCK_LINES, 0, tile->lanes / VL, tile->lanes / VL, plan->lanes.stride, tile->segments * VL, 1, 1)
        RUN(PIXEL_LINES, 0, tile->segments, tile->segments, plan->pitch, plan->pitch, 0, 0)
        RUN(PACKED_LINES, 0, end, end, plan->pitch, plan->pitch, 0, 0)
#endif
    }
}

static void find_masks(const struct lrn_plan *plan, vmask *inside) {
    const int32_t channels = (int32_t)plan->block, step = VL % channels;
    vi channel = lane_numbers() % channels;
    for (int64_t i = 0; i < plan->pitch; i += VL) {
        for (int32_t t = 1; t <= plan->along[0]; t++)
            *inside++ = vi_less(vi_splat(t - 1), channel), *inside++ = vi_less(channel, vi_splat(channels - t));
        channel += step - vi_where(vi_less(vi_splat(channels - step - 1), channel), vi_splat(channels));
    }
}

/* The tensor's last pixels, if they do not fill a line, go through scratch. */
static void run_packed(const struct job *job, const struct scratch *scratch, const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const int64_t floats = tile->segments * plan->block, rest = floats % plan->pitch, at = tile->offset + floats - rest;
    if (!*scratch->has_masks) find_masks(plan, scratch->inside), *scratch->has_masks = true;
    run_tile(job, scratch, tile, 0, floats / plan->pitch);
    if (!rest) return;
    float *x = memset(scratch->ragged, 0, 8 * job->line_floats), *gradient = x + job->line_floats;
    struct job copy = *job;
    copy.src = memcpy(x, element(job->src, at, F32), 4 * rest), copy.out = gradient + job->line_floats;
    if (plan->backward) copy.diff_dst = memcpy(gradient, element(job->diff_dst, at, F32), 4 * rest);
    run_tile(&copy, scratch, &(struct tile){0}, 0, 1);
    memcpy(element(job->out, at, F32), copy.out, 4 * rest);
}

void normalise_directly(const struct job *job, void *memory, const struct tile *tile, int64_t first, int64_t end) {
    const struct scratch scratch = carve(job, &(struct arena){memory, 0});
    job->plan->direct == PACKED_LINES ? run_packed(job, &scratch, tile) : run_tile(job, &scratch, tile, first, end);
}
