/* The weight gradient by the transpose of F(4,3): at each of 36 points, the transformed source times the transformed
 * gradient, summed over the tiles. Only those sums are transformed back. */
#include "winograd_gradient.h"

#include "winograd.h"

enum { TARGETS = 4, SIDE = 6, POINTS = SIDE * SIDE };

INLINE void count_tiles(const int64_t box[AXES], int64_t tiles[AXES]) {
    for (int axis = N; axis < AXES; axis++) tiles[axis] = axis < H ? box[axis] : ceil_div(box[axis], TARGETS);
}

/* The odd line keeps the points in different cache sets. */
INLINE int64_t point_size(int64_t words) { return round_up(words, 2 * LINE) + LINE; }

struct points carve_points(const struct weight_gradient_plan *plan, struct arena *arena) {
    const struct patch_axis *axes = plan->patch.axes;
    const int64_t tiles = axes[N].tile * ceil_div(axes[H].tile, TARGETS) * ceil_div(axes[W].tile, TARGETS);
    struct points points = {.source_point = point_size(tiles * axes[W].pitch),
                            .gradient_point = point_size(tiles * plan->width),
                            .sum_point = point_size(plan->tile_inputs * plan->width)};
    points.sources = take(arena, 4 * POINTS * points.source_point);
    points.gradients = take(arena, 4 * POINTS * points.gradient_point);
    points.sums = take(arena, 4 * POINTS * points.sum_point * plan->tile_panels);
    points.rows = take(arena, plan->tile_inputs * sizeof *points.rows);
    return points;
}

void source_to_points(const struct weight_gradient_plan *plan, const struct points *points, const struct box *box,
                      const int32_t *patch, int64_t inputs) {
    const struct patch_axis *axes = plan->patch.axes;
    const int64_t down = axes[H].pitch, across = axes[W].pitch, point = points->source_point;
    _Alignas(64) int32_t half[POINTS * VL];
    int64_t at[AXES] = {0}, tiles[AXES];
    int32_t *to = points->sources;
    count_tiles(box->count, tiles);
    do {
        const int32_t *from = patch + at[N] * axes[N].pitch + TARGETS * (at[H] * down + at[W] * across);
        for (int64_t i = 0; i < inputs; i += VL)
            transform_square(TARGETS, F32, from + i, down, across, (struct window_piece){.end = {SIDE, SIDE}}, half,
                             to + i, point);
    } while (to += across, next_position(at, tiles, AXES));
    for (int64_t i = 0; i < inputs; i++) points->rows[i] = (struct row_place){i, i * plan->width, 0};
}

/* The values of a polynomial with these coefficients. */
INLINE void evaluate(const vf y[TARGETS], vf out[SIDE]) {
    const vf p_even = y[0] + P * P * y[2], p_odd = y[1] + P * P * y[3];
    const vf q_even = y[0] + Q * Q * y[2], q_odd = y[1] + Q * Q * y[3];
    out[0] = y[0], out[1] = p_even + P * p_odd, out[2] = p_even - P * p_odd;
    out[3] = q_even + Q * q_odd, out[4] = q_even - Q * q_odd, out[5] = y[3];
}

/* Past its `rows` and `columns`, a tile is zero. */
INLINE void gradient_to_points(const int32_t *from, int64_t down, int64_t across, int64_t rows, int64_t columns,
                               int32_t *to, int64_t point) {
    vf half[SIDE][TARGETS], in[TARGETS], out[SIDE];
    UNROLLED (int x = 0; x < TARGETS; x++) {
        UNROLLED (int y = 0; y < TARGETS; y++)
            in[y] = y < rows && x < columns ? vf_load(from + y * down + x * across) : (vf){0};
        evaluate(in, out);
        UNROLLED (int y = 0; y < SIDE; y++) half[y][x] = out[y];
    }
    UNROLLED (int y = 0; y < SIDE; y++) {
        evaluate(half[y], out);
        UNROLLED (int x = 0; x < SIDE; x++, to = (int32_t *)opaque(element(to, point, F32))) vf_store(to, out[x]);
    }
}

