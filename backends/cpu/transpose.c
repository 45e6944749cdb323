/* Runs into rows that cross them, a block of vectors at a time. */
#include "rows.h"

/* Constants, of which each combination has its own loop. */
struct strip {
    int type, width, height; /* a block's runs, and the elements of each */
    bool stream;
};

/* Both halves of a line are stored together: rows a power of two apart push each other out of the cache. */
INLINE void transpose_block(struct strip strip, bool converts, bool is_cached, int32_t *to, const int64_t *offsets,
                            const char *const from[LINE], int64_t i) {
    const int groups = strip.width / VL;
    vi v[LINE / VL][VL];
#ifdef ISA_avx512
    if (!groups) { /* each vector holds two rows */
        UNROLLED (int r = 0; r < 8; r++) v[0][r] = load_lanes(element(from[r], i, strip.type), strip.type, VL);
        transpose_halves(v[0]);
        if (!is_float(strip.type) && converts)
            UNROLLED (int r = 0; r < 8; r++) v[0][r] = (vi)to_float(v[0][r]);
        UNROLLED (int r = 0; r < VL; r++) {
            if (!strip.stream && r % 2 == 0) prefetch(to + offsets[r], 1024);
            put_half(to + offsets[r], v[0][r % 8], r >= 8, strip.stream);
        }
    }
#endif
    UNROLLED (int g = 0; g < groups; g++) {
        load_transposed(strip.type, strip.height, v[g], from + g * VL, i);
        if (!is_float(strip.type) && converts)
            UNROLLED (int r = 0; r < strip.height; r++) v[g][r] = (vi)to_float(v[g][r]);
    }
    offsets = (const int64_t *)opaque(offsets);
    if (strip.width == LINE && !strip.stream && !is_cached) /* the next strip's lines */
        UNROLLED (int r = 0; r < strip.height; r++) prefetch(to + offsets[r], 64);
    UNROLLED (int r = 0; r < strip.height; r++)
        UNROLLED (int g = 0; g < groups; g++) put_lanes(to + offsets[r] + g * VL, v[g][r], false, strip.stream);
}

INLINE void transpose_masked(int type, const struct rows *rows, const struct runs *runs) {
    for (int64_t first = 0; first < rows->width; first += VL)
        for (int64_t i = 0; i < runs->length; i += VL) {
            const int count = (int)min(VL, runs->length - i), width = (int)min(VL, rows->width - first);
            vi v[VL] = {0};
            _Pragma("GCC unroll 1") for (int r = 0; r < min(VL, runs->count - first); r++) v[r] =
                load_lanes(element(run_start(runs, first + r, type), i, type), type, count);
            transpose(v);
            _Pragma("GCC unroll 1") for (int r = 0; r < count; r++)
                store_bytes(row_start(rows, i + r) + first,
                            !is_float(type) && rows->to_float ? (vi)to_float(v[r]) : v[r], 4 * width);
        }
}

