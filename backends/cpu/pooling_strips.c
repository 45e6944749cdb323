/* Rows of f32 planes, with the vectors along them, for windows two or three wide and one or two apart. A strip at
 * either end reads a little of the neighbouring row, and masks that. */
#include "pooling.h"
#include "simd/interleave.h"

/* Constants, of which each combination has its own loop. A count of lines of 0 is known only at run time. */
struct shape {
    int op, side, stride, lines;
};

/* A strip is VL windows. Each line of it is loaded from these places, in columns from its anchor. */
enum { PLACES = 4 };
INLINE int place(struct shape shape, int i) {
    if (shape.stride == 1) return shape.op < MAX_BACKWARD ? i : -i;
    return shape.op < MAX_BACKWARD ? i % 2 * VL + i / 2 : i - 1;
}

struct pass {
    const float *source;
    void *record;
    int record_type;
    float *target;
    const struct line *lines;
    int64_t line_count;
    vmask exist[PLACES];
    vf weights[PLACES], above[PLACES];
    vu codes;
    vf probe; /* a plain maximum drops NaN, so add up all the taps and look at that in the end */
};

#define EACH_LINE(l) for (int64_t l = 0; l < (shape.lines ? shape.lines : pass->line_count); l++)

INLINE vf nothing(int op) { return vf_splat(op == MAX ? -INFINITY : 0); }
INLINE vf join(int op, vf a, vf b) { return op == MAX ? vf_max(a, b) : a + b; }

/* Stride 1: what one line gives to a strip. Only a maximum's gradient depends on the row that it is for. */
INLINE vf along_line(struct shape shape, bool checks, struct pass *pass, int64_t offset) {
    const char *from = opaque(element(pass->source, offset, F32));
    vf value = {0};
    UNROLLED (int i = 0; i < shape.side; i++) {
        vf x = load_tap(shape.op, element(from, place(shape, i), F32));
        if (shape.op == MAX && (!i || i == shape.side - 1)) pass->probe += x;
        if (shape.op == MEAN_BACKWARD) x *= pass->weights[i];
        if (checks) x = vf_select(pass->exist[i], x, nothing(shape.op));
        value = i ? join(shape.op, x, value) : x;
    }
    return value;
}

/* If the lines are constant, the strip goes down a row at a time, and all but the last are kept from the row above. */
INLINE void join_lines(struct shape shape, bool checks, struct pass *pass) {
    vf value = nothing(shape.op);
    EACH_LINE (l) {
        vf line = l < shape.lines - 1 ? pass->above[l] : along_line(shape, checks, pass, pass->lines[l].offset);
        if (shape.lines && l) pass->above[l - 1] = line;
        if (shape.op == MEAN_BACKWARD) line *= pass->lines[l].weight;
        value = shape.lines && !l ? line : join(shape.op, line, value);
    }
    vf_store(pass->target, shape.op == MEAN ? value / pass->weights[0] : value);
}

/* Stride 2: whether a window's last line is the first of the window below, and so is kept in `above`. */
INLINE bool keeps_line(struct shape shape) {
    return (shape.op == MAX || shape.op == MEAN) && shape.stride == 2 && shape.lines == 3;
}

INLINE void load_line(struct shape shape, struct pass *pass, int64_t l, vf x[PLACES]) {
    const char *from = opaque(element(pass->source, pass->lines[l].offset, F32));
    UNROLLED (int i = 0; i < 2 * shape.side - 2; i++) x[i] = load_tap(shape.op, element(from, place(shape, i), F32));
    if (shape.op == MAX) pass->probe += shape.side == 3 ? x[0] + x[1] + x[3] : x[0] + x[1];
}

INLINE void reduce_strip(struct shape shape, bool checks, struct pass *pass) {
#define EACH_PLACE(i) UNROLLED (int i = 0; i < 2 * shape.side - 2; i++)
    vf columns[PLACES], *const x = pass->above;
    EACH_PLACE (i) columns[i] = nothing(shape.op);
    EACH_LINE (l) {
        if (l || !keeps_line(shape)) load_line(shape, pass, l, x);
        EACH_PLACE (i) columns[i] = shape.lines && !l ? x[i] : join(shape.op, x[i], columns[i]);
    }
    if (checks)
        EACH_PLACE (i) columns[i] = vf_select(pass->exist[i], columns[i], nothing(shape.op));
    vf value = join(shape.op, even_lanes(columns[0], columns[1]), odd_lanes(columns[0], columns[1]));
    if (shape.side == 3) value = join(shape.op, odd_lanes(columns[2], columns[3]), value);
    vf_store(pass->target, shape.op == MAX ? in_order(value) : in_order(value) / pass->weights[0]);
}

