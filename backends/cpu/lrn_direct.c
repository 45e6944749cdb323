/* The usual problem: f32 across channels with beta 3/4. Lines are read where they lie, and written in their place. */
#include "lrn_lanes.h"

/* At least a vector. Its windows lie in `terms`: all their planes, or a block and its neighbours, or the line. */
struct line {
    const float *const *terms;
    int64_t term_count, length, reach;
    int64_t pixel; /* vectors */
    const vmask *inside;
    const float *x, *gradient;
    float *scaled, *spread, *out;  /* as in lrn.c */
    int64_t ahead, gradient_ahead; /* in bytes, to what is read soon */
    float alpha, k;
    bool stream;
};

struct scratch {
    bool *has_masks;
    float *zeros, *scaled, *spread; /* a line, and two rings of them */
    float *ragged;                  /* a line of the source; if packed, of the gradient and the result too */
    vmask *inside;
    const float **terms;
};

/* What summing a line's windows in order keeps in registers. */
struct windows {
    const float *terms[5];
    vf before, own; /* in pixels, one vector's neighbour is the next one's own */
    int64_t left;   /* vectors of this pixel */
};

INLINE vf term(bool squares, vf v) { return squares ? held(held(v) * held(v)) : v; }

INLINE struct windows first_window(struct shape shape, bool squares, const struct line *line) {
    struct windows windows = {.left = line->pixel};
    const int terms = shape.lines == PLANE_LINES ? shape.taps : shape.lines == BLOCK_LINES ? 3 : 1;
    UNROLLED (int t = 0; t < terms; t++) windows.terms[t] = line->terms[t];
    if (shape.lines >= PIXEL_LINES) windows.own = term(squares, vf_load(windows.terms[0]));
    return windows;
}

INLINE vf sum_planes(bool squares, int64_t count, const float *const *terms, int64_t i) {
    vf sum = term(squares, vf_load(terms[0] + i));
    for (int64_t t = 1; t < count; t++) {
        const vf v = squares ? held(vf_load(terms[t] + i)) : vf_load(terms[t] + i);
        sum = squares ? add_times(sum, v, v) : sum + v;
    }
    return sum;
}

INLINE vf next_window(struct shape shape, bool squares, const struct line *line, struct windows *w, int64_t i,
                      bool is_last) {
    if (shape.lines == PLANE_LINES)
        return sum_planes(squares, shape.taps ? shape.taps : line->term_count, shape.taps ? w->terms : line->terms, i);
    vf before = w->before, own = w->own, after;
    if (shape.lines == BLOCK_LINES) {
        before = vf_load(w->terms[0] + i), own = vf_load(w->terms[1] + i), after = vf_load(w->terms[2] + i);
        if (shape.taps) before = after = nearest_halves(before, after);
        own = term(squares, own), before = term(squares, before), after = shape.taps ? before : term(squares, after);
    } else {
        w->before = own, w->own = after = is_last ? (vf){0} : term(squares, vf_load(w->terms[0] + i + VL));
        if (shape.lines == PIXEL_LINES && __builtin_expect(!--w->left, false))
            w->left = (int64_t)opaque((const void *)line->pixel), w->before = after = (vf){0};
    }
    return sum_neighbours(shape, line->reach, line->inside, (uint64_t)i / VL, before, own, after);
}

INLINE void put(struct shape shape, const struct line *line, int64_t i, vf out) {
    if (shape.lines != PLANE_LINES && line->stream) stream_vector(line->out + i, (vi)out);
    else vf_store(line->out + i, out);
}

/* A vector's work is a long chain of steps, and the processor does not look far enough ahead to overlap such chains.
 * So each turn of a loop finds one vector's base, takes an earlier one's root, and scales the one DELAY before. */
enum { DELAY = 4 * VL };

struct pipeline {
    vf base[4], half[2];
};

INLINE void take_turn(float alpha, float k, vf sum, struct pipeline *p) {
    *p = (struct pipeline){{k + alpha * sum, p->base[0], p->base[1], p->base[2]}, {half_power(p->base[1]), p->half[0]}};
}

