/* Rows of floats' maxima, with a record of the winners. A plain maximum drops NaN, so the taps are also added up, and a
 * row whose sum is NaN is left to pool_row. */
#include "pooling.h"

struct winner {
    vf value;
    vi code;
};

/* A tie goes to the earlier tap. */
INLINE void challenge(struct winner *best, vf x, vi code) {
    best->code = vi_select(vf_less(best->value, x), code, best->code), best->value = vf_max(x, best->value);
}

INLINE vf read_tap(int type, const char *from) { return held((vf)load_lanes(from, type, VL)); }

INLINE void put_winner(int type, const struct row *row, int64_t at, struct winner best, uint32_t origin) {
    const vi code = (vi)(((vu)best.code + origin) & row->mask);
    store_lanes(element(row->target, at, type), (vi)best.value, type, VL);
    if (row->record_type == U8) store_lanes(element(row->record, at, U8), code, U8, VL);
    else vi_store(element(row->record, at, S32), code);
}

/* Windows of at most so many lines and taps. One that has fewer repeats its last, which cannot win a second time. */
INLINE vf record_small(int type, int lines, int taps, const struct row *row) {
    int64_t down[4], along[3]; /* in bytes */
    vi codes[4][3];
    vf probe = {0};
    UNROLLED (int l = 0; l < lines; l++) {
        const struct line line = row->lines[min(l, row->line_count - 1)];
        down[l] = line.offset * size_of(type);
        UNROLLED (int tap = 0; tap < taps; tap++) codes[l][tap] = vi_splat(line.code + (uint32_t)(tap * row->tap_step));
    }
    for (int64_t i = 0; i < row->repeats; i++)
        for (const struct run *run = row->runs; run < row->runs + row->run_count; run++) {
            UNROLLED (int tap = 0; tap < taps; tap++)
                along[tap] = min(tap, run->taps - 1) * row->tap_step * row->pixel * size_of(type);
            const struct place step = window_step(true, row, run);
            struct place at = moved(first_window(true, row, run), row->repeat, i);
            for (int64_t left = run->count; left; left--, at = moved(at, step, 1))
                for (int64_t next = 0; next < row->lanes; next += VL) {
                    const int64_t lane = min(next, row->lanes - VL);
                    struct winner best;
                    vf sum;
                    UNROLLED (int l = 0; l < lines; l++) {
                        const char *from = opaque(element(element(row->source, at.source + lane, type), down[l], U8));
                        if (l >= lines - 2) prefetch(from, row->ahead / 4 * size_of(type));
                        UNROLLED (int tap = 0; tap < taps; tap++) {
                            const vf x = read_tap(type, tap ? from + along[tap] : from);
                            if (l || tap) challenge(&best, x, codes[l][tap]), sum += x;
                            else best = (struct winner){x, codes[0][0]}, sum = x;
                        }
                    }
                    probe += sum;
                    put_winner(type, row, at.target + lane, best, at.code);
                }
        }
    return probe;
}

/* Codes count from the first line and the first column, so the least is that of the earliest tap. */
INLINE void record_columns(int type, int together, const struct row *row, const void *first, int64_t column,
                           vf *probe) {
    struct winner best[TOGETHER];
    UNROLLED (int u = 0; u < together; u++) best[u] = (struct winner){vf_splat(-INFINITY), {0}};
    for (const struct line *line = row->lines; line < row->lines + row->line_count; line++) {
        const char *from = opaque(element(first, line->offset + column * row->pixel, type));
        const vi code = vi_splat(line->code - row->lines->code);
        vf sum;
        UNROLLED (int u = 0; u < together; u++) {
            const vf x = read_tap(type, element(from, u * row->pixel, type));
            challenge(best + u, x, code), sum = u ? sum + x : x;
        }
        *probe += sum;
    }
    UNROLLED (int u = 0; u < together; u++)
        ((struct winner *)row->line)[column + u] = (struct winner){best[u].value, best[u].code + (int32_t)(column + u)};
}

INLINE void record_windows(int type, int together, const struct row *row, const struct run *run, int64_t window,
                           struct place at) {
    const struct winner *const first =
        (struct winner *)row->line + (run->start - row->first_source_column + window * run->advance);
    const struct winner *const end = first + run->taps;
    struct winner best[TOGETHER];
    UNROLLED (int u = 0; u < together; u++)
        best[u] = (struct winner){first[u * run->advance].value, vi_splat(INT32_MAX)};
    for (const struct winner *tap = first + 1; tap < end; tap++)
        UNROLLED (int u = 0; u < together; u++) best[u].value = vf_max(tap[u * run->advance].value, best[u].value);
    for (const struct winner *tap = first; tap < end; tap++)
        UNROLLED (int u = 0; u < together; u++) {
            const struct winner column = tap[u * run->advance];
            best[u].code =
                vi_select(vf_less(column.value, best[u].value), best[u].code, vi_min(column.code, best[u].code));
        }
    UNROLLED (int u = 0; u < together; u++)
        put_winner(type, row, at.target + (window + u) * row->pixel, best[u], at.code);
}

/* One axis at a time, and one vector of each pixel. Each last group overlaps the one before it. */
INLINE vf record_separately(int type, const struct row *row) {
    const int64_t columns = row->source_columns;
    vf probe = {0};
    for (int64_t i = 0; i < row->repeats; i++)
        for (int64_t next = 0; next < row->lanes; next += VL) {
            const int64_t lane = min(next, row->lanes - VL);
            const void *first = element(row->source, i * row->repeat.source + lane, type);
            for (int64_t x = 0; x < columns; x += columns < TOGETHER ? 1 : TOGETHER) {
                if (row->prefetches) prefetch_lines(row->next, row->prefetches);
                if (columns < TOGETHER) record_columns(type, 1, row, first, x, &probe);
                else record_columns(type, TOGETHER, row, first, min(x, columns - TOGETHER), &probe);
            }
            for (const struct run *each = row->runs; each < row->runs + row->run_count; each++) {
                const struct run run = *each;
                struct place at = moved(first_window(true, row, &run), row->repeat, i);
                at.target += lane, at.code += row->lines->code + (uint32_t)(row->first_source_column - run.start);
                for (int64_t x = 0; x < run.count; x += run.count < TOGETHER ? 1 : TOGETHER)
                    if (run.count < TOGETHER) record_windows(type, 1, row, &run, x, at);
                    else record_windows(type, TOGETHER, row, &run, min(x, run.count - TOGETHER), at);
            }
        }
    return probe;
}

INLINE void record_as(int type, const struct row *shared, vf *probe) {
    struct row copy = *shared, *row = &copy; /* a local, so that stores cannot be thought to change it */
    const bool is_pair = row->plan->axes[2].kernel <= 2;
    if (row->plan->walk == SEPARABLE) *probe = record_separately(type, row);
    else if (is_pair) *probe = row->line_count <= 2 ? record_small(type, 2, 2, row) : record_small(type, 4, 2, row);
    else *probe = row->line_count == 1 ? record_small(type, 1, 3, row) : record_small(type, 3, 3, row);
}

bool record_row(const struct row *row) {
    bool is_empty = !row->line_count || row->lanes < VL;
    for (int64_t r = 0; r < row->run_count; r++) is_empty |= !row->runs[r].taps;
    if (is_empty) return false;
    vf probe = {0};
    FOR_TYPE(row->type, FLOAT_CASES, record_as, row, &probe)
    return !mask_bits(vf_is_nan(probe));
}
