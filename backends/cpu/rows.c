#include "rows.h"

INLINE const char *run_start(const struct runs *runs, int64_t r, int type) {
    return element(runs->base, runs->offsets ? runs->offsets[r] : r * runs->stride, type);
}

/* Constants, of which each combination has its own loop. */
struct reading {
    int type;
    bool to_floats, stream;
};

INLINE vi read_lanes(struct reading how, const void *from, int count) {
    const vi v = load_lanes(from, how.type, count);
    return how.to_floats ? (vi)to_float(v) : v;
}

INLINE void read_runs_as(struct reading how, int32_t *lanes, int64_t pitch, const struct runs runs) {
    const int type = how.type;
    const int64_t ahead = runs.ahead * size_of(type), last = runs.length - VL;
#define EACH_RUN for (int64_t r = 0; r < runs.count && (from = run_start(&runs, r, type), true); r++, lanes += pitch)
    const char *from;
    if (runs.length == VL) { /* a block of channels */
        EACH_RUN prefetch(from, ahead), put_lanes(lanes, read_lanes(how, from, VL), false, how.stream);
    } else if (runs.length > VL) { /* the last vector overlaps the one before it */
        EACH_RUN {
            for (int64_t i = 0; i < last; i += VL) {
                prefetch(element(from, i, type), ahead);
                put_lanes(lanes + i, read_lanes(how, element(from, i, type), VL), false, how.stream);
            }
            put_lanes(lanes + last, read_lanes(how, element(from, last, type), VL), false, how.stream);
        }
    } else if (VL == 16 && runs.length == 8) {
        EACH_RUN prefetch(from, ahead), store_bytes(lanes, read_lanes(how, from, VL / 2), 2 * VL);
    } else {
        EACH_RUN store_bytes(lanes, read_lanes(how, from, (int)runs.length), 4 * (int)runs.length);
    }
}

INLINE void read_runs_of(int type, const struct rows *rows, const struct runs *runs) {
#define READ(to_floats, stream) read_runs_as((struct reading){type, to_floats, stream}, rows->base, rows->stride, *runs)
    if (!is_float(type) && rows->to_float) rows->stream ? READ(true, true) : READ(true, false);
    else rows->stream ? READ(false, true) : READ(false, false);
}

void runs_to_rows(const struct rows *rows, const struct runs *runs) {
    FOR_TYPE(runs->type, NUMBER_CASES, read_runs_of, rows, runs)
}

/* Constants, of which each combination has its own loop. */
struct strip {
    int type, width, height; /* a block's runs, and the elements of each */
    bool stream;
};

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

/* Both halves of a line are streamed together, or that is slow. */
INLINE void transpose_block(struct strip strip, bool converts, int32_t *to, const int64_t *offsets,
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
        if (strip.stream) continue;
        offsets = (const int64_t *)opaque(offsets);
        UNROLLED (int r = 0; r < strip.height; r++) {
            if (!g && strip.width == LINE) prefetch(to + offsets[r], 64); /* the next strip's line */
            vi_store(to + offsets[r] + g * VL, v[g][r]);
        }
    }
    UNROLLED (int r = 0; r < strip.stream * strip.height; r++)
        UNROLLED (int g = 0; g < groups; g++) stream_vector(to + offsets[r] + g * VL, v[g][r]);
}