INLINE void scale(bool backward, struct shape shape, const struct line *line, int64_t i, const struct pipeline *p) {
    const vf v = vf_load((backward ? line->gradient : line->x) + i);
    const vf scaled = times_three_quarter_factor(v, p->base[3], p->half[1], vf_rough_rsqrt(p->half[1]));
    if (!backward) put(shape, line, i, scaled);
    else vf_store(line->scaled + i, scaled), vf_store(line->spread + i, scaled * (vf_load(line->x + i) / p->base[3]));
}

#define EACH_VECTOR(at, i) UNROLLED (int64_t at = (i), u = 0; u < LINE / VL; u++, at += VL)
#define NEXT_LINE(i) i = (int64_t)opaque((const void *)(i + LINE))

/* A plane's last vector overlaps the one before it. */
INLINE void scale_line(bool backward, struct shape shape, const struct line line) {
    const int64_t last = line.length - VL;
    const float *soon = element(line.x, line.ahead, U8),
                *gradient_soon = element(line.gradient, line.gradient_ahead, U8);
    struct windows w = first_window(shape, true, &line);
    struct pipeline p = {{vf_splat(1), vf_splat(1)}, {{0}}};
    int64_t i = 0;
    for (; i < DELAY; i = (int64_t)opaque((const void *)(i + VL)))
        take_turn(line.alpha, line.k, next_window(shape, true, &line, &w, min(i, last), i >= last), &p);
    for (; i + LINE <= last; NEXT_LINE(i)) {
        prefetch(soon, 4 * i);
        if (backward) prefetch(gradient_soon, 4 * i);
        if (!line.stream) prefetch(line.out + i, backward ? -4 * DELAY : 1024);
        EACH_VECTOR (at, i) {
            const struct pipeline ready = p;
            take_turn(line.alpha, line.k, next_window(shape, true, &line, &w, at, false), &p);
            scale(backward, shape, &line, at - DELAY, &ready);
        }
    }
    for (; i < line.length + DELAY; i += VL) {
        if (i % LINE == 0) {
            const int64_t at = 4 * (i < last ? i : i - line.length);
            prefetch(soon, at);
            if (backward) prefetch(gradient_soon, at);
        }
        const struct pipeline ready = p;
        take_turn(line.alpha, line.k,
                  i < line.length ? next_window(shape, true, &line, &w, min(i, last), i >= last) : (vf){0}, &p);
        scale(backward, shape, &line, min(i - DELAY, last), &ready);
    }
}

INLINE void finish_vector(struct shape shape, const struct line *line, struct windows *w, int64_t i, bool is_last) {
    const vf sum = next_window(shape, false, line, w, i, is_last);
    put(shape, line, i, vf_load(line->scaled + i) - held(1.5f * line->alpha * vf_load(line->x + i)) * sum);
}

INLINE void finish_gradient(struct shape shape, const struct line line) {
    const int64_t last = line.length - VL;
    struct windows w = first_window(shape, false, &line);
    int64_t i = 0;
    for (; i + LINE <= last; NEXT_LINE(i))
        EACH_VECTOR (at, i) finish_vector(shape, &line, &w, at, false);
    for (; i < line.length; i += VL) finish_vector(shape, &line, &w, min(i, last), i >= last);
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
    const bool is_aligned = (uintptr_t)out % (4 * VL) == 0;
    struct line line = {.terms = scratch->terms,
                        .term_count = taps,
                        .length = l.length,
                        .reach = plan->along[0],
                        .inside = scratch->inside,
                        .ahead = shape.lines >= PIXEL_LINES ? 4096 : 4 * (l.after + 1) * l.stride,
                        .gradient_ahead = shape.lines >= PIXEL_LINES ? 4096 : 4 * l.stride,
                        .pixel = plan->block / VL,
                        .alpha = job->alpha,
                        .k = job->k,
                        .stream = shape.lines != PLANE_LINES && plan->stream && is_aligned};
    /* The gradient's second stage trails the first by the lines that its mirrored window reaches ahead. */
    for (int64_t i = backward ? max(0, l.first - l.after) : l.first, slot = 0; i < l.end + lag; i++) {
        for (int64_t t = 0, at = i - l.before; t < taps; t++, at++)
            scratch->terms[t] = (uint64_t)at < (uint64_t)l.count ? src + at * l.stride : scratch->zeros;
        if (shape.lines == PIXEL_LINES) line.length = min(l.length, tile->segments * plan->block - i * l.stride);
        line.x = element(src, i * l.stride, F32), line.out = element(out, (i - lag) * l.stride, F32);
        if (!backward) {
            scale_line(false, shape, line);
            continue;
        }
        line.gradient = element(gradient, i * l.stride, F32);
        line.scaled = scratch->scaled + slot * pitch, line.spread = scratch->spread + slot * pitch;
        if (i < l.count) scale_line(true, shape, line);
        slot = slot + 1 < taps ? slot + 1 : 0;
        if (i - lag < l.first) continue;
        for (int64_t t = 0, at = i - taps + 1, from = slot; t < taps;
             t++, at++, from = from + 1 < taps ? from + 1 : 0) {
            scratch->terms[t] = (uint64_t)at < (uint64_t)l.count ? scratch->spread + from * pitch : scratch->zeros;
            if (t == l.after) line.scaled = scratch->scaled + from * pitch;
        }
        line.x = src + (i - lag) * l.stride;
        finish_gradient(shape, line);
    }
}

