/* Winograd's 3x3 convolution: F(4,3) at the points 0, +-5/8, +-3/2 and infinity, and F(2,3) at 0, +-1 and infinity.
 * Both are exact on integers. F(2,3) has its weights doubled on each axis. F(4,3) then takes the points +-1 and +-2,
 * and gives 576 times each sum modulo 2^32, which determines a sum of up to 26 bits: more channels go in several
 * rounds. */
#include "convolution.h"
#include "simd/functions.h"

#define P 0.625f
#define Q 1.5f
#define ONE_NINTH 0x38e38e39u /* modulo 2^32 */
typedef uint16_t halves __attribute__((vector_size(4 * VL)));

INLINE vi add(int type, vi a, vi b) {
    return type == F32 ? (vi)((vf)a + (vf)b) : type == S16 ? (vi)((halves)a + (halves)b) : (vi)((vu)a + (vu)b);
}
INLINE vi subtract(int type, vi a, vi b) {
    return type == F32 ? (vi)((vf)a - (vf)b) : type == S16 ? (vi)((halves)a - (halves)b) : (vi)((vu)a - (vu)b);
}

INLINE void transform_source(int m, int type, const int32_t *from, int64_t from_step, int32_t *to, int64_t to_step) {
    vi in[6], out[6];
    UNROLLED (int i = 0; i < m + 2; i++) in[i] = vi_load(from + i * from_step);
    if (m == 2) {
        out[0] = subtract(type, in[2], in[0]), out[1] = add(type, in[2], in[1]);
        out[2] = subtract(type, in[2], in[1]), out[3] = subtract(type, in[3], in[1]);
    } else if (type == S16) {
        const halves *d = (const halves *)in, p_even = d[4] - 4 * d[2], p_odd = d[3] - 4 * d[1], q_even = d[4] - d[2],
                     q_odd = d[3] - d[1];
        out[0] = (vi)(4 * (d[0] - d[2]) + q_even), out[5] = (vi)(d[5] - d[3] - 4 * q_odd);
        out[1] = (vi)(p_even + p_odd), out[2] = (vi)(p_even - p_odd);
        out[3] = (vi)(q_even + 2 * q_odd), out[4] = (vi)(q_even - 2 * q_odd);
    } else {
        const vf *d = (const vf *)in;
        const vf p_even = d[4] - Q * Q * d[2], p_odd = d[3] - Q * Q * d[1], q_even = d[4] - P * P * d[2],
                 q_odd = d[3] - P * P * d[1];
        out[0] = (vi)(P * P * Q * Q * d[0] + (d[4] - (P * P + Q * Q) * d[2]));
        out[1] = (vi)(p_even + P * p_odd), out[2] = (vi)(p_even - P * p_odd);
        out[3] = (vi)(q_even + Q * q_odd), out[4] = (vi)(q_even - Q * q_odd);
        out[5] = (vi)(P * P * Q * Q * d[1] + (d[5] - (P * P + Q * Q) * d[3]));
    }
    UNROLLED (int i = 0; i < m + 2; i++) vi_store(to + i * to_step, out[i]);
}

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

/* Both are (points, tiles, channels). The odd line between points keeps them in different cache sets. */
struct scratch {
    int32_t *sources, *products;
    struct row_place *rows;
    int64_t source_pitch, source_point, product_pitch, product_point;
};

static struct scratch carve(const struct convolution_plan *plan, struct arena *arena) {
    const int64_t m = plan->winograd, tiles = tile_size(&plan->patch) / (m * m);
    struct scratch s = {.source_pitch = round_up(plan->patch.words, VL), .product_pitch = plan->tile_panels * PANEL};
    s.source_point = round_up(tiles * s.source_pitch, 2 * LINE) + LINE,
    s.product_point = round_up(tiles * s.product_pitch, 2 * LINE) + LINE;
    s.sources = take(arena, 4 * (m + 2) * (m + 2) * s.source_point);
    s.products = take(arena, 4 * (m + 2) * (m + 2) * s.product_point);
    s.rows = take(arena, tiles * sizeof *s.rows);
    return s;
}