/* Fewer than VL runs or rows. */
INLINE void transpose_small(int type, const struct rows *rows, const struct runs *runs) {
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
    for (int64_t next = 0; next < across; next += width) {
        const int64_t first = max(0, min(next, rows->width - width));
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
            const int64_t i = min(done, last);
            const char *const *pointers = (const char *const *)(width > 8 ? opaque(from) : (const char *)from);
            if (runs->ahead && done * size % 64 == 0) {
                const int64_t soon = (int64_t)opaque((const void *)(ahead + done * size));
                UNROLLED (int r = 0; r < width; r++) prefetch(pointers[r], soon);
            }
            transpose_block(strip, rows->to_float, (int32_t *)opaque(rows->base + first + i * stride),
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

INLINE void transpose_runs_of(int type, const struct rows rows, const struct runs runs) {
#define STRIPS(width, height) \
    (rows.stream ? transpose_strips((struct strip){type, width, height, true}, &rows, &runs) \
                 : transpose_strips((struct strip){type, width, height, false}, &rows, &runs))
    const bool is_narrow = rows.width % LINE && (rows.stream || rows.width < (VL < LINE ? 4 * LINE : LINE));
    if (VL == 16 && rows.width >= 16 && runs.length >= 8 && runs.length < 16) STRIPS(16, 8);
    else if (rows.width < min(VL, 8) || runs.length < VL) transpose_small(type, &rows, &runs);
    else if (is_narrow) STRIPS(min(VL, 8), VL);
    else STRIPS(LINE, VL);
}

void transpose_runs(const struct rows *rows, const struct runs *runs) {
    FOR_TYPE(runs->type, NUMBER_CASES, transpose_runs_of, *rows, *runs)
}

void write_bytes(void *destination, const void *source, int64_t count, bool stream) {
    char *to = destination;
    const char *from = source;
    int64_t i = 0;
    if (stream && count >= 64) {
        /* Part of a line is slow to stream, and a line that gets both kinds of store is written twice. */
        const int64_t head = -(uintptr_t)to & 63;
        for (; i < head; i += 4 * VL) store_bytes(to + i, vi_load(from + i), (int)min(head - i, 4 * VL));
        for (i = head; i + 64 <= count; i += 64)
            UNROLLED (int k = 0; k < 64; k += 4 * VL) stream_vector(to + i + k, vi_load(from + i + k));
    }
    for (; i + 8 * VL <= count; i += 8 * VL) {
        vi_store(to + i, vi_load(from + i));
        vi_store(to + i + 4 * VL, vi_load(from + i + 4 * VL));
    }
    if (i + 4 * VL <= count) vi_store(to + i, vi_load(from + i)), i += 4 * VL;
    if (i < count) store_bytes(to + i, load_bytes(from + i, (int)(count - i)), (int)(count - i));
}

/* Two stores of `size` bytes, which overlap. */
INLINE void zero_ends(int size, char *at, int64_t places, int64_t pitch, int64_t count) {
    _Pragma("GCC unroll 4") for (; places > 0; places--, at += pitch) memset(at, 0, size),
        memset(at + count - size, 0, size);
}

void zero_runs(void *first, int64_t places, int64_t pitch, int64_t count) {
    if (count > 64)
        for (char *at = first; places-- > 0; at += pitch) memset(at, 0, count);
    else if (count > 32) zero_ends(32, first, places, pitch, count);
    else if (count >= 16) zero_ends(16, first, places, pitch, count);
    else if (count >= 8) zero_ends(8, first, places, pitch, count);
    else if (count >= 4) zero_ends(4, first, places, pitch, count);
    else if (count >= 2) zero_ends(2, first, places, pitch, count);
    else if (count == 1) zero_ends(1, first, places, pitch, count);
}

INLINE vi lanes_for(int type, vi v, bool floats) {
    if (is_float(type) == floats) return v;
    if (!floats) return (vi)to_float(v);
    return type == S32 ? to_integer((vf)v) : quantise_narrow((vf)v, (vi){0});
}

INLINE void convert_row(int type, void *to, const int32_t *lanes, bool floats, int64_t count) {
    int64_t i = 0;
#ifndef ISA_portable
    for (; size_of(type) == 1 && i + 4 * VL <= count; i += 4 * VL)
        vi_store(element(to, i, type), narrow_four(lanes + i, floats, type == S8));
#endif
    _Pragma("GCC unroll 2") for (; i + VL <= count; i += VL)
        store_lanes(element(to, i, type), lanes_for(type, vi_load(lanes + i), floats), type, VL);
    if (i < count) {
        const int rest = (int)(count - i);
        store_lanes(element(to, i, type), lanes_for(type, load_bytes(lanes + i, 4 * rest), floats), type, rest);
    }
}

INLINE void convert_runs_of(int type, bool floats, const struct runs to, const struct runs lanes) {
#define CONVERT(length) \
    for (int64_t r = 0; r < lanes.count; r++) { \
        const int32_t *from = (const int32_t *)run_start(&lanes, r, S32); \
        if (length <= LINE) prefetch(from, 4 * lanes.ahead); \
        convert_row(type, (void *)run_start(&to, r, type), from, floats, length); \
    }
    if (lanes.length == 8) CONVERT(8) /* blocks of channels */
    else if (lanes.length == 16) CONVERT(16)
    else CONVERT(lanes.length)
}

void convert_runs(const struct runs *to, const struct runs *lanes) {
    if (lanes->type == F32) FOR_TYPE(to->type, NUMBER_CASES, convert_runs_of, true, *to, *lanes)
    else FOR_TYPE(to->type, NUMBER_CASES, convert_runs_of, false, *to, *lanes)
}

void write_row(void *to, int type, int32_t *lanes, bool floats, int64_t count, bool stream) {
    if (type != (floats ? F32 : S32)) {
        write_runs(stream ? lanes : to, type, lanes, floats, 1, count, 0, 0);
        if (!stream) return;
    }
    write_bytes(to, lanes, count * size_of(type), stream);
}

void read_bits(int32_t *lanes, const uint8_t *bits, int64_t first, int64_t step, int64_t count) {
    for (int64_t i = 0; i < count; i += VL) {
        const int64_t at = first + i * step, n = min(VL, count - i);
        uint32_t word = 0;
        if (step == 1) {
            for (int64_t byte = (at + n - 1) / 8; byte >= at / 8; byte--) word = word << 8 | bits[byte];
            word >>= at % 8;
        } else {
            for (int k = 0; k < n; k++) word |= (bits[(at + k * step) / 8] >> (at + k * step) % 8 & 1) << k;
        }
        vi_store(lanes + i, (vi_splat((int32_t)word) >> lane_numbers() & 1) * 2 - 1);
    }
}

/* Another thread may own the other bits of a byte that is only partly ours. */
static void merge_bits(uint8_t *byte, unsigned bits, unsigned mask) {
    __atomic_fetch_and(byte, (uint8_t)~mask, __ATOMIC_RELAXED);
    __atomic_fetch_or(byte, (uint8_t)(bits & mask), __ATOMIC_RELAXED);
}

void write_bits(uint8_t *bits, int64_t first, const int32_t *lanes, bool floats, int64_t count) {
    uint8_t *to = bits + first / 8;
    unsigned held = first % 8, pending = 0, ours = 0xff << held & 0xff;
    for (int64_t i = 0; i < count; i += VL) {
        const int n = (int)min(VL, count - i);
        const vi v = vi_load(lanes + i);
        pending |= (mask_bits(floats ? vf_less((vf){0}, (vf)v) : vi_less((vi){0}, v)) & ((1u << n) - 1)) << held;
        for (held += n; held >= 8; held -= 8, pending >>= 8, ours = 0xff, to++) {
            if (ours == 0xff) *to = (uint8_t)pending;
            else merge_bits(to, pending, ours);
        }
    }
    if (held) merge_bits(to, pending, ours & ((1u << held) - 1));
}
