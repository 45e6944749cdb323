#include "rows.h"

/* Zen 5 does not fetch ahead of masked loads by itself, so they ask for the bytes so far on. */
enum { MASKED_LEAD = 512 };

/* Constants, of which each combination has its own loop. */
struct reading {
    int type;
    bool to_floats, stream;
};

INLINE vi read_lanes(struct reading how, const void *from, int count) {
    const vi v = load_lanes(from, how.type, count);
    return how.to_floats ? (vi)to_float(v) : v;
}

/* Two pieces that overlap, since only AVX-512 is quick to mask one. */
INLINE void read_ends(struct reading how, int piece, int32_t *lanes, const char *from, int64_t length) {
    store_bytes(lanes, read_lanes(how, from, piece), 4 * piece);
    if (length > piece)
        store_bytes(lanes + length - piece, read_lanes(how, element(from, length - piece, how.type), piece), 4 * piece);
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
    } else if (runs.length == 4 && runs.offsets) {
        _Pragma("GCC unroll 4") for (int64_t r = 0; r < runs.count; r++, lanes += pitch)
            read_ends(how, 4, lanes, element(runs.base, runs.offsets[r], type), 4);
    } else if (VL < 16 && runs.length >= 4 && runs.length < 8) {
        EACH_RUN read_ends(how, 4, lanes, from, runs.length);
    } else if (VL < 16 && runs.length >= 2 && runs.length < 4) {
        EACH_RUN read_ends(how, 2, lanes, from, runs.length);
    } else {
        EACH_RUN prefetch(from, MASKED_LEAD),
            store_bytes(lanes, read_lanes(how, from, (int)runs.length), 4 * (int)runs.length);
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

/* Only AVX-512 is quick to load part of a vector. The others load on, if that is before the end of the last run. */
INLINE void pad_runs_as(int type, int block, int32_t *lanes, int64_t pitch, bool to_floats, const struct runs runs) {
    const int length = (int)runs.length, whole = length / VL * VL, rest = length - whole, width = min(block, VL);
    const char *const limit = element(run_start(&runs, runs.count - 1, type), length - whole - VL, type);
    const vmask real = first_lanes(rest);
    for (int64_t r = 0; r < runs.count; r++, lanes += pitch) {
        const char *const from = run_start(&runs, r, type), *const last = element(from, whole, type);
        if (VL == 16) prefetch(from, MASKED_LEAD);
        const bool loads_on = VL < 16 && __builtin_expect(from <= limit, true);
        const vi v = loads_on ? vi_where(real, load_lanes(last, type, VL)) : load_lanes(last, type, rest);
        UNROLLED (int i = 0; i < block; i += VL) {
            const vi part = i == whole ? v : i < whole ? load_lanes(element(from, i, type), type, VL) : (vi){0};
            store_bytes(lanes + i, !is_float(type) && to_floats ? (vi)to_float(part) : part, 4 * width);
        }
    }
}

INLINE void pad_runs_of(int type, int32_t *lanes, int64_t pitch, int block, bool to_floats, const struct runs *runs) {
    if (block == 4) pad_runs_as(type, 4, lanes, pitch, to_floats, *runs);
    else if (block == 8) pad_runs_as(type, 8, lanes, pitch, to_floats, *runs);
    else pad_runs_as(type, 16, lanes, pitch, to_floats, *runs);
}

void pad_runs(int32_t *lanes, int64_t pitch, int block, bool to_floats, const struct runs *runs) {
    FOR_TYPE(runs->type, NUMBER_CASES, pad_runs_of, lanes, pitch, block, to_floats, runs)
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
        vi_store(element(to, i, type), narrow_four(lanes + i, floats, type == S8, 0));
#endif
    _Pragma("GCC unroll 2") for (; i + VL <= count; i += VL)
        store_lanes(element(to, i, type), lanes_for(type, vi_load(lanes + i), floats), type, VL);
    if (i < count) {
        const int rest = (int)(count - i);
        store_lanes(element(to, i, type), lanes_for(type, load_bytes(lanes + i, 4 * rest), floats), type, rest);
    }
}

#ifdef ISA_avx2
/* Short runs to bytes, four at a time. The last four runs, and the last vector of each, overlap those before. */
INLINE void narrow_ragged_runs(int type, bool floats, const struct runs to, const struct runs lanes) {
    for (int64_t next = 0; next < lanes.count; next += 4) {
        const int64_t first = min(next, lanes.count - 4), last = lanes.length - VL;
        const int32_t *from[4];
        char *rows[4];
        UNROLLED (int k = 0; k < 4; k++)
            from[k] = (const int32_t *)run_start(&lanes, first + k, S32),
            rows[k] = (char *)run_start(&to, first + k, type);
        for (int64_t i = 0;; i = min(i + VL, last)) {
            vi v[4];
            UNROLLED (int k = 0; k < 4; k++) v[k] = vi_load(from[k] + i);
            const vi bytes = narrow_four((const int32_t *)v, floats, type == S8, 0);
            UNROLLED (int k = 0; k < 4; k++) store_quarter(rows[k] + i, bytes, k);
            if (i == last) break;
        }
    }
}
#endif

INLINE void convert_runs_of(int type, bool floats, const struct runs to, const struct runs lanes) {
#define CONVERT(length) \
    for (int64_t r = 0; r < lanes.count; r++) { \
        const int32_t *from = (const int32_t *)run_start(&lanes, r, S32); \
        if (length <= LINE) prefetch(from, 4 * lanes.ahead); \
        convert_row(type, (void *)run_start(&to, r, type), from, floats, length); \
    }
#ifdef ISA_avx2
    if (size_of(type) == 1 && lanes.count >= 4 && lanes.length > VL && lanes.length < 8 * VL && lanes.length % LINE)
        return narrow_ragged_runs(type, floats, to, lanes);
#endif
    if (lanes.length == 8) CONVERT(8) /* blocks of channels */
    else if (lanes.length == 16) CONVERT(16)
    else if (lanes.length == 4) CONVERT(4)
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
