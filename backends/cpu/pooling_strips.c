/* Rows of f32 planes, with the vectors along them, for windows two or three wide and two apart. A strip at either end
 * reads a little of the neighbouring row, and masks that. */
#include "pooling.h"
#include "simd/interleave.h"

/* Constants, of which each combination has its own loop. A count of lines of 0 is known only at run time. */
struct shape {
    int op, side, lines;
};

/* A strip is VL windows. Each line of it is loaded from these places, in columns from its anchor. */
enum { PLACES = 4 };
INLINE int place(int op, int i) { return op < MAX_BACKWARD ? i % 2 * VL + i / 2 : i - 1; }

struct pass {
    const float *source;
    const uint8_t *record;
    float *target;
    const struct line *lines;
    int64_t line_count;
    vmask exist[PLACES];
    vf weights[PLACES];
    vu codes;
    vf probe; /* a plain maximum drops NaN, so add up all the taps and look at that in the end */
};

#define EACH_LINE(l) for (int64_t l = 0; l < (shape.lines ? shape.lines : pass->line_count); l++)

INLINE vf join(int op, vf a, vf b) { return op == MAX ? vf_max(a, b) : a + b; }

INLINE void reduce_strip(struct shape shape, bool checks, struct pass *pass) {
    const vf nothing = vf_splat(shape.op == MAX ? -INFINITY : 0);
    vf columns[PLACES], sums[PLACES];
    UNROLLED (int i = 0; i < 2 * shape.side - 2; i++) {
        columns[i] = nothing, sums[i] = (vf){0};
        EACH_LINE (l) {
            const vf x = vf_load(element(pass->source, pass->lines[l].offset + place(MAX, i), F32));
            const bool is_first = shape.lines && !l;
            columns[i] = is_first ? x : join(shape.op, x, columns[i]), sums[i] = is_first ? x : sums[i] + x;
        }
        if (checks) columns[i] = vf_select(pass->exist[i], columns[i], nothing);
    }
    if (shape.op == MAX) pass->probe += shape.side == 3 ? sums[0] + sums[1] + sums[3] : sums[0] + sums[1];
    vf value = join(shape.op, even_lanes(columns[0], columns[1]), odd_lanes(columns[0], columns[1]));
    if (shape.side == 3) value = join(shape.op, odd_lanes(columns[2], columns[3]), value);
    vf_store(pass->target, shape.op == MAX ? in_order(value) : in_order(value) / pass->weights[0]);
}

/* What the windows at one place give to the columns whose codes these are. */
INLINE vf share_of(struct shape shape, bool checks, const struct pass *pass, int i, vi codes) {
    vf sum = {0};
    EACH_LINE (l) {
        const int64_t at = pass->lines[l].offset + place(shape.op, i);
        vf share = vf_load(element(pass->source, at, F32));
        if (shape.op == MEAN_BACKWARD) share *= pass->lines[l].weight;
        else share = vf_where(vi_equal(load_lanes(element(pass->record, at, U8), U8, VL), codes), share);
        sum = shape.lines && !l ? share : sum + share;
    }
    if (shape.op == MEAN_BACKWARD) sum *= pass->weights[i];
    return checks ? vf_where(pass->exist[i], sum) : sum;
}

/* Two vectors of the target, from the start of a window, or if `late`, from the column after that. */
INLINE void spread_strip(struct shape shape, bool checks, bool late, const struct pass *pass) {
    vf sums[2];
    UNROLLED (int half = 0; half < 2; half++) {
        const vi codes = (vi)(pass->codes + half) & 0xff;
        const int own = 1 + (late + half) / 2;
        sums[half] = share_of(shape, checks, pass, own, codes);
        if (shape.side == 3 && late == half) sums[half] += share_of(shape, checks, pass, own - 1, codes);
    }
    alternate_lanes(sums);
    vf_store(pass->target, sums[0]), vf_store(pass->target + VL, sums[1]);
}

/* Twice the source column that the strip at x counts from, plus one if it is late. */
INLINE int64_t anchor(int op, const struct row *row, int64_t x) {
    const int64_t position = row->first_column + x, before = row->plan->axes[2].before;
    return (op < MAX_BACKWARD ? 2 * (2 * position - before) : position + before) - 2 * row->first_source_column;
}

