/* Runs into a row, an aligned cache line at a time, converted in registers. A block of channels is less than a line in
 * most types, so several are joined first. A long run is taken as many runs of one element, which are adjacent. */
#include "lines.h"

enum { LONG_RUN = 512 }; /* which repays the two lines that it has only a part of */

/* Constants, of which each combination has its own loop. */
struct joining {
    int from, to, length;
};

/* Element `i` of the line that starts with this run. */
INLINE const void *place(struct joining j, const struct runs *runs, int64_t run, int i) {
    return element(runs->base, j.length == 1 ? run + i : runs->offsets[run + i / j.length] + i % j.length, j.from);
}

INLINE vi load_joined(struct joining j, const struct runs *runs, int64_t run, int first, int count) {
    const int size = size_of(j.from), pieces = j.length == 1 ? 1 : ceil_div(count, j.length);
    const void *from[8];
    UNROLLED (int k = 0; k < pieces; k++) from[k] = place(j, runs, run, first + k * j.length);
#ifndef ISA_portable
    const int bytes = j.length * size;
    if (pieces == 2 && (VL == 16 || bytes == 16)) return load_two(from[0], from[1], bytes);
    if (pieces == 4 && bytes == 16) return join_halves(load_two(from[0], from[1], 16), load_two(from[2], from[3], 16));
#endif
    if (pieces == 1) return load_bytes(from[0], count * size);
    int64_t eights __attribute__((vector_size(4 * VL))) = {0}, eight;
    UNROLLED (int k = 0; k < pieces; k++) memcpy(&eight, from[k], 8), eights[k] = eight;
    return (vi)eights;
}

/* The lanes of one, two or four vectors, by the row's type, as one vector of the row. */
INLINE vi converted(struct joining j, bool scales, const struct joined_row *row, vi v[4]) {
    const int32_t zero_point = scales ? row->zero_point : 0;
    const bool floats = is_float(j.from) || is_float(j.to) || scales;
    UNROLLED (int k = 0; k < 4 / size_of(j.to); k++) {
        if (floats && !is_float(j.from)) v[k] = (vi)to_float(v[k]);
        if (scales) v[k] = (vi)(is_float(j.to) ? ((vf)v[k] - (float)zero_point) * row->scale : (vf)v[k] / row->scale);
    }
    if (size_of(j.to) == 4) return v[0];
#ifdef ISA_portable
    char packed[4 * VL];
    UNROLLED (int k = 0; k < 4 / size_of(j.to); k++)
        store_lanes(element(packed, k * VL, j.to),
                    floats && !is_float(j.to) ? quantise_narrow((vf)v[k], vi_splat(zero_point)) : v[k], j.to, VL);
    return vi_load(packed);
#else
    if (j.to == BF16 && size_of(j.from) == 1 && !scales) /* a byte needs no rounding */
        return join_words((vi)((vu)v[0] >> 16), (vi)((vu)v[1] >> 16));
    if (j.to == BF16) return join_words(round_to_bf16((vf)v[0]), round_to_bf16((vf)v[1]));
    return j.to == F16 ? join_halves(narrow_f16((vf)v[0]), narrow_f16((vf)v[1]))
                       : narrow_four((const int32_t *)v, floats, j.to == S8, (int16_t)zero_point);
#endif
}

/* Between s8 and u8. The bytes whose top bit is set are the ones out of range. */
INLINE vi change_sign(vi bytes, bool to_signed) {
    typedef int8_t signed_bytes __attribute__((vector_size(4 * VL)));
    const vi is_out = (vi)((signed_bytes)bytes < 0);
    return to_signed ? (bytes | is_out) & 0x7f7f7f7f : bytes & ~is_out;
}

/* A source too large for the cache is fetched a tile ahead. */
INLINE void join_line(struct joining j, bool scales, bool stream, const struct joined_row *row, const struct runs *runs,
                      int64_t run, char *to) {
    const int per_vector = 4 / size_of(j.to), size = size_of(j.from), piece = j.length == 1 ? 64 / size : j.length;
    if (stream)
        UNROLLED (int i = 0; i < LINE * per_vector; i += piece) prefetch(place(j, runs, run, i), runs->ahead * size);
    UNROLLED (int i = 0; i < LINE / VL; i++) {
        vi v[4];
        if (j.from == j.to || (size == 1 && per_vector == 4 && !scales)) {
            *v = load_joined(j, runs, run, i * per_vector * VL, per_vector * VL);
            if (j.from != j.to) *v = change_sign(*v, j.to == S8);
        } else {
            UNROLLED (int k = 0; k < per_vector; k++)
                v[k] = widen(load_joined(j, runs, run, (i * per_vector + k) * VL, VL), j.from);
            *v = scales ? converted(j, true, row, v) : converted(j, false, row, v);
        }
        put_lanes((int32_t *)to + i * VL, *v, false, stream);
    }
}

/* `count` lines, the first of which starts with `run`, in each of some rows. */
struct lines {
    char *to;
    int64_t run, count;
    bool stream;
    struct short_rows rows;
};

static const int64_t NO_OFFSET;
static const struct short_rows ONE_ROW = {&NO_OFFSET, &NO_OFFSET, 1};

