/* Maxima and means of floats whose channels are innermost, and whose windows overlap little. Those are bound by
 * reading, so the band of lines under a row of targets is read in the order of memory, while the row waits in scratch.
 */
#include "pooling.h"

struct job {
    const struct bands_plan *plan;
    const void *source;
    void *target;
};

/* The runs of the piece of a row that a thread did last. */
struct cut {
    int64_t end, run_count;
    struct run runs[];
};

/* Some taps of some windows, and what becomes of their results. */
struct pass {
    int64_t taps, tap_step;
    bool adds_partial, adds_held; /* what earlier passes left: of the window's lines, and of the lines above */
    enum { TO_PARTIAL, TO_HELD, TO_TARGET } goes;
    vf divisor;
    bool fetches;
};

/* The vectors that a pass is at. Those in scratch lie in the order in which they are reached. */
struct cursor {
    const void *source;
    void *target;
    float *partial, *held;
};

/* NaN wins. */
INLINE vf join(int op, vf a, vf b) {
    return op == MEAN ? a + b : (vf)((vi)vf_max(a, b) | vi_where(vf_either_nan(a, b), vi_splat(-1)));
}

/* Two taps share a test for NaN, and `best` stays NaN without one. */
INLINE vf join_pair(int op, vf a, vf b, vf best) {
    if (op == MEAN) return best + (a + b);
    return (vf)((vi)vf_max(vf_max(a, b), best) | vi_where(vf_either_nan(a, b), vi_splat(-1)));
}

INLINE vf read_tap(int type, bool fetches, const void *from) {
    if (fetches) prefetch(from, 4096);
    return (vf)load_lanes(from, type, VL);
}

INLINE void reduce_vectors(int type, int op, int together, const struct pass *pass, struct cursor *at, int64_t step,
                           int64_t target_step) {
#define EACH UNROLLED (int u = 0; u < together; u++)
#define TAP(from) read_tap(type, pass->fetches, element(from, u *step, type))
#define SECOND_TAP(from) read_tap(type, pass->fetches && !pairs_share_lines, element(from, u * step, type))
    const bool pairs_share_lines = __builtin_constant_p(pass->tap_step) && pass->tap_step * size_of(type) < 64;
    const char *from = opaque(at->source);
    const int64_t tap_step = pass->tap_step * size_of(type);
    vf value[TOGETHER];
    if (pass->taps & 1) {
        EACH
            value[u] = TAP(from);
        from += tap_step;
    } else {
        EACH
            value[u] = join(op, TAP(from), SECOND_TAP(opaque(from + tap_step)));
        from += 2 * tap_step;
    }
    for (int64_t left = pass->taps - 2; left > 0; left -= 2) {
        const char *first = opaque(from), *second = opaque(from + tap_step);
        EACH
            value[u] = join_pair(op, TAP(first), SECOND_TAP(second), value[u]);
        from = second + tap_step;
    }
    if (pass->adds_partial)
        EACH
            value[u] = join(op, value[u], vf_load(at->partial + u * VL));
    if (pass->adds_held)
        EACH
            value[u] = join(op, value[u], vf_load(at->held + u * VL));
    if (pass->goes == TO_PARTIAL) {
        EACH
            vf_store(at->partial + u * VL, value[u]);
    } else if (pass->goes == TO_HELD) {
        EACH
            vf_store(at->held + u * VL, value[u]);
    } else {
        EACH
            store_lanes(element(at->target, u * target_step, type),
                        (vi)(op == MEAN ? value[u] / pass->divisor : value[u]), type, VL);
    }
    at->source = element(at->source, together * step, type),
    at->target = element(at->target, together * target_step, type);
    at->partial += together * VL, at->held += together * VL;
}

INLINE void reduce_many(int type, int op, int64_t count, const struct pass *pass, struct cursor *at, int64_t step,
                        int64_t target_step) {
    for (; count >= TOGETHER; count -= TOGETHER) reduce_vectors(type, op, TOGETHER, pass, at, step, target_step);
    if (count & 2) reduce_vectors(type, op, 2, pass, at, step, target_step);
    if (count & 1) reduce_vectors(type, op, 1, pass, at, step, target_step);
}

