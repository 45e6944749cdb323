/* Forward rows of bytes or bf16, left as they lie: two or four channels to a lane. */
#include "pooling.h"

enum { VECTOR = 4 * VL }; /* bytes */

/* Constants, of which each combination has its own loop. */
struct shape {
    int op, type;
};

/* A run's windows in one row. Distances are in bytes. */
struct windows {
    const char *source;
    char *target;
    const struct line *lines, *end;
    int64_t count, bytes, taps, tap_step, advance, pixel;
    float divisor;
    uint16_t padding; /* what it adds to a sum of bytes */
    struct prefetcher *next;
    int64_t prefetches;
};

/* Of one vector's taps so far. Each shape uses one line. */
struct tally {
    vi rank;
    vw pairs, odd_bytes; /* the first sum wraps, and the second tells its bytes apart */
    vf even, odd;
};

enum { BF16_NANS = 0x7f }; /* of each sign */

INLINE vi words_of(uint16_t word) { return (vi)(word + (vw){0}); }
INLINE vw flip_negatives(vw x) { return x ^ (vw)((signed_vw)x >> 15) >> 1; }

/* Numbers in their order: bytes as unsigned ones, and bf16 as signed words from -inf up to every NaN. */
INLINE vi to_ranks(int type, vi x) {
    return type == BF16 ? (vi)(flip_negatives((vw)x) - (uint16_t)BF16_NANS) : x ^ words_of(type == S8 ? 0x8080 : 0);
}

INLINE vi from_ranks(int type, vi x) {
    return type == BF16 ? (vi)flip_negatives((vw)x + (uint16_t)BF16_NANS) : to_ranks(type, x);
}

INLINE struct tally start_tally(int type, uint16_t padding) {
    return (struct tally){.rank = words_of(type == BF16 ? 0x8000 : 0),
                          .pairs = (vw)words_of((uint16_t)(padding * 0x101)),
                          .odd_bytes = (vw)words_of(padding)};
}

INLINE void add_tap(struct shape shape, struct tally *t, vi x) {
    if (shape.op == MEAN || shape.type == BF16) x = (vi)held((vf)x);
    const vi ranks = to_ranks(shape.type, x);
    if (shape.op == MAX) t->rank = shape.type == BF16 ? max_words(t->rank, ranks) : max_bytes(t->rank, ranks);
    else if (shape.type == BF16) t->even += (vf)((vu)x << 16), t->odd += (vf)(x & -0x10000);
    else t->pairs += (vw)ranks, t->odd_bytes += (vw)ranks >> 8;
}

INLINE vi mean_of_bytes(struct tally t, float share) {
    const vu sums[2] = {(vu)(t.pairs - (t.odd_bytes << 8)), (vu)t.odd_bytes};
    vu means = {0};
    UNROLLED (int byte = 0; byte < 4; byte++) {
        const vu sum = byte < 2 ? sums[byte] & 0xffff : sums[byte - 2] >> 16;
        means += (vu)round_byte_mean(to_float((vi)sum) * share) << 8 * byte;
    }
    return (vi)means;
}

INLINE vi result_of(struct shape shape, struct tally t, float divisor) {
    if (shape.op == MAX) return from_ranks(shape.type, t.rank);
    if (shape.type != BF16) return from_ranks(shape.type, mean_of_bytes(t, 1 / divisor));
    return round_to_bf16(t.even / divisor) | (vi)((vu)round_to_bf16(t.odd / divisor) << 16);
}

/* Some vectors, `step` apart in the source and `pitch` in the target, of each of which so many bytes are read and
 * written. If there is an `order`, it picks the lanes to write. */
struct group {
    int vectors, reads, writes;
    int64_t step, pitch;
    const vi *order;
};

INLINE void reduce_group(struct shape shape, struct group g, const struct windows *w, int64_t window, int64_t at) {
    struct tally tallies[TOGETHER];
    UNROLLED (int v = 0; v < g.vectors; v++) tallies[v] = start_tally(shape.type, w->padding);
    if (g.vectors > 1 && w->prefetches) prefetch_lines(w->next, w->prefetches);
    for (const struct line *line = w->lines; line < w->end; line++) {
        const char *from = element(element(w->source, window * w->advance + at, U8), line->offset, shape.type);
        for (int64_t left = w->taps; left; left--, from = opaque(element(from, w->tap_step, U8)))
            UNROLLED (int v = 0; v < g.vectors; v++)
                add_tap(shape, tallies + v, load_bytes(from + v * g.step, g.reads));
    }
    UNROLLED (int v = 0; v < g.vectors; v++) {
        const vi result = result_of(shape, tallies[v], w->divisor);
        store_bytes(w->target + window * w->pixel + at + v * g.pitch, g.order ? vi_permute(result, *g.order) : result,
                    g.writes);
    }
}

