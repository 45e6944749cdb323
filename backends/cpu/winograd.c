/* Winograd's convolution: F(4,3) at the points 0, +-5/8, +-3/2 and infinity, and F(2,3) at 0, +-1 and infinity.
 * Both are exact on integers. F(2,3) has its weights doubled on each axis. F(4,3) then takes the points +-1 and +-2,
 * and gives 576 times each sum modulo 2^32, which determines a sum of up to 26 bits: more channels go in several
 * rounds. A window other than 3x3 comes in pieces, which the products sum over as they do over channels. */
#include "winograd.h"

#include "simd/functions.h"

#define ONE_THIRD 0xaaaaaaabu /* modulo 2^32 */

INLINE void transform_products(int m, int type, const int32_t *from, int64_t step, vi out[4]) {
    vi in[6];
    UNROLLED (int i = 0; i < m + 2; i++) in[i] = vi_load(from + i * step);
    if (m == 2) {
        out[0] = add(type, add(type, in[0], in[1]), in[2]), out[1] = add(type, subtract(type, in[1], in[2]), in[3]);
        return;
    }
    if (type == S32) {
        const vu *d = (const vu *)in, p_sum = d[1] + d[2], p_gap = d[1] - d[2], q_sum = d[3] + d[4],
                 q_gap = d[3] - d[4];
        out[0] = (vi)(d[0] + q_sum - 4 * p_sum), out[1] = (vi)(2 * q_gap - 4 * p_gap);
        out[2] = (vi)(4 * (q_sum - p_sum)), out[3] = (vi)(4 * (2 * q_gap - p_gap + d[5]));
        return;
    }
    const vf *d = (const vf *)in, p_sum = d[1] + d[2], p_gap = d[1] - d[2], q_sum = d[3] + d[4], q_gap = d[3] - d[4];
    out[0] = (vi)(d[0] + p_sum + q_sum), out[1] = (vi)(P * p_gap + Q * q_gap);
    out[2] = (vi)(P * P * p_sum + Q * Q * q_sum), out[3] = (vi)(P * P * P * p_gap + (Q * Q * Q * q_gap + d[5]));
}

/* Constants, of which each combination has its own loops. Unless `planar`, one axis alone is transformed. */
struct method {
    int m;
    bool planar, integers;
};

INLINE int64_t source_chunks(const struct convolution_plan *plan) { return ceil_div(plan->patch.words, COMPACT_WORDS); }

static struct transformed carve(const struct convolution_plan *plan, struct arena *arena) {
    const int64_t points = plan->winograd->rows * plan->winograd->side;
    const int64_t groups = ceil_div(plan->tile_panels, panels_per_group(plan));
    int64_t tiles = 1;
    for (const struct patch_axis *a = plan->patch.axes; a < plan->patch.axes + AXES; a++)
        tiles *= a->period > 1 ? ceil_div(a->tile, a->period) * a->dilation : a->tile;
    if (plan->compact) tiles = COMPACT_TILES;
    struct transformed s = {.source_pitch = round_up(groups * plan->winograd->piece_count * plan->patch.words, VL),
                            .source_chunk = COMPACT_WORDS,
                            .product_pitch = plan->tile_panels * plan->width};
    s.source_point = round_up(tiles * s.source_pitch, 2 * LINE) + LINE,
    s.product_point = round_up(tiles * s.product_pitch, 2 * LINE) + LINE;
    if (plan->compact)
        s.source_pitch = COMPACT_WORDS, s.source_point = tiles * COMPACT_WORDS,
        s.source_chunk = points * s.source_point;
    s.sources = take(arena, 4 * (plan->compact ? source_chunks(plan) * s.source_chunk : points * s.source_point));
    s.products = take(arena, 4 * points * s.product_point);
    if (plan->by_rows) s.weights = take(arena, rows_of_weights_bytes(plan));
    s.rows = take(arena, tiles * sizeof *s.rows);
    return s;
}

size_t winograd_bytes(const struct convolution_plan *plan) {
    struct arena needed = {0};
    carve(plan, &needed);
    return needed.used;
}

/* To the first target of the next tile. Each period of a transformed axis holds `dilation` tiles, which interleave. */
INLINE bool next_tile(const struct task *task, int64_t at[AXES]) {
    for (int axis = W; axis >= N; axis--) {
        const int64_t period = task->plan->patch.axes[axis].period, dilation = task->plan->patch.axes[axis].dilation;
        if (period > 1 && (dilation == 1 || at[axis] % period == dilation - 1)) at[axis] += period - dilation;
        if (++at[axis] < task->tile.count[axis]) return true;
        at[axis] = 0;
    }
    return false;
}

