/* Any row, window by window, with the vectors along its lanes. */
#include "pooling_lanes.h"

/* Pixels shorter than a vector are read with those that follow them, and so with the next windows' taps. */
struct joining {
    int windows, lanes; /* whose results one vector holds */
    vi order;           /* where those are in it */
    vu codes;           /* how far each lane's window is from the first */
};

/* What the windows of one run share. */
struct window {
    const struct line *lines;
    const float *weights;
    int64_t line_count, taps, weight_step, divisor;
    uint32_t mask;
    int record_type;
    const struct joining *joining;
};

INLINE vi gathered(const struct window *window, vi v) {
    return window->joining ? vi_permute(v, window->joining->order) : v;
}

INLINE void put_results(const struct window *window, void *to, vi v, int type, int lanes) {
    store_lanes(to, v, type, window->joining ? window->joining->lanes : lanes);
}

INLINE vi codes_at(const struct window *window, const struct row *row, struct place at, vi taps) {
    return (vi)(((vu)taps + (row->code + at.code) + (window->joining ? window->joining->codes : (vu){0})) &
                window->mask);
}

INLINE void reduce(int op, int type, int count, int lanes, const struct window *window, const struct row *row,
                   const struct run *run, struct place at, struct place step) {
    const int64_t lines = window->line_count, taps = window->taps, divisor = window->divisor;
    const int64_t tap_step = row->tap_step * row->pixel;
    vi value[2 * TOGETHER], code[2 * TOGETHER], high[2 * TOGETHER];
    vd totals[2 * TOGETHER][2];
    int partial_taps = 0;
    UNROLLED (int u = 0; u < count; u++) {
        value[u] = op == MAX || op == MAX_RECORD ? lowest(type) : (vi){0}, high[u] = (vi){0},
        totals[u][0] = totals[u][1] = (vd){0};
        code[u] =
            op == MAX_BACKWARD ? codes_at(window, row, moved(at, step, u), (vi){0}) : vi_splat(window->lines->code);
    }
    for (int64_t l = 0; l < lines; l++) {
        const struct line *line = &window->lines[l];
        const char *from = element(row->source, at.source + line->offset, type);
        const char *record = element(row->record, at.source + line->offset, window->record_type);
        for (int64_t tap = 0; tap < taps; tap++) {
            from = opaque(element(from, tap ? tap_step : 0, type));
            if (op == MAX_BACKWARD) record = opaque(element(record, tap ? tap_step : 0, window->record_type));
            UNROLLED (int u = 0; u < count; u++) {
                const vi x = load_lanes(element(from, u * step.source, type), type, lanes);
                if (op == MAX) {
                    value[u] = larger(type, x, value[u]);
                } else if (op == MAX_RECORD) {
                    const vmask wins = beats(type, x, value[u]);
                    value[u] = vi_select(wins, x, value[u]);
                    code[u] = vi_select(wins, vi_splat(line->code + (uint32_t)(tap * row->tap_step)), code[u]);
                } else if (op == MEAN || op == MEAN_EXACT) {
                    value[u] = add_lanes(type, value[u], x);
                    if (type == S32) high[u] += x >> 16;
                } else if (op == MAX_BACKWARD) {
                    const vi recorded =
                        load_lanes(element(record, u * step.source, window->record_type), window->record_type, lanes);
                    value[u] = (vi)add_where((vf)value[u], vi_equal(recorded, code[u]), (vf)x);
                } else {
                    const float weight = window->weights[tap * window->weight_step];
                    value[u] = (vi)((vf)value[u] + (vf)x * (line->weight * weight));
                }
            }
            if (op != MEAN_EXACT || __builtin_expect(++partial_taps < PARTIAL_TAPS, 1)) continue;
            UNROLLED (int u = 0; u < count; u++) move_to_totals(type, value + u, high + u, totals[u]);
            partial_taps = 0;
        }
    }
    UNROLLED (int u = 0; u < count; u++) {
        const struct place to = moved(at, step, u);
        if (op == MEAN) value[u] = (vi)((vf)value[u] / (float)divisor);
        if (op == MEAN_EXACT) {
            move_to_totals(type, value + u, high + u, totals[u]);
            UNROLLED (int half = 0; half < 2; half++)
                totals[u][half] = EXACT_MEAN(type, totals[u][half], row, run, divisor);
            value[u] = narrow_halves(totals[u], is_float(type));
        }
        put_results(window, element(row->target, to.target, type), gathered(window, value[u]), type, lanes);
        if (op != MAX_RECORD) continue;
        const vi winner = taps && lines ? codes_at(window, row, to, gathered(window, code[u])) : vi_splat(window->mask);
        if (row->record_type == U8) put_results(window, element(row->record, to.target, U8), winner, U8, lanes);
        else put_results(window, element(row->record, to.target, S32), winner, S32, lanes);
    }
}

