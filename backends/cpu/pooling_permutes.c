/* Pooling of float planes where they lie, for any small window. A piece of a row joins its lines lane by lane, and then
 * picks each result's taps out of that. Four planes go side by side, and share the lists and the loops over them. */
#include "pooling_masks.h"

#ifdef ISA_avx512
/* Some rows of `count` adjacent planes, and of three more such runs, each `apart` planes after the last. */
struct tile {
    const struct permuted_plan *plan;
    const void *source;
    void *target;
    const uint8_t *record;
    const struct listed_cell *rows, *end;
    const struct listed_tap *lines;
    int64_t count, apart;
    bool stream;
};

/* Constants, of which each combination has its own loop. */
struct shape {
    int type, op, vectors;
    bool keeps_nan, stream;
};

/* One row of the first plane. */
struct row_in_hand {
    const void *source;
    const uint8_t *record;
    const struct listed_tap *lines, *end;
    int64_t apart; /* in elements */
    int32_t number;
};

#define EACH_VECTOR(v) UNROLLED (int v = 0; v < shape.vectors; v++)
#define EACH_TAP(picks) for (const int32_t *picks = piece->picks; picks < piece->end; picks += VL)

INLINE void join_line(struct shape shape, bool is_first, const struct row_in_hand *row, const struct row_piece *piece,
                      const struct listed_tap *line, vf columns[TOGETHER][2], vf probe[TOGETHER]) {
    const char *from = element(row->source, (int64_t)line->offset + piece->source, shape.type);
    vf x[TOGETHER][2];
    EACH_OF_FOUR(u) {
        from = opaque(element(from, u ? row->apart : 0, shape.type));
        EACH_VECTOR (v) {
            if (shape.op < MAX_BACKWARD || is_first) prefetch(from, AHEAD + 64 * v);
            x[u][v] = load_some(shape.type, element(from, v * VL, shape.type), piece->loads[v]);
            if (shape.op == MEAN_BACKWARD) x[u][v] *= line->weight;
            columns[u][v] = is_first          ? x[u][v]
                            : shape.op == MAX ? join(MAX, shape.keeps_nan, columns[u][v], ALL_LANES, x[u][v])
                                              : columns[u][v] + x[u][v];
        }
        if (shape.op == MAX && shape.vectors == 2) probe[u] += x[u][0] * x[u][1];
        else if (shape.op == MAX && u % 2) probe[u - is_first] += x[u][0] * x[u - 1][0];
    }
}

INLINE void reduce_piece(struct shape shape, const struct row_in_hand *row, const struct row_piece *piece,
                         vf value[TOGETHER], vf probe[TOGETHER]) {
    vf columns[TOGETHER][2];
    join_line(shape, true, row, piece, row->lines, columns, probe);
    for (const struct listed_tap *line = row->lines + 1; line < row->end; line++)
        join_line(shape, false, row, piece, line, columns, probe);
    if (shape.op == MEAN_BACKWARD) EACH_OF_FOUR(u) columns[u][0] *= vf_load(piece->weights);
    EACH_TAP(picks) {
        const vi lanes = vi_load(picks);
        EACH_OF_FOUR(u) {
            const vf x = shape.vectors == 1 ? (vf)vi_permute((vi)columns[u][0], lanes)
                                            : pick(columns[u][0], columns[u][1], lanes);
            value[u] = join(shape.op, shape.keeps_nan, value[u], vi_less(vi_splat(-1), lanes), x);
        }
    }
    if (shape.op == MEAN) EACH_OF_FOUR(u) value[u] /= vf_load(piece->weights) * (float)row->number;
}