/* From the last tap to the first, which wins a tie. Its `exist` are by tap. */
INLINE void record_strip(struct shape shape, bool checks, struct pass *pass) {
    vf best = vf_splat(-INFINITY), sum = {0};
    vi code = (vi)~pass->codes; /* a window of nothing but padding records -1 */
    EACH_LINE (back) {
        const struct line *line = &pass->lines[(shape.lines ? shape.lines : pass->line_count) - 1 - back];
        const char *from = opaque(element(pass->source, line->offset, F32));
        vf x[PLACES];
        UNROLLED (int i = 0; i < shape.stride * (shape.side - 1) + 2 - shape.stride; i++)
            x[i] = held(vf_load(element(from, place(shape, i), F32)));
        vf taps[3] = {x[0], x[1], x[shape.side - 1]};
        if (shape.stride == 2) taps[0] = even_lanes(x[0], x[1]), taps[1] = odd_lanes(x[0], x[1]);
        if (shape.stride == 2 && shape.side == 3) taps[2] = odd_lanes(x[2], x[3]);
        sum += shape.side == 3 ? taps[0] + taps[1] + taps[2] : taps[0] + taps[1];
        UNROLLED (int i = shape.side - 1; i >= 0; i--) {
            const vmask loses = checks ? vf_less(taps[i], best) | ~pass->exist[i] : vf_less(taps[i], best);
            best = checks ? vf_select(loses, best, taps[i]) : vf_max(best, taps[i]);
            code = vi_select(loses, code, vi_splat(line->code + i));
        }
    }
    pass->probe += sum, code = (vi)((vu)code + pass->codes);
    if (shape.stride == 2) best = in_order(best), code = (vi)in_order((vf)code);
    vf_store(pass->target, best);
    if (pass->record_type == U8) store_lanes(pass->record, code & 0xff, U8, VL);
    else vi_store(pass->record, code);
}

/* What the windows at one place give to the columns whose codes these are. */
INLINE vf share_of(struct shape shape, bool checks, const struct pass *pass, int i, vi codes) {
    vf sum = {0};
    EACH_LINE (l) {
        const int64_t at = pass->lines[l].offset + place(shape, i);
        const vf x = vf_load(element(pass->source, at, F32));
        if (shape.op == MEAN_BACKWARD) {
            sum = shape.lines && !l ? x * pass->lines[l].weight : sum + x * pass->lines[l].weight;
            continue;
        }
        const vmask won = vi_equal(load_lanes(element(pass->record, at, U8), U8, VL), codes);
        sum = shape.lines && !l ? vf_where(won, x) : add_where(sum, won, x);
    }
    if (shape.op == MEAN_BACKWARD) sum *= pass->weights[i];
    return checks ? vf_where(pass->exist[i], sum) : sum;
}

