/* Forward windows of single planes that are wide enough to fill vectors with their own rows. */
#include "pooling_lanes.h"

INLINE void record_winner(int type, const struct row *row, int64_t taps, struct place at, vi largest) {
    uint32_t winner = UINT32_MAX;
    bool found = false;
    for (const struct line *line = row->lines; line < row->lines + row->line_count && !found; line++)
        for (int64_t i = 0; i < taps && !found; i += VL) {
            const int n = (int)min(VL, taps - i);
            const vi x = load_lanes(element(row->source, at.source + line->offset + i, type), type, n);
            const unsigned ties = ~mask_bits(beats(type, largest, x)) & ((1u << n) - 1);
            if ((found = ties)) winner = row->code + at.code + line->code + (uint32_t)i + __builtin_ctz(ties);
        }
    store_lanes(element(row->record, at.target, row->record_type), vi_splat(winner & row->plan->code_mask),
                row->record_type, 1);
}

INLINE vi join_lanes(int op, int type, vi x, vi value) {
    return op == MEAN || op == MEAN_EXACT ? add_lanes(type, value, x) : larger(type, x, value);
}

#define EACH_WINDOW(u) UNROLLED (int u = 0; u < count; u++)

/* Some windows, each of one plane, with the vectors along their rows. */
INLINE void reduce_wide(int op, int type, int count, const struct row *row, const struct run *run, struct place at,
                        struct place step) {
    const int64_t taps = run->taps, whole = taps / VL * VL, divisor = max(1, row->divisor * run->divisor);
    const int64_t ahead = max(4096, 2 * count * step.source * size_of(type) * (count > 1));
    const int rest = (int)(taps & (VL - 1));
    const bool is_max = op == MAX || op == MAX_RECORD;
    const vi nothing = is_max ? lowest(type) : (vi){0};
    vi value[TOGETHER], high = {0};
    vd totals[2] = {0};
    int partial_taps = 0;
    EACH_WINDOW (u) value[u] = nothing;
#define ADD_TAPS(from, lanes) \
    do { \
        EACH_WINDOW (u) { \
            const void *const first = element(from, u * step.source, type); \
            const vi x = load_lanes(first, type, lanes); \
            prefetch(first, ahead); \
            if (op == MEAN_EXACT && type == S32) high += x >> 16; \
            value[u] = \
                join_lanes(op, type, is_max && lanes < VL ? vi_select(first_lanes(rest), x, nothing) : x, value[u]); \
        } \
        if (op == MEAN_EXACT && ++partial_taps == PARTIAL_TAPS) \
            move_to_totals(type, value, &high, totals), partial_taps = 0; \
    } while (0)
    for (const struct line *line = row->lines; line < row->lines + row->line_count; line++) {
        const char *from = element(row->source, at.source + line->offset, type);
        const char *const end = element(from, whole, type);
        for (; from < end; from = opaque(element(from, VL, type))) ADD_TAPS(from, VL);
        if (rest) ADD_TAPS(end, rest);
    }
    if (op == MEAN_EXACT) {
        move_to_totals(type, value, &high, totals);
        double sum = 0;
        UNROLLED (int k = 0; k < VL / 2; k++) sum += totals[0][k] + totals[1][k];
        const double mean = EXACT_MEAN(type, sum, row, run, divisor);
        value[0] = is_float(type) ? (vi)vf_splat((float)mean) : vi_splat((int32_t)mean);
    }
    UNROLLED (int half = 1; half < VL; half *= 2) { /* meanwhile, window u moves to lane u of the first vector */
        const vmask is_high = vi_equal(lane_numbers() & half, vi_splat(half));
        UNROLLED (int u = 0; u < count; u += 2 * half) {
            const vi a = value[u], b = value[half < count ? u + half : u];
            if (op != MEAN_EXACT)
                value[u] = join_lanes(op, type, vi_permute(vi_select(is_high, a, b), lane_numbers() ^ half),
                                      vi_select(is_high, b, a));
        }
    }
    if (op == MEAN && is_float(type)) value[0] = (vi)((vf)value[0] / (float)divisor);
    else if (op == MEAN) {
        const int32_t padding = row->plan->zero_point * (int32_t)(divisor - row->line_count * taps);
        value[0] = round_byte_mean(to_float(value[0] + padding) / (float)divisor);
    }
    store_lanes(element(row->target, at.target, type), value[0], type, count);
    if (op == MAX_RECORD) record_winner(type, row, taps, at, value[0]);
}

INLINE void reduce_windows(int type, int op, const struct row *shared) {
    struct row copy = *shared, *row = &copy; /* a local, so that stores cannot be thought to change it */
    for (int64_t r = 0; r < row->run_count; r++) {
        const struct run one = row->runs[r], *run = &one;
        const struct place start = first_window(true, row, run), pixel = window_step(true, row, run);
        const bool by_pixels = run->count >= 2 * TOGETHER || fill_groups_better(row, run);
        const struct place inner = by_pixels ? pixel : row->repeat, outer = by_pixels ? row->repeat : pixel;
        const int64_t inners = by_pixels ? run->count : row->repeats, outers = by_pixels ? row->repeats : run->count;
        for (int64_t i = 0; i < outers; i++) {
            const struct place at = moved(start, outer, i);
            int64_t k = 0;
            for (; (op == MAX || op == MEAN) && inner.target == 1 && k + TOGETHER <= inners; k += TOGETHER)
                reduce_wide(op, type, TOGETHER, row, run, moved(at, inner, k), inner);
            for (; k < inners; k++) reduce_wide(op, type, 1, row, run, moved(at, inner, k), inner);
        }
    }
}

#define ROW_FUNCTION(name, op, cases) \
    static __attribute__((noinline)) void name(const struct row *row) { \
        FOR_TYPE(row->type, cases, reduce_windows, op, row) \
    }
ROW_FUNCTION(wide_maxima, MAX, POOLED_CASES)
ROW_FUNCTION(recorded_wide_maxima, MAX_RECORD, POOLED_CASES)
ROW_FUNCTION(wide_means, MEAN, MEAN_CASES)
ROW_FUNCTION(exact_wide_means, MEAN_EXACT, POOLED_CASES)

void wide_row(const struct row *row) {
    switch (row->plan->op) {
    case MAX: wide_maxima(row); break;
    case MAX_RECORD: recorded_wide_maxima(row); break;
    case MEAN: wide_means(row); break;
    default: exact_wide_means(row);
    }
}