size_t winograd_bytes(const struct convolution_plan *plan) {
    struct arena needed = {0};
    carve(plan, &needed);
    return needed.used;
}

INLINE void transform_tile(int m, int type, const struct scratch *s, const int32_t *from, int64_t row_pitch,
                           int64_t pitch, int32_t *to) {
    const int side = m + 2;
    for (int64_t i = 0; i < s->source_pitch; i += VL) {
        _Alignas(64) int32_t half[6 * 6 * VL];
        _Pragma("GCC unroll 1") for (int x = 0; x < side; x++)
            transform_source(m, type, from + x * pitch + i, row_pitch, half + x * VL, side * VL);
        _Pragma("GCC unroll 1") for (int y = 0; y < side; y++)
            transform_source(m, type, half + y * side * VL, VL, to + y * side * s->source_point + i, s->source_point);
    }
}

INLINE void restore_tile(int m, int type, const struct task *task, const struct scratch *s, const int32_t *from,
                         const int64_t at[AXES], bool continues) {
    const int side = m + 2, height = (int)min(m, task->tile.count[H] - at[H]),
              width = (int)min(m, task->tile.count[W] - at[W]);
    const struct finish finish = task->finish;
    const int64_t first = finish.out ? target_offset(task, at) + task->channel : sums_offset(task, at);
    const int64_t pitch = finish.out ? task->plan->target.block : task->pitch;
    const int64_t row_pitch = pitch * (finish.out ? task->plan->patch.axes[W].target : task->tile.count[W]);
    int32_t *to = finish.out ? finish.out : task->sums;
    for (int64_t i = 0; i < task->channels; i += VL) {
        const int bytes = 4 * (int)min(VL, task->channels - i);
        const vi bias = task->bias ? load_bytes(task->bias + task->channel + i, bytes) : (vi){0};
        vi half[4][6], out[4];
        _Pragma("GCC unroll 1") for (int x = 0; x < side; x++) {
            transform_products(m, type, from + x * s->product_point + i, side * s->product_point, out);
            UNROLLED (int y = 0; y < m; y++) half[y][x] = out[y];
        }
        for (int y = 0; y < height; y++) {
            transform_products(m, type, (const int32_t *)half[y], VL, out);
            UNROLLED (int x = 0; x < m; x++) {
                if (x >= width) break;
                const int64_t place = first + y * row_pitch + x * pitch + i;
                const vi sum = type == F32 ? out[x] : m == 2 ? out[x] >> 2 : (vi)((vu)out[x] * ONE_NINTH) >> 6;
                vi v = add(type, sum, type != F32 && continues ? load_bytes(to + place, bytes) : bias);
                if (type == F32 && finish.residual)
                    v = (vi)((vf)v + finish.scale * (vf)load_bytes(finish.residual + place, bytes));
                if (type == F32 && finish.out) v = (vi)vf_clamp((vf)v, vf_splat(finish.low), vf_splat(finish.high));
                store_bytes(to + place, v, bytes);
            }
        }
    }
}

static void multiply_points(const struct task *task, const struct scratch *s, int64_t tiles, int64_t start,
                            int64_t end) {
    const struct convolution_plan *plan = task->plan;
    const int64_t points = (plan->winograd + 2) * (plan->winograd + 2), run = plan->patch.words * plan->width;
    const int64_t chunk = ceil_div(end - start, ceil_div(end - start, CHUNK_WORDS));
    struct segment segment = {0};
    struct product p = {.dot = plan->patch.dot,
                        .rows = s->rows,
                        .row_count = tiles,
                        .segments = &segment,
                        .segment_count = 1,
                        .step = 1,
                        .width = plan->width,
                        .dense = true,
                        .next_bytes = 4};
    const int32_t *weights = (const int32_t *)task->weights + task->panel * points * run;
    for (int64_t point = 0; point < points; point++)
        for (int64_t panel = 0; panel < task->panels; panel++)
            for (int64_t first = start; first < end; first += chunk) {
                segment = (struct segment){first, 0, min(chunk, end - first)};
                p.lanes = (int)round_up(min(PANEL, task->channels - panel * PANEL), VL), p.continues = first > start;
                p.a = s->sources + point * s->source_point,
                p.b = weights + (panel * points + point) * run + first * plan->width;
                p.partial = s->products + point * s->product_point + panel * PANEL;
                p.next = first + chunk < end
                             ? p.b + chunk * plan->width
                             : weights + (panel + 1 < task->panels ? (panel + 1) * points + point : point + 1) * run +
                                   start * plan->width;
                multiply(&p);
            }
}

