/* Pooling of floats whose channels are innermost, from lists of which pixels reach which. Small planes are mostly
 * edges, and the lists have none: all that is left to do is the arithmetic, on a few vectors at once. */
#include "pooling.h"

enum { MOST = TOGETHER + 1 }; /* vectors at once */

struct job {
    const struct listed_plan *plan;
    const void *source;
    void *target;
    const uint8_t *record;
    const struct listed_cell *cells, *end;
    const struct listed_tap *taps;
    int64_t block;
};

/* Constants, of which each combination has its own loop. */
struct shape {
    int type, op, vectors;
    bool keeps_nan, has_padding;
};

/* Where each of some vectors lies in the first pixel of its plane. */
struct vectors {
    int64_t source[MOST], target[MOST];
    vi channels[MOST]; /* all ones, but in the padding */
};

#define EACH_VECTOR(v) UNROLLED (int v = 0; v < shape.vectors; v++)
#define EACH_CELL(cell) for (const struct listed_cell *cell = job.cells; cell < job.end; cell++)

INLINE vf read_tap(struct shape shape, const void *pixel, int64_t at) {
    return (vf)load_lanes(element(pixel, at, shape.type), shape.type, VL);
}

INLINE void write_pixel(struct shape shape, const void *pixel, const struct vectors *at, const vf value[]) {
    EACH_VECTOR (v) {
        const vi lanes = shape.has_padding ? (vi)value[v] & at->channels[v] : (vi)value[v];
        store_lanes(element(pixel, at->target[v], shape.type), lanes, shape.type, VL);
    }
}

/* A plain maximum drops NaN. Rather than test each tap, add them all to `probe`, and look at that in the end. */
INLINE vf join(struct shape shape, vf value, vf x, float weight, vf *probe) {
    if (shape.op != MAX) return value + (shape.op == MEAN ? x : x * weight);
    if (shape.keeps_nan) return vf_select(vf_is_nan(x), x, vf_max(x, value));
    x = held(x), *probe += x;
    return vf_max(x, value);
}

INLINE void reduce_cell(struct shape shape, const struct job *job, const struct listed_cell *cell,
                        const struct vectors *at, vf probe[]) {
    const void *const from = element(job->source, cell->source, shape.type);
    const char *to = element(job->target, cell->target, shape.type);
    vf value[MOST];
    EACH_VECTOR (v) value[v] = vf_splat(shape.op == MAX ? -INFINITY : 0);
    for (const struct listed_tap *tap = job->taps + cell->first_tap; tap < job->taps + cell->end_tap; tap++) {
        const char *pixel = opaque(element(from, tap->offset, shape.type));
        EACH_VECTOR (v)
            value[v] = join(shape, value[v], read_tap(shape, pixel, at->source[v]), tap->weight, probe + v % TOGETHER);
    }
    if (shape.op == MEAN)
        EACH_VECTOR (v) value[v] /= (float)cell->number;
    write_pixel(shape, opaque(to), at, value);
    for (int left = cell->pixels; shape.op == MEAN_BACKWARD && --left;)
        write_pixel(shape, to = opaque(element(to, job->block, shape.type)), at, value);
}

/* Each pixel gets the gradients of the windows that it won. */
INLINE void claim_cell(struct shape shape, const struct job *job, const struct listed_cell *cell,
                       const struct vectors *at) {
    const char *to = element(job->target, cell->target, shape.type);
    if (cell->pixels > 1 && cell->end_tap - cell->first_tap == 1) { /* one window is read once for all of them */
        vf share[MOST], value[MOST];
        vi winner[MOST], code = vi_splat(cell->number);
        EACH_VECTOR (v) {
            share[v] = read_tap(shape, element(job->source, cell->source, shape.type), at->source[v]);
            winner[v] = load_lanes(job->record + cell->source + at->source[v], U8, VL);
        }
        for (int left = cell->pixels; left--; to = element(to, job->block, shape.type), code = (code + 1) & 0xff) {
            EACH_VECTOR (v) value[v] = vf_where(vi_equal(winner[v], code), share[v]);
            write_pixel(shape, opaque(to), at, value);
        }
        return;
    }
    for (int pixel = 0; pixel < cell->pixels; pixel++, to = element(to, job->block, shape.type)) {
        const vi code = vi_splat((cell->number + pixel) & 0xff);
        vf value[MOST] = {0};
        for (const struct listed_tap *tap = job->taps + cell->first_tap; tap < job->taps + cell->end_tap; tap++) {
            const int64_t offset = cell->source + tap->offset;
            const char *from = opaque(element(job->source, offset, shape.type)), *record = opaque(job->record + offset);
            EACH_VECTOR (v)
                value[v] = add_where(value[v], vi_equal(load_lanes(record + at->source[v], U8, VL), code),
                                     read_tap(shape, from, at->source[v]));
        }
        write_pixel(shape, opaque(to), at, value);
    }
}

INLINE void do_cell(struct shape shape, int vectors, const struct job *job, const struct listed_cell *cell,
                    const struct vectors *at, vf probe[]) {
    shape.vectors = vectors;
    if (shape.op == MAX_BACKWARD) claim_cell(shape, job, cell, at);
    else reduce_cell(shape, job, cell, at, probe);
}

INLINE struct job shifted(struct shape shape, struct job job, int64_t source, int64_t target) {
    job.source = element(job.source, source, shape.type), job.record = element(job.record, source, U8);
    job.target = element(job.target, target, shape.type);
    return job;
}

/* The source's planes that follow those in hand, a share of which is fetched with each cell. */
struct coming {
    struct prefetcher planes;
    int64_t lines;
};

