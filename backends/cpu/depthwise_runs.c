/* A run of depthwise outputs stays in registers while listed taps pass. Those of one set share the columns that they
 * load. */
#include "depthwise_runs.h"

#include "simd/functions.h"

enum { LONGEST = VL == 16 ? 14 : 10, LONG = VL == 16 ? 11 : 8 }; /* runs */

/* Constants, of which each combination has its own loop. */
struct shape {
    enum reading reading;
    int outputs;
};

#define EACH_OUTPUT(u) UNROLLED (int u = 0; u < shape.outputs; u++)
#define EACH_PLACE(u, to, first) \
    char *to = (char *)(first); \
    UNROLLED (int u = 0; u < shape.outputs; u++, to = (char *)opaque(to + pitch))

INLINE void add_set(struct shape shape, int taps, enum edges edges, const struct set *set, const struct line *line,
                    const struct line *end, const char *source, const char *all_weights, int64_t step, vi offset,
                    vi groups, vf sums[]) {
    const bool spreads = shape.reading == GROUPS || shape.reading == INTEGER_GROUPS;
    const int columns = shape.outputs + taps - 1;
    source += set->source, all_weights += set->weights;
    do {
        const char *from = source + line->source, *own = opaque(all_weights + line->weights);
        const uintptr_t inside = edges ? (uintptr_t)opaque((const void *)(uintptr_t)set->inside) : 0;
        const vi inputs = groups + line->input;
        vf weights[MOST_TOGETHER];
        UNROLLED (int k = 0; k < taps; k++) weights[k] = vf_load(own + k * 4 * VL);
        UNROLLED (int column = 0; column < columns;
                  column++, from = shape.reading == DENSE ? from + 4 * VL : opaque(from + step)) {
            const bool is_end = column < END_COLUMNS || column >= columns - END_COLUMNS;
            if (edges >= (is_end ? ENDS : ANYWHERE) && __builtin_expect(!(inside >> column & 1), 0)) continue;
            const vf value = shape.reading == BYTES       ? to_float(load_lanes(from, U8, VL) + offset)
                             : shape.reading == ONE_GROUP ? vf_splat(*(const float *)from)
                             : spreads                    ? (vf)vi_permute(vi_load(from), inputs)
                                                          : vf_load(from);
            UNROLLED (int k = 0; k < taps; k++) {
                const int u = column - k;
                if (taps == 1) sums[u] += value * weights[k]; /* one instruction, with the load */
                else if (u >= 0 && u < shape.outputs) sums[u] = add_times(sums[u], value, weights[k]);
            }
        }
    } while (++line < end);
}

/* Integers are summed as f32, and move on before that would round them. */
INLINE void add_to_totals(struct shape shape, vf sums[], int32_t *totals, int64_t pitch) {
    EACH_PLACE (u, to, totals) {
        vi_store(to, (vi)((vu)vi_load(to) + (vu) __builtin_convertvector(sums[u], vi)));
        sums[u] = (vf){0};
    }
}

/* An earlier run has stored `done` of them. */
INLINE void store_sums(struct shape shape, const struct row *row, vf sums[], int64_t at, int64_t done, int lanes) {
    const struct finish *finish = row->finish;
    const int64_t pitch = row->pitch;
    if (row->residual) {
        EACH_PLACE (u, from, (const char *)row->residual + at)
            sums[u] += finish->scale * (vf)load_bytes(from, 4 * lanes);
    }
    if (finish) EACH_OUTPUT(u) sums[u] = vf_clamp(sums[u], vf_splat(finish->low), vf_splat(finish->high));
    if (row->stream) {
        EACH_PLACE (u, to, (char *)row->to + at)
            if (u >= done) stream_vector(to, (vi)sums[u]);
    } else if (lanes == VL && !(done && row->residual)) {
        EACH_PLACE (u, to, (char *)row->to + at) vf_store(to, sums[u]);
    } else { /* the residual may be the target, and what is done would have it twice */
        EACH_PLACE (u, to, (char *)row->to + at) {
            if (u >= done) store_bytes(to, vi_where(first_lanes(lanes), (vi)sums[u]), 4 * (row->zeroes ? VL : lanes));
        }
    }
}

