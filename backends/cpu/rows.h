/* Move rows of any type between a tensor and lanes in scratch (see load_lanes). Kernels stage their tiles with these.
 */
#pragma once
#include "simd/simd.h"

#define runs_to_rows PER_ISA(runs_to_rows)
#define pad_runs PER_ISA(pad_runs)
#define transpose_runs PER_ISA(transpose_runs)
#define stream_transposed PER_ISA(stream_transposed)
#define stream_adjoining PER_ISA(stream_adjoining)
#define stream_in_bursts PER_ISA(stream_in_bursts)
#define read_bits PER_ISA(read_bits)
#define write_bits PER_ISA(write_bits)
#define convert_runs PER_ISA(convert_runs)
#define write_row PER_ISA(write_row)
#define write_bytes PER_ISA(write_bytes)
#define zero_runs PER_ISA(zero_runs)

/* Where some runs start: at `offsets`, or if that is null, `stride` apart. */
struct runs {
    const void *base;
    const int64_t *offsets;
    int64_t stride, count, length;
    int type;
    int64_t ahead; /* how far on the same runs are read next, for prefetching; 0 if unknown */
};

INLINE const char *run_start(const struct runs *runs, int64_t r, int type) {
    return element(runs->base, runs->offsets ? runs->offsets[r] : r * runs->stride, type);
}

/* Rows of lanes, in scratch or in an f32 or s32 tensor. They start as runs do. */
struct rows {
    int32_t *base;
    const int64_t *offsets;
    int64_t stride, width;
    bool to_float, stream; /* to stream, the rows must be whole cache lines, or adjacent whole vectors */
    bool is_cached;        /* so that fetching them ahead would only take time */
    bool staggers;
};

/* Steps of a power of two, with each two swapped if it `staggers`. A processor that sees even strides fetches past
 * their end, which gains nothing on cached data, and takes lines from the thread that is writing them. */
INLINE int64_t in_turn(bool staggers, int64_t at, int64_t step, int64_t end) {
    return staggers && (at ^ step) < end ? at ^ step : at;
}

INLINE int32_t *row_start(const struct rows *rows, int64_t i) {
    return rows->base + (rows->offsets ? rows->offsets[i] : i * rows->stride);
}

INLINE void put_lanes(int32_t *to, vi v, bool to_floats, bool stream) {
    if (to_floats) v = (vi)to_float(v);
    if (stream) stream_vector(to, v);
    else vi_store(to, v);
}

/* Row r's lane i = run r's element i. The rows have no offsets, and to stream, are whole vectors. */
void runs_to_rows(const struct rows *rows, const struct runs *runs);

INLINE void read_runs(int32_t *lanes, int64_t pitch, const struct runs *runs) {
    runs_to_rows(&(struct rows){.base = lanes, .stride = pitch}, runs);
}

/* Blocks of 4, 8 or 16 lanes, `pitch` apart, each a shorter run and then zeros. */
void pad_runs(int32_t *lanes, int64_t pitch, int block, bool to_floats, const struct runs *runs);

/* `height` elements of each of VL runs, as rows. */
INLINE void load_transposed(int type, int height, vi v[VL], const char *const *from, int64_t i) {
#ifndef ISA_portable
    if (size_of(type) == 4 || height < VL) { /* the loads put each half in place, which saves a round of shuffles */
        UNROLLED (int r = 0; r < VL / 2; r++)
            UNROLLED (int k = 0; k < height; k += VL / 2)
                v[r + k] = widen(load_two(element(from[r], i + k, type), element(from[r + VL / 2], i + k, type),
                                          VL / 2 * size_of(type)),
                                 type);
        UNROLLED (int k = 0; k < height; k += VL / 2) transpose_halves(v + k);
        return;
    }
#endif
    UNROLLED (int r = 0; r < height; r++) v[r] = load_lanes(element(from[r], i, type), type, VL);
    transpose(v);
}

