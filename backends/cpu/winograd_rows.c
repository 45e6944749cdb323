/* Winograd's products on f32 weights that the task transforms itself, for one row of points and some words at a time.
 * Those stay in the second-level cache, where all of them would take longer to write than a few tasks take to use. */
#include "winograd.h"

enum { ROW_WORDS = 64 };

INLINE int64_t point_words(const struct convolution_plan *plan) {
    return ROW_WORDS * plan->tile_panels * plan->width + LINE;
}

size_t rows_of_weights_bytes(const struct convolution_plan *plan) {
    return 4 * plan->winograd->side * point_words(plan);
}

/* `count` elements of each of a piece's taps. One that is absent or has no part in this row is read from the middle. */
INLINE void transform_row(int side, const struct winograd_weights_plan *plan, const struct window_piece *piece, int y,
                          const float *from, int64_t count, float *to, int64_t point) {
    const float *taps[3][3];
    float matrix[6][3], factors[3][3];
    memcpy(matrix, plan->matrix, sizeof matrix);
    UNROLLED (int i = 0; i < 3; i++)
        UNROLLED (int x = 0; x < 3; x++) {
            factors[i][x] = piece->taps[i][x] < 0 ? 0 : plan->rows == 1 ? 1 : plan->matrix[y][i];
            taps[i][x] = from + (factors[i][x] ? piece->taps[i][x] : piece->taps[1][1]) * plan->run;
        }
    for (int64_t at = 0; at < count; at += VL) {
        vf row[3], out[6];
        UNROLLED (int x = 0; x < 3; x++)
            row[x] = factors[0][x] * vf_load(taps[0][x] + at) + factors[1][x] * vf_load(taps[1][x] + at) +
                     factors[2][x] * vf_load(taps[2][x] + at);
        transform_taps(side, matrix, row, out);
        UNROLLED (int x = 0; x < side; x++) vf_store(to + x * point + at, out[x]);
    }
}

/* Words `start` to `end` of all the pieces, as (points, panels, ROW_WORDS, width). */
static void transform_words(const struct task *task, float *to, int y, int64_t start, int64_t end) {
    const struct winograd_weights_plan *plan = task->plan->winograd;
    const int64_t words = task->plan->patch.words, width = task->plan->width, point = point_words(task->plan);
    for (int64_t panel = task->panel; panel < task->panel + task->panels; panel++, to += ROW_WORDS * width)
        for (int64_t number = start / words; number * words < end; number++) {
            const struct window_piece *piece = plan->pieces + number;
            if (y < piece->first[0] || y >= piece->end[0]) continue;
            const int64_t first = max(start, number * words), count = (min(end, (number + 1) * words) - first) * width;
            const float *from =
                element(task->weights, panel * plan->taps * plan->run + (first - number * words) * width, F32);
            if (plan->side == 4) transform_row(4, plan, piece, y, from, count, to + (first - start) * width, point);
            else transform_row(6, plan, piece, y, from, count, to + (first - start) * width, point);
        }
}

void multiply_by_rows(const struct task *task, const struct transformed *t, int64_t tiles) {
    const struct convolution_plan *plan = task->plan;
    const struct winograd_weights_plan *winograd = plan->winograd;
    const int64_t words = plan->patch.words, all = winograd->piece_count * words, per_group = panels_per_group(plan);
    const int64_t chunk = ceil_div(all, ceil_div(all, ROW_WORDS));
    struct segment segment;
    struct product p = product_of_tiles(task, t, tiles, &segment);
    for (int64_t start = 0; start < all; start += chunk)
        for (int y = 0, i = 0; y < winograd->rows; y++) {
            const int64_t end = min(start + chunk, all);
            transform_words(task, (float *)t->weights, y, start, end);
            for (int x = 0; x < winograd->side; x++, i++) {
                const int64_t low = winograd->points[i].first * words, high = winograd->points[i].end * words;
                const int64_t first = max(start, low);
                segment = (struct segment){first, 0, min(end, high) - first};
                if (segment.length <= 0 && (start || high))
                    continue; /* a point with no pieces has zeros written once */
                p.a = t->sources + i * t->source_point, p.partial = t->products + i * t->product_point;
                p.b = t->weights + x * point_words(plan) + (first - start) * plan->width, p.continues = first > low;
                for (int64_t panel = 0, within = task->panel % per_group; panel < task->panels; panel++) {
                    const int64_t channels = min(PANEL, plan->outputs - within * PANEL);
                    p.lanes = (int)round_up(channels, VL);
                    multiply(&p);
                    p.partial += channels, p.b += ROW_WORDS * plan->width;
                    if (++within == per_group) within = 0, p.a += all;
                }
            }
        }
}