/* The last vector spills into the place of what is transformed next. */
INLINE void transform_piece(struct method method, const struct window_piece piece, const int32_t *from, int64_t down,
                            int64_t across, int64_t words, int32_t *to, int64_t point, int64_t chunk) {
    const int m = method.m, side = m + 2, type = method.integers ? S16 : F32;
    _Alignas(64) int32_t half[6 * 6 * VL];
    if (method.planar && piece.end[1] - piece.first[1] < side) memset(half, 0, sizeof half);
    for (int64_t i = 0; i < words; i += VL) {
        if (!method.planar) {
            transform_source(m, type, from + i, across, to + i, point);
            continue;
        }
        if (i && i % COMPACT_WORDS == 0) to += chunk - COMPACT_WORDS;
        transform_square(m, type, from + i, down, across, piece, half, to + i, point);
    }
}

/* Where the lanes of a vector come from, if it holds the words of several pieces. Each run fills it to its end. */
struct gathered {
    int count;
    int64_t places[VL]; /* of lane 0, which may be just before the patch */
    vmask lanes[VL];
};

static void gather_pieces(const struct convolution_plan *plan, int64_t first, struct gathered *g) {
    const int64_t words = plan->patch.words, end = min(ceil_div(first + VL, words), plan->winograd->piece_count);
    g->count = 0;
    for (int64_t piece = first / words; piece < end; piece++) {
        const int64_t lane = piece * words - first, place = plan->winograd->pieces[piece].place - lane;
        if (g->count && g->places[g->count - 1] == place) continue;
        g->places[g->count] = place, g->lanes[g->count++] = vi_less(vi_splat((int32_t)lane - 1), lane_numbers());
    }
}

INLINE void transform_gathered(struct method method, const struct gathered *g, const int32_t *from, int64_t down,
                               int64_t across, int32_t *to, int64_t point) {
    const int m = method.m, side = m + 2, type = method.integers ? S16 : F32;
    const int columns = method.planar ? side : 1;
    const int64_t step = method.planar ? down : across;
    _Alignas(64) int32_t half[6 * 6 * VL];
    _Pragma("GCC unroll 1") for (int x = 0; x < columns; x++, from += across) {
        vi in[6];
        UNROLLED (int i = 0; i < side; i++) in[i] = vi_load(from + g->places[0] + i * step);
        for (int run = 1; run < g->count; run++)
            UNROLLED (int i = 0; i < side; i++)
                in[i] = vi_select(g->lanes[run], vi_load(from + g->places[run] + i * step), in[i]);
        transform_line(m, type, in, method.planar ? half + x * VL : to, method.planar ? side * VL : point);
    }
    _Pragma("GCC unroll 1") for (int y = 0; y < side * method.planar; y++)
        transform_source(m, type, half + y * side * VL, VL, to + y * side * point, point);
}

INLINE void transform_tiles(struct method method, const struct task *task, const struct transformed *s) {
    const struct convolution_plan *plan = task->plan;
    const struct patch_axis *axes = plan->patch.axes;
    const struct window_piece *pieces = plan->winograd->pieces, *end = pieces + plan->winograd->piece_count;
    const int64_t words = plan->patch.words, groups = ceil_div(task->panels, panels_per_group(plan));
    int64_t at[AXES] = {0}, moves[AXES], steps[2]; /* in the patch: for one target, and within a tile */
    for (int axis = N; axis < AXES; axis++) moves[axis] = axes[axis].stride / axes[axis].period * axes[axis].pitch;
    for (int i = 0; i < 2; i++) steps[i] = moves[plan->transformed[i]] * axes[plan->transformed[i]].dilation;
#define TILE (task->patch + at[N] * moves[N] + at[D] * moves[D] + at[H] * moves[H] + at[W] * moves[W])
    if (groups == 1 && words % VL && end - pieces > 1) {
        for (int64_t first = 0; first < (end - pieces) * words; first += VL) {
            struct gathered g;
            gather_pieces(plan, first, &g);
            int32_t *to = s->sources + first;
            do transform_gathered(method, &g, TILE, steps[0], steps[1], to, s->source_point);
            while (to += s->source_pitch, next_tile(task, at));
        }
        return;
    }
    int32_t *row = s->sources;
    do {
        const int32_t *from = TILE;
        int32_t *to = row;
        for (int64_t group = 0; group < groups; group++, from += words)
            for (const struct window_piece *piece = pieces; piece < end; piece++, to += words)
                transform_piece(method, *piece, from + piece->place, steps[0], steps[1], words, to, s->source_point,
                                s->source_chunk);
    } while (row += s->source_pitch, next_tile(task, at));
}

INLINE int64_t result_offset(const struct task *task, const int64_t at[AXES]) {
    return task->finish.out ? target_offset(task, at) + task->channel : sums_offset(task, at);
}

