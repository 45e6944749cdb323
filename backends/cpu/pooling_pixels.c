/* Forward rows of f32 with several vectors in each pixel, where the order of memory counts for more than sharing taps.
 * Each window is reduced by itself, a few adjacent vectors at a time. Pixels of one vector go a few windows at a time.
 */
#include "pooling.h"

/* Constants, of which each combination has its own loop. A count of taps of 0 is known only at run time. */
struct shape {
    int op, taps;
    bool fetches, is_thin;
};

/* A run's windows in one row. Distances are in bytes. */
struct windows {
    const char *source;
    char *target;
    const struct line *lines, *fresh, *end; /* the row above read those before `fresh` */
    int64_t count, bytes, taps, tap_step, advance, pixel, ahead;
    float divisor;
    bool stream;
};

#define EACH_VECTOR(v) UNROLLED (int v = 0; v < vectors; v++)

/* A plain maximum drops NaN. Rather than test each tap, add up the fresh ones, and look at that in the end. */
INLINE void add_tap(struct shape shape, int vectors, bool is_fresh, const struct windows *w, const char *from,
                    vf value[], vf probe[]) {
    EACH_VECTOR (v) {
        const char *tap = from + v * (shape.is_thin ? w->advance : 4 * VL);
        if (shape.fetches && is_fresh && v * VL % LINE == 0) prefetch(tap, w->ahead);
        const vf x = load_tap(is_fresh ? shape.op : MEAN, tap);
        value[v] = shape.op == MAX ? vf_max(value[v], x) : value[v] + x;
        if (is_fresh) probe[v % TOGETHER] += x;
    }
}

INLINE void add_line(struct shape shape, int vectors, bool is_fresh, const struct windows *w, const char *from,
                     vf value[], vf probe[]) {
    UNROLLED (int tap = 0; tap < shape.taps; tap++, from = opaque(from + w->tap_step))
        add_tap(shape, vectors, is_fresh, w, from, value, probe);
    for (int64_t left = w->taps; !shape.taps && left; left--, from = opaque(from + w->tap_step))
        add_tap(shape, vectors, is_fresh, w, from, value, probe);
}

INLINE void reduce_vectors(struct shape shape, int vectors, const struct windows *w, int64_t at, vf probe[]) {
    vf value[4 * TOGETHER];
    EACH_VECTOR (v) value[v] = vf_splat(shape.op == MAX ? -INFINITY : 0);
    const struct line *line = w->lines;
    for (; line < w->fresh; line++)
        add_line(shape, vectors, false, w, element(w->source + at, line->offset, F32), value, probe);
    do add_line(shape, vectors, true, w, element(w->source + at, line->offset, F32), value, probe);
    while (++line < w->end);
    EACH_VECTOR (v)
        put_lanes((int32_t *)(w->target + at) + v * VL, (vi)(shape.op == MAX ? value[v] : value[v] / w->divisor), false,
                  (shape.fetches || shape.is_thin) && w->stream);
}