/* The last vector overlaps the one before it. */
INLINE void reduce_lanes(int type, int op, int64_t lanes, const struct pass *pass, struct cursor at) {
    reduce_many(type, op, (uint64_t)lanes / VL, pass, &at, VL, VL);
    if (!(lanes & (VL - 1))) return;
    const int64_t back = (lanes & (VL - 1)) - VL;
    at.source = element(at.source, back, type), at.target = element(at.target, back, type);
    reduce_vectors(type, op, 1, pass, &at, VL, VL);
}

/* One line of a band, or several side by side. */
struct lines {
    struct cursor start;
    int64_t count, lanes;
    bool is_first, is_last;
    float divisor;
};

/* Pixels of a few vectors: the windows of a run are reduced together. */
INLINE void along_windows(int type, int op, int64_t block, const struct cut *cut, struct lines line) {
    struct pass pass = {
        .tap_step = block, .adds_held = !line.is_first, .goes = line.is_last ? TO_TARGET : TO_HELD, .fetches = true};
    struct cursor at = line.start;
    for (const struct run *run = cut->runs; run < cut->runs + cut->run_count; run++) {
        pass.taps = run->taps, pass.divisor = vf_splat(line.divisor * (float)run->divisor);
        for (int64_t next = 0; next < block; next += VL) {
            const int64_t lane = min(next, block - VL);
            at.source = element(line.start.source, run->start * block + lane, type);
            at.target = element(line.start.target, run->first * block + lane, type);
            reduce_many(type, op, run->count, &pass, &at, run->advance * block, block);
        }
    }
}

/* Pixels of many vectors. Lines that lie far apart are `side_by_side`, each read straight through. */
INLINE void along_lanes(int type, int op, bool side_by_side, const struct bands_plan *plan, const struct cut *cut,
                        struct lines lines) {
    const int64_t block = plan->block, pitch = plan->axes[2].size * block, held = round_up(lines.lanes, VL);
    struct cursor at = lines.start;
    for (const struct run *run = cut->runs; run < cut->runs + cut->run_count; run++) {
        const vf divisor = vf_splat(lines.divisor * (float)run->divisor);
        const int64_t taps = run->taps, end = run->first + run->count, advance = run->advance;
        for (int64_t column = run->first, start = run->start; column < end;
             column++, start += advance, at.held += held) {
            at.source = element(lines.start.source, start * block, type);
            at.target = element(lines.start.target, column * block, type);
            for (int64_t tap = 0; side_by_side && tap < taps - 1; tap++, at.source = element(at.source, block, type))
                reduce_lanes(type, op, lines.lanes,
                             &(struct pass){lines.count, pitch, tap > 0, false, TO_PARTIAL, divisor, plan->prefetch},
                             at);
            const struct pass last = {side_by_side ? lines.count : taps,
                                      side_by_side ? pitch : block,
                                      side_by_side && taps > 1,
                                      !lines.is_first,
                                      lines.is_last ? TO_TARGET : TO_HELD,
                                      divisor,
                                      plan->prefetch};
            reduce_lanes(type, op, lines.lanes, &last, at);
        }
    }
}

static void find_runs(const struct bands_plan *plan, struct cut *cut, int64_t first, int64_t end) {
    struct run *run = NULL;
    cut->end = end, cut->run_count = 0;
    for (int64_t column = first; column < end; column++) {
        const struct span span = window_span(&plan->axes[2], plan->adaptive, plan->divisor, column);
        if (!run || !extend_run(run, span))
            *(run = &cut->runs[cut->run_count++]) = (struct run){column, 1, span.start, 0, span.count, span.divisor};
    }
}

struct scratch {
    struct cut *cut;
    float *partial, *held;
};