/* The maximum or mean of small f32 windows. If `sliding`, each is one tap on from the last, and they share columns.
 * A plain maximum drops NaN. Rather than test each tap, look at the sums: false if one of them is NaN. */
INLINE bool reduce_small(int op, bool sliding, const struct window *window, const struct row *row, struct place at,
                         struct place step) {
    const int taps = (int)window->taps, reads = sliding ? 1 : taps, columns = TOGETHER + taps - reads;
    vf best[TOGETHER + 2], sum[TOGETHER + 2];
    UNROLLED (int l = 0; l < window->line_count; l++) {
        const char *from = element(row->source, at.source + window->lines[l].offset, F32);
        UNROLLED (int tap = 0; tap < reads; tap++, from += 4 * row->tap_step * row->pixel) {
            from = opaque(from);
            UNROLLED (int u = 0; u < columns; u++) {
                const vf x = load_tap(op, element(from, u * step.source, F32));
                best[u] = l || tap ? vf_max(x, best[u]) : x, sum[u] = l || tap ? sum[u] + x : x;
            }
        }
    }
    vf all = sum[0];
    UNROLLED (int u = 1; u < columns; u++) all += sum[u];
    UNROLLED (int u = 0; u < TOGETHER; u++) {
        UNROLLED (int tap = reads; tap < taps; tap++) best[u] = vf_max(best[u + tap], best[u]), sum[u] += sum[u + tap];
        const vi result = (vi)(op == MAX ? best[u] : sum[u] / (float)window->divisor);
        put_results(window, element(row->target, at.target + u * step.target, F32), gathered(window, result), F32, VL);
    }
    return op != MAX || !mask_bits(vf_is_nan(all));
}

/* Some windows of a run that lie evenly apart, or some vectors of one window. */
struct series {
    const struct run *run;
    struct place at, step;
    int64_t count;
    const struct joining *joining;
};

/* The last group overlaps the one before it. */
INLINE void sweep_window(int op, int type, int together, int lanes, bool small, int64_t lines, int64_t taps,
                         const struct row *row, struct series s) {
    const float *weights = element(row->weights, s.run->start - row->first_source_column, F32);
    struct window window = {row->lines, weights,          lines,
                            taps,       row->tap_step,    max(1, row->divisor * s.run->divisor),
                            row->mask,  row->record_type, s.joining};
    struct line near_lines[3]; /* copies that can stay in registers */
    float near_weights[3];
    if (small) {
        UNROLLED (int i = 0; i < lines; i++) near_lines[i] = row->lines[i];
        UNROLLED (int i = 0; i < taps; i++) near_weights[i] = op == MEAN_BACKWARD ? weights[i * row->tap_step] : 0;
        window.lines = near_lines, window.weights = near_weights, window.weight_step = 1;
    }
    const int joined = s.joining ? s.joining->windows : 1;
    const struct place step = moved((struct place){0}, s.step, joined);
    for (int64_t i = 0; i < s.count; i += together * joined) {
        if (together > 1 && row->prefetches && !s.joining)
            prefetch_lines(row->next, row->prefetches * together / TOGETHER);
        const struct place group = moved(s.at, s.step, min(i, s.count - together * joined));
        if (small && (op == MAX || op == MEAN)) {
            const bool done = !s.joining && taps == 3 && step.source == row->tap_step * row->pixel
                                  ? reduce_small(op, true, &window, row, group, step)
                                  : reduce_small(op, false, &window, row, group, step);
            if (__builtin_expect(done, 1)) continue;
        }
        reduce(op, type, together, lanes, &window, row, s.run, group, step);
    }
}

