/* Winograd's transform of the weights, a piece of their window at a time. */
#include "winograd.h"

enum { TOGETHER = 4, TASK_ELEMENTS = 2048 }; /* vectors that each slot gets at a time, and a task's part of a run */

struct job {
    const struct winograd_weights_plan *plan;
    const void *from;
    void *to;
    int64_t first; /* panel */
};

INLINE void transform_piece(int type, int side, const struct job *job, int64_t panel, int64_t number, int64_t start) {
    const struct winograd_weights_plan *plan = job->plan;
    const struct window_piece piece = plan->pieces[number];
    const int result = is_float(type) ? F32 : S16;
    const int64_t run = plan->run, end = min(start + TASK_ELEMENTS, run);
    const void *from = element(job->from, (job->first + panel) * plan->taps * run, type);
    void *to = element(job->to, panel * plan->slots * run, result);
    float matrix[6][3]; /* a copy that the stores cannot change */
    memcpy(matrix, plan->matrix, sizeof matrix);
    for (int64_t i = start; i < end; i += TOGETHER * VL) {
        const int64_t count = min(TOGETHER, (end - i) / VL);
        vf half[6][TOGETHER][3], taps[3], out[6];
        for (int x = 0; x < 3; x++)
            for (int64_t u = 0; u < count; u++) {
                UNROLLED (int y = 0; y < 3; y++) {
                    const int64_t tap = piece.taps[y][x];
                    const vi v = tap < 0 ? (vi){0} : load_lanes(element(from, tap * run + i + u * VL, type), type, VL);
                    taps[y] = is_float(type) || tap < 0 ? (vf)v : to_float(v) - plan->zero_point;
                }
                transform_taps(side, matrix, taps, out);
                UNROLLED (int y = 0; y < side; y++) half[y][u][x] = out[y];
                if (plan->rows == 1) half[0][u][x] = taps[1];
            }
        for (int y = piece.first[0]; y < piece.end[0]; y++) {
            const struct winograd_point *points = plan->points + y * side;
            void *slots[6];
            UNROLLED (int x = 0; x < side; x++)
                slots[x] = element(to, (points[x].slot + number - points[x].first) * run + i, result);
            for (int64_t u = 0; u < count; u++) {
                if (u * VL * size_of(result) % 64 == 0)
                    UNROLLED (int x = 0; x < side; x++) prefetch(slots[x], (TOGETHER + u) * VL * size_of(result));
                transform_taps(side, matrix, half[y][u], out);
                UNROLLED (int x = 0; x < side; x++)
                    if ((x > 0 || piece.first[1] == 0) && (x < side - 1 || piece.end[1] == side))
                        store_lanes(element(slots[x], u * VL, result),
                                    result == F32 ? (vi)out[x] : __builtin_convertvector(out[x], vi), result, VL);
            }
        }
    }
}

static void run_task(const void *context, void *scratch, int64_t task) {
    const struct job *job = context;
    const struct winograd_weights_plan *plan = job->plan;
    const int64_t start = next_digit(&task, ceil_div(plan->run, TASK_ELEMENTS)) * TASK_ELEMENTS;
    const int64_t piece = next_digit(&task, plan->piece_count);
    (void)scratch;
#define WEIGHT_CASES(...) FLOAT_CASES(__VA_ARGS__) BYTE_CASES(__VA_ARGS__)
    if (plan->side == 4) FOR_TYPE(plan->type, WEIGHT_CASES, transform_piece, 4, job, task, piece, start)
    else FOR_TYPE(plan->type, WEIGHT_CASES, transform_piece, 6, job, task, piece, start)
}

int transform_weights(const struct winograd_weights_plan *plan, const void *from, void *to, int64_t first, int64_t end,
                      int threads) {
    const int64_t tasks = (end - first) * plan->piece_count * ceil_div(plan->run, TASK_ELEMENTS);
    return parallel(threads, (struct work){run_task, &(struct job){plan, from, to, first}, tasks, 0, 0});
}

KERNEL(winograd_weights) {
    return transform_weights(plan, (const void *)args[0], (void *)args[1], 0, plan->panels, threads);
}
