/* A transpose into a type of 8 or 16 bits. Adjacent runs are narrowed into one vector of words first, so that there
 * are a half or a quarter as many vectors to transpose, and the rows need no second pass. */
#include "narrowing.h"

#include "simd/interleave.h"

/* What to do with the source's lanes, as constants. */
struct conversion {
    int from, to;
    bool scales, zips; /* the type stays, and the runs fill a vector */
};

INLINE int vectors_of(struct conversion c) { return c.zips ? 4 / size_of(c.to) : 1; }

/* Lane i of the result is lane i of each vector, saturated. */
INLINE vi join_bytes(const vi v[4], bool is_signed) {
#if defined(ISA_avx512)
    const __m512i a = _mm512_packs_epi32(M(v[0]), M(v[1])), b = _mm512_packs_epi32(M(v[2]), M(v[3]));
    return (vi)_mm512_shuffle_epi8(is_signed ? _mm512_packs_epi16(a, b) : _mm512_packus_epi16(a, b),
                                   _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400));
#elif defined(ISA_avx2)
    const __m256i a = _mm256_packs_epi32(M(v[0]), M(v[1])), b = _mm256_packs_epi32(M(v[2]), M(v[3]));
    const vi order = {0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703, 0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703};
    return (vi)_mm256_shuffle_epi8(is_signed ? _mm256_packs_epi16(a, b) : _mm256_packus_epi16(a, b), M(order));
#else
    vu word = {0};
    UNROLLED (int k = 0; k < 4; k++)
        word |= ((vu)vi_min(vi_max(v[k], vi_splat(is_signed ? -128 : 0)), vi_splat(is_signed ? 127 : 255)) & 0xff)
                << 8 * k;
    return (vi)word;
#endif
}

/* Rounded half to even, and right as far as a byte's range goes. NaN gives 0. */
INLINE vi small_integer(vf x) {
#ifdef ISA_avx2 /* below the range of s32, the conversion gives its lowest */
    return (vi)_mm256_cvtps_epi32(vf_min(vf_where(vf_equal(x, x), x), vf_splat(256)));
#elif defined(ISA_avx512)
    return (vi)_mm512_maskz_cvtps_epi32(vf_equal(x, x), vf_min(x, vf_splat(256)));
#else
    return quantise_narrow(x, (vi){0});
#endif
}

INLINE vi load_words(struct conversion c, const struct narrow_rows *rows, const char *const *from, int64_t i) {
    vi v[4];
    UNROLLED (int k = 0; k < 4 / size_of(c.to); k++) {
        const void *at = element(from[k], i, c.from);
        if (c.from == S16) v[k] = widen_u16(load_bytes(at, 2 * VL));
        else if (c.from == U8) v[k] = load_lanes(at, U8, VL);
        else if (c.to == BF16) v[k] = round_to_bf16(vf_load(at));
        else if (c.to == F16) v[k] = widen_u16(narrow_f16(vf_load(at)));
        else if (c.scales) v[k] = quantise_narrow(vf_load(at) / rows->scale, vi_splat(rows->zero_point));
        else v[k] = small_integer(vf_load(at));
    }
    return size_of(c.to) == 2 ? (vi)((vu)v[0] | (vu)v[1] << 16) : join_bytes(v, c.to == S8);
}

/* A vector of each run, as that many vectors of words. Each 16 bytes of them are joined by themselves. */
INLINE void zip_words(int size, const char *const *from, int64_t i, vi words[4]) {
    const int ways = 4 / size;
    UNROLLED (int k = 0; k < ways; k++) words[k] = vi_load(from[k] + i * size);
    UNROLLED (int round = 1; round < ways; round *= 2) {
        const vi in[4] = {words[0], words[1], words[2], words[3]};
        UNROLLED (int k = 0; k < ways; k++) words[k] = zip(in[k / 2], in[k / 2 + ways / 2], size, k % 2);
    }
}

/* The words of a strip of runs wait in the first-level cache, a piece of each at a time. */
enum { PIECE = 128, PITCH = PIECE + 4 * VL + LINE };