/* Planes `first` to `end`, which may reach past the image's. Then they are a copy, with zeros there. */
INLINE const float *padded_planes(const float *image, const struct lines *l, int64_t first, int64_t end, float *copy) {
    const int64_t plane = l->stride, above = max(-first, 0), below = max(end - l->count, 0);
    if (!above && !below) return image + first * plane;
    memset(copy, 0, 4 * above * plane);
    write_bytes(copy + above * plane, image + (first + above) * plane, 4 * (end - below - first - above) * plane,
                false);
    memset(copy + (end - below - first) * plane, 0, 4 * below * plane);
    return copy;
}

/* Adjacent planes are one line, and its taps are that line some planes on. */
INLINE void run_band(struct shape shape, bool backward, const struct job *job, const struct scratch *scratch,
                     const struct tile *tile, const struct lines l) {
    const int64_t plane = l.stride, taps = l.before + l.after + 1;
    const int64_t first = backward ? max(l.first - l.after, 0) : l.first,
                  end = backward ? min(l.end + l.before, l.count) : l.end;
    const float *src = (const float *)job->src + tile->offset;
    const float *planes = padded_planes(src, &l, first - l.before, end + l.after, scratch->ragged);
    const int64_t margin = (first - l.first + l.after) * plane; /* of the gradient's windows, before the image */
    for (int64_t t = 0; t < taps; t++) scratch->terms[t] = planes + t * plane;
    struct line line = {.terms = scratch->terms,
                        .term_count = taps,
                        .length = (end - first) * plane,
                        .x = src + first * plane,
                        .gradient = element(job->diff_dst, tile->offset + first * plane, F32),
                        .scaled = scratch->scaled,
                        .spread = element(scratch->spread, margin, F32),
                        .out = (float *)job->out + tile->offset + l.first * plane,
                        .ahead = 4096 + 4 * l.after * plane,
                        .gradient_ahead = 4096,
                        .alpha = job->alpha,
                        .k = job->k};
    scale_line(backward, shape, line);
    if (!backward) return;
    memset(scratch->spread, 0, 4 * margin);
    memset(line.spread + line.length, 0, 4 * (l.end + l.before - end) * plane);
    for (int64_t t = 0; t < taps; t++) scratch->terms[t] = scratch->spread + t * plane;
    line.length = (l.end - l.first) * plane, line.x = src + l.first * plane, line.scaled += (l.first - first) * plane;
    finish_gradient(shape, line);
}

static struct scratch carve(const struct job *job, struct arena *arena) {
    const bool is_packed = job->plan->direct == PACKED_LINES, is_band = job->plan->direct == BAND_LINES;
    const size_t line = 4 * job->line_floats, ring = job->plan->backward * line * (is_band ? 1 : job->ring);
    struct scratch scratch;
    scratch.has_masks = take(arena, 1), scratch.zeros = take(arena, !is_band * line);
    scratch.scaled = take(arena, ring), scratch.spread = take(arena, ring);
    scratch.ragged = take(arena, (is_band + is_packed * 3) * line);
    scratch.inside = take(arena, is_packed * job->line_floats / VL * 2 * job->plan->along[0] * sizeof(vmask));
    scratch.terms = take(arena, job->ring * sizeof *scratch.terms);
    return scratch;
}