/* Edges overlap the block before them, which is cheaper than masking. */
INLINE void transpose_strips(struct strip strip, const struct rows *rows, const struct runs *runs) {
    static const int32_t zeros[LONGEST_RUN];
    const int type = strip.type, width = strip.width, height = strip.height, size = size_of(type);
    /* One row or run over, as with 3x3 or 7x7, is not worth a block. */
    const bool moves = size == 4 && !strip.stream && !rows->to_float;
    const int64_t length = runs->length - (moves && runs->length % height == 1);
    const int64_t across = rows->width - (moves && rows->width % width == 1 && rows->width == runs->count);
    int64_t evenly[VL]; /* rows without offsets reuse these, from a base that moves on */
    UNROLLED (int r = 0; r < VL; r++) evenly[r] = r * rows->stride;
    const int64_t *const offsets = rows->offsets ? rows->offsets : evenly;
    const int64_t listed = rows->offsets ? -1 : 0, stride = rows->offsets ? 0 : rows->stride,
                  last = runs->length - height;
    const bool staggers = !strip.stream && rows->staggers;
    for (int64_t next = 0; next < across; next += width) {
        const int64_t first = max(0, min(in_turn(staggers, next, width, across), rows->width - width));
        const char *from[LINE];
        if (first + width <= runs->count) {
            UNROLLED (int r = 0; r < width; r++) from[r] = run_start(runs, first + r, type);
        } else {
            for (int r = 0; r < width; r++)
                from[r] = first + r < runs->count ? run_start(runs, first + r, type) : (const char *)zeros;
        }
        /* These are more streams than the processor's own prefetcher follows. */
        const int64_t ahead = next + width < runs->count ? run_start(runs, next + width, type) - from[0]
                                                         : run_start(runs, 0, type) - from[0] + runs->ahead * size;
        for (int64_t done = 0; done < length; done += height) {
            const int64_t i = min(in_turn(staggers, done, height, length), last);
            const char *const *pointers = (const char *const *)(width > 8 ? opaque(from) : (const char *)from);
            if (runs->ahead && done * size % 64 == 0) {
                const int64_t soon = (int64_t)opaque((const void *)(ahead + done * size));
                UNROLLED (int r = 0; r < width; r++) prefetch(pointers[r], soon);
            }
            transpose_block(strip, rows->to_float, rows->is_cached, (int32_t *)opaque(rows->base + first + i * stride),
                            offsets + (i & listed), pointers, i);
        }
        if (length < runs->length) {
            int32_t *to = row_start(rows, length) + first;
            UNROLLED (int r = 0; r < width; r++) memcpy(to + r, element(from[r], length, type), 4);
        }
    }
    if (across == rows->width) return;
    const char *from = run_start(runs, across, type);
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < runs->length; i++)
        memcpy(row_start(rows, i) + across, from + 4 * i, 4);
}

INLINE void transpose_even_block(struct strip strip, bool converts, bool is_cached, char *to, int64_t pitch,
                                 const char *from, int64_t step) {
    const int groups = strip.width / VL;
    vi v[LINE / VL][VL];
    UNROLLED (int g = 0; g < groups; g++) {
        load_evenly(strip.type, strip.height, v[g], from + g * VL * step, step);
        if (!is_float(strip.type) && converts)
            UNROLLED (int r = 0; r < strip.height; r++) v[g][r] = (vi)to_float(v[g][r]);
    }
    const char *row = to;
    if (!strip.stream && !is_cached)
        UNROLLED (int r = 0; r < strip.height; r++, row = opaque(row + pitch)) prefetch(row, 64);
    row = to;
    UNROLLED (int r = 0; r < strip.height; r++, row = opaque(row + pitch))
        UNROLLED (int g = 0; g < groups; g++) put_lanes(element(row, g * VL, S32), v[g][r], false, strip.stream);
}

/* Evenly spaced runs and rows need no lists of places, which take as many steps as the shuffles do. */
INLINE void transpose_evenly(struct strip strip, const struct rows *rows, const struct runs *runs) {
    const int width = strip.width, height = strip.height, size = size_of(strip.type);
    const int64_t step = runs->stride * size, pitch = 4 * rows->stride, length = runs->length, count = runs->count;
    /* Many rows far apart would push each other's half-written lines out of the cache: finish a band at a time. */
    const bool crowd_sets = VL == 16 && (pitch % 2048 == 0 || pitch == 1024); /* on Zen 3, the reads matter more */
    const bool are_far = pitch > max(step, 1024) || (crowd_sets && step % 1024);
    const int64_t band =
        !strip.stream && (length > LINE || (length == LINE && pitch % 4096 == 0)) && are_far ? height : length;
    const int64_t lead = length * size <= 64 ? min(4 * LINE, count) : width; /* in runs, of the prefetching */
    const bool staggers = !strip.stream && rows->staggers;
    for (int64_t top = 0; top < length; top += band)
        for (int64_t next = 0; next < count; next += width) {
            const int64_t first = min(in_turn(staggers, next, width, count), count - width);
            const char *const from = (const char *)runs->base + first * step;
            const int64_t ahead = next + lead < count ? lead * step : runs->ahead * size + (lead - count) * step;
            for (int64_t done = top; done < top + band; done += height) {
                const int64_t i = min(in_turn(staggers, done, height, length), length - height);
                if (runs->ahead && done * size % 64 == 0) {
                    const char *soon = element(from, ahead + done * size, U8);
                    UNROLLED (int r = 0; r < width; r++, soon = opaque(soon + step)) prefetch(soon, 0);
                }
                transpose_even_block(strip, rows->to_float, rows->is_cached, (char *)(rows->base + first) + i * pitch,
                                     pitch, from + i * size, step);
            }
        }
}

