/* Picks the loop for a reorder's tile whose rows are the source's runs, end to end. */
#include "reorder.h"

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

/* Runs of between one piece and two, which overlap. */
INLINE void copy_short_runs(int piece, char *to, const struct runs runs, int64_t bytes) {
    const int64_t size = size_of(runs.type), last = bytes - piece;
    _Pragma("GCC unroll 4") for (int64_t column = 0; column < runs.count; column++, to += bytes) {
        const char *from = (const char *)runs.base + runs.offsets[column] * size;
        store_bytes(to, load_bytes(from, piece), piece), store_bytes(to + last, load_bytes(from + last, piece), piece);
    }
}

/* Runs of 16 bytes or more are fetched ahead, unless they are short, uneven and cached. */
static void copy_row(char *to, const struct runs *runs, bool stream, bool is_cached) {
    const int64_t bytes = runs->length * size_of(runs->type);
#define PIECES(piece, bytes) \
    (piece >= min(32, 4 * VL) && stream ? copy_runs(min(piece, 4 * VL), true, to, *runs, bytes) \
                                        : copy_runs(min(piece, 4 * VL), false, to, *runs, bytes))
#define UNEVEN(piece) \
    (piece < 16 || (piece <= 4 * VL && is_cached) ? copy_short_runs(piece, to, *runs, bytes) : PIECES(piece, bytes))
    if (bytes >= 1024)
        for (int64_t i = 0; i < runs->count; i++)
            write_bytes(to + i * bytes, element(runs->base, runs->offsets[i], runs->type), bytes, stream);
    else if (bytes >= 64) bytes == 64 ? PIECES(64, 64) : PIECES(64, bytes);
    else if (bytes >= 32) bytes == 32 ? PIECES(32, 32) : UNEVEN(32);
    else if (bytes >= 16) bytes == 16 ? PIECES(16, 16) : UNEVEN(16);
    else if (bytes >= 8) bytes == 8 ? PIECES(8, 8) : UNEVEN(8);
    else if (bytes >= 4) bytes == 4 ? PIECES(4, 4) : UNEVEN(4);
    else bytes == 1 ? PIECES(1, 1) : bytes == 2 ? PIECES(2, 2) : PIECES(1, 3);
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
            copy_row((join ? scratch : dst) + row * row_bytes, &runs, job->plan->stream && !join, !job->plan->stream);
        }
        if (join) write_bytes(dst, scratch, together * row_bytes, true);
    }
}

enum { HALF_LINE = VL < 8 ? 4 * VL : 32 }; /* bytes; narrower vectors never come this way */

INLINE void put_half_line(int32_t *to, vi v, bool stream) {
#ifdef ISA_avx512
    put_half(to, v, false, stream);
#else
    put_lanes(to, v, false, stream);
#endif
}

struct row_pair {
    const char *from[2];
    int32_t *to[2];
};

INLINE void copy_across(int columns, bool stream, struct row_pair pair, const struct runs *runs, int64_t first) {
    const int size = size_of(runs->type);
    vi v[2][4];
    UNROLLED (int k = 0; k < columns; k++) {
        const int64_t at = runs->offsets[first + k] * size;
        if (stream) prefetch(pair.from[0] + at, runs->ahead * size);
        v[0][k] = load_bytes(pair.from[0] + at, HALF_LINE), v[1][k] = load_bytes(pair.from[1] + at, HALF_LINE);
    }
    UNROLLED (int row = 0; row < 2; row++)
        UNROLLED (int k = 0; k < columns; k++) put_half_line(pair.to[row] + (first + k) * LINE / 2, v[row][k], stream);
}

INLINE void copy_row_pair(bool stream, struct row_pair pair, const struct runs runs) {
    int64_t i = 0;
    for (; i + 4 <= runs.count; i += 4) copy_across(4, stream, pair, &runs, i);
    for (; i < runs.count; i++) copy_across(1, stream, pair, &runs, i);
}

/* Where a run is half a line, two rows share the source's lines, which may not outlast one row. */
static bool copy_row_pairs(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const struct runs runs = columns_of(job, tile);
    const bool is_half_line = VL >= 8 && nest->gather == COPY && tile->size[RUN] * size_of(runs.type) == HALF_LINE;
    if (!is_half_line || tile->size[ROWS] % 2 || nest->row_src[1] != tile->size[RUN] || nest->columns < 16)
        return false;
    for (int64_t row = 0; row < tile->size[ROWS]; row += 2) {
        struct row_pair pair;
        UNROLLED (int i = 0; i < 2; i++) {
            pair.from[i] = element(runs.base, nest->row_src[row + i], runs.type);
            pair.to[i] = element(job->dst, tile->dst + nest->row_dst[row + i], runs.type);
        }
        const bool is_aligned = ((uintptr_t)pair.to[0] | (uintptr_t)pair.to[1]) % HALF_LINE == 0;
        job->plan->stream &&is_aligned ? copy_row_pair(true, pair, runs) : copy_row_pair(false, pair, runs);
    }
    return true;
}