/* Outputs `x` on, for the channels from `c` on. Returns the next run's sets. */
INLINE const struct set *sum_run(struct shape shape, const struct row *row, const struct set *set, int64_t x,
                                 int64_t done, uint64_t c) {
    const bool integers = shape.reading >= STAGED_INTEGERS;
    const int lanes = (int)min(VL, row->channels - c);
    const vi bias = !row->bias ? (vi){0} : lanes == VL ? vi_load(row->bias + c) : load_bytes(row->bias + c, 4 * lanes);
    const int64_t pitch = row->pitch, at = x * pitch + 4 * c, step = row->step;
    int32_t *const totals = (int32_t *)((char *)row->to + at);
    const vi offset = vi_splat(row->offset), groups = lane_numbers() & -row->group_size;
    vf sums[LONGEST];
    EACH_OUTPUT(u) sums[u] = integers ? (vf){0} : (vf)bias;
    if (integers) {
        EACH_PLACE (u, to, totals) vi_store(to, bias);
    }
    const char *source = element(row->source, c, shape.reading == BYTES ? U8 : F32);
    const char *weights = (const char *)row->weights + c / VL * row->weights_pitch;
    const struct line *const first = row->lines, *const last = row->lines_end;
    for (int64_t terms = 0; set->inside; set++)
        for (const struct line *line = first, *end; line < last; line = end) {
            end = integers ? line + min(last - line, EXACT_TAPS / MOST_TOGETHER) : last;
            if (integers && (terms += (end - line) * (set->loop / EDGE_KINDS)) > EXACT_TAPS)
                add_to_totals(shape, sums, totals, pitch), terms = (end - line) * (set->loop / EDGE_KINDS);
#define ADD_SET(taps, edges) add_set(shape, taps, edges, set, line, end, source, weights, step, offset, groups, sums)
#define LOOPS(taps) \
    case EDGE_KINDS *taps: ADD_SET(taps, NO_EDGE); break; \
    case EDGE_KINDS *taps + ENDS: \
        if (taps <= 3 && shape.outputs >= 7 && VL > 4) { /* others gain too little to be worth compiling */ \
            ADD_SET(taps, ENDS); \
            break; \
        } \
        __attribute__((fallthrough)); \
    case EDGE_KINDS *taps + ANYWHERE: ADD_SET(taps, ANYWHERE); break;
            switch (set->loop) {
                LOOPS(1)
                LOOPS(2)
                LOOPS(3)
                LOOPS(4)
                LOOPS(5)
            default: __builtin_unreachable();
            }
        }
    for (const struct line *line = last - min(last - first, row->fetched_lines); line < last; line += row->group_size)
        for (int64_t i = x * step, end = i + shape.outputs * step; i < end; i += row->column)
            prefetch(source, line->source + row->below + i);
    if (integers) add_to_totals(shape, sums, totals, pitch);
    else store_sums(shape, (const struct row *)opaque(row), sums, at, done, lanes);
    return set + 1;
}

INLINE void sum_row(struct shape shape, const struct row *row) {
    const struct set *sets = row->sets;
    for (int64_t next = row->first; next < row->end; next += shape.outputs) {
        const int64_t x = min(next, row->count - shape.outputs);
        const struct set *const own = sets;
        int64_t c = 0;
        do sets = sum_run(shape, (const struct row *)opaque(row), own, x, next - x, c);
        while (shape.reading != DENSE && (c += VL) < row->channels);
    }
}

/* A function each: the compiler's time grows faster than a function's length. */
#define DENSE_SHAPES(X) X(DENSE, LONGEST) X(DENSE, LONG) X(DENSE, 7)
#define SPACED_SHAPES(X) X(SPACED, 8) X(SPACED, 7) X(SPACED, 4) X(SPACED, 1)
#define GROUP_SHAPES(X) X(GROUPS, 7) X(GROUPS, 4) X(GROUPS, 1) X(INTEGER_GROUPS, 7) X(INTEGER_GROUPS, 1)
#define ONE_GROUP_SHAPES(X) X(ONE_GROUP, LONGEST) X(ONE_GROUP, 7) X(ONE_GROUP, 4) X(ONE_GROUP, 1)
#define INTEGER_SHAPES(X) X(STAGED_INTEGERS, 7) X(STAGED_INTEGERS, 1) X(BYTES, 7) X(BYTES, 1)
#define EACH_SHAPE(X) DENSE_SHAPES(X) SPACED_SHAPES(X) GROUP_SHAPES(X) ONE_GROUP_SHAPES(X) INTEGER_SHAPES(X)
#define FUNCTION(reading, outputs) \
    static void sum_##reading##_##outputs(const struct row *row) { sum_row((struct shape){reading, outputs}, row); }
#define ENTRY(reading, outputs) {reading, outputs, sum_##reading##_##outputs},
EACH_SHAPE(FUNCTION)

/* The one that covers a row soonest. Starting a run takes about as long as three of its outputs. */
const struct row_loop *choose_row_loop(enum reading reading, int64_t count) {
    static const struct row_loop loops[] = {EACH_SHAPE(ENTRY)};
    const struct row_loop *best = NULL;
    int64_t least = INT64_MAX;
    UNROLLED (size_t i = 0; i < sizeof loops / sizeof *loops; i++) {
        const int64_t cost = ceil_div(count, loops[i].outputs) * (loops[i].outputs + 3);
        const bool suits = loops[i].reading == reading || (loops[i].reading == SPACED && reading == DENSE);
        if (suits && loops[i].outputs <= count && cost < least) best = loops + i, least = cost;
    }
    return best;
}