/* Runs shorter than a vector, each loaded with what follows it. Returns how many are done: the last have too little. */
INLINE int64_t transpose_short_runs(int type, const struct rows *rows, const struct runs *runs) {
    enum { HEIGHT = VL < 8 ? VL : 8 };
    if (runs->offsets || runs->stride < 1 || runs->stride > LINE || runs->length < 1 || runs->length > HEIGHT ||
        runs->count != rows->width)
        return 0;
    const int64_t step = runs->stride * size_of(type),
                  end = runs->count - ceil_div(HEIGHT - runs->length, runs->stride);
    int32_t *to[HEIGHT];
    UNROLLED (int r = 0; r < HEIGHT; r++) to[r] = row_start(rows, min(r, runs->length - 1));
    int64_t first = 0;
    for (; first + VL <= end; first += VL) {
        vi v[VL];
        load_evenly(type, HEIGHT, v, (const char *)runs->base + first * step, step);
        UNROLLED (int r = 0; r < HEIGHT; r++)
            if (r < runs->length) put_lanes(to[r] + first, v[r], !is_float(type) && rows->to_float, false);
    }
    return first;
}

/* Adjacent rows shorter than a vector, each stored with lanes that the next overwrite. Returns how many are done. */
INLINE int64_t transpose_short_rows(int type, const struct rows *rows, const struct runs *runs) {
    enum { WIDTH = VL < 8 ? VL : 8 };
    if (rows->offsets || rows->stride != rows->width || rows->width > WIDTH || runs->count < 1) return 0;
    const int64_t width = rows->width, end = runs->length - ceil_div(WIDTH - width, width);
    const char *from[WIDTH];
    UNROLLED (int r = 0; r < WIDTH; r++) from[r] = run_start(runs, min(r, runs->count - 1), type);
    int64_t i = 0;
    for (; i + VL <= end; i += VL) {
        vi v[VL] = {0};
        UNROLLED (int r = 0; r < WIDTH; r++) {
            if (r < runs->count) v[r] = load_lanes(element(from[r], i, type), type, VL);
            if (!is_float(type) && rows->to_float) v[r] = (vi)to_float(v[r]);
        }
        transpose(v);
        const char *to = (const char *)(rows->base + i * width);
        UNROLLED (int r = 0; r < VL; r++, to = opaque(to + 4 * width)) store_bytes((void *)to, v[r], 4 * WIDTH);
    }
    return i;
}

/* Fewer than VL runs or rows. */
INLINE void transpose_thin(int type, struct rows rows, struct runs runs) {
    const int64_t across = transpose_short_runs(type, &rows, &runs),
                  down = across ? 0 : transpose_short_rows(type, &rows, &runs);
    rows.base += across + down * rows.stride, rows.width -= across;
    runs.base = element(runs.base, across * runs.stride + down, type), runs.count -= across, runs.length -= down;
    transpose_masked(type, &rows, &runs);
}