struct piece {
    int32_t (*words)[PITCH];
    int64_t first, width, top, length; /* its first run, and how many words; its first element, and how many */
};

INLINE void join_vector(struct conversion c, const struct narrow_rows *rows, const char *const *from, int64_t i,
                        int32_t *to) {
    vi v[4] = {0};
    if (c.zips) zip_words(size_of(c.to), from, i, v);
    else v[0] = load_words(c, rows, from, i);
    UNROLLED (int k = 0; k < vectors_of(c); k++) vi_store(to + k * VL, v[k]);
}

/* A few runs at a time, since many that lie a power of two apart would push each other out of the cache. */
INLINE void join_piece(struct conversion c, const struct narrow_rows *rows, const struct runs *runs, struct piece p,
                       int64_t ahead) {
    const int per_word = 4 / size_of(c.to), step = vectors_of(c) * VL, line = 64 / size_of(c.from);
    for (int64_t w = 0; w < p.width; w++) {
        const char *from[4];
        UNROLLED (int k = 0; k < per_word; k++)
            from[k] = element(runs->base, runs->offsets[p.first + w * per_word + k] + p.top, c.from);
        int64_t i = 0;
        for (; i + line <= p.length; i += line) {
            UNROLLED (int k = 0; k < per_word; k++) prefetch(element(from[k], i, c.from), ahead);
            UNROLLED (int at = 0; at < line; at += step) join_vector(c, rows, from, i + at, p.words[w] + i + at);
        }
        for (; i < p.length; i += step) join_vector(c, rows, from, min(i, p.length - step), p.words[w] + i);
    }
}

/* Likewise, the vectors of a line are stored together. Zipped words come four rows at a time from each 16 bytes. */
INLINE void write_words(struct conversion c, int groups, bool listed, bool stream, const struct narrow_rows *rows,
                        int64_t pitch, struct piece p) {
    const int vectors = vectors_of(c), step = vectors * VL;
    const char *const base = element(rows->base, p.first, c.to);
    for (int64_t done = 0; done < p.length; done += step)
        for (int k = 0; k < vectors; k++) {
            const int64_t i = p.top + min(done, p.length - step) + 4 * k;
            const char *words = opaque(*p.words + done + k * VL);
            vi v[LINE / VL][VL];
            UNROLLED (int g = 0; g < groups; g++) {
                const char *from[VL];
                UNROLLED (int r = 0; r < VL; r++) from[r] = words + 4 * PITCH * (g * VL + r);
                load_transposed(S32, VL, v[g], from, 0);
            }
            const char *to = element(base, i * pitch, c.to);
            UNROLLED (int r = 0; r < VL; r++) {
                if (listed) to = element(base, rows->offsets[i + r / 4 * 4 * vectors + r % 4], c.to);
                UNROLLED (int g = 0; g < groups; g++) put_lanes(element(to, g * VL, S32), v[g][r], false, stream);
                if (!listed) to = opaque(element(to, pitch * (r % 4 < 3 ? 1 : 4 * vectors - 3), c.to));
            }
        }
}

INLINE void write_piece_as(struct conversion c, const struct narrow_rows rows, int64_t pitch, struct piece p) {
#define WRITE(listed, stream) \
    (p.width == VL ? write_words(c, 1, listed, stream, &rows, pitch, p) \
                   : write_words(c, LINE / VL, listed, stream, &rows, pitch, p))
    if (rows.stream) rows.offsets ? WRITE(true, true) : WRITE(false, true);
    else rows.offsets ? WRITE(true, false) : WRITE(false, false);
}

static void write_piece(const struct narrow_rows *rows, bool zips, int64_t pitch, struct piece p) {
#define WRITE_AS(type, zips) write_piece_as((struct conversion){type, type, false, zips}, *rows, pitch, p)
    if (size_of(rows->type) == 1) zips ? WRITE_AS(U8, true) : WRITE_AS(U8, false);
    else zips ? WRITE_AS(S16, true) : WRITE_AS(S16, false);
}