/* A stride's worth of vectors of the target, from the start of a window, or if `late`, from the column after that. */
INLINE void spread_strip(struct shape shape, bool checks, bool late, const struct pass *pass) {
    vf sums[2];
    if (shape.stride == 1) {
        sums[0] = share_of(shape, checks, pass, 0, (vi)pass->codes & 0xff);
        UNROLLED (int i = 1; i < shape.side; i++) sums[0] += share_of(shape, checks, pass, i, (vi)pass->codes & 0xff);
        vf_store(pass->target, sums[0]);
        return;
    }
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
INLINE int64_t anchor(struct shape shape, const struct row *row, int64_t x) {
    const int64_t position = row->first_column + x, before = row->plan->axes[2].before;
    return (shape.op < MAX_BACKWARD ? 2 * (shape.stride * position - before) : 2 / shape.stride * (position + before)) -
           2 * row->first_source_column;
}

/* One strip of each of the row's repeats. Going down them leaves its masks and weights in registers. */
INLINE void run_strip(struct shape shape, bool checks, bool late, const struct row *row, struct pass *start, int64_t x,
                      int64_t column) {
    struct pass pass = *start;
    const bool records = shape.op == MAX_RECORD; /* beside the target; a gradient's record is beside its source */
    const int64_t record_step = records ? row->repeat.target * size_of(pass.record_type) : row->repeat.source;
    pass.source = element(pass.source, column, F32),
    pass.record = element(pass.record, records ? x : column, pass.record_type);
    pass.target += x, pass.codes += (uint32_t)(records ? column + row->first_source_column : row->first_column + x);
    const vi lanes =
        records && shape.stride == 2 ? (vi)even_lanes((vf)lane_numbers(), (vf)(lane_numbers() + VL)) : lane_numbers();
    pass.codes += (vu)(records ? lanes : shape.stride * lanes);
    UNROLLED (int i = 0; i < PLACES; i++) {
        const int64_t at = column + (records ? i : place(shape, i));
        pass.exist[i] = vi_less((lanes + (int32_t)at) & INT32_MAX, vi_splat((int32_t)row->source_columns));
        if (shape.op == MEAN_BACKWARD) pass.weights[i] = vf_load(element(row->weights, at, F32));
    }
    if (shape.op == MEAN) pass.weights[0] = vf_load(row->weights + x) * (float)row->divisor;
    const bool joins = shape.stride == 1 && shape.op != MAX_BACKWARD && !records;
    UNROLLED (int l = 0; l < shape.lines - 1; l++)
        if (joins && row->repeats) pass.above[l] = along_line(shape, checks, &pass, pass.lines[l].offset);
    const bool descends = keeps_line(shape) && pass.lines[2].offset - pass.lines[0].offset == row->repeat.source;
    if (descends && row->repeats) load_line(shape, &pass, 0, pass.above);
    struct prefetcher next = *row->next;
    for (int64_t left = row->repeats; left; left--) {
        if (keeps_line(shape) && !descends) load_line(shape, &pass, 0, pass.above);
        if (next.length && (shape.op < MAX_BACKWARD || shape.stride == 1))
            prefetch_lines(&next, (shape.lines == 4 ? 4 : shape.stride) * ceil_div(shape.stride * VL, LINE));
        if (joins) join_lines(shape, checks, &pass);
        else if (records) record_strip(shape, checks, &pass);
        else if (shape.op < MAX_BACKWARD) reduce_strip(shape, checks, &pass);
        else spread_strip(shape, checks, late, &pass);
        pass.source = (const float *)opaque(element(pass.source, row->repeat.source, F32));
        pass.record = element(pass.record, record_step, U8);
        pass.target += row->repeat.target, pass.codes += row->repeat.code;
    }
    start->probe = pass.probe, *row->next = next;
}

static void pool_repeat(const struct row *row, int64_t i) {
    struct row one = *row;
    one.source = element(row->source, i * row->repeat.source, F32);
    one.source_after -= i * row->repeat.source;
    if (row->plan->op == MAX_BACKWARD) one.record = element(row->record, i * row->repeat.source, U8);
    one.target_offset += i * row->repeat.target, one.code += (uint32_t)i * row->repeat.code, one.repeats = 1;
    pool_row(&one);
}

/* The last strip overlaps the one before it. */
INLINE bool run_strips(struct shape shape, const struct row *shared) {
    struct row copy = *shared, *row = &copy; /* a local, so that stores cannot be thought to change it */
    const bool forward = shape.op < MAX_BACKWARD;
    const int64_t width = forward ? VL : shape.stride * VL, last = row->columns - width;
    if (last < 0 || (forward && !row->line_count)) return false;
    /* A strip reads from `back` columns before its anchor to `reach` after it, which must not leave the tensor. */
    const int64_t back = forward ? 0 : shape.side - shape.stride;
    const int64_t reach = forward ? shape.stride * VL + shape.side - shape.stride : VL + shape.stride - 1;
    const int64_t low = row->lines[0].offset + (anchor(shape, row, 0) >> 1) - back;
    const int64_t high = row->lines[max(row->line_count - 1, 0)].offset + (anchor(shape, row, last) >> 1) + reach;
    int64_t first = 0, end = row->repeats;
    while (first < end && first * row->repeat.source + low < -row->source_before) pool_repeat(shared, first++);
    while (first < end && (end - 1) * row->repeat.source + high > row->source_after) pool_repeat(shared, --end);
    row->repeats = end - first;
    struct line lines[4];
    UNROLLED (int l = 0; l < shape.lines; l++) lines[l] = row->lines[l];
    const int64_t from = first * row->repeat.source, to = row->target_offset + first * row->repeat.target;
    const int record_type = shape.op == MAX_RECORD ? row->record_type : U8;
    struct pass pass = {.source = element(row->source, from, F32),
                        .record = element(row->record, forward ? to : from, record_type),
                        .record_type = record_type,
                        .target = element(row->target, to, F32),
                        .lines = shape.lines ? lines : row->lines,
                        .line_count = row->line_count,
                        .codes = (vu)vi_splat((int32_t)(row->code + (uint32_t)first * row->repeat.code))};
    for (int64_t next = 0; next < row->columns; next += width) {
        const int64_t x = min(next, last), doubled = anchor(shape, row, x), column = doubled >> 1;
        if (!forward && shape.stride == 2) prefetch_lines(row->next, ceil_div(row->repeats, 2));
        const bool checks = column < back || column + reach > row->source_columns;
#define STRIP(late) \
    (checks ? run_strip(shape, true, late, row, &pass, x, column) \
            : run_strip(shape, false, late, row, &pass, x, column))
        !forward &&shape.stride == 2 && doubled & 1 ? STRIP(true) : STRIP(false);
    }
    return !mask_bits(vf_is_nan(pass.probe));
}

INLINE bool with_lines(int op, int side, int stride, const struct row *row) {
#define RUN(lines) run_strips((struct shape){op, side, stride, lines}, row)
    if (op == MAX_RECORD && (stride == 1 || VL == 4)) return RUN(0); /* not worth the time to compile the others */
    if (stride == 1) {
        bool is_usual = row->line_count == side;
        for (int l = 1; is_usual && op != MAX_BACKWARD && l < side; l++)
            is_usual = row->lines[l].offset - row->lines[l - 1].offset == row->repeat.source;
        return is_usual ? RUN(side) : RUN(0);
    }
    if (op >= MAX_BACKWARD) return row->line_count == 1 ? RUN(1) : side == 3 && row->line_count == 2 ? RUN(2) : RUN(0);
    return row->line_count == side ? RUN(side) : side == 2 && row->line_count == 4 ? RUN(4) : RUN(0);
}

/* A function for each window, as in pooling_slide.c. */
#define WINDOW_FUNCTION(name, op, side, stride) \
    static __attribute__((noinline)) bool name##_##side##stride(const struct row *row) { \
        return with_lines(op, side, stride, row); \
    }