/* From a transformed sum of integers to the sum itself. */
INLINE vi divide_exactly(struct method method, vi v) {
    if (method.m == 2) return v >> 2;
    return method.planar ? (vi)((vu)v * (ONE_THIRD * ONE_THIRD)) >> 6 : (vi)((vu)v * ONE_THIRD) >> 3;
}

INLINE void restore_tile(struct method method, const struct task *task, const struct transformed *s,
                         const int32_t *from, int64_t first, const int64_t steps[2], const int size[2],
                         bool continues) {
    const int m = method.m, side = m + 2, type = method.integers ? S32 : F32, height = size[0], width = size[1];
    const int64_t down = steps[0], across = steps[1], point = s->product_point;
    const struct finish finish = task->finish;
    int32_t *to = finish.out ? finish.out : task->sums;
    for (int64_t i = 0; i < task->channels; i += VL) {
        const int bytes = 4 * (int)min(VL, task->channels - i);
        const vi bias = task->bias ? load_bytes(task->bias + task->channel + i, bytes) : (vi){0};
        vi half[4][6], out[4];
        _Pragma("GCC unroll 1") for (int x = 0; x < side * method.planar; x++) {
            transform_products(m, type, from + x * point + i, side * point, out);
            UNROLLED (int y = 0; y < m; y++) half[y][x] = out[y];
        }
        for (int y = 0; y < (method.planar ? height : 1); y++) {
            if (method.planar) transform_products(m, type, (const int32_t *)half[y], VL, out);
            else transform_products(m, type, from + i, point, out);
            UNROLLED (int x = 0; x < m; x++) {
                if (x >= width) break;
                const int64_t place = first + y * down + x * across + i;
                if (!finish.stream) prefetch(to, 4 * (place + m * across)); /* for the next tile */
                const vi sum = type == F32 ? out[x] : divide_exactly(method, out[x]);
                vi v = add(type, sum, type != F32 && continues ? load_bytes(to + place, bytes) : bias);
                if (type == F32 && finish.residual)
                    v = (vi)((vf)v + finish.scale * (vf)load_bytes(finish.residual + place, bytes));
                if (type == F32 && finish.out) v = (vi)vf_clamp((vf)v, vf_splat(finish.low), vf_splat(finish.high));
                if (type == F32 && finish.stream) stream_vector(to + place, v);
                else store_bytes(to + place, v, bytes);
            }
        }
    }
}

INLINE void restore_tiles(struct method method, const struct task *task, const struct transformed *s, bool continues) {
    const int32_t *axes = task->plan->transformed, *products = s->products;
    int64_t at[AXES] = {0}, dilations[2], steps[2];
    for (int i = 0; i < 2; i++) {
        int64_t next[AXES] = {0};
        next[axes[i]] = dilations[i] = task->plan->patch.axes[axes[i]].dilation;
        steps[i] = result_offset(task, next) - result_offset(task, at);
    }
    do {
        int size[2] = {method.m, method.m};
        UNROLLED (int i = !method.planar; i < 2; i++)
            while (at[axes[i]] + (size[i] - 1) * dilations[i] >= task->tile.count[axes[i]]) size[i]--;
        restore_tile(method, task, s, products, result_offset(task, at), steps, size, continues);
    } while (products += s->product_pitch, next_tile(task, at));
}

INLINE void convolve_tiles(struct method method, const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const struct transformed s = carve(plan, &(struct arena){task->scratch, 0});
    int64_t at[AXES] = {0}, tiles = 0;
    do s.rows[tiles] = (struct row_place){tiles * s.source_pitch, tiles * s.product_pitch, 0};
    while (tiles++, next_tile(task, at));
    if (task->new_patch && plan->compact && tiles < COMPACT_TILES) /* what is left there could be slow to multiply */
        memset(s.sources, 0, 4 * source_chunks(plan) * s.source_chunk);
    if (task->new_patch) transform_tiles(method, task, &s);
    const int64_t words = plan->winograd->piece_count * plan->patch.words, round = plan->chunk_words;
    for (int64_t start = 0; start < words; start += round) {
        if (VL == 16 && plan->compact) multiply_compact(task, &s);
        else if (plan->by_rows) multiply_by_rows(task, &s, tiles);
        else multiply_points(task, &s, tiles, start, min(start + round, words));
        restore_tiles(method, task, &s, start);
    }
}

void convolve_winograd(const struct task *task) {
#define CONVOLVE(m, planar) \
    (task->plan->patch.dot == PAIRS ? convolve_tiles((struct method){m, planar, true}, task) \
                                    : convolve_tiles((struct method){m, planar, false}, task))
    if (task->plan->winograd->rows == 1) CONVOLVE(4, false);
    else if (task->plan->winograd->side == 4) CONVOLVE(2, true);
    else CONVOLVE(4, true);
}
