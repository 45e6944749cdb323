/* Transposes between two to four planes and their interleaved pixels, which are too narrow for square blocks. */
#pragma once
#include "rows.h"

#define shuffle_channels PER_ISA(shuffle_channels)

/* Where integers become floats: (x - zero_point) * scale, for each row of a split, or for all of a join. */
struct channel_scales {
    float scale[4];
    int32_t zero_point[4];
};

/* As transpose_runs, if there are at least VL pixels. To `interleave`, the rows must be adjacent. */
void shuffle_channels(bool interleave, const struct rows *rows, const struct runs *runs,
                      const struct channel_scales *scales);
