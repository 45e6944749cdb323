#include "rows.h"

INLINE const char *run_start(const struct runs *runs, int64_t r, int type) {
    return element(runs->base, runs->offsets ? runs->offsets[r] : r * runs->stride, type);
}

INLINE void read_runs_of(int type, int32_t *lanes, int64_t pitch, const struct runs runs) {
    const int64_t whole = runs.length / VL * VL, ahead = runs.ahead * size_of(type);
    if (runs.length == VL) { /* a block of channels */
        for (int64_t r = 0; r < runs.count; r++, lanes += pitch) {
            const char *from = run_start(&runs, r, type);
            prefetch(from, ahead), vi_store(lanes, load_lanes(from, type, VL));
        }
        return;
    }
    for (int64_t r = 0; r < runs.count; r++, lanes += pitch) {
        const char *from = run_start(&runs, r, type);
        for (int64_t i = 0; i < whole; i += VL) {
            prefetch(element(from, i, type), ahead);
            vi_store(lanes + i, load_lanes(element(from, i, type), type, VL));
        }
        if (whole < runs.length)
            vi_store(lanes + whole, load_lanes(element(from, whole, type), type, runs.length % VL));
    }
}

void read_runs(int32_t *lanes, int64_t pitch, const struct runs *runs) {
    FOR_TYPE(runs->type, NUMBER_CASES, read_runs_of, lanes, pitch, *runs)
}

/* `groups` vectors of each of `count` rows. Both halves of a line are stored together, or streaming is slow. */
INLINE void transpose_block(int type, int groups, bool stream, const struct rows *rows, int64_t lane,
                            const char *const from[LINE], int64_t i, int count, int width) {
    vi v[LINE / VL][VL];
    UNROLLED (int g = 0; g < groups; g++) {
        UNROLLED (int r = 0; r < VL; r++) v[g][r] = load_lanes(element(from[g * VL + r], i, type), type, count);
        transpose(v[g]);
    }
    if (!is_float(type) && rows->to_float) {
        UNROLLED (int k = 0; k < groups * VL; k++) v[k / VL][k % VL] = (vi)to_float(v[k / VL][k % VL]);
    }
    UNROLLED (int r = 0; r < VL; r++) {
        if (r >= count) break;
        int32_t *to = row_start(rows, i + r) + lane;
        UNROLLED (int g = 0; g < groups; g++) {
            if (width == VL) put_lanes(to + g * VL, v[g][r], false, stream);
            else store_bytes(to, v[g][r], 4 * width);
        }
    }
}

/* Edges overlap the block before them, which is cheaper than masking. */
INLINE void transpose_strips(int type, int groups, bool stream, bool whole, const struct rows *rows,
                             const struct runs *runs) {
    static const int32_t zeros[LONGEST_RUN];
    const int strip = groups * VL, size = size_of(type), width = whole ? VL : (int)min(VL, rows->width);
    for (int64_t next = 0; next < rows->width; next += strip) {
        const int64_t first = max(0, min(next, rows->width - strip));
        const char *from[LINE];
        if (first + strip <= runs->count) {
            UNROLLED (int r = 0; r < strip; r++) from[r] = run_start(runs, first + r, type);
        } else {
            for (int r = 0; r < strip; r++)
                from[r] = first + r < runs->count ? run_start(runs, first + r, type) : (const char *)zeros;
        }
        if (!whole && runs->length < VL) {
            transpose_block(type, groups, stream, rows, first, from, 0, (int)runs->length, width);
            continue;
        }
        /* These are more streams than the processor's own prefetcher follows. */
        const int64_t ahead = next + strip < runs->count ? run_start(runs, next + strip, type) - from[0]
                                                         : run_start(runs, 0, type) - from[0] + runs->ahead * size;
        for (int64_t i = 0; i < runs->length; i += VL) {
            if (runs->ahead && i * size % 64 == 0) {
                UNROLLED (int r = 0; r < strip; r++) prefetch(from[r], ahead + i * size);
            }
            transpose_block(type, groups, stream, rows, first, from, min(i, runs->length - VL), VL, width);
        }
    }
}

INLINE void transpose_runs_of(int type, const struct rows rows, const struct runs runs) {
    if (rows.width < VL || runs.length < VL) transpose_strips(type, 1, false, false, &rows, &runs);
    else if (rows.width % LINE && rows.stream) transpose_strips(type, 1, true, true, &rows, &runs);
    else if (rows.stream) transpose_strips(type, LINE / VL, true, true, &rows, &runs);
    else if (rows.width < 4 * LINE && rows.width % LINE) transpose_strips(type, 1, false, true, &rows, &runs);
    else transpose_strips(type, LINE / VL, false, true, &rows, &runs);
}

void transpose_runs(const struct rows *rows, const struct runs *runs) {
    FOR_TYPE(runs->type, NUMBER_CASES, transpose_runs_of, *rows, *runs)
}

void write_bytes(void *destination, const void *source, int64_t count, bool stream) {
    char *to = destination;
    const char *from = source;
    int64_t i = 0;
    if (stream && count >= 64) {
        /* A line that gets both kinds of store is read and written twice, so stream all that alignment allows. */
        if ((i = -(uintptr_t)to & 15)) store_bytes(to, load_bytes(from, (int)i), (int)i);
        for (; (uintptr_t)(to + i) % (4 * VL) && i + 16 <= count; i += 16) stream_16_bytes(to + i, from + i);
        for (; i + 4 * VL <= count; i += 4 * VL) stream_vector(to + i, vi_load(from + i));
        for (; i + 16 <= count; i += 16) stream_16_bytes(to + i, from + i);
    }
    for (; i + 8 * VL <= count; i += 8 * VL) {
        vi_store(to + i, vi_load(from + i));
        vi_store(to + i + 4 * VL, vi_load(from + i + 4 * VL));
    }
    if (i + 4 * VL <= count) vi_store(to + i, vi_load(from + i)), i += 4 * VL;
    if (i < count) store_bytes(to + i, load_bytes(from + i, (int)(count - i)), (int)(count - i));
}

INLINE vi lanes_for(int type, vi v, bool floats) {
    if (is_float(type) == floats) return v;
    if (!floats) return (vi)to_float(v);
    if (type == S32) return to_integer((vf)v);
    /* Within this range, adding 1.5 * 2^23 rounds to even and leaves the result in the low bits. */
    const vf small = vf_min(vf_max(vf_where(vf_equal((vf)v, (vf)v), (vf)v), vf_splat(-65536)), vf_splat(65536));
    return (vi)(small + 0x1.8p23f) - 0x4b400000;
}

INLINE void convert_row(int type, void *to, const int32_t *lanes, bool floats, int64_t count) {
    int64_t i = 0;
    _Pragma("GCC unroll 2") for (; i + VL <= count; i += VL)
        store_lanes(element(to, i, type), lanes_for(type, vi_load(lanes + i), floats), type, VL);
    if (i < count) {
        const int rest = (int)(count - i);
        store_lanes(element(to, i, type), lanes_for(type, load_bytes(lanes + i, 4 * rest), floats), type, rest);
    }
}

void write_row(void *to, int type, int32_t *lanes, bool floats, int64_t count, bool stream) {
    if (type != (floats ? F32 : S32)) {
        void *packed = stream ? lanes : to;
        if (floats) FOR_TYPE(type, NUMBER_CASES, convert_row, packed, lanes, true, count)
        else FOR_TYPE(type, NUMBER_CASES, convert_row, packed, lanes, false, count)
        if (!stream) return;
    }
    write_bytes(to, lanes, count * size_of(type), stream);
}
