#include "few_channels.h"

#include "simd/interleave.h"

/* The last vector overlaps the one before. */
INLINE void shuffle_pixels(int type, int ways, bool interleave, bool stream, const struct rows rows,
                           const struct runs runs, const struct channel_scales scales) {
    const int64_t pixels = interleave ? runs.length : runs.count;
    const void *from[4];
    int32_t *to[4];
    UNROLLED (int k = 0; k < ways; k++) {
        from[k] = element(runs.base, interleave ? runs.offsets[k] : k * VL, type);
        to[k] = interleave ? rows.base + k * VL : row_start(&rows, k);
    }
    const int groups = !interleave && stream ? LINE / VL : 1; /* a streamed line's parts must go out together */
    const vmask converts = vi_less((vi){0}, vi_splat(rows.to_float));
    for (int64_t next = 0; next < pixels; next += groups * VL) {
        const int64_t i = min(next, pixels - VL), read = interleave ? i : i * ways, written = interleave ? i * ways : i;
        vi v[LINE / VL][4] = {0};
        UNROLLED (int g = 0; g < groups; g++) {
            if (!interleave && type == U8 && ways > 2) {
                split_bytes(v[g], ways, element(from[0], read + g * VL * ways, type));
                continue;
            }
            UNROLLED (int k = 0; k < ways; k++)
                v[g][k] = load_lanes(element(from[k], read + g * VL * ways, type), type, VL);
            shuffle_ways(v[g], ways, interleave);
        }
        UNROLLED (int k = 0; k < ways; k++) {
            if (!stream) prefetch(to[k] + written, 512);
            UNROLLED (int g = 0; g < groups; g++) {
                const int row = interleave ? 0 : k;
                const vf real = to_float(v[g][k] - scales.zero_point[row]) * scales.scale[row];
                const vi lanes = is_float(type) ? v[g][k] : vi_select(converts, (vi)real, v[g][k]);
                put_lanes(to[k] + written + g * VL, lanes, false, stream);
            }
        }
    }
}

INLINE void shuffle_tile(int type, bool interleave, const struct rows *rows, const struct runs *runs,
                         const struct channel_scales *scales) {
    const int64_t ways = interleave ? runs->count : runs->length;
    const bool stream = rows->stream && (interleave ? runs->length % VL : runs->count % LINE) == 0;
#define WITH_WAYS(ways) \
    (stream ? shuffle_pixels(type, ways, interleave, true, *rows, *runs, *scales) \
            : shuffle_pixels(type, ways, interleave, false, *rows, *runs, *scales))
    ways == 2 ? WITH_WAYS(2) : ways == 3 ? WITH_WAYS(3) : WITH_WAYS(4);
}

void shuffle_channels(bool interleave, const struct rows *rows, const struct runs *runs,
                      const struct channel_scales *scales) {
    const int type = runs->type == S32 && !rows->to_float ? F32 : runs->type; /* whose loop only moves the bits */
    if (interleave) FOR_TYPE(type, NUMBER_CASES, shuffle_tile, true, rows, runs, scales)
    else FOR_TYPE(type, NUMBER_CASES, shuffle_tile, false, rows, runs, scales)
}
