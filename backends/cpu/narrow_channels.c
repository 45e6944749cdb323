#include "narrow_channels.h"

#include "simd/interleave.h"

/* Bytes are shuffled within each part of a vector, so each part takes its own pixels. */
enum { PART = 16, NOTHING = 0x80 };

#if defined(ISA_avx512)
#define PICK(v, index) _mm512_shuffle_epi8(M(v), M(index))

INLINE vi load_parts(const char *from, int step) {
    const __m512i low = M(load_two(from, from + step, PART));
    return (vi)_mm512_inserti64x4(low, _mm256_loadu2_m128i((void *)(from + 3 * step), (void *)(from + 2 * step)), 1);
}
#elif defined(ISA_avx2)
#define PICK(v, index) _mm256_shuffle_epi8(M(v), M(index))

INLINE vi load_parts(const char *from, int step) { return load_two(from, from + step, PART); }
#else
#ifdef __aarch64__
#define PICK(v, index) vqtbl1q_u8((uint8x16_t)(v), (uint8x16_t)(index))
#endif

INLINE vi load_parts(const char *from, int step) { return (void)step, vi_load(from); }
#endif

INLINE void split_blocks_of(int ways, int size, const struct narrow_blocks b) {
    const int64_t bytes = b.count * size;
    for (int64_t next = 0; next < bytes; next += 4 * VL) {
        const int64_t i = min(next, bytes - 4 * VL);
        vi v[LINE];
        UNROLLED (int k = 0; k < ways; k++) v[k] = load_parts(b.pixels + i * ways + k * PART, ways * PART);
        zip_to_planes(v, ways, size);
        const char *to = b.planes + i;
        UNROLLED (int k = 0; k < ways; k++, to = opaque(to + b.plane)) vi_store((void *)to, v[k]);
    }
}

void split_narrow_blocks(const struct narrow_blocks *b) {
    if (b->size == 1) b->ways == 8 ? split_blocks_of(8, 1, *b) : split_blocks_of(16, 1, *b);
    else b->ways == 8 ? split_blocks_of(8, 2, *b) : split_blocks_of(16, 2, *b);
}

#ifdef PICK
INLINE void store_parts(char *to, int step, vi v) {
#if defined(ISA_avx512)
#define STORE_PART(i) _mm_storeu_si128((void *)(to + i * step), _mm512_extracti32x4_epi32(M(v), i))
    STORE_PART(0), STORE_PART(1), STORE_PART(2), STORE_PART(3);
#elif defined(ISA_avx2)
    _mm256_storeu2_m128i((void *)(to + step), (void *)to, M(v));
#else
    (void)step, vi_store(to, v);
#endif
}

/* Which byte of this `input` each byte of this `output` is. */
INLINE vi find_picks(bool interleave, int ways, int size, int output, int input) {
    vu picks = {0};
    UNROLLED (int b = 0; b < 4; b++) {
        const vi byte = (4 * lane_numbers() + b) % PART, place = (output * PART + byte) / size;
        const vi source =
            (interleave ? place % ways * (PART / size) + place / ways : byte / size * ways + output) * size +
            byte % size;
        const vi is_here = source / PART == input;
        picks |= (vu)((source % PART & is_here) | (NOTHING & ~is_here)) << 8 * b;
    }
    return (vi)picks;
}

/* The last vector overlaps the one before. */
INLINE void shuffle_bytes(bool interleave, int ways, int size, const struct narrow_channels c) {
    const int64_t bytes = c.count * size;
    for (int64_t next = 0; next < bytes; next += 4 * VL) {
        const int64_t i = min(next, bytes - 4 * VL);
        char *const pixels = c.pixels + i * ways;
        vi in[4];
        UNROLLED (int k = 0; k < ways; k++)
            in[k] = interleave ? vi_load(c.planes[k] + i) : load_parts(pixels + k * PART, ways * PART);
        UNROLLED (int k = 0; k < ways; k++) {
            vi out = {0};
            UNROLLED (int from = 0; from < ways; from++)
                out |= (vi)PICK(in[from], find_picks(interleave, ways, size, k, from));
            interleave ? store_parts(pixels + k * PART, ways * PART, out) : vi_store(c.planes[k] + i, out);
        }
    }
}

bool shuffle_narrow_channels(bool interleave, const struct narrow_channels *c) {
    if (c->count * c->size < 4 * VL) return false;
#define WITH_WAYS(interleave, size) \
    (c->ways == 2   ? shuffle_bytes(interleave, 2, size, *c) \
     : c->ways == 3 ? shuffle_bytes(interleave, 3, size, *c) \
                    : shuffle_bytes(interleave, 4, size, *c))
    if (c->size == 1) interleave ? WITH_WAYS(true, 1) : WITH_WAYS(false, 1);
    else interleave ? WITH_WAYS(true, 2) : WITH_WAYS(false, 2);
    return true;
}
#else
bool shuffle_narrow_channels(bool interleave, const struct narrow_channels *c) {
    return (void)interleave, (void)c, false;
}
#endif