/* One strip of each of the row's repeats. Going down them leaves its masks and weights in registers. */
INLINE void run_strip(struct shape shape, bool checks, bool late, const struct row *row, struct pass *start, int64_t x,
                      int64_t column) {
    struct pass pass = *start;
    pass.source = element(pass.source, column, F32), pass.record = element(pass.record, column, U8);
    pass.target += x, pass.codes += (uint32_t)x;
    UNROLLED (int i = 0; i < PLACES; i++) {
        const int64_t at = column + place(shape.op, i);
        pass.exist[i] = vi_less((lane_numbers() + (int32_t)at) & INT32_MAX, vi_splat((int32_t)row->source_columns));
        if (shape.op == MEAN_BACKWARD) pass.weights[i] = vf_load(element(row->weights, at, F32));
    }
    if (shape.op == MEAN) pass.weights[0] = vf_load(row->weights + x) * (float)row->divisor;
    struct prefetcher next = *row->next;
    for (int64_t left = row->repeats; left; left--) {
        if (shape.op < MAX_BACKWARD) {
            if (next.length) prefetch_lines(&next, (shape.lines == 4 ? 4 : 2) * ceil_div(2 * VL, LINE));
            reduce_strip(shape, checks, &pass);
        } else {
            spread_strip(shape, checks, late, &pass);
        }
        pass.source = (const float *)opaque(element(pass.source, row->repeat.source, F32));
        pass.record = element(pass.record, row->repeat.source, U8);
        pass.target += row->repeat.target, pass.codes += row->repeat.code;
    }
    start->probe = pass.probe, *row->next = next;
}

static void pool_repeat(const struct row *row, int64_t i) {
    struct row one = *row;
    one.source = element(row->source, i * row->repeat.source, F32);
    one.record = element(row->record, i * row->repeat.source, U8);
    one.target_offset += i * row->repeat.target, one.code += (uint32_t)i * row->repeat.code, one.repeats = 1;
    pool_row(&one);
}

/* The last strip overlaps the one before it. */
INLINE bool run_strips(struct shape shape, const struct row *shared) {
    struct row copy = *shared, *row = &copy; /* a local, so that stores cannot be thought to change it */
    const bool forward = shape.op < MAX_BACKWARD;
    const int64_t width = forward ? VL : 2 * VL, last = row->columns - width;
    if (last < 0 || (forward && !row->line_count)) return false;
    /* A strip reads from `back` columns before its anchor to `reach` after it, which must not leave the tensor. */
    const int64_t back = forward ? 0 : shape.side - 2, reach = forward ? 2 * VL + shape.side - 2 : VL + 1;
    const int64_t low = row->lines[0].offset + (anchor(shape.op, row, 0) >> 1) - back;
    const int64_t high = row->lines[max(row->line_count - 1, 0)].offset + (anchor(shape.op, row, last) >> 1) + reach;
    int64_t first = 0, end = row->repeats;
    while (first < end && first * row->repeat.source + low < -row->source_before) pool_repeat(shared, first++);
    while (first < end && (end - 1) * row->repeat.source + high > row->source_after) pool_repeat(shared, --end);
    row->repeats = end - first;
    struct line lines[4];
    UNROLLED (int l = 0; l < shape.lines; l++) lines[l] = row->lines[l];
    struct pass pass = {.source = element(row->source, first * row->repeat.source, F32),
                        .record = element(row->record, first * row->repeat.source, U8),
                        .target = element(row->target, row->target_offset + first * row->repeat.target, F32),
                        .lines = shape.lines ? lines : row->lines,
                        .line_count = row->line_count,
                        .codes = 2 * (vu)lane_numbers() +
                                 (row->code + (uint32_t)first * row->repeat.code + (uint32_t)row->first_column)};
    for (int64_t next = 0; next < row->columns; next += width) {
        const int64_t x = min(next, last), doubled = anchor(shape.op, row, x), column = doubled >> 1;
        if (!forward) prefetch_lines(row->next, ceil_div(row->repeats, 2));
        const bool checks = column < back || column + reach > row->source_columns;
#define STRIP(late) \
    (checks ? run_strip(shape, true, late, row, &pass, x, column) \
            : run_strip(shape, false, late, row, &pass, x, column))
        !forward && doubled & 1 ? STRIP(true) : STRIP(false);
    }
    return !mask_bits(vf_is_nan(pass.probe));
}

INLINE bool with_lines(int op, int side, const struct row *row) {
#define RUN(lines) run_strips((struct shape){op, side, lines}, row)
    if (op >= MAX_BACKWARD) return row->line_count == 1 ? RUN(1) : side == 3 && row->line_count == 2 ? RUN(2) : RUN(0);
    return row->line_count == side ? RUN(side) : side == 2 && row->line_count == 4 ? RUN(4) : RUN(0);
}

#define STRIPS_FUNCTION(name, op) \
    static __attribute__((noinline)) bool name(const struct row *row) { \
        return row->plan->axes[2].kernel == 2 ? with_lines(op, 2, row) : with_lines(op, 3, row); \
    }
STRIPS_FUNCTION(max_strips, MAX)
STRIPS_FUNCTION(mean_strips, MEAN)
STRIPS_FUNCTION(max_gradient_strips, MAX_BACKWARD)
STRIPS_FUNCTION(mean_gradient_strips, MEAN_BACKWARD)

bool strip_row(const struct row *row) {
    switch (row->plan->op) {
    case MAX: return max_strips(row);
    case MEAN: return mean_strips(row);
    case MAX_BACKWARD: return max_gradient_strips(row);
    default: return mean_gradient_strips(row);
    }
}
