#pragma once
#include "patch.h"

#define sum_depthwise PER_ISA(sum_depthwise)

/* Add one tile's products to all the panels of `sums`. Both tensors are channels-last f32, in whole vectors. */
void sum_depthwise(const struct weight_gradient_plan *plan, const struct box *tile, const float *source,
                   const float *gradient, float *sums);