#define SWEEP(together, small, lines, taps) sweep_window(op, type, together, VL, small, lines, taps, row, s)

/* Small windows spend more on counting their taps than on reading them, so the usual ones get loops of their own. */
INLINE void sweep(int op, int type, const struct row *row, struct series s) {
    const int64_t lines = row->line_count, taps = s.run->taps;
    const bool usual = type == F32 && op != MEAN_EXACT && op != MAX_RECORD;
    if (s.count < TOGETHER) SWEEP(1, false, lines, taps);
    else if (usual && op >= MAX_BACKWARD && lines == 1 && taps == 1) SWEEP(TOGETHER, true, 1, 1);
    else if (usual && op >= MAX_BACKWARD && lines == 2 && taps == 1) SWEEP(TOGETHER, true, 2, 1);
    else if (usual && op >= MAX_BACKWARD && lines == 1 && taps == 2) SWEEP(TOGETHER, true, 1, 2);
    else if (usual && lines == 2 && taps == 2) SWEEP(TOGETHER, true, 2, 2);
    else if (usual && lines == 3 && taps == 3) SWEEP(TOGETHER, true, 3, 3);
    else if (usual && taps == 2) SWEEP(TOGETHER, false, lines, 2);
    else if (usual && (op == MAX || op == MEAN) && s.count >= 4 * TOGETHER) SWEEP(2 * TOGETHER, false, lines, taps);
    else SWEEP(TOGETHER, false, lines, taps);
}

INLINE struct joining join_windows(int op, int lanes, struct place step, int64_t count) {
    const bool adjoin = step.target == lanes && step.source >= 0 && (op != MAX_BACKWARD || step.source == lanes);
    int windows = 1;
    while (adjoin && windows * max(step.source, lanes) + lanes <= VL && (windows + 1) * TOGETHER <= count) windows++;
    const vi window = windows > 1 ? lane_numbers() * (255 / lanes + 1) >> 8 : (vi){0};
    const vi order = lane_numbers() + window * (int32_t)(min(step.source, VL) - lanes);
    return (struct joining){windows, windows * lanes, order & (VL - 1), (vu)window * step.code};
}

/* Pixels shorter than a vector. Those that are too near the tensor's end to read one are read in part. */
INLINE void sweep_thin(int op, int type, const struct row *row, struct series s) {
    const int64_t lines = row->line_count, taps = s.run->taps, all = s.count;
    const int64_t reach = row->lines[max(lines, 1) - 1].offset + max(taps - 1, 0) * row->tap_step * row->pixel + VL;
    while (s.count && s.at.source + (s.count - 1) * max(s.step.source, 0) + reach > row->source_after) s.count--;
    /* Alone, a large window would wait on each of its taps. */
    const bool rest_together =
        type == F32 && op < MAX_BACKWARD && op != MAX_RECORD && all >= TOGETHER && lines * taps > 16;
    if (rest_together && s.count < all) s.count = min(s.count, all - TOGETHER);
    if (VL > 4 && is_float(type) && op != MEAN_EXACT && s.count >= TOGETHER) { /* others are too rare to compile */
        const struct joining joining = join_windows(op, (int)row->lanes, s.step, s.count);
        const bool usual = VL == 16 && type == F32 && (op == MAX || op == MEAN);
        s.joining = &joining;
        if (usual && lines == 2 && taps == 2) SWEEP(TOGETHER, true, 2, 2);
        else if (usual && lines == 3 && taps == 3) SWEEP(TOGETHER, true, 3, 3);
        else SWEEP(TOGETHER, false, lines, taps);
    } else {
        s.count = 0;
    }
    const struct series rest = {s.run, moved(s.at, s.step, s.count), s.step, all - s.count, NULL};
    if (rest_together) sweep_window(op, type, TOGETHER, (int)row->lanes, false, lines, taps, row, rest);
    else sweep_window(op, type, 1, (int)row->lanes, false, lines, taps, row, rest);
}