/* In each of these, the last group and a pixel's last vector overlap those before them. */
INLINE void reduce_long_pixels(struct shape shape, const struct windows w) {
    const struct group group = {TOGETHER, VECTOR, VECTOR, VECTOR, VECTOR, NULL};
    for (int64_t i = 0; i < w.count; i++)
        for (int64_t at = 0; at < w.bytes; at += TOGETHER * VECTOR)
            reduce_group(shape, group, &w, i, min(at, w.bytes - TOGETHER * VECTOR));
}

/* A pixel shorter than a vector is read with what follows it, which may be the next windows' taps. */
INLINE void reduce_short_pixels(struct shape shape, struct windows w) {
    const int bytes = (int)min(w.bytes, VECTOR), shift = __builtin_ctz(bytes | VECTOR) - 2;
    int sharing = 1;
    if (shift >= 0 && w.pixel == 4 << shift && w.advance > 0)
        while (sharing * w.advance + bytes <= VECTOR && (sharing + 1) * TOGETHER <= w.count) sharing++;
    const vi order =
        sharing == 1 ? (vi){0} : (lane_numbers() >> shift) * (int32_t)((w.advance - bytes) / 4) + lane_numbers();
    const struct group group = {
        TOGETHER, VECTOR, sharing * bytes, sharing * w.advance, sharing * w.pixel, sharing > 1 ? &order : NULL};
    w.prefetches *= sharing;
    for (int64_t i = 0; i < w.count; i += TOGETHER * sharing)
        for (int64_t at = 0; at < w.bytes; at += VECTOR)
            reduce_group(shape, group, &w, min(i, w.count - TOGETHER * sharing), min(at, w.bytes - bytes));
}

INLINE void reduce_singly(struct shape shape, const struct windows w, int reads) {
    const struct group group = {1, reads, (int)min(w.bytes, VECTOR), 0, 0, NULL};
    for (int64_t i = 0; i < w.count; i++)
        for (int64_t at = 0; at < w.bytes; at += VECTOR)
            reduce_group(shape, group, &w, i, min(at, w.bytes - group.writes));
}

INLINE void reduce_run(int type, int op, const struct row *row, const struct run *run) {
    const struct shape shape = {op, type};
    const int64_t size = size_of(type), divisor = max(1, row->divisor * run->divisor);
    const int64_t zero = row->plan->zero_point + (type == S8 ? 128 : 0);
    const bool is_flat = run->advance == 1 && row->lanes == row->pixel; /* like one window of a long pixel */
    struct windows w = {.lines = row->lines,
                        .end = row->lines + row->line_count,
                        .count = is_flat ? 1 : run->count,
                        .bytes = size * row->lanes * (is_flat ? run->count : 1),
                        .taps = run->taps,
                        .tap_step = size * row->tap_step * row->pixel,
                        .advance = size * run->advance * row->pixel,
                        .pixel = size * row->pixel,
                        .divisor = (float)divisor,
                        .padding = (uint16_t)(zero * (divisor - row->line_count * run->taps)),
                        .next = row->next};
    w.prefetches = row->prefetches * ceil_div(min(w.bytes, VECTOR), size * VL);
    const int64_t last_tap = row->lines[max(row->line_count, 1) - 1].offset +
                             ((run->count - 1) * max(run->advance, 0) + (run->taps - 1) * row->tap_step) * row->pixel;
    int64_t from = (run->start - row->first_source_column) * row->pixel;
    int64_t to = row->target_offset + (run->first - row->first_column) * row->pixel;
    for (int64_t i = 0; i < row->repeats; i++, from += row->repeat.source, to += row->repeat.target) {
        w.source = element(row->source, from, type), w.target = element(row->target, to, type);
        if (w.bytes >= TOGETHER * VECTOR) reduce_long_pixels(shape, w);
        else if (w.bytes < VECTOR && from + last_tap + VECTOR / size > row->source_after)
            reduce_singly(shape, w, (int)w.bytes);
        else if (w.count >= TOGETHER) reduce_short_pixels(shape, w);
        else reduce_singly(shape, w, VECTOR);
    }
}

#define PACKED_CASES(...) BYTE_CASES(__VA_ARGS__) TYPE_CASE(BF16, __VA_ARGS__)
#define RUN_FUNCTION(name, op) \
    static __attribute__((noinline)) void name(const struct row *row, const struct run *run) { \
        FOR_TYPE(row->type, PACKED_CASES, reduce_run, op, row, run) \
    }
RUN_FUNCTION(packed_maxima, MAX)
RUN_FUNCTION(packed_means, MEAN)

bool packed_row(const struct row *row) {
    for (const struct run *run = row->runs; run < row->runs + row->run_count; run++)
        (row->plan->op == MAX ? packed_maxima : packed_means)(row, run);
    return true;
}
