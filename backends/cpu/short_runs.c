/* From one channel-blocked layout to another, or to and from channels last. A block is less than a cache line in most
 * types, so several are joined in registers, converted together, and stored as one aligned line. */
#include "short_runs.h"

/* Constants, of which each combination has its own loop. */
struct joining {
    int from, to, length;
    bool scales, stream;
};

/* The line's `i`th vector of lanes. A source too large for the cache is fetched a tile ahead. */
INLINE vi load_joined(struct joining j, const struct runs *runs, const int64_t *offsets, int i) {
    const int within = i * VL % j.length;
    const void *from[8];
    UNROLLED (int k = 0; k < ceil_div(VL, j.length); k++) {
        from[k] = element(runs->base, offsets[i * VL / j.length + k] + within, j.from);
        if (j.stream && !within) prefetch(from[k], runs->ahead * size_of(j.from));
    }
    if (j.length == 2) {
        int64_t pairs __attribute__((vector_size(4 * VL))) = {0}, pair;
        UNROLLED (int k = 0; k < VL / 2; k++) memcpy(&pair, from[k], 8), pairs[k] = pair;
        return (vi)pairs;
    }
#ifndef ISA_portable
    const int bytes = j.length * size_of(j.from);
    if (4 * j.length == VL) return join_halves(load_two(from[0], from[1], bytes), load_two(from[2], from[3], bytes));
    if (2 * j.length == VL) return widen(load_two(from[0], from[1], bytes), j.from);
#endif
    return load_lanes(from[0], j.from, VL);
}

/* As one vector of `type`: the lanes of one, two or four vectors, by its size. Bytes may come from floats. */
INLINE vi narrow_vectors(const vi *v, int type, bool floats) {
    if (size_of(type) == 4) return v[0];
#ifdef ISA_portable
    char packed[4 * VL];
    UNROLLED (int k = 0; k < 4 / size_of(type); k++)
        store_lanes(element(packed, k * VL, type),
                    floats && !is_float(type) ? quantise_narrow((vf)v[k], (vi){0}) : v[k], type, VL);
    return vi_load(packed);
#else
    if (type == BF16) return join_words(round_to_bf16((vf)v[0]), round_to_bf16((vf)v[1]));
    return type == F16 ? join_halves(narrow_f16((vf)v[0]), narrow_f16((vf)v[1]))
                       : narrow_four((const int32_t *)v, floats, type == S8);
#endif
}

INLINE void join_line(struct joining j, const struct joined_row *row, const struct runs *runs, int64_t first,
                      char *to) {
    const int per_vector = 4 / size_of(j.to);
    UNROLLED (int i = 0; i < LINE / VL; i++) {
        vi v[4];
        UNROLLED (int k = 0; k < per_vector; k++) {
            v[k] = load_joined(j, runs, runs->offsets + first, i * per_vector + k);
            if (size_of(j.from) == 1) v[k] = (vi)(to_float(v[k] - row->zero_point) * row->scale);
            else if (j.scales) v[k] = quantise_narrow((vf)v[k] / row->scale, vi_splat(row->zero_point));
        }
        put_lanes((int32_t *)to + i * VL, narrow_vectors(v, j.to, !j.scales), false, j.stream);
    }
}

INLINE void join_row(struct joining j, const struct joined_row row, const struct runs runs) {
    const int64_t bytes = j.length * size_of(j.to), step = 64 / bytes, gap = -(uintptr_t)row.base & 63;
    const int64_t head = gap / bytes, tail = (runs.count - head) % step;
    struct joining streamed = j;
    streamed.stream = true;
#define EACH_LINE _Pragma("GCC unroll 2") for (int64_t run = head; run + step <= runs.count; run += step)
    if (row.stream && gap % bytes == 0)
        EACH_LINE
            join_line(streamed, &row, &runs, run, row.base + run * bytes);
    else
        EACH_LINE
            join_line(j, &row, &runs, run, row.base + run * bytes);
    for (int is_tail = 0; step > 1 && is_tail < 2; is_tail++) { /* only these bytes, as the rest may be streamed */
        const int64_t count = (is_tail ? tail : head) * bytes;
        char line[64];
        if (!count) continue;
        join_line(j, &row, &runs, is_tail ? runs.count - step : 0, line);
        write_bytes(row.base + is_tail * (runs.count * bytes - count), line + is_tail * (64 - count), count, false);
    }
}

bool join_runs(const struct joined_row *row, const struct runs *runs) {
    const int from = runs->type, to = row->type;
    if (runs->count * runs->length * size_of(to) < 64) return false;
#define JOIN_OF(length, from, to, scales) join_row((struct joining){from, to, length, scales, false}, *row, *runs)
#define JOIN(...) (runs->length == 8 ? JOIN_OF(8, __VA_ARGS__) : JOIN_OF(16, __VA_ARGS__))
    if (runs->length == 4 && from == F32 && to == S8) /* 1x1 weights */
        row->scales ? JOIN_OF(4, F32, S8, true) : JOIN_OF(4, F32, S8, false);
    else if (runs->length == 2 && from == F32 && to == BF16 && !row->scales) JOIN_OF(2, F32, BF16, false);
    else if (runs->length == 2 && from == F32 && to == F16 && !row->scales) JOIN_OF(2, F32, F16, false);
    else if (runs->length != 8 && runs->length != 16) return false;
    else if (from == F32 && to == S8) row->scales ? JOIN(F32, S8, true) : JOIN(F32, S8, false);
    else if (from == F32 && to == U8) row->scales ? JOIN(F32, U8, true) : JOIN(F32, U8, false);
    else if (from == S8 && to == F32) JOIN(S8, F32, false);
    else if (from == U8 && to == F32) JOIN(U8, F32, false);
    else if (row->scales) return false;
    else if (from == S32 && to == S32) JOIN(S32, S32, false);
    else if (from == F32 && to == BF16) JOIN(F32, BF16, false);
    else if (from == F32 && to == F16) JOIN(F32, F16, false);
    else if (from == BF16 && to == F32) JOIN(BF16, F32, false);
    else if (from == F16 && to == F32) JOIN(F16, F32, false);
    else return false;
    return true;
}
