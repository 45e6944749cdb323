/* Winograd's products: a matrix product for each point, on weights that are transformed already, or that the task
 * transforms as it goes. Those stay in the second-level cache, one row of points and ROW_WORDS inputs at a time. */
#include "winograd.h"

enum { ROW_WORDS = 64 };

INLINE struct product product_of_tiles(const struct task *task, const struct transformed *t, int64_t tiles,
                                       const struct segment *segment) {
    return (struct product){.dot = task->plan->patch.dot,
                            .rows = t->rows,
                            .row_count = tiles,
                            .segments = segment,
                            .segment_count = 1,
                            .step = 1,
                            .width = task->plan->width,
                            .dense = true,
                            .is_uncut = is_uncut(task, tiles),
                            .next_bytes = 4};
}

void multiply_points(const struct task *task, const struct transformed *t, int64_t tiles, int64_t start, int64_t end) {
    const struct convolution_plan *plan = task->plan;
    const struct winograd_weights_plan *winograd = plan->winograd;
    const int64_t words = plan->patch.words, width = plan->width, panel_size = winograd->slots * words * width;
    const int64_t per_group = panels_per_group(plan);
    struct segment segment;
    struct product p = product_of_tiles(task, t, tiles, &segment);
    for (int64_t i = 0; i < winograd->rows * winograd->side; i++) {
        const struct winograd_point point = winograd->points[i];
        const int64_t low = max(start, point.first * words), high = max(low, min(end, point.end * words));
        const int64_t chunk =
            high - low > CHUNK_WORDS ? ceil_div(high - low, ceil_div(high - low, CHUNK_WORDS)) : high - low;
        const int64_t origin = task->panel * panel_size + ((point.slot - point.first) * words + low) * width;
        p.a = t->sources + i * t->source_point, p.partial = t->products + i * t->product_point;
        for (int64_t panel = 0, within = task->panel % per_group; panel < task->panels; panel++) {
            const int64_t channels = min(PANEL, plan->outputs - within * PANEL);
            const int64_t next =
                panel + 1 < task->panels ? (panel + 1) * panel_size : (point.end - point.first) * words * width;
            int64_t first = low;
            do { /* with no words, it writes zeros */
                segment = (struct segment){first, 0, min(chunk, high - first)};
                p.lanes = (int)round_up(channels, VL), p.continues = first > low;
                p.b = element(task->weights, origin + panel * panel_size + (first - low) * width, S32);
                p.next = first + chunk < high ? p.b + chunk * width : element(task->weights, origin + next, S32);
                multiply(&p);
            } while ((first += chunk) < high);
            p.partial += channels;
            if (++within == per_group) within = 0, p.a += winograd->piece_count * words;
        }
    }
}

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
                if (segment.length <= 0 && (start || high)) continue; /* with no pieces, it writes zeros once */
                p.a = t->sources + i * t->source_point, p.partial = t->products + i * t->product_point;
                p.b = t->weights + x * point_words(plan) + (first - start) * plan->width, p.continues = first > low;
                for (int64_t panel = 0, within = task->panel % per_group; panel < task->panels; panel++) {
                    const int64_t channels = min(PANEL, plan->outputs - within * PANEL);
                    /* Spare lanes would be added to the next group's sums. */
                    p.lanes = (int)(panel + 1 < task->panels ? channels : round_up(channels, VL));
                    multiply(&p);
                    p.partial += channels, p.b += ROW_WORDS * plan->width;
                    if (++within == per_group) within = 0, p.a += all;
                }
            }
        }
}