struct work direct_work(struct job *job) {
    const struct lrn_plan *plan = job->plan;
    const bool is_band = plan->direct == BAND_LINES;
    const int64_t planes = is_band ? plan->lines.tile + 2 * (plan->across[0] + plan->across[1]) : 1;
    const int64_t length = plan->direct == BLOCK_LINES ? plan->segments.tile * VL : planes * plan->pitch;
    job->line_floats = round_up(length, LINE) + LINE; /* so that a ring's lines fall in different cache sets */
    job->ring = plan->direct == BLOCK_LINES ? 3 : plan->across[0] + plan->across[1] + 1;
    struct arena needed = {0};
    carve(job, &needed);
    return (struct work){.scratch = needed.used, .zeroed = 4 * (LINE + (job->ring > 1 && !is_band) * job->line_floats)};
}

#define RUN_WAY(kind, taps, backward, ...) \
    (kind == BAND_LINES \
         ? run_band((struct shape){PLANE_LINES, taps}, backward, job, scratch, tile, (struct lines){__VA_ARGS__}) \
         : run_lines((struct shape){kind, taps}, backward, job, scratch, tile, (struct lines){__VA_ARGS__}))
#define RUN_TAPS(kind, taps, ...) \
    (plan->backward ? RUN_WAY(kind, taps, true, __VA_ARGS__) : RUN_WAY(kind, taps, false, __VA_ARGS__))

/* A function for each kind of line: in one with more loops, the compiler spills the pointers of the innermost. */
#define TILE_FUNCTION(name, kind, ...) \
    static __attribute__((noinline)) void name(const struct job *job, const struct scratch *scratch, \
                                               const struct tile *tile, int64_t first, int64_t end) { \
        const struct lrn_plan *plan = job->plan; \
        const int64_t taps = kind <= BAND_LINES ? job->ring : 2 * plan->along[0] + 1; \
        taps == 5   ? RUN_TAPS(kind, 5, first, end, __VA_ARGS__) \
        : taps == 3 ? RUN_TAPS(kind, 3, first, end, __VA_ARGS__) \
                    : RUN_TAPS(kind, 0, first, end, __VA_ARGS__); \
    }
#define PLANES plan->lines.extent, plan->lines.stride, tile->lanes, plan->across[0], plan->across[1]
TILE_FUNCTION(run_planes, PLANE_LINES, PLANES)
TILE_FUNCTION(run_bands, BAND_LINES, PLANES)
#ifndef ISA_avx512
TILE_FUNCTION(run_blocks, BLOCK_LINES, end, plan->lanes.stride, tile->segments *VL, 1, 1)
TILE_FUNCTION(run_pixels, PIXEL_LINES, end, plan->pitch, plan->pitch, 0, 0)
TILE_FUNCTION(run_packed_pixels, PACKED_LINES, end, plan->pitch, plan->pitch, 0, 0)
#endif

static void run_tile(const struct job *job, const struct scratch *scratch, const struct tile *tile, int64_t first,
                     int64_t end) {
    const int kind = job->plan->direct;
    if (kind <= BAND_LINES) (kind == PLANE_LINES ? run_planes : run_bands)(job, scratch, tile, first, end);
#ifdef ISA_avx512
    else normalise_chains(job, scratch->inside, tile->offset, kind == BLOCK_LINES ? tile->segments : end);
#else
    else if (kind == BLOCK_LINES) run_blocks(job, scratch, tile, 0, tile->lanes / VL);
    else (kind == PIXEL_LINES ? run_pixels : run_packed_pixels)(job, scratch, tile, 0, end);
#endif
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
    if (job->plan->direct == PIXEL_LINES) end = ceil_div(tile->segments * job->plan->block, job->plan->pitch);
    job->plan->direct == PACKED_LINES ? run_packed(job, &scratch, tile) : run_tile(job, &scratch, tile, first, end);
}
