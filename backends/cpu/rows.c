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
        const int rest = (int)(runs.length - whole);
        if (rest) store_bytes(lanes + whole, load_lanes(element(from, whole, type), type, rest), 4 * rest);
    }
}

void read_runs(int32_t *lanes, int64_t pitch, const struct runs *runs) {
    FOR_TYPE(runs->type, NUMBER_CASES, read_runs_of, lanes, pitch, *runs)
}

/* VL elements of each of VL runs, as rows. */
INLINE void load_transposed(int type, vi v[VL], const char *const *from, int64_t i) {
#ifdef ISA_avx2
    if (size_of(type) == 4) { /* the loads put each half in place, which saves a third of the shuffles */
        UNROLLED (int r = 0; r < 4; r++) {
            const __m128i *low = element(from[r], i, type), *high = element(from[r + 4], i, type);
            v[r] = (vi)_mm256_loadu2_m128i(high, low), v[r + 4] = (vi)_mm256_loadu2_m128i(high + 1, low + 1);
        }
        transpose_halves(v), transpose_halves(v + 4);
        return;
    }
#endif
    UNROLLED (int r = 0; r < VL; r++) v[r] = load_lanes(element(from[r], i, type), type, VL);
    transpose(v);
}

/* Constants, of which each combination has its own loop. */
struct strip {
    int type, groups; /* vectors of each row */
    bool stream;
};

/* Both halves of a line are streamed together, or that is slow. */
INLINE void transpose_block(struct strip strip, bool converts, int32_t *to, const int64_t *offsets,
                            const char *const from[LINE], int64_t i) {
    vi v[LINE / VL][VL];
    UNROLLED (int g = 0; g < strip.groups; g++) {
        load_transposed(strip.type, v[g], from + g * VL, i);
        if (!is_float(strip.type) && converts)
            UNROLLED (int r = 0; r < VL; r++) v[g][r] = (vi)to_float(v[g][r]);
        if (strip.stream) continue;
        offsets = (const int64_t *)opaque(offsets);
        UNROLLED (int r = 0; r < VL; r++) {
            if (!g && strip.groups * VL == LINE) prefetch(to + offsets[r], 64); /* the next strip's line */
            vi_store(to + offsets[r] + g * VL, v[g][r]);
        }
    }
    UNROLLED (int k = 0; k < strip.stream * strip.groups * VL; k++)
        stream_vector(to + offsets[k / strip.groups] + k % strip.groups * VL, v[k % strip.groups][k / strip.groups]);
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
    const int type = strip.type, width = strip.groups * VL, size = size_of(type);
    /* One row over, as with 3x3 or 7x7, is not worth a block. */
    const int64_t length = runs->length - (size == 4 && runs->length % VL == 1 && !strip.stream && !rows->to_float);
    int64_t evenly[VL]; /* rows without offsets reuse these, from a base that moves on */
    UNROLLED (int r = 0; r < VL; r++) evenly[r] = r * rows->stride;
    const int64_t *const offsets = rows->offsets ? rows->offsets : evenly;
    const int64_t listed = rows->offsets ? -1 : 0, stride = rows->offsets ? 0 : rows->stride, last = runs->length - VL;
    for (int64_t next = 0; next < rows->width; next += width) {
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
        for (int64_t done = 0; done < length; done += VL) {
            const int64_t i = min(done, last);
            const char *const *pointers =
                (const char *const *)(strip.groups * VL > 8 ? opaque(from) : (const char *)from);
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
}

INLINE void transpose_runs_of(int type, const struct rows rows, const struct runs runs) {
#define STRIPS(groups) \
    (rows.stream ? transpose_strips((struct strip){type, groups, true}, &rows, &runs) \
                 : transpose_strips((struct strip){type, groups, false}, &rows, &runs))
    if (rows.width < VL || runs.length < VL) transpose_small(type, &rows, &runs);
    else if (VL < LINE && rows.width % LINE && (rows.stream || rows.width < 4 * LINE)) STRIPS(1);
    else STRIPS(LINE / VL);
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
#ifdef ISA_avx2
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

INLINE void convert_runs(int type, void *to, const int32_t *lanes, bool floats, int64_t count, int64_t length,
                         int64_t stride, int64_t pitch) {
    if (length == VL) /* a block of channels */
        for (; count--; to = element(to, stride, type), lanes += pitch) convert_row(type, to, lanes, floats, VL);
    else
        for (; count--; to = element(to, stride, type), lanes += pitch) convert_row(type, to, lanes, floats, length);
}

void write_runs(void *to, int type, const int32_t *lanes, bool floats, int64_t count, int64_t length, int64_t stride,
                int64_t pitch) {
    if (length == stride && length == pitch) length *= count, count = 1;
    if (floats) FOR_TYPE(type, NUMBER_CASES, convert_runs, to, lanes, true, count, length, stride, pitch)
    else FOR_TYPE(type, NUMBER_CASES, convert_runs, to, lanes, false, count, length, stride, pitch)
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