#define STRIPS_FUNCTION(name, op) \
    WINDOW_FUNCTION(name, op, 2, 1) \
    WINDOW_FUNCTION(name, op, 2, 2) \
    WINDOW_FUNCTION(name, op, 3, 1) \
    WINDOW_FUNCTION(name, op, 3, 2) \
    INLINE bool name(const struct row *row) { \
        const bool is_pair = row->plan->axes[2].kernel == 2; \
        if (row->plan->axes[2].stride == 1) return is_pair ? name##_21(row) : name##_31(row); \
        return is_pair ? name##_22(row) : name##_32(row); \
    }
STRIPS_FUNCTION(max_strips, MAX)
STRIPS_FUNCTION(recorded_max_strips, MAX_RECORD)
STRIPS_FUNCTION(mean_strips, MEAN)
STRIPS_FUNCTION(max_gradient_strips, MAX_BACKWARD)
STRIPS_FUNCTION(mean_gradient_strips, MEAN_BACKWARD)

bool strip_row(const struct row *row) {
    switch (row->plan->op) {
    case MAX: return max_strips(row);
    case MAX_RECORD: return recorded_max_strips(row);
    case MEAN: return mean_strips(row);
    case MAX_BACKWARD: return max_gradient_strips(row);
    default: return mean_gradient_strips(row);
    }
}
