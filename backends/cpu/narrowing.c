/* A transpose into a type of 8 or 16 bits. Adjacent runs are narrowed into one vector of words first, so that there
 * are a half or a quarter as many vectors to transpose, and the rows need no second pass. */
#include "narrowing.h"

/* What to do with the source's lanes, as constants. */
struct conversion {
    int from, to;
    bool scales;
};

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

/* Edges overlap the block before them. */
INLINE void narrow_strips(struct conversion c, const struct narrow_rows rows, const struct runs runs) {
    const int per_word = 4 / size_of(c.to), strip = per_word * VL, size = size_of(c.from);
    for (int64_t next = 0; next < runs.count; next += strip) {
        const int64_t first = min(next, runs.count - strip);
        const char *from[4 * VL];
        for (int r = 0; r < strip; r++) from[r] = element(runs.base, runs.offsets[first + r], c.from);
        const int64_t ahead =
            size * ((next + strip < runs.count ? runs.offsets[next + strip] : runs.offsets[0] + runs.ahead) -
                    runs.offsets[first]);
        for (int64_t done = 0; done < runs.length; done += VL) {
            const int64_t i = min(done, runs.length - VL);
            if (done * size % 64 == 0)
                UNROLLED (int r = 0; r < strip; r++) prefetch(from[r], ahead + done * size);
            vi words[VL];
            UNROLLED (int w = 0; w < VL; w++)
                words[w] = load_words(c, &rows, (const char *const *)opaque(from + w * per_word), i);
            transpose(words);
            UNROLLED (int r = 0; r < VL; r++)
                vi_store(element(rows.base, first + (rows.offsets ? rows.offsets[i + r] : (i + r) * runs.count), c.to),
                         words[r]);
        }
    }
}

bool transpose_narrowing(const struct narrow_rows *rows, const struct runs *runs) {
    const int from = runs->type, to = rows->type;
    if (runs->length < VL || runs->count * size_of(to) < 4 * VL) return false;
#define NARROW(from, to, scales) narrow_strips((struct conversion){from, to, scales}, *rows, *runs)
    if (from == F32 && to == S8) rows->scales ? NARROW(F32, S8, true) : NARROW(F32, S8, false);
    else if (from == F32 && to == U8) rows->scales ? NARROW(F32, U8, true) : NARROW(F32, U8, false);
    else if (rows->scales) return false;
    else if (from == F32 && to == BF16) NARROW(F32, BF16, false);
    else if (from == F32 && to == F16) NARROW(F32, F16, false);
    else if (from == to && to == S16) NARROW(S16, S16, false);
    else if (from == to && size_of(to) == 1) NARROW(U8, U8, false);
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

void interleave_words(const struct word_rows *rows, const struct runs *runs) {
#define INTERLEAVE_AS(from, to) interleave_rows((struct conversion){from, to, false}, *rows, *runs)
    if (runs->type != F32) size_of(rows->type) == 1 ? INTERLEAVE_AS(U8, U8) : INTERLEAVE_AS(S16, S16);
    else if (size_of(rows->type) == 1) rows->type == S8 ? INTERLEAVE_AS(F32, S8) : INTERLEAVE_AS(F32, U8);
    else rows->type == BF16 ? INTERLEAVE_AS(F32, BF16) : INTERLEAVE_AS(F32, F16);
}