/* Two pieces of each run, which overlap. */
INLINE void copy_ends(int piece, const struct runs to, const struct runs from) {
    const int64_t size = size_of(from.type), last = from.length * size - piece;
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < from.count; i++) {
        char *const target = (char *)to.base + to.offsets[i] * size;
        const char *const source = (const char *)from.base + from.offsets[i] * size;
        memcpy(target, source, piece);
        if (last) memcpy(target + last, source + last, piece);
    }
}

static void copy_column(const struct runs *to, const struct runs *from) {
    const int64_t bytes = from->length * size_of(from->type);
#define ENDS(piece) \
    if (bytes >= piece) return copy_ends(piece, *to, *from);
    ENDS(32) ENDS(16) ENDS(8) ENDS(4) ENDS(2) ENDS(1)
}

/* Short rows that lie apart, as where a block is cut off, go a column at a time if that needs no scratch. */
static bool move_columns(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    const int from = plan->src_type, to = plan->dst_type;
    const int64_t run = tile->size[RUN];
    if (nest->dense || tile->row_pitch > 4 * LINE || !is_tall(tile)) return false;
    const bool copies = from == to && (size_of(to) < 4 || VL < 16) && run * size_of(to) <= 64,
               widens = size_of(from) < 4 && holds_lanes(plan) && nest->row_step;
    if (from == BIN || to == BIN || plan->quantized || !(copies || widens || size_of(from) == 4)) return false;
    for (int64_t i = 0; i < tile->size[COLUMNS]; i++) {
        struct runs source = runs_of_column(job, tile, i);
        source.ahead = 0;
        const struct runs target = {
            .base = element(job->dst, tile->dst + i * run, to), .offsets = nest->row_dst, .type = to};
        if (copies) copy_column(&target, &source);
        else if (widens)
            runs_to_rows(
                &(struct rows){.base = (int32_t *)target.base, .stride = nest->row_step, .to_float = to == F32},
                &source);
        else convert_runs(&target, &source);
    }
    return true;
}

/* Every row is like the first, so nothing has been written if that is refused. */
static bool join_directly(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    if (plan->quantized && !nest->one_scale) return false;
    struct joined_row row = row_of(job, tile->scale, element(job->dst, tile->dst, plan->dst_type), plan->stream);
    if (!plan->stream && tile->row_pitch * size_of(row.type) <= 2048 && tile->size[RUN] <= LINE) {
        const struct runs runs = runs_of_row(job, tile, 0);
        return join_short_rows(&row, &runs, (struct short_rows){nest->row_src, nest->row_dst, tile->size[ROWS]});
    }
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
            runs_to_rows(
                &(struct rows){.base = first, .stride = runs.length, .to_float = to == F32, .stream = plan->stream},
                &runs);
        else convert_runs(&(struct runs){.base = first, .stride = runs.length, .type = to}, &runs);
    }
    return true;
}

/* A block of `bytes` is a run and what follows it, masked, if that is before the end of the last run. */
INLINE void pad_blocks(int bytes, char *to, int64_t pitch, const struct runs runs) {
    static const int8_t ONES[32] = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
    const int size = size_of(runs.type), length = (int)runs.length * size;
    const vi real = load_bytes(ONES + 16 - length, bytes);
    const int64_t limit = runs.offsets[runs.count - 1] * size + length - bytes;
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < runs.count; i++, to += pitch) {
        const int64_t at = runs.offsets[i] * size;
        const char *from = (const char *)runs.base + at;
        if (__builtin_expect(at <= limit, true)) store_bytes(to, load_bytes(from, bytes) & real, bytes);
        else memset(to, 0, bytes), copy_short(to, from, length);
    }
}