INLINE struct coming planes_after(struct shape shape, const struct job *job, int64_t first, int64_t count) {
    if (shape.op >= MAX_BACKWARD || !job->plan->prefetch) return (struct coming){0};
    const int64_t plane = job->plan->source_plane * size_of(shape.type);
    return (struct coming){prefetcher(element(job->source, (first + count) * plane, U8), count * plane, 0, 1),
                           ceil_div(count * plane, 64 * (job->end - job->cells))};
}

/* Pixels of several vectors are taken a slice at a time, which is usually all of each, so in the order of memory.
 * Their last vector overlaps the one before it. */
INLINE void pool_thick(struct shape shape, const struct job job, int64_t blocks, vf probe[]) {
    const struct vectors adjacent = {{0, VL, 2 * VL, 3 * VL, 4 * VL}, {0, VL, 2 * VL, 3 * VL, 4 * VL}, {{0}}};
    const int64_t slice = job.plan->slice;
    const bool ends_in_five = VL < LINE && slice % (TOGETHER * VL) == VL; /* one alone is slow */
    const int64_t whole = (slice & -(TOGETHER * VL)) - ends_in_five * TOGETHER * VL, rest = slice - whole;
    for (int64_t block = 0, first = 0; block < blocks; first = (first + slice) % job.block, block += !first) {
        const struct job plane =
            shifted(shape, job, block * job.plan->source_plane + first, block * job.plan->target_plane + first);
        struct coming next = planes_after(shape, &job, block, 1);
        EACH_CELL(cell) {
            prefetch_lines(&next.planes, next.lines);
#define FROM_LANE(lane, vectors) \
    do_cell(shape, vectors, (struct job[]){shifted(shape, plane, lane, lane)}, cell, &adjacent, probe)
            for (int64_t lane = 0; lane < whole; lane += TOGETHER * VL) FROM_LANE(lane, TOGETHER);
            if (ends_in_five) FROM_LANE(whole, MOST);
            else if (rest > 2 * VL) FROM_LANE(slice - TOGETHER * VL, TOGETHER);
            else if (rest) FROM_LANE(slice - 2 * VL, 2);
        }
    }
}

/* Otherwise the vectors come from several blocks. The last one fills up its group. */
INLINE void pool_thin(struct shape shape, const struct job job, int64_t first_block, int64_t blocks, vf probe[]) {
    const struct listed_plan *plan = job.plan;
    shape.has_padding = true;
    for (int64_t block = 0, lane = 0, left = plan->image_blocks - first_block % plan->image_blocks; block < blocks;) {
        struct vectors at;
        const int64_t start = block;
        int count = 0;
        UNROLLED (int v = 0; v < TOGETHER; v++) {
            const int64_t first = block < blocks ? min(lane, job.block - VL) : job.block - VL;
            at.source[v] = min(block, blocks - 1) * plan->source_plane + first;
            at.target[v] = min(block, blocks - 1) * plan->target_plane + first;
            at.channels[v] = lane_numbers() < (int32_t)((left == 1 ? plan->tail : job.block) - first);
            count += block < blocks;
            if ((lane += VL) < job.block) continue;
            lane = 0;
            if (++block < blocks && !--left) left = plan->image_blocks;
        }
        struct coming next = planes_after(shape, &job, start + (lane > 0), block - start);
        if (count > 2)
            EACH_CELL(cell) prefetch_lines(&next.planes, next.lines), do_cell(shape, TOGETHER, &job, cell, &at, probe);
        else EACH_CELL(cell) do_cell(shape, 2, &job, cell, &at, probe);
    }
}

INLINE void pool_tile(int type, int op, struct job job, int64_t task) {
    const struct listed_plan *plan = job.plan;
    const int64_t cell = next_digit(&task, ceil_div(plan->cells, plan->tile_cells)) * plan->tile_cells;
    const int64_t block = task * plan->tile_blocks, blocks = min(plan->tile_blocks, plan->blocks - block);
    const struct shape shape = {type, op, TOGETHER, false, false};
    job = shifted(shape, job, block * plan->source_plane, block * plan->target_plane);
    job.end = job.cells + min(cell + plan->tile_cells, plan->cells), job.cells += cell;
    vf probe[TOGETHER] = {0};
    if (job.block >= TOGETHER * VL && plan->tail == job.block) pool_thick(shape, job, blocks, probe);
    else pool_thin(shape, job, block, blocks, probe);
    if (op == MAX && mask_bits(vf_is_nan(probe[0] + probe[1] + probe[2] + probe[3])))
        pool_thin((struct shape){type, op, TOGETHER, true, true}, job, block, blocks, probe);
}

#define TILE_FUNCTION(name, op) \
    static void name(const void *context, void *scratch, int64_t task) { \
        const struct job *job = context; \
        (void)scratch; \
        FOR_TYPE(job->plan->type, FLOAT_CASES, pool_tile, op, *job, task) \
    }
TILE_FUNCTION(listed_maxima, MAX)
TILE_FUNCTION(listed_means, MEAN)
TILE_FUNCTION(listed_max_gradients, MAX_BACKWARD)
TILE_FUNCTION(listed_mean_gradients, MEAN_BACKWARD)

KERNEL(listed) {
    const struct job job = {plan, (void *)args[0], (void *)args[1], (void *)args[2], (void *)args[3],
                            NULL, (void *)args[4], plan->block};
    task_function *const run = plan->op == MAX            ? listed_maxima
                               : plan->op == MEAN         ? listed_means
                               : plan->op == MAX_BACKWARD ? listed_max_gradients
                                                          : listed_mean_gradients;
    const int64_t tasks = ceil_div(plan->cells, plan->tile_cells) * ceil_div(plan->blocks, plan->tile_blocks);
    return parallel(threads, (struct work){run, &job, tasks, 0, 0});
}