/* As load_transposed, for runs `step` bytes apart. */
INLINE void load_evenly(int type, int height, vi v[VL], const char *from, int64_t step) {
#ifndef ISA_portable
    if (size_of(type) == 4 || height < VL) {
        const char *second = opaque(from + VL / 2 * step);
        UNROLLED (int r = 0; r < VL / 2; r++) {
            if (r) from = opaque(from + step), second = opaque(second + step);
            UNROLLED (int k = 0; k < height; k += VL / 2)
                v[r + k] =
                    widen(load_two(element(from, k, type), element(second, k, type), VL / 2 * size_of(type)), type);
        }
        UNROLLED (int k = 0; k < height; k += VL / 2) transpose_halves(v + k);
        return;
    }
#endif
    UNROLLED (int r = 0; r < height; r++, from = opaque(from + step)) v[r] = load_lanes(from, type, VL);
    transpose(v);
}

/* Row i's lane r = run r's element i, or 0 past the last run. A run is at most LONGEST_RUN long if any is 0. */
enum { LINE = 16, LONGEST_RUN = 8192 };
void transpose_runs(const struct rows *rows, const struct runs *runs);

/* The same, streamed into rows that start anywhere in a line. The runs have no offsets, and fill the rows. */
void stream_transposed(const struct rows *rows, const struct runs *runs);

/* Likewise for rows that follow each other, through scratch that holds them all. */
void stream_adjoining(const struct rows *rows, const struct runs *runs, int32_t *scratch);

/* Single lines so many bytes apart stream at half the speed, on AMD's Zen 3 at least. Bursts of four do not. */
INLINE bool collide(int64_t pitch) { return pitch && pitch % 512 == 0; }
enum { BURST = 4 * LINE };

/* As stream_transposed, into rows of whole lines that have no offsets either, BURST lanes or more each, and at least 8
 * of them. */
void stream_in_bursts(const struct rows *rows, const struct runs *runs);

/* Walks over runs that will be read soon, so that loops that only compute can keep the memory busy. */
struct prefetcher {
    uintptr_t at, end;
    int64_t length, stride, left; /* in bytes; `left` runs follow this one */
};

INLINE struct prefetcher prefetcher(const void *first, int64_t length, int64_t stride, int64_t count) {
    return (struct prefetcher){(uintptr_t)first & ~(uintptr_t)63, (uintptr_t)first + length, length, stride, count - 1};
}

INLINE void prefetch_lines(struct prefetcher *p, int64_t count) {
    if (__builtin_constant_p(count) && p->at + 64 * (count - 1) < p->end) {
        UNROLLED (int64_t i = 0; i < count; i++) __builtin_prefetch((const void *)(p->at + 64 * i), 0, 2);
        p->at += 64 * count;
        return;
    }
    for (; count > 0; count--, p->at += 64) {
        if (p->at >= p->end) {
            if (p->left <= 0) return;
            p->left--, p->end += p->stride, p->at = (p->end - p->length) & ~(uintptr_t)63;
        }
        __builtin_prefetch((const void *)p->at, 0, 2);
    }
}

/* Store lanes, f32 or s32, as elements of `type`. Streaming bypasses the cache, and may overwrite the lanes. */
void write_row(void *to, int type, int32_t *lanes, bool floats, int64_t count, bool stream);
void write_bytes(void *to, const void *from, int64_t count, bool stream);

/* Store runs of lanes, f32 or s32, in as many runs of another type. */
void convert_runs(const struct runs *to, const struct runs *lanes);

/* The reverse of read_runs, for runs `stride` apart. */
INLINE void write_runs(void *to, int type, const int32_t *lanes, bool floats, int64_t count, int64_t length,
                       int64_t stride, int64_t pitch) {
    if (length == stride && length == pitch) length *= count, count = 1;
    convert_runs(&(struct runs){.base = to, .stride = stride, .type = type},
                 &(struct runs){lanes, NULL, pitch, count, length, floats ? F32 : S32, 0});
}

/* Bits from bit `first` on: read as lanes of +1 and -1, and written as whether each lane is positive. */
void read_bits(int32_t *lanes, const uint8_t *bits, int64_t first, int64_t step, int64_t count);
void write_bits(uint8_t *bits, int64_t first, const int32_t *lanes, bool floats, int64_t count);

/* Zero `count` bytes in each of some places `pitch` bytes apart. */
void zero_runs(void *first, int64_t places, int64_t pitch, int64_t count);