void add_at_points(const struct weight_gradient_plan *plan, const struct points *points, const struct box *box,
                   const int32_t *gradient, struct point_sums sums, bool continues) {
    const int64_t width = plan->width, down = box->count[W] * width, point = points->gradient_point;
    int64_t at[AXES] = {0}, tiles[AXES];
    struct segment segment = {0};
    count_tiles(box->count, tiles);
    do {
        const int64_t top = TARGETS * at[H], left = TARGETS * at[W], rows = box->count[H] - top,
                      columns = box->count[W] - left;
        const int32_t *from = gradient + (at[N] * box->count[H] + top) * down + left * width;
        int32_t *to = points->gradients + segment.length++ * width;
        for (int64_t i = 0; i < sums.lanes; i += VL)
            if (rows >= TARGETS && columns >= TARGETS)
                gradient_to_points(from + i, down, width, TARGETS, TARGETS, to + i, point);
            else gradient_to_points(from + i, down, width, rows, columns, to + i, point);
    } while (next_position(at, tiles, AXES));
    struct product p = {.dot = FLOATS,
                        .lanes = (int)round_up(sums.lanes, VL),
                        .rows = points->rows,
                        .row_count = sums.inputs,
                        .segments = &segment,
                        .segment_count = 1,
                        .step = plan->patch.axes[W].pitch,
                        .width = width,
                        .continues = continues,
                        .is_uncut = true,
                        .next_bytes = 4};
    for (int i = 0; i < POINTS; i++) {
        p.a = points->sources + i * points->source_point, p.b = points->gradients + i * point, p.next = p.b + point;
        p.partial = points->sums + (sums.panel * POINTS + i) * points->sum_point;
        multiply(&p);
    }
}

/* The transpose of transform_taps. */
INLINE void to_taps(const float matrix[SIDE][3], const vf in[SIDE], vf taps[3]) {
    const vf p_sum = in[1] + in[2], q_sum = in[3] + in[4];
    taps[0] = matrix[0][0] * in[0] + matrix[1][0] * p_sum + matrix[3][0] * q_sum;
    taps[1] = matrix[1][1] * (in[1] - in[2]) + matrix[3][1] * (in[3] - in[4]);
    taps[2] = matrix[5][2] * in[5] + matrix[1][2] * p_sum + matrix[3][2] * q_sum;
}

void points_to_taps(const struct weight_gradient_plan *plan, const struct points *points, struct point_sums sums,
                    int32_t *panel) {
    const int64_t width = plan->width, point = points->sum_point, tap = plan->patch.inputs * width;
    const int32_t *all = points->sums + sums.panel * POINTS * point;
    float matrix[SIDE][3];
    memcpy(matrix, plan->winograd->matrix, sizeof matrix);
    for (int64_t input = 0; input < sums.inputs; input++)
        for (int64_t lane = 0; lane < sums.lanes; lane += VL) {
            const int32_t *from = all + input * width + lane;
            vf half[3][SIDE], in[SIDE], taps[3];
            UNROLLED (int y = 0; y < SIDE; y++) {
                UNROLLED (int x = 0; x < SIDE; x++, from = (const int32_t *)opaque(element(from, point, F32)))
                    in[x] = vf_load(from);
                to_taps(matrix, in, taps);
                UNROLLED (int x = 0; x < 3; x++) half[x][y] = taps[x];
            }
            UNROLLED (int x = 0; x < 3; x++) {
                to_taps(matrix, half[x], taps);
                UNROLLED (int y = 0; y < 3; y++)
                    store_bytes(panel + (3 * y + x) * tap + input * width + lane, (vi)taps[y],
                                4 * (int)min(VL, sums.lanes - lane));
            }
        }
}