static struct scratch carve(const struct bands_plan *plan, struct arena *arena) {
    struct cut *cut = take(arena, sizeof *cut + plan->tile_columns * sizeof *cut->runs);
    const size_t bytes = 4 * plan->tile_columns * round_up(plan->tile_lanes, VL);
    float *partial = take(arena, bytes);
    return (struct scratch){cut, partial, take(arena, bytes)};
}

INLINE void pool_bands(int type, int op, bool by_windows, const struct job *job, void *memory, int64_t task) {
    const struct bands_plan *plan = job->plan;
    const struct window_axis *deep = &plan->axes[0], *high = &plan->axes[1], *wide = &plan->axes[2];
    const struct scratch scratch = carve(plan, &(struct arena){memory, 0});
    const int64_t rows = plan->blocks * deep->out * high->out, pitch = wide->size * plan->block;
    const int64_t lane = next_digit(&task, ceil_div(plan->block, plan->tile_lanes)) * plan->tile_lanes;
    const int64_t first_row = next_digit(&task, ceil_div(rows, plan->tile_rows)) * plan->tile_rows;
    const int64_t column = task * plan->tile_columns, end = min(column + plan->tile_columns, wide->out);
    if (scratch.cut->end != end) find_runs(plan, scratch.cut, column, end);
    struct lines lines = {.start = {.partial = scratch.partial, .held = scratch.held},
                          .lanes = min(plan->tile_lanes, plan->block - lane)};
    int64_t block = first_row, h = next_digit(&block, high->out), d = next_digit(&block, deep->out);
    for (int64_t row = first_row; row < min(first_row + plan->tile_rows, rows); row++) {
        const struct span z = window_span(deep, plan->adaptive, plan->divisor, d),
                          y = window_span(high, plan->adaptive, plan->divisor, h);
        lines.start.target = element(job->target, row * wide->out * plan->block + lane, type);
        lines.divisor = (float)z.divisor * (float)y.divisor;
        for (int64_t i = 0; i < z.count; i++)
            for (int64_t k = 0; k < y.count; k += lines.count) {
                const int64_t line = (block * deep->size + z.start + i) * high->size + y.start + k;
                lines.start.source = element(job->source, line * pitch + lane, type);
                lines.count = by_windows ? 1 : min(plan->side_by_side, y.count - k);
                lines.is_first = !i && !k, lines.is_last = i == z.count - 1 && k + lines.count == y.count;
                if (by_windows && plan->block == VL) along_windows(type, op, VL, scratch.cut, lines);
                else if (by_windows) along_windows(type, op, plan->block, scratch.cut, lines);
                else if (lines.count > 1) along_lanes(type, op, true, plan, scratch.cut, lines);
                else along_lanes(type, op, false, plan, scratch.cut, lines);
            }
        if (++h == high->out && (h = 0, ++d == deep->out)) d = 0, block++;
    }
}

#define TILE_FUNCTION(name, op, by_windows) \
    static void name(const void *job, void *memory, int64_t task) { \
        FOR_TYPE(((const struct job *)job)->plan->type, FLOAT_CASES, pool_bands, op, by_windows, job, memory, task) \
    }
TILE_FUNCTION(max_of_thin_bands, MAX, true)
TILE_FUNCTION(mean_of_thin_bands, MEAN, true)
TILE_FUNCTION(max_of_bands, MAX, false)
TILE_FUNCTION(mean_of_bands, MEAN, false)

KERNEL(bands) {
    const struct job job = {plan, (const void *)args[0], (void *)args[1]};
    struct arena needed = {0};
    carve(plan, &needed);
    const int64_t tasks = ceil_div(plan->blocks * plan->axes[0].out * plan->axes[1].out, plan->tile_rows) *
                          ceil_div(plan->axes[2].out, plan->tile_columns) * ceil_div(plan->block, plan->tile_lanes);
    const bool is_thin = plan->block < TOGETHER * VL;
    return parallel(threads, (struct work){plan->op == MAX ? (is_thin ? max_of_thin_bands : max_of_bands)
                                                           : (is_thin ? mean_of_thin_bands : mean_of_bands),
                                           &job, tasks, needed.used, sizeof(struct cut)});
}
