/* The usual LRN on planes so small, or pixels so ragged, that many of them make one line. */
#include "lrn_lanes.h"

enum { AHEAD = 4096 }; /* bytes, by which prefetching leads */

/* At least a vector. Its windows lie in `terms`: the line itself, or that some planes on. */
struct line {
    const float *const *terms;
    int64_t term_count, length, reach;
    const vmask *inside;
    const float *x, *gradient;
    float *scaled, *spread, *out; /* as in lrn.c */
    int64_t ahead;                /* in bytes, to the part of `x` that is read soon */
    float alpha, k;
    bool stream;
};

struct scratch {
    bool *has_masks;
    float *scaled, *spread;
    float *ragged; /* a line of the source; if packed, of the gradient and the result too */
    vmask *inside;
    const float **terms;
};

/* What summing a line's windows in order keeps in registers. */
struct windows {
    const float *terms[5];
    vf before, own; /* in pixels, one vector's neighbour is the next one's own */
};

INLINE vf term(bool squares, vf v) { return squares ? held(held(v) * held(v)) : v; }

INLINE struct windows first_window(struct shape shape, bool squares, const struct line *line) {
    struct windows windows = {0};
    const int terms = shape.lines == BAND_LINES ? shape.taps : 1;
    UNROLLED (int t = 0; t < terms; t++) windows.terms[t] = line->terms[t];
    if (shape.lines == PACKED_LINES) windows.own = term(squares, vf_load(windows.terms[0]));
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
    if (shape.lines == BAND_LINES)
        return sum_planes(squares, shape.taps ? shape.taps : line->term_count, shape.taps ? w->terms : line->terms, i);
    const vf before = w->before, own = w->own, after = is_last ? (vf){0} : term(squares, vf_load(w->terms[0] + i + VL));
    w->before = own, w->own = after;
    return sum_neighbours(shape, line->reach, line->inside, (uint64_t)i / VL, before, own, after);
}

INLINE void put(struct shape shape, const struct line *line, int64_t i, vf out) {
    if (shape.lines == PACKED_LINES && line->stream) stream_vector(line->out + i, (vi)out);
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

/* A band's last vector overlaps the one before it. */
INLINE void scale_line(bool backward, struct shape shape, const struct line line) {
    const int64_t last = line.length - VL;
    const float *soon = element(line.x, line.ahead, U8), *gradient_soon = element(line.gradient, AHEAD, U8);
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

/* A tile's planes are `first` to `end` of `count`, and a window reaches over some before its own and some after. */
struct lines {
    int64_t first, end, count, stride, before, after;
};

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
                     const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const struct lines l = {tile->first,        tile->end,       plan->lines.extent,
                            plan->lines.stride, plan->across[0], plan->across[1]};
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
                        .ahead = AHEAD + 4 * l.after * plane,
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

/* The tile's whole lines. */
INLINE void run_packed(struct shape shape, bool backward, const struct job *job, const struct scratch *scratch,
                       const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const float *terms[1];
    struct line line = {.terms = terms,
                        .length = plan->pitch,
                        .reach = plan->along[0],
                        .inside = scratch->inside,
                        .scaled = scratch->scaled,
                        .spread = scratch->spread,
                        .ahead = AHEAD,
                        .alpha = job->alpha,
                        .k = job->k,
                        .stream = plan->stream && (uintptr_t)job->out % (4 * VL) == 0};
    for (int64_t at = tile->offset; at < tile->offset + tile->floats; at += line.length) {
        terms[0] = line.x = (const float *)job->src + at;
        line.gradient = element(job->diff_dst, at, F32), line.out = (float *)job->out + at;
        scale_line(backward, shape, line);
        terms[0] = line.spread;
        if (backward) finish_gradient(shape, line);
    }
}

#define RUN_TAPS(run, kind, taps) \
    (job->plan->backward ? run((struct shape){kind, taps}, true, job, scratch, tile) \
                         : run((struct shape){kind, taps}, false, job, scratch, tile))

/* A function for each kind of line: in one with more loops, the compiler spills the pointers of the innermost. */
#define TILE_FUNCTION(name, run, kind, taps) \
    static __attribute__((noinline)) void name(const struct job *job, const struct scratch *scratch, \
                                               const struct tile *tile) { \
        taps == 5 ? RUN_TAPS(run, kind, 5) : taps == 3 ? RUN_TAPS(run, kind, 3) : RUN_TAPS(run, kind, 0); \
    }
TILE_FUNCTION(normalise_band, run_band, BAND_LINES, job->ring)
#ifdef ISA_avx512
static void normalise_whole_lines(const struct job *job, const struct scratch *scratch, const struct tile *tile) {
    normalise_chains(job, scratch->inside, tile->offset, tile->floats / job->plan->pitch);
}
#else
TILE_FUNCTION(normalise_whole_lines, run_packed, PACKED_LINES, 2 * job->plan->along[0] + 1)
#endif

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
static void normalise_packed(const struct job *job, const struct scratch *scratch, const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const int64_t floats = tile->segments * plan->block, rest = floats % plan->pitch, at = tile->offset + floats - rest;
    if (!*scratch->has_masks) find_masks(plan, scratch->inside), *scratch->has_masks = true;
    normalise_whole_lines(job, scratch, &(struct tile){.offset = tile->offset, .floats = floats - rest});
    if (!rest) return;
    float *x = memset(scratch->ragged, 0, 8 * job->line_floats), *gradient = x + job->line_floats;
    struct job copy = *job;
    copy.src = memcpy(x, element(job->src, at, F32), 4 * rest), copy.out = gradient + job->line_floats;
    if (plan->backward) copy.diff_dst = memcpy(gradient, element(job->diff_dst, at, F32), 4 * rest);
    normalise_whole_lines(&copy, scratch, &(struct tile){.floats = plan->pitch});
    memcpy(element(job->out, at, F32), copy.out, 4 * rest);
}

static struct scratch carve(const struct job *job, struct arena *arena) {
    const bool is_packed = job->plan->direct == PACKED_LINES;
    const size_t line = 4 * job->line_floats;
    struct scratch scratch;
    scratch.has_masks = take(arena, 1);
    scratch.scaled = take(arena, job->plan->backward * line), scratch.spread = take(arena, job->plan->backward * line);
    scratch.ragged = take(arena, (is_packed ? 3 : 1) * line);
    scratch.inside = take(arena, is_packed * job->line_floats / VL * 2 * job->plan->along[0] * sizeof(vmask));
    scratch.terms = take(arena, job->ring * sizeof *scratch.terms);
    return scratch;
}

static struct work lines_work(struct job *job) {
    const struct lrn_plan *plan = job->plan;
    const int64_t reach = plan->across[0] + plan->across[1];
    const int64_t planes = plan->direct == BAND_LINES ? plan->lines.tile + 2 * reach : 1;
    job->line_floats = round_up(planes * plan->pitch, LINE) + LINE, job->ring = reach + 1;
    struct arena needed = {0};
    carve(job, &needed);
    return (struct work){.scratch = needed.used, .zeroed = 1};
}

static void normalise_lines(const struct job *job, void *memory, const struct tile *tile) {
    const struct scratch scratch = carve(job, &(struct arena){memory, 0});
    (job->plan->direct == PACKED_LINES ? normalise_packed : normalise_band)(job, &scratch, tile);
}

const struct method in_lines = {lines_work, normalise_lines};
