#pragma once
#include "patch.h"

#define sum_depthwise PER_ISA(sum_depthwise)

/* Some channels of one tile, channels last in whole vectors: staged as f32, or the tensors themselves. */
struct lanewise {
    const void *source, *gradient; /* at the tile's first tap, and its first target */
    int64_t pitch, channels;       /* between the gradient's pixels; of the source */
    float *sums;                   /* their panels */
    int type;
};

/* `rows` has room for each of the tile's. */
void sum_depthwise(const struct weight_gradient_plan *plan, const struct box *tile, const struct lanewise *part,
                   struct segment *rows);
