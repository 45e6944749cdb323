/* Local response normalisation. Lines are staged as f32 in a ring, with zeros around each segment, so that a window
 * is a list of places to add up whatever the layout. Each window is summed afresh: a running sum loses small values. */
#include "lrn.h"

enum { TOGETHER = 4, STRIDE = TOGETHER * VL };
#define EACH(u) UNROLLED (int u = 0; u < TOGETHER; u++)

enum stage { PARTIAL_SUM, NORMALISE, PREPARE_GRADIENT, FINISH_GRADIENT };

struct scratch {
    bool *ready;
    int32_t *real;     /* all ones in the lanes that hold an element */
    float *x, *scaled; /* rings: the source, and diff_dst times the factor */
    float *spread;     /* a ring of what each element adds to its neighbours' gradients */
    float *partial, *out;
    const float **terms;
};

static struct scratch carve(const struct job *job, struct arena *arena) {
    const struct lrn_plan *plan = job->plan;
    const size_t line = 4 * job->line_floats, ring = line * job->ring, margin = 4 * job->margin;
    struct scratch scratch;
    scratch.ready = take(arena, 1);
    scratch.real = take(arena, plan->backward * line);
    scratch.x = element(take(arena, ring), margin, U8);
    scratch.scaled = element(take(arena, plan->backward * ring), margin, U8);
    scratch.spread = element(take(arena, plan->backward * ring), margin, U8);
    scratch.partial = element(take(arena, line), margin, U8);
    scratch.out = take(arena, line);
    scratch.terms = take(arena, (job->ring + plan->along[0] + plan->along[1]) * sizeof *scratch.terms);
    return scratch;
}

static float *ring_line(const struct job *job, float *ring, int64_t line) {
    return ring + line % job->ring * job->line_floats;
}

static void read_line(const struct lrn_plan *plan, const struct tile *tile, float *to, const void *tensor,
                      int64_t line) {
    const int64_t at = tile->offset + line * plan->lines.stride;
    for (int64_t lane = 0; lane < tile->real_lanes; lane += plan->block) {
        const void *from = element(tensor, at + lane / plan->block * plan->lanes.stride, plan->type);
        const struct runs runs = {
            from,       NULL, plan->segments.stride, tile->segments, min(plan->block, tile->real_lanes - lane),
            plan->type, 0};
        read_runs((int32_t *)to + lane, plan->pitch, &runs);
    }
}

/* What is read after this line: the next one, or if there is only one, the next tile's. */
INLINE struct prefetcher next_line(const struct lrn_plan *plan, const struct tile *tile, const void *tensor,
                                   int64_t line) {
    const int64_t size = size_of(plan->type), length = min(plan->block, tile->lanes);
    const void *first = element(tensor, tile->offset + line * plan->lines.stride + tile->ahead, plan->type);
    if (length != plan->segments.stride)
        return prefetcher(first, length * size, plan->segments.stride * size, tile->segments);
    return prefetcher(first, tile->segments * length * size, plan->lanes.stride * size,
                      ceil_div(tile->lanes, plan->block));
}

static void write_line(const struct job *job, const struct tile *tile, const struct scratch *scratch, int64_t line) {
    const struct lrn_plan *plan = job->plan;
    const int type = plan->type;
    const int64_t at = tile->offset + line * plan->lines.stride, stride = plan->segments.stride;
    zero_runs(scratch->out + tile->real_lanes, tile->lanes > tile->real_lanes ? tile->segments : 0, 4 * plan->pitch,
              4 * (tile->lanes - tile->real_lanes));
    for (int64_t lane = 0; lane < tile->lanes; lane += plan->block) {
        void *to = element(job->out, at + lane / plan->block * plan->lanes.stride, type);
        const int64_t length = min(plan->block, tile->lanes - lane);
        if (tile->segments == 1) {
            write_row(to, type, (int32_t *)scratch->out + lane, true, length, plan->stream);
        } else if (plan->stream && length == stride && !plan->across[0] && !plan->across[1]) { /* `partial` is free */
            write_runs(scratch->partial, type, (int32_t *)scratch->out + lane, true, tile->segments, length, stride,
                       plan->pitch);
            write_bytes(to, scratch->partial, tile->segments * length * size_of(type), true);
        } else {
            write_runs(to, type, (int32_t *)scratch->out + lane, true, tile->segments, length, stride, plan->pitch);
        }
    }
}

INLINE void add_terms(bool squares, int64_t count, const float *const *terms, int64_t first, vf sum[TOGETHER]) {
    for (int64_t term = 0; term < count; term++) {
        const float *from = (const float *)opaque(terms[term] + first);
        EACH (u) {
            const vf v = squares ? held(vf_load(from + u * VL)) : vf_load(from + u * VL);
            sum[u] = !term ? squares ? v * v : v : squares ? add_times(sum[u], v, v) : sum[u] + v;
        }
    }
}