INLINE void join_lines_of_row(struct joining j, bool may_scale, const struct joined_row *row, const struct runs *runs,
                              struct lines l) {
    const int step = 64 / (j.length * size_of(j.to));
    const char *const end = l.to + 64 * l.count;
#define EACH_LINE for (; l.to < end; l.run += step, l.to += 64)
    if (l.stream || VL == 4) /* more loops gain too little there to be worth compiling */
        EACH_LINE
            join_line(j, may_scale && row->scales, l.stream, row, runs, l.run, l.to);
    else if (may_scale && row->scales)
        _Pragma("GCC unroll 2") EACH_LINE join_line(j, true, false, row, runs, l.run, l.to);
    else _Pragma("GCC unroll 2") EACH_LINE join_line(j, false, false, row, runs, l.run, l.to);
}

INLINE bool join_lines_as(struct joining j, const struct joined_row row, const struct runs runs, const struct lines l) {
    const bool may_scale = j.from != j.to && (size_of(j.from) == 1 || size_of(j.to) == 1);
    if (row.scales && !may_scale) return false;
    struct runs moved = runs;
    struct lines own = l;
    for (int64_t i = 0; i < (j.length == 1 ? 1 : l.rows.count); i++) {
        moved.base = element(runs.base, l.rows.run_offsets[i], j.from), own.to = element(l.to, l.rows.offsets[i], j.to);
        join_lines_of_row(j, may_scale, &row, &moved, own);
    }
    return true;
}

static bool join_lines(const struct joined_row *row, const struct runs *runs, struct lines lines) {
#define KEY(from, to, length) ((length) << 8 | (from) << 4 | (to))
#define LOOP(from, to, length) \
    case KEY(from, to, length): return join_lines_as((struct joining){from, to, length}, *row, *runs, lines);
#define BLOCKS(from, to) LOOP(from, to, 8) LOOP(from, to, 16)
#define ONE_WAY(from, to) BLOCKS(from, to) LOOP(from, to, 1)
#define BOTH_WAYS(a, b) ONE_WAY(a, b) ONE_WAY(b, a)
#define WITH_BYTES(type) BOTH_WAYS(type, S8) BOTH_WAYS(type, U8)
#define LONG_WITH_F16(type) LOOP(F16, type, 1) LOOP(type, F16, 1)
    const int from = runs->type, to = row->type;
    switch (from == to && to == S8 ? KEY(U8, U8, runs->length) : KEY(from, to, runs->length)) {
        BLOCKS(S32, S32)
        LOOP(S32, S32, 4)
        BLOCKS(S16, S16)
        BLOCKS(U8, U8)
        ONE_WAY(S32, F32)
        BOTH_WAYS(F32, BF16)
        BOTH_WAYS(F32, F16)
        BOTH_WAYS(S8, U8)
        WITH_BYTES(F32)
        WITH_BYTES(BF16)
        LONG_WITH_F16(BF16)
        LONG_WITH_F16(S8)
        LONG_WITH_F16(U8)
        LOOP(F32, S8, 4) /* 1x1 weights */
        LOOP(F32, BF16, 2)
        LOOP(F32, F16, 2)
    default: return false;
    }
}

/* The lines at its ends overlap their neighbours, unless those are streamed. */
static bool join_row(const struct joined_row *row, const struct runs *runs) {
    const int bytes = (int)runs->length * size_of(row->type), shift = __builtin_ctz(bytes), step = 64 >> shift;
    const int64_t gap = -(uintptr_t)row->base & 63, head = gap >> shift, rest = runs->count - head;
    const struct lines whole = {row->base + head * bytes, head, rest * bytes / 64, row->stream && gap == head * bytes,
                                ONE_ROW};
    if (runs->count < step || !join_lines(row, runs, whole)) return false;
    for (int is_tail = 0; is_tail < 2; is_tail++) {
        const int64_t own = (is_tail ? rest & (step - 1) : head) * bytes, run = is_tail ? runs->count - step : 0;
        char line[64], *const to = row->base + run * bytes;
        if (own) join_lines(row, runs, (struct lines){whole.stream ? line : to, run, 1, false, ONE_ROW});
        if (own && whole.stream) write_bytes(to + is_tail * (64 - own), line + is_tail * (64 - own), own, false);
    }
    return true;
}

bool convert_run(const struct joined_row *row, const void *from, int type, int64_t count, int64_t ahead) {
    return join_row(row, &(struct runs){from, NULL, 1, count, 1, type, ahead});
}

bool join_runs(const struct joined_row *row, const struct runs *runs) {
    if (runs->length < LONG_RUN) return runs->length > 1 && runs->length <= LINE && join_row(row, runs);
    struct joined_row part = *row;
    for (int64_t r = 0; r < runs->count; r++, part.base += runs->length * size_of(row->type))
        if (!convert_run(&part, run_start(runs, r, runs->type), runs->type, runs->length, runs->ahead)) return false;
    return true;
}

/* A few rows at a time, so that their last lines, which overlap the others, find them cached. */
bool join_short_rows(const struct joined_row *first, const struct runs *runs, struct short_rows rows) {
    enum { BAND = 16 };
    const int64_t bytes = runs->length * size_of(first->type), total = runs->count * bytes;
    if (runs->length < 2 || runs->length > LINE || total < 64) return false;
    for (int64_t top = 0; top < rows.count; top += BAND) {
        const struct short_rows band = {rows.run_offsets + top, rows.offsets + top, min(BAND, rows.count - top)};
        if (!join_lines(first, runs, (struct lines){first->base, 0, total / 64, false, band})) return false;
        if (total % 64)
            join_lines(first, runs, (struct lines){first->base + total - 64, runs->count - 64 / bytes, 1, false, band});
    }
    return true;
}