INLINE void reduce_row(int type, int op, int record_type, const struct row *shared) {
    struct row copy = *shared, *row = &copy; /* a local, so that stores cannot be thought to change it */
    if (op == MAX_BACKWARD) copy.record_type = record_type;
    const bool forward = op < MAX_BACKWARD;
    const int64_t vectors = row->lanes / VL, ragged = row->lanes % VL > 0;
    const struct place lane = {VL, VL, 0}, block = row->repeat;
    for (int64_t r = 0; r < row->run_count; r++) {
        const struct run one = row->runs[r], *run = &one;
        const struct place start = first_window(forward, row, run), pixel = window_step(forward, row, run);
        /* Reduce together along whichever axis fills its groups better, the innermost by choice. */
        const bool joins = 2 * row->lanes <= VL && pixel.target == row->lanes && run->count >= 2 * TOGETHER;
        const bool by_pixels = joins || fill_groups_better(row, run), by_lanes = vectors >= TOGETHER;
        const struct place inner = by_pixels ? pixel : block, outer = by_pixels ? block : pixel;
        const int64_t inners = by_pixels ? run->count : row->repeats, outers = by_pixels ? row->repeats : run->count;
        for (int64_t i = 0; i < outers; i++) {
            const struct place at = moved(start, outer, i);
            const struct series across = {run, at, inner, inners, NULL};
            if (!vectors) sweep_thin(op, type, row, across);
            for (int64_t k = 0, whole = by_lanes ? inners : vectors; vectors && k < whole + ragged; k++) {
                struct series s = across; /* a pixel's last vector overlaps the one before it */
                if (by_lanes && k < whole) s.at = moved(at, inner, k), s.step = lane, s.count = vectors;
                else s.at = moved(at, (struct place){1, 1, 0}, k < whole ? k * VL : row->lanes - VL);
                sweep(op, type, row, s);
            }
        }
    }
}

#define WORD_CASES(...) FLOAT_CASES(__VA_ARGS__) TYPE_CASE(S32, __VA_ARGS__)
#define ROW_FUNCTION(name, op, record_type, cases) \
    static __attribute__((noinline)) void name(const struct row *row) { \
        FOR_TYPE(row->type, cases, reduce_row, op, record_type, row) \
    }
ROW_FUNCTION(max_row, MAX, NONE, WORD_CASES)
ROW_FUNCTION(recorded_max_row, MAX_RECORD, NONE, POOLED_CASES)
ROW_FUNCTION(mean_row, MEAN, NONE, FLOAT_CASES)
ROW_FUNCTION(exact_mean_row, MEAN_EXACT, NONE, POOLED_CASES)
ROW_FUNCTION(max_gradient_row, MAX_BACKWARD, S32, FLOAT_CASES)
ROW_FUNCTION(max_gradient_row_from_bytes, MAX_BACKWARD, U8, FLOAT_CASES)
ROW_FUNCTION(mean_gradient_row, MEAN_BACKWARD, NONE, FLOAT_CASES)

void pool_row(const struct row *row) {
    if (row->plan->method == WIDE || is_simple_on_bytes(row->plan->op, row->type)) return wide_row(row);
    switch (row->plan->op) {
    case MAX: max_row(row); break;
    case MAX_RECORD: recorded_max_row(row); break;
    case MEAN: mean_row(row); break;
    case MEAN_EXACT: exact_mean_row(row); break;
    case MAX_BACKWARD: (row->record_type == U8 ? max_gradient_row_from_bytes : max_gradient_row)(row); break;
    default: mean_gradient_row(row);
    }
}