/* base ** -beta */
INLINE void find_factors(const vf base[TOGETHER], float beta, bool three_quarters, vf factor[TOGETHER]) {
    vf step[TOGETHER];
    if (!three_quarters && (beta == 0.5f || beta == 1)) {
        EACH (u) factor[u] = 1 / (beta == 1 ? base[u] : vf_sqrt(base[u]));
        return;
    }
    EACH (u) step[u] = three_quarters ? half_power(base[u]) : -beta * vf_log(base[u]);
    if (three_quarters) { /* step by step across the vectors, since one vector's steps wait on each other */
        EACH (u) factor[u] = vf_rough_rsqrt(step[u]);
        EACH (u) factor[u] = times_three_quarter_factor(vf_splat(1), base[u], step[u], factor[u]);
    } else
        EACH (u) factor[u] = beta ? vf_exp(step[u]) : vf_splat(1);
}

INLINE void run_stage(int stage, bool squares, bool three_quarters, const struct job *job,
                      const struct scratch *scratch, const struct tile *tile, int64_t term_count, int64_t line) {
    const struct lrn_plan *plan = job->plan;
    const float alpha = job->alpha, beta = plan->beta, k = job->k;
    const float *const *terms = scratch->terms, *x = ring_line(job, scratch->x, line);
    float *scaled = ring_line(job, scratch->scaled, line), *spread = ring_line(job, scratch->spread, line);
    float *out = stage == PARTIAL_SUM ? scratch->partial : scratch->out;
    const int32_t *real = scratch->real;
    const int64_t floats = tile->floats;
    struct prefetcher next_x = next_line(plan, tile, job->src, line + plan->across[1]),
                      next_gradient = next_line(plan, tile, job->diff_dst, line);
    for (int64_t first = 0; first < floats; first += STRIDE) {
        vf sum[TOGETHER] = {0}, factor[TOGETHER];
        if (term_count == 5) add_terms(squares, 5, terms, first, sum);
        else if (term_count == 3) add_terms(squares, 3, terms, first, sum);
        else add_terms(squares, term_count, terms, first, sum);
        if (stage == NORMALISE || stage == PREPARE_GRADIENT) {
            prefetch_lines(&next_x, ceil_div(STRIDE, LINE));
            if (stage == PREPARE_GRADIENT) prefetch_lines(&next_gradient, ceil_div(STRIDE, LINE));
            EACH (u) sum[u] = k + alpha * sum[u];
            find_factors(sum, beta, three_quarters, factor);
        }
        EACH (u) {
            const int64_t i = first + u * VL;
            if (stage == PARTIAL_SUM) {
                vf_store(out + i, sum[u]);
            } else if (stage == NORMALISE) {
                vf_store(out + i, vf_load(x + i) * factor[u]);
            } else if (stage == PREPARE_GRADIENT) {
                const vf gradient = vf_load(scaled + i) * factor[u];
                vi_store(spread + i, (vi)(gradient * (vf_load(x + i) / sum[u])) & vi_load(real + i));
                vf_store(scaled + i, gradient);
            } else {
                vf_store(out + i, vf_load(scaled + i) - 2 * alpha * beta * sum[u] * vf_load(x + i));
            }
        }
    }
}

/* Sum each element's window, and finish the stage with it. A gradient gathers over the mirrored window. */
INLINE void sum_windows(int stage, const struct job *job, const struct scratch *scratch, const struct tile *tile,
                        int64_t line) {
    const struct lrn_plan *plan = job->plan;
    const bool mirrored = stage == FINISH_GRADIENT;
    bool squares = !mirrored;
    int64_t count = 0;
    for (int64_t i = max(0, line - plan->across[mirrored]);
         i <= min(line + plan->across[!mirrored], plan->lines.extent - 1); i++)
        scratch->terms[count++] = ring_line(job, mirrored ? scratch->spread : scratch->x, i);
    if (plan->along[0] || plan->along[1]) {
        const float *centre = scratch->terms[0];
        if (count > 1) {
            run_stage(PARTIAL_SUM, !mirrored, false, job, scratch, tile, count, line);
            centre = scratch->partial, squares = false;
        }
        count = 0;
        for (int64_t i = -plan->along[mirrored]; i <= plan->along[!mirrored]; i++)
            scratch->terms[count++] = centre + i * plan->step;
    }
    if (mirrored) run_stage(stage, false, false, job, scratch, tile, count, line);
    else if (plan->three_quarters && squares) run_stage(stage, true, true, job, scratch, tile, count, line);
    else if (plan->three_quarters) run_stage(stage, false, true, job, scratch, tile, count, line);
    else run_stage(stage, squares, false, job, scratch, tile, count, line);
}