/* A last vector that is not whole overlaps the one before it. */
INLINE bool reduce_windows(struct shape shape, struct windows w) {
    enum { VECTOR = 4 * VL, GROUP = TOGETHER * VECTOR };
    const int64_t whole = w.bytes & -GROUP, rest = w.bytes - whole;
    /* A pixel that fits the registers comes from memory fastest in one go. */
    const int64_t groups = VL == LINE && shape.fetches ? whole / GROUP : 0;
    vf probe[TOGETHER] = {0};
    for (; shape.is_thin && w.count >= TOGETHER; w.count -= TOGETHER, w.target += GROUP)
        reduce_vectors(shape, TOGETHER, &w, 0, probe), w.source = element(w.source, TOGETHER * w.advance, U8);
    for (; w.count; w.count--, w.source = element(w.source, w.advance, U8), w.target += w.pixel) {
        if (shape.is_thin) reduce_vectors(shape, 1, &w, 0, probe);
        else if (groups == 4) reduce_vectors(shape, 4 * TOGETHER, &w, 0, probe);
        else if (groups == 3) reduce_vectors(shape, 3 * TOGETHER, &w, 0, probe);
        else if (groups == 2) reduce_vectors(shape, 2 * TOGETHER, &w, 0, probe);
        else
            for (int64_t at = 0; at < whole; at += GROUP) reduce_vectors(shape, TOGETHER, &w, at, probe);
        if (shape.is_thin || !rest) continue;
        if (rest >= 3 * VECTOR) reduce_vectors(shape, 3, &w, whole, probe);
        else if (rest >= 2 * VECTOR) reduce_vectors(shape, 2, &w, whole, probe);
        if (rest % VECTOR || rest == VECTOR) reduce_vectors(shape, 1, &w, w.bytes - VECTOR, probe);
        if (rest > VECTOR && rest < 2 * VECTOR) reduce_vectors(shape, 1, &w, whole, probe);
    }
    return shape.op != MAX || !mask_bits(vf_is_nan(probe[0] + probe[1] + probe[2] + probe[3]));
}

#define WINDOWS_FUNCTION(name, op, ...) \
    static __attribute__((noinline)) bool name(const struct windows *w) { \
        return w->taps == 2   ? reduce_windows((struct shape){op, 2, __VA_ARGS__}, *w) \
               : w->taps == 3 ? reduce_windows((struct shape){op, 3, __VA_ARGS__}, *w) \
                              : reduce_windows((struct shape){op, 0, __VA_ARGS__}, *w); \
    }
WINDOWS_FUNCTION(cached_maxima, MAX, false, false)
WINDOWS_FUNCTION(fetched_maxima, MAX, true, false)
WINDOWS_FUNCTION(thin_maxima, MAX, false, true)
WINDOWS_FUNCTION(cached_means, MEAN, false, false)
WINDOWS_FUNCTION(fetched_means, MEAN, true, false)
WINDOWS_FUNCTION(thin_means, MEAN, false, true)

/* How many of the first lines the repeat before also had. */
static int64_t shared_lines(const struct row *row) {
    for (int64_t l = 1; row->plan->axes[0].kernel == 1 && l < row->line_count; l++)
        if (row->lines[l].offset - row->lines[0].offset == row->repeat.source) return row->line_count - l;
    return 0;
}

bool pixel_row(const struct row *row) {
    if (!row->line_count || row->lanes < VL) return false;
    static bool (*const loops[][2])(const struct windows *) = {
        {cached_means, cached_maxima}, {fetched_means, fetched_maxima}, {thin_means, thin_maxima}};
    bool (*const reduce)(const struct windows *) =
        loops[row->pixel == VL ? 2 : row->plan->prefetch][row->plan->op == MAX];
    const int64_t shared = shared_lines(row);
    struct windows w = {.lines = row->lines,
                        .fresh = row->lines,
                        .end = row->lines + row->line_count,
                        .bytes = 4 * row->lanes,
                        .tap_step = 4 * row->tap_step * row->pixel,
                        .pixel = 4 * row->pixel,
                        .ahead = row->ahead,
                        .stream = row->stream};
    for (int64_t i = 0; i < row->repeats; i++, w.fresh = row->lines + shared)
        for (const struct run *run = row->runs; run < row->runs + row->run_count; run++) {
            w.source = element(row->source,
                               i * row->repeat.source + (run->start - row->first_source_column) * row->pixel, F32);
            w.target = element(
                row->target,
                row->target_offset + i * row->repeat.target + (run->first - row->first_column) * row->pixel, F32);
            w.count = run->count, w.taps = run->taps, w.advance = run->advance * w.pixel;
            w.divisor = (float)max(1, row->divisor * run->divisor);
            if (!reduce(&w)) return false;
        }
    return true;
}