/* Runs that keep their type, and are padded to 4, 8 or 16 bytes. */
static bool pad_short_runs(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    const int type = plan->dst_type;
    const int64_t bytes = tile->run_pitch * size_of(type);
    const bool is_copy = type == plan->src_type && type != BIN && !plan->quantized && !plan->stream;
    const bool is_run = nest->gather == RUNS && nest->run.src == 1 && nest->run.dst == 1;
    if (!is_copy || !is_run || (bytes != 4 && bytes != 8 && bytes != 16)) return false;
    const bool by_columns = is_tall(tile) && nest->row_step;
    const int64_t pitch = by_columns ? nest->row_step * size_of(type) : bytes;
    for (int64_t i = 0; i < tile->size[by_columns ? COLUMNS : ROWS]; i++) {
        const struct runs runs = by_columns ? runs_of_column(job, tile, i) : runs_of_row(job, tile, i);
        char *to = element(job->dst, tile->dst + (by_columns ? i * tile->run_pitch : nest->row_dst[i]), type);
        if (bytes == 4) pad_blocks(4, to, pitch, runs);
        else bytes == 8 ? pad_blocks(8, to, pitch, runs) : pad_blocks(16, to, pitch, runs);
    }
    return true;
}

INLINE void pad_gathered(int length, int block, int32_t *to, int64_t step, const struct runs runs) {
    for (int64_t i = 0; i < runs.count; i++, to += block) {
        const int32_t *from = (const int32_t *)runs.base + runs.offsets[i];
        int32_t __attribute__((vector_size(16))) four = {0};
        UNROLLED (int k = 0; k < length; k++) four[k] = from[k * step];
        UNROLLED (int k = 0; k < block; k += VL)
            store_bytes(to + k, k ? (vi){0} : load_bytes(&four, 16), 4 * min(block, VL));
    }
}

/* Two to four 32-bit elements that lie apart, such as the inputs of a first layer's weights, padded to 8 or 16. */
static bool pad_few_apart(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const int64_t length = tile->size[RUN], block = tile->run_pitch;
    const bool is_copy = job->plan->src_type == S32 && job->plan->dst_type == S32 && !job->plan->quantized;
    const bool is_apart = nest->gather == RUNS && nest->run.src != 1 && nest->run.dst == 1;
    if (!is_copy || !is_apart || length < 2 || length > 4 || (block != 8 && block != 16)) return false;
    for (int64_t row = 0; row < tile->size[ROWS]; row++) {
        int32_t *to = element(job->dst, tile->dst + nest->row_dst[row], S32);
#define PAD(length) \
    (block == 8 ? pad_gathered(length, 8, to, nest->run.src, runs_of_row(job, tile, row)) \
                : pad_gathered(length, 16, to, nest->run.src, runs_of_row(job, tile, row)))
        length == 2 ? PAD(2) : length == 3 ? PAD(3) : PAD(4);
    }
    return true;
}

/* Runs that are padded to a block of 32-bit elements, or that are only padding, need no scratch either. */
static bool pad_directly(const struct job *job, const struct tile *tile) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    const int type = plan->dst_type, size = size_of(type);
    if (nest->gather == ZEROS && nest->run.dst == 1 && nest->row_step && type != BIN) {
        zero_runs(element(job->dst, tile->dst, type), tile->size[ROWS], nest->row_step * size, tile->row_pitch * size);
        return true;
    }
    if (!pads_to_block(job, tile) || !holds_lanes(plan) || plan->quantized || plan->stream) return false;
    const bool by_columns = is_tall(tile) && nest->row_step;
    for (int64_t i = 0; i < tile->size[by_columns ? COLUMNS : ROWS]; i++) {
        const struct runs runs = by_columns ? runs_of_column(job, tile, i) : runs_of_row(job, tile, i);
        int32_t *to = element(job->dst, tile->dst + (by_columns ? i * tile->run_pitch : nest->row_dst[i]), type);
        pad_runs(to, by_columns ? nest->row_step : tile->run_pitch, (int)tile->run_pitch, type == F32, &runs);
    }
    return true;
}

bool move_runs_directly(const struct job *job, const struct tile *tile, char *scratch) {
    const struct reorder_nest *nest = job->nest;
    if (nest->shuffles) return shuffle_directly(job, tile);
    if (nest->gather == ZEROS || nest->padding)
        return pad_short_runs(job, tile) || pad_few_apart(job, tile) || pad_directly(job, tile);
    if (nest->run.src != 1 || nest->run.dst != 1) return false;
    if (copy_row_pairs(job, tile)) return true;
    /* Joined, a row that ends within a line would have part of it written twice. */
    const bool is_ragged = nest->gather == COPY && job->plan->src_type == S32 && tile->row_pitch % LINE;
    if ((is_ragged && move_columns(job, tile)) || join_directly(job, tile) || move_columns(job, tile)) return true;
    if (nest->gather != COPY) return convert_directly(job, tile);
    copy_tile(job, tile, scratch);
    return true;
}