/* In elements, from run `first` to run `next`, or past the last run to the next tile. */
INLINE int64_t to_next_strip(const struct runs *runs, int64_t first, int64_t next) {
    return (next < runs->count ? runs->offsets[next] : runs->offsets[0] + runs->ahead) - runs->offsets[first];
}

/* Edges overlap the block before them. */
INLINE void narrow_strips(struct conversion c, const struct narrow_rows rows, const struct runs runs) {
    const int per_word = 4 / size_of(c.to), step = vectors_of(c) * VL;
    _Alignas(64) int32_t words[LINE][PITCH];
    struct piece p = {.words = words};
    for (int64_t next = 0; next < runs.count;) {
        p.width = runs.count >= per_word * LINE && runs.count - next > per_word * VL ? LINE : VL;
        p.first = min(next, runs.count - per_word * p.width), next += per_word * p.width;
        const int64_t next_strip = to_next_strip(&runs, p.first, next);
        for (p.top = 0; p.top < runs.length; p.top += p.length) {
            const bool is_last = runs.length - p.top < PIECE + step;
            p.length = is_last ? runs.length - p.top : PIECE;
            join_piece(c, &rows, &runs, p, size_of(c.from) * (is_last ? next_strip - p.top : PIECE));
            write_piece(&rows, c.zips, runs.count, p);
        }
    }
}

/* Where a vector is a line, a block can go straight from its runs to its rows. That takes more shuffles, but they
 * overlap the wait for memory, which reading a piece and then writing it does not. */
INLINE void narrow_blocks(struct conversion c, const struct narrow_rows rows, const struct runs runs) {
    const int per_word = 4 / size_of(c.to), strip = per_word * VL;
    for (int64_t next = 0; next < runs.count; next += strip) {
        const int64_t first = min(next, runs.count - strip), ahead = to_next_strip(&runs, first, next + strip);
        const char *from[4 * VL];
        for (int r = 0; r < strip; r++) from[r] = element(runs.base, runs.offsets[first + r], c.from);
        for (int64_t done = 0; done < runs.length; done += VL) {
            const int64_t i = min(done, runs.length - VL);
            if (done * size_of(c.from) % 64 == 0)
                UNROLLED (int r = 0; r < strip; r++) prefetch(from[r], (ahead + done) * size_of(c.from));
            vi words[VL];
            UNROLLED (int w = 0; w < VL; w++)
                words[w] = load_words(c, &rows, (const char *const *)opaque(from + w * per_word), i);
            transpose(words);
            UNROLLED (int r = 0; r < VL; r++) {
                const int64_t row = rows.offsets ? rows.offsets[i + r] : (i + r) * runs.count;
                put_lanes(element(rows.base, row + first, c.to), words[r], false, rows.stream);
            }
        }
    }
}

/* Adjacent rows that are shorter than a vector, as blocks of channels are, need their words only interleaved. */
INLINE void narrow_short_rows(struct conversion c, int ways, const struct narrow_rows rows, const struct runs runs) {
    const int per_word = 4 / size_of(c.to);
    const bool are_brief = rows.stream && runs.length * size_of(c.from) <= 1024; /* for the processor to fetch ahead */
    const char *from[4 * 8];
    UNROLLED (int r = 0; r < ways * per_word; r++) from[r] = element(runs.base, runs.offsets[r], c.from);
    for (int64_t done = 0; done < runs.length; done += VL) {
        const int64_t i = min(done, runs.length - VL);
        if (are_brief && done * size_of(c.from) % 64 == 0)
            UNROLLED (int r = 0; r < ways * per_word; r++) prefetch(from[r], (runs.ahead + done) * size_of(c.from));
        vi words[8];
        UNROLLED (int w = 0; w < ways; w++) words[w] = load_words(c, &rows, from + w * per_word, i);
        shuffle_ways(words, ways, true);
        UNROLLED (int w = 0; w < ways; w++)
            put_lanes(element(rows.base, i * ways + w * VL, S32), words[w], false, rows.stream);
    }
}

