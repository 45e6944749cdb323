/* What weight_gradient.c asks of Winograd's algorithm, for each box of the target's gradient. */
#pragma once
#include "patch.h"
#include "product.h"

#define carve_points PER_ISA(carve_points)
#define source_to_points PER_ISA(source_to_points)
#define add_at_points PER_ISA(add_at_points)
#define points_to_taps PER_ISA(points_to_taps)

/* They are (points, tiles, inputs), (points, tiles, width) and (panels, points, inputs, width). */
struct points {
    int32_t *sources, *gradients, *sums;
    int64_t source_point, gradient_point, sum_point;
    struct row_place *rows;
};

/* Those of one of a task's panels. */
struct point_sums {
    int64_t panel, inputs, lanes;
};

struct points carve_points(const struct weight_gradient_plan *plan, struct arena *arena);
void source_to_points(const struct weight_gradient_plan *plan, const struct points *points, const struct box *box,
                      const int32_t *patch, int64_t inputs);
/* `gradient` is a panel with the box's positions for its words. */
void add_at_points(const struct weight_gradient_plan *plan, const struct points *points, const struct box *box,
                   const int32_t *gradient, struct point_sums sums, bool continues);
void points_to_taps(const struct weight_gradient_plan *plan, const struct points *points, struct point_sums sums,
                    int32_t *panel);