INLINE void convolve_tiles(int m, bool integers, const struct task *task) {
    const struct scratch s = carve(task->plan, &(struct arena){task->scratch, 0});
    const struct patch_axis *axes = task->plan->patch.axes;
    const int64_t count[AXES] = {task->tile.count[N], 1, ceil_div(task->tile.count[H], m),
                                 ceil_div(task->tile.count[W], m)};
    int64_t at[AXES] = {0}, tiles = 0;
    do {
        const int32_t *from = task->patch + at[N] * axes[N].pitch + m * (at[H] * axes[H].pitch + at[W] * axes[W].pitch);
        s.rows[tiles] = (struct row_place){tiles * s.source_pitch, tiles * s.product_pitch, 0};
        if (task->new_patch)
            transform_tile(m, integers ? S16 : F32, &s, from, axes[H].pitch, axes[W].pitch,
                           s.sources + s.rows[tiles].a);
    } while (tiles++, next_position(at, count, AXES));
    for (int64_t start = 0, words = task->plan->patch.words, round = task->plan->chunk_words; start < words;
         start += round) {
        multiply_points(task, &s, tiles, start, min(start + round, words));
        const int32_t *products = s.products;
        do
            restore_tile(m, integers ? S32 : F32, task, &s, products, (int64_t[]){at[N], 0, m * at[H], m * at[W]},
                         start);
        while (products += s.product_pitch, next_position(at, count, AXES));
    }
}

void convolve_winograd(const struct task *task) {
    if (task->plan->patch.dot == PAIRS)
        task->plan->winograd == 2 ? convolve_tiles(2, true, task) : convolve_tiles(4, true, task);
    else if (task->plan->winograd == 2) convolve_tiles(2, false, task);
    else convolve_tiles(4, false, task);
}

struct packing {
    const struct winograd_weights_plan *plan;
    const float *weights;
    void *packed;
};

INLINE void pack_panel(int type, const struct packing *job, int64_t panel) {
    const struct winograd_weights_plan plan = *job->plan;
    for (int64_t i = 0; i < plan.run; i += VL) {
        vf taps[9];
        UNROLLED (int k = 0; k < 9; k++)
            taps[k] = vf_load(job->weights + (9 * panel + (plan.flip ? 8 - k : k)) * plan.run + i) - plan.zero_point;
        for (int y = 0; y < plan.side; y++) {
            vf row[3];
            UNROLLED (int x = 0; x < 3; x++)
                row[x] =
                    plan.matrix[y][0] * taps[x] + plan.matrix[y][1] * taps[3 + x] + plan.matrix[y][2] * taps[6 + x];
            for (int x = 0; x < plan.side; x++) {
                const vf v = plan.matrix[x][0] * row[0] + plan.matrix[x][1] * row[1] + plan.matrix[x][2] * row[2];
                void *to = element(job->packed, ((panel * plan.side + y) * plan.side + x) * plan.run + i, type);
                store_lanes(to, type == F32 ? (vi)v : to_integer(v), type, VL);
            }
        }
    }
}

static void pack_task(const void *context, void *scratch, int64_t panel) {
    const struct packing *job = context;
    (void)scratch;
    if (job->plan->type == F32) pack_panel(F32, job, panel);
    else pack_panel(S16, job, panel);
}

KERNEL(winograd_weights) {
    return parallel(threads, (struct work){pack_task, &(struct packing){plan, (const float *)args[0], (void *)args[1]},
                                           plan->panels, 0, 0});
}