static void normalise_staged(const struct job *job, void *memory, const struct tile *tile) {
    const struct lrn_plan *plan = job->plan;
    const int64_t first = tile->first, end = tile->end;
    const struct scratch scratch = carve(job, &(struct arena){memory, 0});
    if (plan->backward && !*scratch.ready) {
        const int64_t real = min(plan->lanes.tile, plan->image_blocks > 1 ? plan->block : plan->tail);
        for (int64_t i = 0; i < plan->segments.tile; i++) memset(scratch.real + i * plan->pitch, 0xff, 4 * real);
        *scratch.ready = true;
    }
    /* Each stage trails the one before it by the lines that its window reaches ahead. */
    const int64_t before = plan->across[0], after = plan->across[1], lag = plan->backward ? before : 0;
    const int64_t first_factor = max(0, first - (plan->backward ? after : 0));
    for (int64_t line = max(0, first_factor - before); line < end + after + lag; line++) {
        const int64_t centre = line - after, finished = centre - lag;
        if (line < plan->lines.extent) read_line(plan, tile, ring_line(job, scratch.x, line), job->src, line);
        if (plan->backward && centre >= first_factor && centre < plan->lines.extent) {
            read_line(plan, tile, ring_line(job, scratch.scaled, centre), job->diff_dst, centre);
            sum_windows(PREPARE_GRADIENT, job, &scratch, tile, centre);
        }
        if (finished < first) continue;
        if (plan->backward) sum_windows(FINISH_GRADIENT, job, &scratch, tile, finished);
        else sum_windows(NORMALISE, job, &scratch, tile, finished);
        write_line(job, tile, &scratch, finished);
    }
}

static struct work staged_work(struct job *job) {
    const struct lrn_plan *plan = job->plan;
    job->margin = round_up(max(plan->along[0], plan->along[1]) * plan->step, 16);
    job->line_floats = round_up(plan->segments.tile * plan->pitch + VL, STRIDE) + 2 * job->margin + 16;
    job->ring = min(plan->across[0] + plan->across[1] + 1, plan->lines.extent);
    struct arena needed = {0};
    carve(job, &needed);
    return (struct work){.scratch = needed.used, .zeroed = needed.used};
}

static const struct method staged = {staged_work, normalise_staged};
static const struct method *const methods[] = {
    [STAGED] = &staged,           [PLANE_LINES] = &in_planes, [BAND_LINES] = &in_lines,
    [BLOCK_LINES] = &in_pixels,   [PIXEL_LINES] = &in_pixels, [PACKED_LINES] = &in_lines,
#ifdef ISA_avx512
    [SINGLE_BLOCKS] = &in_blocks,
#endif
};

static int64_t tiles_along(const struct lrn_axis *axis) { return ceil_div(axis->extent, axis->tile); }

static void normalise_tile(const void *context, void *memory, int64_t task) {
    const struct job *job = context;
    const struct lrn_plan *plan = job->plan;
    const int64_t lane = next_digit(&task, tiles_along(&plan->lanes)) * plan->lanes.tile;
    const int64_t segment = next_digit(&task, tiles_along(&plan->segments)) * plan->segments.tile;
    const int64_t first = next_digit(&task, tiles_along(&plan->lines)) * plan->lines.tile;
    const int64_t image = task;
    struct tile tile = {.offset = image * plan->images.stride + segment * plan->segments.stride + lane,
                        .segments = min(plan->segments.tile, plan->segments.extent - segment),
                        .lanes = min(plan->lanes.tile, plan->lanes.extent - lane),
                        .first = first,
                        .end = min(first + plan->lines.tile, plan->lines.extent),
                        .ahead =
                            plan->lines.extent > 1 ? plan->lines.stride : plan->segments.tile * plan->segments.stride};
    tile.real_lanes = (image + 1) % plan->image_blocks ? tile.lanes : max(0, min(tile.lanes, plan->tail - lane));
    tile.floats = tile.segments * plan->pitch;
    methods[plan->direct]->normalise(job, memory, &tile);
}

KERNEL(lrn) {
    struct job job = {.plan = plan, .src = (void *)args[0], .diff_dst = (void *)args[1], .out = (void *)args[2]};
    const float scale = plan->three_quarters ? BASE_SCALE : 1;
    job.alpha = scale * plan->alpha, job.k = scale * plan->k;
    struct work work = methods[plan->direct]->work(&job);
    work.run = normalise_tile, work.context = &job;
    work.tasks =
        plan->images.extent * tiles_along(&plan->lines) * tiles_along(&plan->segments) * tiles_along(&plan->lanes);
    return parallel(threads, work);
}