/* Each element gets the gradients of the windows that it won. */
INLINE void claim_piece(struct shape shape, const struct row_in_hand *row, const struct row_piece *piece,
                        vf value[TOGETHER]) {
    const vi codes = (lane_numbers() + (row->number + piece->target)) & 0xff;
    for (const struct listed_tap *line = row->lines; line < row->end; line++) {
        int64_t at = (int64_t)line->offset + piece->source;
        vi shares[TOGETHER], winners[TOGETHER];
        EACH_OF_FOUR(u) {
            at = (int64_t)opaque((const void *)(u ? at + row->apart : at));
            shares[u] = (vi)load_some(shape.type, element(row->source, at, shape.type), piece->loads[0]);
            winners[u] = (vi)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(piece->loads[0], row->record + at));
        }
        EACH_TAP(picks) {
            const vi lanes = vi_load(picks), wanted = codes | (lanes & 0x100); /* with no tap, no byte is that */
            EACH_OF_FOUR(u)
            value[u] =
                add_where(value[u], vi_equal(vi_permute(winners[u], lanes), wanted), (vf)vi_permute(shares[u], lanes));
        }
    }
}

/* Pieces follow each other in the target. To be streamed, they wait here until they fill a cache line. */
struct writer {
    char *to;
    int64_t apart; /* in bytes */
    int filled;    /* lanes of the line at `to` */
    vmask own;     /* of that line: the first one of a tile starts with another's */
    vf line[TOGETHER];
};

INLINE void write_piece(struct shape shape, struct writer *w, const struct row_piece *piece, const vf value[TOGETHER]) {
    char *to = w->to;
#define EACH_TARGET(u) UNROLLED (int u = 0; u < TOGETHER; u++, to = (char *)opaque(to + w->apart))
    if (!shape.stream) {
        const vmask stores = piece->stores;
        w->to = element(to, piece->count, shape.type);
        EACH_TARGET(u) prefetch(to, AHEAD / 2), store_some(shape.type, to, stores, value[u]);
        return;
    }
    const vi lanes = lane_numbers() - w->filled;
    vf turned[TOGETHER];
    EACH_OF_FOUR(u) {
        turned[u] = (vf)vi_permute((vi)value[u], lanes);
        w->line[u] = vf_select(vi_less(lanes, (vi){0}), w->line[u], turned[u]);
    }
    if ((w->filled += piece->count) < VL) return;
    if (w->own == ALL_LANES) {
        EACH_TARGET(u) stream_vector(to, (vi)w->line[u]);
    } else {
        EACH_TARGET(u) store_some(F32, to, w->own, w->line[u]);
    }
    EACH_OF_FOUR(u) w->line[u] = turned[u];
    w->to += 4 * VL, w->filled -= VL, w->own = ALL_LANES;
}

/* Returns whether it may have dropped NaN. */
INLINE bool pool_planes(struct shape shape, const struct tile *tile) {
    const struct permuted_plan *plan = tile->plan;
    struct writer writer = {.to = element(tile->target, tile->rows->target, shape.type),
                            .apart = tile->apart * plan->target_plane * size_of(shape.type)};
    if (shape.stream) {
        writer.filled = (uintptr_t)writer.to / 4 % VL;
        writer.to -= 4 * writer.filled, writer.own = ~first_lanes(writer.filled);
    }
    const int64_t apart = tile->apart * plan->source_plane;
    vf probe[TOGETHER] = {0};
    for (int64_t plane = 0; plane < tile->count * plan->source_plane; plane += plan->source_plane)
        for (const struct listed_cell *cell = tile->rows; cell < tile->end; cell++) {
            const struct row_in_hand row = {element(tile->source, plane + cell->source, shape.type),
                                            element(tile->record, plane + cell->source, U8),
                                            tile->lines + cell->first_tap,
                                            tile->lines + cell->end_tap,
                                            apart,
                                            cell->number};
            for (const struct row_piece *next = plan->pieces; next < plan->end; next++) {
                const struct row_piece piece = *next;
                vf value[TOGETHER];
                EACH_OF_FOUR(u) value[u] = start_of(shape.op);
                if (shape.op == MAX_BACKWARD) claim_piece(shape, &row, &piece, value);
                else if (row.lines < row.end) reduce_piece(shape, &row, &piece, value, probe);
                write_piece(shape, &writer, &piece, value);
            }
        }
    if (shape.stream) EACH_OF_FOUR(u)
    store_some(F32, writer.to + u * writer.apart, writer.own & first_lanes(writer.filled), writer.line[u]);
    return holds_nan(probe);
}

