/* Reorder: finds each tile, and moves it directly where a loop can do that. The rest go to reorder_staged.c. */
#include "reorder.h"

#include "blocks.h"
#include "lines.h"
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
                        .size = {nest->run.extent, nest->columns, nest->rows}};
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

static void split_windows_of(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    split_windows(
        &(struct rows){.base = element(job->dst, tile->dst, S32), .offsets = nest->row_dst}, nest->run.dst,
        &(struct runs){.base = element(job->src, tile->src, S32), .offsets = nest->row_src, .count = tile->size[ROWS]});
}

static void transpose_slabs_of(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const bool to_blocks = nest->gather == TO_BLOCKS;
    transpose_slabs(&(struct slabs){element(job->src, tile->src, S32),
                                    element(job->dst, tile->dst, S32),
                                    to_blocks,
                                    tile->size[to_blocks ? COLUMNS : ROWS],
                                    tile->size[to_blocks ? ROWS : COLUMNS],
                                    to_blocks ? nest->column_step : nest->row_step,
                                    {tile->size[RUN], nest->run.src, nest->run.dst, 0}});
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

/* Runs of at least `piece` bytes, whose last piece overlaps the one before it. */
INLINE void copy_runs(int piece, bool stream, char *to, const struct runs runs, int64_t bytes) {
    const int size = size_of(runs.type);
    _Pragma("GCC unroll 4") for (int64_t column = 0; column < runs.count; column++, to += bytes) {
        const char *from = (const char *)runs.base + runs.offsets[column] * size;
        for (int64_t next = 0; next < bytes; next += piece) {
            const int64_t i = min(next, bytes - piece);
            if (piece >= 16 && next % 64 == 0) prefetch(from + i, runs.ahead * size);
            if (piece >= 16 && next % 64 == 0 && !stream) prefetch(to + i, 1024);
            if (piece == 4 * VL) put_lanes((int32_t *)(to + i), vi_load(from + i), false, stream);
#ifdef ISA_avx512
            else if (piece == 32) put_half(to + i, load_bytes(from + i, 32), false, stream);
#endif
            else memcpy(to + i, from + i, piece);
        }
    }
}

static void copy_row(char *to, const struct runs *runs, bool stream) {
    const int64_t bytes = runs->length * size_of(runs->type);
#define PIECES(piece, bytes) \
    (piece >= min(32, 4 * VL) && stream ? copy_runs(min(piece, 4 * VL), true, to, *runs, bytes) \
                                        : copy_runs(min(piece, 4 * VL), false, to, *runs, bytes))
    if (bytes >= 1024)
        for (int64_t i = 0; i < runs->count; i++)
            write_bytes(to + i * bytes, element(runs->base, runs->offsets[i], runs->type), bytes, stream);
    else if (bytes >= 64) bytes == 64 ? PIECES(64, 64) : PIECES(64, bytes);
    else if (bytes >= 32) bytes == 32 ? PIECES(32, 32) : PIECES(32, bytes);
    else if (bytes >= 16) bytes == 16 ? PIECES(16, 16) : PIECES(16, bytes);
    else if (bytes >= 8) bytes == 8 ? PIECES(8, 8) : PIECES(8, bytes);
    else if (bytes >= 4) bytes == 4 ? PIECES(4, 4) : PIECES(4, bytes);
    else PIECES(1, bytes);
}

/* Runs of one type need no lanes. To stream short, unaligned ones, join them in scratch first. */
static void copy_tile(const struct job *job, const struct tile *tile, char *scratch) {
    const struct reorder_nest *nest = job->nest;
    const int type = job->plan->src_type;
    const int64_t bytes = tile->size[RUN] * size_of(type), row_bytes = tile->size[COLUMNS] * bytes;
    const int64_t together = nest->dense ? tile->size[ROWS] : 1, unit = bytes == 32 ? min(32, 4 * VL) : 4 * VL;
    for (int64_t first = 0; first < tile->size[ROWS]; first += together) {
        char *dst = element(job->dst, tile->dst + nest->row_dst[first], type);
        const bool join = job->plan->stream && bytes < 1024 && ((uintptr_t)dst | bytes) & (unit - 1);
        for (int64_t row = 0; row < together; row++) {
            const struct runs runs = runs_of_row(job, tile, first + row);
            copy_row((join ? scratch : dst) + row * row_bytes, &runs, job->plan->stream && !join);
        }
        if (join) write_bytes(dst, scratch, together * row_bytes, true);
    }
}

/* Short rows that lie apart, as where a block is cut off, go a column at a time. Their source is lanes already. */
static bool convert_columns(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    const int from = plan->src_type, to = plan->dst_type;
    if (job->nest->dense || tile->row_pitch > 4 * LINE || tile->size[ROWS] < 4 * tile->size[COLUMNS]) return false;
    if ((from != F32 && from != S32) || to == BIN || plan->quantized) return false;
    for (int64_t i = 0; i < tile->size[COLUMNS]; i++) {
        const void *first = element(job->src, tile->src + job->nest->column_src[i], from);
        convert_runs(&(struct runs){.base = element(job->dst, tile->dst + i * tile->size[RUN], to),
                                    .offsets = job->nest->row_dst,
                                    .type = to},
                     &(struct runs){first, job->nest->row_src, 0, tile->size[ROWS], tile->size[RUN], from, 0});
    }
    return true;
}

/* Every row is like the first, so nothing has been written if that is refused. */
static bool join_directly(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    if (plan->quantized && !nest->one_scale) return false;
    struct joined_row row = {NULL, plan->dst_type, plan->stream, plan->quantized, 1, 0};
    if (plan->quantized) row.scale = job->scale[tile->scale], row.zero_point = job->zero_point[tile->scale];
    for (int64_t i = 0; i < tile->size[ROWS]; i++) {
        const struct runs runs = runs_of_row(job, tile, i);
        row.base = element(job->dst, tile->dst + nest->row_dst[i], row.type);
        if (!join_runs(&row, &runs)) return false;
    }
    return true;
}

/* Runs of 32-bit elements are lanes already, on either side. */
static bool convert_directly(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    const int from = plan->src_type, to = plan->dst_type;
    if (plan->quantized || from == BIN || to == BIN || (size_of(from) != 4 && !holds_lanes(plan))) return false;
    /* Short runs are faster to narrow once they are joined, unless each is one plain store. */
    if (!holds_lanes(plan) && tile->size[RUN] < 8 && tile->size[RUN] * size_of(to) != 8) return false;
    void *dst = element(job->dst, tile->dst, to);
    const bool on_lines = (nest->dense || nest->rows_on_lines) && (uintptr_t)dst % 64 == 0 && tile->size[RUN] % VL == 0;
    if (plan->stream && !(on_lines && holds_lanes(plan))) return false;
    for (int64_t row = 0; row < tile->size[ROWS]; row++) {
        const struct runs runs = runs_of_row(job, tile, row);
        void *first = element(dst, nest->row_dst[row], to);
        if (holds_lanes(plan))
            runs_to_rows(&(struct rows){first, NULL, runs.length, 0, to == F32, plan->stream, false}, &runs);
        else convert_runs(&(struct runs){.base = first, .stride = runs.length, .type = to}, &runs);
    }
    return true;
}

static void reorder_tile(const struct job *job, void *memory, int64_t task) {
    const struct reorder_nest *nest = job->nest;
    const struct tile tile = locate(nest, task);
    if (nest->gather <= FROM_BLOCKS) {
        (nest->gather == WORDS     ? join_words_of
         : nest->gather == WINDOWS ? split_windows_of
                                   : transpose_slabs_of)(job, &tile);
        return;
    }
    if (nest->row_words && pack_windows(job, &tile)) return;
    const struct scratch scratch = carve(job, &(struct arena){memory, 0});
    const bool is_plain =
        (nest->gather == RUNS || nest->gather == COPY) && !nest->padding && nest->run.src == 1 && nest->run.dst == 1;
    if (is_plain && (convert_columns(job, &tile) || join_directly(job, &tile))) return;
    if (nest->gather == COPY) {
        copy_tile(job, &tile, (char *)scratch.lanes);
        return;
    }
    if (transpose_directly(job, &tile, (char *)scratch.lanes) || (is_plain && convert_directly(job, &tile))) return;
    reorder_in_scratch(job, &tile, &scratch);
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
