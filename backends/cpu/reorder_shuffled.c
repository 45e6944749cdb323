/* Tiles whose rows are a fine-grained permutation of the source, such as many tiny transposes. Each vector of a row is
 * picked out of a few windows, by a table that the planner made. */
#include "reorder.h"

enum { TOGETHER = 4 }; /* rows, which share each step's picks */

/* Windows run past the elements that they are for. If `is_careful`, they stop where the source does. */
INLINE void shuffle_rows(int type, int count, bool is_careful, const struct job *job, const struct tile *tile,
                         const struct rows *rows, int64_t first) {
    const struct shuffles table = *job->nest->shuffles;
    const int64_t *window = table.windows, *const starts = job->nest->row_src + first, width = rows->width;
    const int8_t *picks = table.picks;
    const bool to_floats = !is_float(type) && rows->to_float;
    const char *from[TOGETHER];
    int32_t *to[TOGETHER];
    UNROLLED (int r = 0; r < count; r++)
        from[r] = element(job->src, tile->src + starts[r], type), to[r] = row_start(rows, first + r);
    for (int64_t i = 0; i < width; i += VL) {
        vi v[TOGETHER] = {0};
        for (const int64_t *end = window + table.steps; window < end; window++, picks += VL) {
            const vi order = load_lanes(picks, S8, VL);
            const int lanes = is_careful ? (int)max(min(VL, table.limit - tile->src - *starts - *window), 0) : VL;
            UNROLLED (int r = 0; r < count; r++) {
                const vi picked = vi_permute(load_lanes(element(from[r], *window, type), type, lanes), order);
                v[r] = vi_select(vi_less(order, (vi){0}), v[r], picked);
            }
        }
        UNROLLED (int r = 0; r < count; r++) {
            if (to_floats) v[r] = (vi)to_float(v[r]);
            i + VL <= width ? vi_store(to[r] + i, v[r]) : store_bytes(to[r] + i, v[r], 4 * (int)(width - i));
        }
    }
}

INLINE void shuffle_tile_of(int type, const struct job *job, const struct tile *tile, const struct rows *rows) {
    const struct reorder_nest *nest = job->nest;
    const int64_t latest = nest->shuffles->limit - nest->shuffles->reach - tile->src, count = tile->size[ROWS];
    for (int64_t row = 0; row < count;) {
        int safe = 0;
        while (safe < min(TOGETHER, count - row) && nest->row_src[row + safe] <= latest) safe++;
        if (safe == TOGETHER) shuffle_rows(type, TOGETHER, false, job, tile, rows, row);
        else if (safe) shuffle_rows(type, 1, false, job, tile, rows, row);
        else shuffle_rows(type, 1, true, job, tile, rows, row);
        row += safe == TOGETHER ? TOGETHER : 1;
    }
}

void shuffle_tile(const struct job *job, const struct tile *tile, const struct rows *rows) {
    FOR_TYPE(job->plan->src_type, NUMBER_CASES, shuffle_tile_of, job, tile, rows)
}

bool shuffle_directly(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    if (!holds_lanes(plan) || plan->quantized || plan->stream) return false;
    shuffle_tile(job, tile,
                 &(struct rows){.base = element(job->dst, tile->dst, S32),
                                .offsets = job->nest->row_dst,
                                .width = tile->row_pitch,
                                .to_float = plan->dst_type == F32});
    return true;
}