#define POOL(type, op, vectors, keeps_nan, stream) \
    pool_planes((struct shape){type, op, vectors, keeps_nan, stream}, tile)
#define PLANES_FUNCTION(name, op, ...) \
    static bool name(const struct tile *tile) { \
        if (op >= MAX_BACKWARD && tile->stream) return POOL(F32, op, __VA_ARGS__, true); \
        if (tile->plan->type == F32) return POOL(F32, op, __VA_ARGS__, false); \
        return tile->plan->type == BF16 ? POOL(BF16, op, __VA_ARGS__, false) : POOL(F16, op, __VA_ARGS__, false); \
    }
PLANES_FUNCTION(narrow_maxima, MAX, 1, false)
PLANES_FUNCTION(wide_maxima, MAX, 2, false)
PLANES_FUNCTION(maxima_with_nan, MAX, 2, true)
PLANES_FUNCTION(narrow_means, MEAN, 1, false)
PLANES_FUNCTION(wide_means, MEAN, 2, false)
PLANES_FUNCTION(max_gradients, MAX_BACKWARD, 1, false)
PLANES_FUNCTION(mean_gradients, MEAN_BACKWARD, 1, false)

static void pool_from(struct tile tile, int64_t plane, int64_t count, int64_t apart) {
    static bool (*const loops[][2])(const struct tile *) = {[MAX] = {narrow_maxima, wide_maxima},
                                                            [MEAN] = {narrow_means, wide_means},
                                                            [MAX_BACKWARD] = {max_gradients},
                                                            [MEAN_BACKWARD] = {mean_gradients}};
    const struct permuted_plan *plan = tile.plan;
    tile.source = element(tile.source, plane * plan->source_plane, plan->type);
    tile.record = element(tile.record, plane * plan->source_plane, U8);
    tile.target = element(tile.target, plane * plan->target_plane, plan->type);
    tile.count = count, tile.apart = apart, tile.stream &= apart == plan->apart;
    if (loops[plan->op][plan->vectors - 1](&tile)) maxima_with_nan(&tile);
}

static int64_t long_tiles(const struct permuted_plan *plan) { return ceil_div(plan->apart, plan->tile_planes); }

/* The planes after the four long runs go four adjacent ones at a time, and then singly. */
static void pool_tile(const void *context, void *scratch, int64_t task) {
    struct tile tile = *(const struct tile *)context;
    const struct permuted_plan *plan = tile.plan;
    const int64_t row = next_digit(&task, ceil_div(plan->rows, plan->tile_rows)) * plan->tile_rows;
    const int64_t first = task * plan->tile_planes, late = (plan->apart + task - long_tiles(plan)) * TOGETHER;
    (void)scratch;
    tile.end = tile.rows + min(row + plan->tile_rows, plan->rows), tile.rows += row;
    if (first < plan->apart) pool_from(tile, first, min(plan->tile_planes, plan->apart - first), plan->apart);
    else if (late + TOGETHER <= plan->planes) pool_from(tile, late, 1, 1);
    else
        for (int64_t plane = late; plane < plan->planes; plane++) pool_from(tile, plane, 1, 0);
}

KERNEL(permuted) {
    const struct tile all = {.plan = plan,
                             .source = (void *)args[0],
                             .target = (void *)args[1],
                             .record = (void *)args[2],
                             .rows = (void *)args[3],
                             .lines = (void *)args[4],
                             .stream = plan->stream && args[1] % 4 == 0};
    const int64_t tiles = long_tiles(plan) + ceil_div(plan->planes, TOGETHER) - plan->apart;
    return parallel(threads, (struct work){pool_tile, &all, tiles * ceil_div(plan->rows, plan->tile_rows), 0, 0});
}
#endif