#ifdef ISA_avx2
/* At most four runs into blocks, which are otherwise zeros. The last vector overlaps the one before it. */
INLINE void pad_few_runs(int type, int block, bool adjoin, bool stream, const struct rows rows,
                         const struct runs *runs) {
    const char *from[4];
    UNROLLED (int r = 0; r < 4; r++) from[r] = run_start(runs, min(r, runs->count - 1), type);
    const vi real = lane_numbers() < (int32_t)runs->count;
    for (int64_t next = 0; next < runs->length; next += VL) {
        const int64_t i = min(next, runs->length - VL);
        vi v[4];
        UNROLLED (int r = 0; r < 4; r++) {
            v[r] = load_lanes(element(from[r], i, type), type, VL);
            if (!is_float(type) && rows.to_float) v[r] = (vi)to_float(v[r]);
        }
        transpose_halves(v);
        UNROLLED (int r = 0; r < VL; r++) {
            int32_t *to = adjoin ? rows.base + (i + r) * block : row_start(&rows, i + r);
            put_lanes(to, (r < 4 ? v[r] : from_low(high(v[r - 4]))) & real, false, stream);
            if (block > VL) put_lanes(to + VL, (vi){0}, false, stream);
        }
    }
}

INLINE void pad_to_block(int type, int block, const struct rows rows, const struct runs *runs) {
    if (rows.offsets || rows.stride != block) pad_few_runs(type, block, false, rows.stream, rows, runs);
    else if (rows.stream) pad_few_runs(type, block, true, true, rows, runs);
    else pad_few_runs(type, block, true, false, rows, runs);
}
#endif

INLINE bool is_even(const struct rows *rows, const struct runs *runs) {
    return !rows->offsets && !runs->offsets && rows->width == runs->count;
}

INLINE void transpose_either(struct strip strip, const struct rows *rows, const struct runs *runs) {
    if (is_even(rows, runs) && strip.width >= VL) transpose_evenly(strip, rows, runs);
    else transpose_strips(strip, rows, runs);
}

/* Sixteen rows that lie whole pages apart outnumber the ways of the first-level cache. */
INLINE bool share_a_set(const struct rows *rows) {
    const uintptr_t first = (uintptr_t)row_start(rows, 0);
    return !rows->stream &&
           (((uintptr_t)row_start(rows, 1) - first) | ((uintptr_t)row_start(rows, 15) - first)) % 4096 == 0;
}

INLINE void transpose_runs_of(int type, const struct rows rows, const struct runs runs) {
#define STRIPS(width, height) \
    (rows.stream ? transpose_either((struct strip){type, width, height, true}, &rows, &runs) \
                 : transpose_either((struct strip){type, width, height, false}, &rows, &runs))
#ifdef ISA_avx2
    const bool are_blocks = rows.width == VL || rows.width == LINE;
    if (are_blocks && runs.count >= 1 && runs.count <= 4 && runs.length >= VL)
        return rows.width == VL ? pad_to_block(type, VL, rows, &runs) : pad_to_block(type, LINE, rows, &runs);
#endif
    const bool is_narrow = rows.width % LINE && (rows.stream || rows.width < (VL < LINE ? 4 * LINE : LINE));
    if (VL == 16 && rows.width >= 16 && runs.length >= 8 && (runs.length < 16 || share_a_set(&rows))) STRIPS(16, 8);
    else if (rows.width < min(VL, 8) || runs.length < VL) transpose_thin(type, rows, runs);
    else if (is_narrow) STRIPS(min(VL, 8), VL);
    else STRIPS(LINE, VL);
}

void transpose_runs(const struct rows *rows, const struct runs *runs) {
    const bool needs_bursts = rows->stream && is_even(rows, runs) && collide(4 * rows->stride);
    const bool pays = VL < LINE || size_of(runs->type) < 4; /* Zen 5 moves 32 bits faster with no buffer */
    if (needs_bursts && pays && runs->count >= BURST && runs->length >= 8) stream_in_bursts(rows, runs);
    else FOR_TYPE(runs->type, NUMBER_CASES, transpose_runs_of, *rows, *runs)
}
