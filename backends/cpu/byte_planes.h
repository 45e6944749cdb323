/* The source of one tile of depthwise_words.c: a plane of u8 for each vector of channels, with its padding. */
#pragma once
#include "convolution.h"

enum { LONGEST = 8 };      /* run of outputs */
enum { BUNDLE = 64 / VL }; /* vectors of channels-last data that are copied together: a cache line */

/* A tile's planes, in bytes. Its runs may read past the ends of rows. */
struct planes {
    int64_t line, size;
};

INLINE struct planes planes_of(const struct patch *patch, int64_t rows, int64_t columns) {
    const int64_t side = patch->axes[W].kernel, stride = patch->axes[W].stride;
    const int64_t line = VL * ((columns - 1) * stride + side);
    return (struct planes){line, round_up(((rows - 1) * stride + side) * line + 2 * LONGEST * VL, 128) + 64};
}

/* The part of a tile's planes that is not padding. */
struct inside {
    int64_t rows, columns, pixel, place; /* where it starts in the source, and in a plane */
};

INLINE struct inside find_inside(const struct task *task, struct planes planes) {
    int64_t origin[AXES], first[AXES], count[AXES];
    UNROLLED (int axis = H; axis < AXES; axis++) {
        const struct patch_axis *a = &task->plan->patch.axes[axis];
        origin[axis] = task->tile.first[axis] * a->stride + a->starts[0], first[axis] = max(origin[axis], 0);
        count[axis] = min(origin[axis] + (task->tile.count[axis] - 1) * a->stride + a->kernel, a->source) - first[axis];
    }
    return (struct inside){count[W] > 0 ? count[H] : 0, count[W],
                           first[H] * task->plan->patch.axes[W].source + first[W],
                           (first[H] - origin[H]) * planes.line + (first[W] - origin[W]) * VL};
}

INLINE void copy_pixel(int type, char *to, const char *from) {
    if (type == S8) store_bytes(to, load_bytes(from, VL) ^ (int32_t)0x80808080, VL);
    else memcpy(to, from, VL);
}

/* As u8. The last vector of a row overlaps the one before it. */
INLINE void copy_planes(int type, const struct patch *patch, struct planes planes, struct inside inside, int vectors,
                        char *to, const char *from) {
    const int32_t sign = type == S8 ? (int32_t)0x80808080 : 0;
    const int64_t step = patch->image.block, line = patch->axes[W].source * step, last = (inside.columns - 4) * VL;
    for (int64_t y = 0; y < inside.rows; y++, to += planes.line, from += line) {
        if (step == VL && last >= 0) {
            for (int64_t i = 0; i < last; i += 4 * VL) vi_store(to + i, vi_load(from + i) ^ sign);
            vi_store(to + last, vi_load(from + last) ^ sign);
        } else if (vectors == BUNDLE) {
            for (int64_t x = 0; x < inside.columns; x++)
                UNROLLED (int v = 0; v < BUNDLE; v++)
                    copy_pixel(type, to + v * planes.size + x * VL, from + x * step + v * VL);
        } else {
            for (int v = 0; v < vectors; v++)
                _Pragma("GCC unroll 4") for (int64_t x = 0; x < inside.columns; x++)
                    copy_pixel(type, to + v * planes.size + x * VL, from + x * step + v * VL);
        }
    }
}
