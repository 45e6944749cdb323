/* Reorder: finds each tile, and hands it to a loop that moves it directly, or else to reorder_staged.c. */
#include "reorder.h"

#include "blocks.h"
#include "narrowing.h"

static struct scratch carve(const struct job *job, struct arena *arena) {
    const struct reorder_nest *nest = job->nest;
    const size_t bytes =
        4 *
        (nest->rows * (nest->columns * nest->run.extent + nest->padding * (nest->gather == RUNS ? nest->columns : 1)) +
         4 * VL);
    int64_t *key = take(arena, 4 * sizeof *key);
    int32_t *lanes = take(arena, bytes), *zero_points = take(arena, nest->scale_varies * bytes);
    return (struct scratch){key, key + 1, lanes, zero_points, take(arena, nest->scale_varies * bytes)};
}

static struct tile locate(const struct reorder_nest *nest, int64_t task) {
    struct tile tile = {.src = nest->start.src,
                        .dst = nest->start.dst,
                        .scale = nest->start.scale,
                        .size = {nest->run.extent, nest->columns, nest->rows, nest->repeat.extent}};
    bool carry = true; /* into the number of the next tile */
    for (const struct tile_loop *loop = nest->loops; loop < nest->loops + nest->depth; loop++) {
        const int64_t i = next_digit(&task, loop->step.extent);
        const bool last = i == loop->step.extent - 1;
        tile.src += i * loop->step.src, tile.dst += i * loop->step.dst, tile.scale += i * loop->step.scale;
        if (last) tile.size[loop->cuts] = loop->last;
        if (carry) tile.ahead += last ? -i * loop->step.src : loop->step.src;
        carry &= last;
    }
    tile.run_pitch = tile.size[RUN] + (nest->gather == RUNS ? nest->padding : 0);
    tile.row_pitch = tile.size[COLUMNS] * tile.run_pitch + (nest->gather == RUNS ? 0 : nest->padding);
    return tile;
}

static void move_windows_of(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const struct rows rows = {.base = element(job->dst, tile->dst, S32), .offsets = nest->row_dst};
    const struct runs runs = {
        .base = element(job->src, tile->src, S32), .offsets = nest->row_src, .count = tile->size[ROWS]};
    const bool joins = nest->gather == JOINED_WINDOWS;
    if (tile->size[RUN] == 9) split_windows(&rows, nest->run.dst, &runs);
    else shuffle_windows(joins, (int)tile->size[RUN], &rows, joins ? nest->run.src : nest->run.dst, &runs);
}

static void transpose_slabs_of(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const bool to_blocks = nest->gather == TO_BLOCKS;
    struct slabs slabs = {.to_blocks = to_blocks,
                          .block = tile->size[to_blocks ? COLUMNS : ROWS],
                          .pixels = tile->size[to_blocks ? ROWS : COLUMNS],
                          .plane = to_blocks ? nest->column_step : nest->row_step,
                          .repeat = {tile->size[RUN], nest->run.src, nest->run.dst, 0}};
    for (int64_t i = 0; i < tile->size[REPEATS]; i++) {
        slabs.from = element(job->src, tile->src + i * nest->repeat.src, S32);
        slabs.to = element(job->dst, tile->dst + i * nest->repeat.dst, S32);
        transpose_slabs(&slabs);
    }
}

static void join_words_of(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const int type = job->plan->dst_type;
    struct runs runs = columns_of(job, tile);
    runs.length = tile->size[RUN];
    interleave_words(
        &(struct word_rows){element(job->dst, tile->dst, type), nest->row_src, nest->row_dst, tile->size[ROWS], type},
        &runs);
}

static void reorder_tile(const struct job *job, void *memory, int64_t task) {
    const struct reorder_nest *nest = job->nest;
    struct tile tile = locate(nest, task);
    if (nest->gather <= FROM_BLOCKS) {
        (nest->gather == WORDS         ? join_words_of
         : nest->gather == SPLIT_WORDS ? split_words
         : nest->gather < TO_BLOCKS    ? move_windows_of
                                       : transpose_slabs_of)(job, &tile);
        return;
    }
    const struct scratch scratch = carve(job, &(struct arena){memory, 0});
    if (nest->gather == FROM_WORDS) return unpack_windows(job, &tile, scratch.lanes);
    if (nest->row_words && pack_windows(job, &tile)) return;
    if (nest->in_quads && transpose_quads(job, &tile)) return;
    const int64_t next = tile.src + tile.ahead;
    for (int64_t left = tile.size[REPEATS]; left > 0; left--) {
        tile.ahead = left > 1 ? nest->repeat.src : next - tile.src;
        if (!(nest->gather < TRANSPOSE ? move_runs_directly : transpose_directly)(job, &tile, (char *)scratch.lanes))
            reorder_in_scratch(job, &tile, &scratch);
        tile.src += nest->repeat.src, tile.dst += nest->repeat.dst, tile.scale += nest->repeat.scale;
    }
}

/* Nests that take turns. Each task does the same share of each, so lines that they have in common are still cached. */
struct turns {
    struct job job;  /* of the first */
    struct job kept; /* the same, without streaming */
    int64_t nests, tasks;
};

static void take_turn(const void *context, void *memory, int64_t task) {
    const struct turns *turns = context;
    if (turns->nests == 1) {
        reorder_tile(turns->job.plan->keeps_half && task / 8 % 2 ? &turns->kept : &turns->job, memory, task);
        return;
    }
    for (struct job job = turns->job; job.nest < turns->job.nest + turns->nests; job.nest++) {
        const double share = (double)job.nest->tiles / (double)turns->tasks;
        const int64_t end = task + 1 == turns->tasks ? job.nest->tiles : (int64_t)(share * (double)(task + 1));
        for (int64_t tile = (int64_t)(share * (double)task); tile < end; tile++) reorder_tile(&job, memory, tile);
    }
}

KERNEL(reorder) {
    struct reorder_plan unstreamed = *plan;
    unstreamed.stream = false;
    for (int64_t first = 0; first < plan->count; first += plan->together) {
        const struct job job = {plan,           plan->nests + first, (void *)args[0], (void *)args[1], (void *)args[2],
                                (void *)args[3]};
        struct turns turns = {job, job, plan->together, 0};
        turns.kept.plan = &unstreamed;
        int64_t scratch = 0;
        for (struct job each = job; each.nest < job.nest + plan->together; each.nest++) {
            struct arena needed = {0};
            carve(&each, &needed);
            scratch = max(scratch, needed.used), turns.tasks = max(turns.tasks, each.nest->tiles);
        }
        if (parallel(threads, (struct work){take_turn, &turns, turns.tasks, scratch, 64})) return 1;
    }
    return 0;
}
