/* Pooling, in either direction, is a gather: each target position reduces the source positions that reach it.
 * pooling.c cuts the target into tiles and finds those positions. pooling_rows.c can do any row's arithmetic, window by
 * window, and the other files each do some rows faster. */
#pragma once
#include "rows.h"

#define pool_row PER_ISA(pool_row)
#define wide_row PER_ISA(wide_row)
#define packed_row PER_ISA(packed_row)
#define pixel_row PER_ISA(pixel_row)
#define record_row PER_ISA(record_row)
#define slide_row PER_ISA(slide_row)
#define share_row PER_ISA(share_row)
#define strip_row PER_ISA(strip_row)
#define separate_row PER_ISA(separate_row)

enum { TOGETHER = 4 }; /* vectors reduced at once, to hide latency and share the loops over taps */

/* Target positions `period` apart along the width whose taps lie alike. */
struct run {
    int64_t first, count;
    int64_t start, advance, taps; /* in the source: the first one's first tap, and the step to the next one's */
    int64_t divisor;
};

/* The source positions along one axis that reach a target position. */
struct span {
    int64_t start, count, divisor;
};

INLINE struct span window_span(const struct window_axis *a, bool adaptive, int divisor, int64_t out) {
    if (adaptive) {
        const int64_t start = out * a->size / a->out, count = ceil_div((out + 1) * a->size, a->out) - start;
        return (struct span){start, count, count};
    }
    const int64_t origin = out * a->stride - a->before, last = origin + (a->kernel - 1) * a->dilation;
    if (origin >= 0 && last < a->size) return (struct span){origin, a->kernel, a->kernel};
    const int64_t skipped = ceil_div(max(0, -origin), a->dilation);
    const int64_t count = max(0, min(a->kernel, ceil_div(a->size - origin, a->dilation)) - skipped);
    const int64_t padded = max(0, min(a->kernel, ceil_div(a->size + a->after - origin, a->dilation)));
    return (struct span){origin + skipped * a->dilation, count,
                         divisor == VALID_TAPS    ? count
                         : divisor == PADDED_TAPS ? padded
                                                  : a->kernel};
}

/* Add the next position to a run, if its taps lie alike. */
INLINE bool extend_run(struct run *run, struct span span) {
    if (span.count != run->taps || span.divisor != run->divisor) return false;
    if (run->count == 1) run->advance = span.start - run->start;
    if (span.start != run->start + run->count * run->advance) return false;
    run->count++;
    return true;
}

/* A row of the source that reaches the target's row. */
struct line {
    int64_t offset;
    uint32_t code;
    float weight;
};

struct place {
    int64_t source, target;
    uint32_t code;
};

/* One row of a tile, or several that lie alike. The offset of a source or target element is that of its record too. */
struct row {
    const struct pooling_plan *plan;
    const void *source;
    void *target, *record;
    int type, record_type;
    const struct line *lines;
    const struct run *runs;
    const float *weights; /* a mean's divisors, or for its gradient their reciprocals */
    float *line;          /* scratch for pooling_fold.h */
    int64_t line_count, run_count, divisor;
    int64_t first_column, first_source_column, period, tap_step;
    int64_t columns, source_columns, target_offset;
    int64_t source_before, source_after; /* how much of the tensor lies either side of `source` */
    uint32_t code, mask;
    bool stream;
    struct prefetcher *next;
    int64_t prefetches;   /* lines, for each TOGETHER vectors of the target */
    int64_t ahead;        /* in bytes, to the source that is read soon */
    int64_t lanes, pixel; /* how many to reduce, and how many lie between pixels */
    int64_t repeats;      /* in other blocks or rows */
    struct place repeat;
};

INLINE struct place moved(struct place from, struct place step, int64_t count) {
    return (struct place){from.source + count * step.source, from.target + count * step.target,
                          from.code + (uint32_t)count * step.code};
}

INLINE struct place first_window(bool forward, const struct row *row, const struct run *run) {
    return (struct place){(run->start - row->first_source_column) * row->pixel,
                          row->target_offset + (run->first - row->first_column) * row->pixel,
                          forward ? run->start : run->first};
}

INLINE struct place window_step(bool forward, const struct row *row, const struct run *run) {
    return (struct place){run->advance * row->pixel, row->period * row->pixel, forward ? run->advance : row->period};
}

/* A maximum uses each tap twice: it also adds them up, to find NaN. */
INLINE vf load_tap(int op, const void *from) { return op == MAX ? held(vf_load(from)) : vf_load(from); }

/* Half to even, for up to 256 bytes' mean that may be a few places out. The first sum makes a tie exact again. */
INLINE vi round_byte_mean(vf mean) { return (vi)(mean + 0x1.8p13f + (0x1.8p23f - 0x1.8p13f)) - 0x4b400000; }

/* pool_row sees these only in wide windows: otherwise they are packed, or staged as f32. */
INLINE bool is_simple_on_bytes(int op, int type) { return size_of(type) == 1 && (op == MAX || op == MEAN); }

void pool_row(const struct row *row);
void wide_row(const struct row *row);

/* These return false if the row needs pool_row after all: it may hold NaN, or is too short. */
bool packed_row(const struct row *row);
bool pixel_row(const struct row *row);
bool record_row(const struct row *row);
bool slide_row(const struct row *row);
bool separate_row(const struct row *row);
bool share_row(const struct row *row);
bool strip_row(const struct row *row);