INLINE void narrow(struct conversion c, const struct narrow_rows *rows, const struct runs *runs) {
    const int64_t words = runs->count * size_of(c.to) / 4;
    if (words < VL && !c.zips) {
        if (VL > 8 && words == 8) narrow_short_rows(c, 8, *rows, *runs);
        else if (VL > 4 && words == 4) narrow_short_rows(c, 4, *rows, *runs);
        else narrow_short_rows(c, 2, *rows, *runs);
        return;
    }
    const bool share_sets = (runs->offsets[1] - runs->offsets[0]) * size_of(c.from) % 2048 == 0;
    if (VL == LINE && size_of(c.from) > 1 && !rows->is_cached && !share_sets) narrow_blocks(c, *rows, *runs);
    else narrow_strips(c, *rows, *runs);
}

bool transpose_narrowing(const struct narrow_rows *rows, const struct runs *runs) {
    const int from = runs->type, to = rows->type;
    const int64_t bytes = runs->count * size_of(to);
    const bool is_short = bytes < 4 * VL;
    if (runs->length < VL || (is_short && (rows->offsets || !is_short_row(bytes)))) return false;
#define NARROW(from, to, scales) narrow((struct conversion){from, to, scales, false}, rows, runs)
#define KEEP(type) \
    (is_short || runs->length * size_of(type) < 4 * VL \
         ? NARROW(type, type, false) \
         : narrow((struct conversion){type, type, false, true}, rows, runs))
    if (from == F32 && to == S8) rows->scales ? NARROW(F32, S8, true) : NARROW(F32, S8, false);
    else if (from == F32 && to == U8) rows->scales ? NARROW(F32, U8, true) : NARROW(F32, U8, false);
    else if (rows->scales) return false;
    else if (from == F32 && to == BF16) NARROW(F32, BF16, false);
    else if (from == F32 && to == F16) NARROW(F32, F16, false);
    else if (from == to && to == S16) KEEP(S16);
    else if (from == to && size_of(to) == 1) KEEP(U8);
    else return false;
    return true;
}

INLINE void interleave_rows(struct conversion c, const struct word_rows rows, const struct runs runs) {
    const char *from[4];
    UNROLLED (int k = 0; k < 4 / size_of(c.to); k++) from[k] = element(runs.base, runs.offsets[k], c.from);
    for (int64_t row = 0; row < rows.count; row++) {
        const char *to = element(rows.base, rows.offsets[row], c.to);
        const int64_t first = rows.run_offsets[row];
        for (int64_t i = 0; i < runs.length; i += VL)
            vi_store(element(to, i, S32), load_words(c, NULL, from, first + i));
    }
}

INLINE void interleave_wide_rows(int ways, const struct word_rows rows, const struct runs runs) {
    const int32_t *from[4];
    UNROLLED (int k = 0; k < ways; k++) from[k] = element(runs.base, runs.offsets[k], S32);
    for (int64_t row = 0; row < rows.count; row++) {
        int32_t *to = element(rows.base, rows.offsets[row], S32);
        const int64_t first = rows.run_offsets[row];
        for (int64_t i = 0; i < runs.length; i += VL) {
            vi v[4];
            UNROLLED (int k = 0; k < ways; k++) v[k] = vi_load(from[k] + first + i);
            shuffle_ways(v, ways, true);
            UNROLLED (int k = 0; k < ways; k++) vi_store(to + i * ways + k * VL, v[k]);
        }
    }
}

void interleave_words(const struct word_rows *rows, const struct runs *runs) {
#define INTERLEAVE_AS(from, to) interleave_rows((struct conversion){from, to, false, false}, *rows, *runs)
    if (rows->type == S32)
        runs->count == 2 ? interleave_wide_rows(2, *rows, *runs) : interleave_wide_rows(4, *rows, *runs);
    else if (runs->type != F32) size_of(rows->type) == 1 ? INTERLEAVE_AS(U8, U8) : INTERLEAVE_AS(S16, S16);
    else if (size_of(rows->type) == 1) rows->type == S8 ? INTERLEAVE_AS(F32, S8) : INTERLEAVE_AS(F32, U8);
    else rows->type == BF16 ? INTERLEAVE_AS(F32, BF16) : INTERLEAVE_AS(F32, F16);
}
