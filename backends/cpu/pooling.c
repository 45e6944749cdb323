#include "pooling.h"

enum { D, H, W };

struct job {
    const struct pooling_plan *plan;
    const void *source;
    void *target, *record;
    bool forward;
    int64_t source_size[3], target_size[3];
    int64_t inner_first[3], inner_end[3]; /* the windows that lie wholly in the source, which are all alike */
    int64_t alike_first[3], alike_end[3]; /* the target positions that only such windows join to the source */
    int64_t tap_step[3], period[3];       /* between one position's taps, and between positions whose taps lie alike */
};

/* A tile's runs along one axis. A thread keeps the last, and of the height a few, since every plane is cut alike. */
enum { CUTS = 8 };
struct cut {
    int64_t end, run_count, source_first, source_end;
};

struct scratch {
    struct cut *cuts[3]; /* these three by axis */
    struct run *runs[3];
    float *weights[3];
    struct line *lines;
    float *line;
    int32_t *source, *record, *target, *planes;
};

struct tile {
    int64_t block, blocks, lane, lanes;
    int64_t first[3], end[3], source_first[3], source_end[3];
};

static struct span window_at(const struct pooling_plan *plan, int axis, int64_t out) {
    return window_span(&plan->axes[axis], plan->adaptive, plan->divisor, out);
}

static struct span span_at(const struct job *job, int axis, int64_t position) {
    if (job->forward) return window_at(job->plan, axis, position);
    const struct window_axis *a = &job->plan->axes[axis];
    if (job->plan->adaptive) {
        const int64_t start = position * a->out / a->size;
        return (struct span){start, ceil_div((position + 1) * a->out, a->size) - start, 1};
    }
    const int64_t padded = position + a->before, last = min(padded / a->stride, a->out - 1);
    int64_t start = ceil_div(max(0, padded - (a->kernel - 1) * a->dilation), a->stride);
    if (a->dilation == 1) return (struct span){start, max(0, last - start + 1), 1};
    while (start <= last && (padded - start * a->stride) % a->dilation) start++;
    return (struct span){start, start <= last ? (last - start) / job->tap_step[axis] + 1 : 0, 1};
}

/* After so many target positions, their taps lie alike again. */
static int64_t cycle_of(const struct job *job, int axis) { return job->forward ? 1 : job->plan->axes[axis].stride; }

/* The part of the source that target positions first..end read; all of it if that costs little more. */
static void source_range(const struct job *job, int axis, int64_t first, int64_t end, int64_t *low, int64_t *high) {
    *low = 0, *high = job->source_size[axis];
    if (axis == W && job->plan->box[W] == job->source_size[W]) return;
    const int64_t cycle = cycle_of(job, axis);
    *low = INT64_MAX, *high = 0;
    for (int64_t position = first; position < end; position++) {
        const struct span span = span_at(job, axis, position);
        if (span.count) {
            *low = min(*low, span.start);
            *high = max(*high, span.start + (span.count - 1) * job->tap_step[axis] + 1);
        }
        if (position + 1 >= max(first, job->alike_first[axis]) + cycle) /* only the first and last cycles can matter */
            position = max(position, min(end, job->alike_end[axis]) - cycle - 1);
    }
    *low = min(*low, *high);
}

static bool same_weights(const float *a, const float *b, int64_t count, int64_t step) {
    for (int64_t i = 0; i < count; i++)
        if (a[i * step] != b[i * step]) return false;
    return true;
}

static void find_weights(const struct job *job, int axis, int64_t first, int64_t end, float *weights) {
    const float usual = (float)job->plan->axes[axis].kernel, inner = job->forward ? usual : 1 / usual;
    for (int64_t i = first; i < end; i++) {
        *weights++ = inner;
        if (i >= job->inner_first[axis] && i < job->inner_end[axis]) continue;
        const float divisor = (float)max(1, window_at(job->plan, axis, i).divisor);
        weights[-1] = job->forward ? divisor : 1 / divisor;
    }
}

static void find_runs(const struct job *job, const struct scratch *scratch, int axis, int64_t first, int64_t end) {
    struct cut *cut = scratch->cuts[axis];
    *cut = (struct cut){.end = end};
    source_range(job, axis, first, end, &cut->source_first, &cut->source_end);
    const bool weighted = job->plan->op == MEAN_BACKWARD;
    float *weights = scratch->weights[axis];
    if (weighted) find_weights(job, axis, cut->source_first, cut->source_end, weights);
    if (job->plan->op == MEAN && job->plan->walk != BY_WINDOWS) find_weights(job, axis, first, end, weights);
    const int walk = job->plan->walk;
    if (axis == W && !job->forward && (walk == SLIDING || walk == SEPARABLE)) return; /* pool_row is never needed */
    const int64_t period = job->period[axis];
    for (int64_t phase = first; phase < min(first + period, end); phase++) {
        struct run *run = NULL;
        for (int64_t position = phase; position < end; position += period) {
            const struct span span = span_at(job, axis, position);
            const bool weighs_alike =
                run && (!weighted || !span.count || span.count != run->taps ||
                        same_weights(weights + (run->start - cut->source_first),
                                     weights + (span.start - cut->source_first), span.count, job->tap_step[axis]));
            if (!weighs_alike || !extend_run(run, span)) {
                run = &scratch->runs[axis][cut->run_count++];
                *run = (struct run){position, 1, span.start, 0, span.count, span.divisor};
            } else if (run->count > 2 && period == cycle_of(job, axis) && position - period >= job->alike_first[axis]) {
                const int64_t alike = max(min(end, job->alike_end[axis]) - 1 - position, 0) / period;
                run->count += alike, position += alike * period;
            }
        }
    }
}

/* `band` chooses one of the cuts of the height. */
static struct scratch carve(const struct pooling_plan *plan, int64_t band, struct arena *arena) {
    const bool staged = plan->method == PLANES;
    const int64_t lanes = round_up(plan->tile_blocks * plan->tile_lanes, VL);
    const int64_t source = staged ? 4 * (plan->box[D] * plan->box[H] * plan->box[W] * lanes + VL) : 0;
    const int64_t target = staged || plan->stream ? 4 * (plan->tile[H] * plan->tile[W] * lanes + VL) : 0;
    struct scratch scratch;
    struct cut *cuts = take(arena, 3 * CUTS * sizeof *cuts);
    for (int axis = D; axis <= W; axis++) {
        const int64_t runs = plan->tile[axis] * sizeof(struct run), kept = axis == H ? CUTS : 1,
                      slot = axis == H ? band % CUTS : 0;
        const int64_t weights = plan->op == MEAN_BACKWARD ? plan->box[axis] : plan->tile[axis];
        scratch.cuts[axis] = element(cuts, (axis * CUTS + slot) * sizeof *cuts, U8);
        scratch.runs[axis] = element(take(arena, kept * runs), slot * runs, U8);
        scratch.weights[axis] = element(take(arena, kept * weights * sizeof(float)), slot * weights, F32);
    }
    scratch.lines = take(arena, (plan->max_lines + 1) * sizeof *scratch.lines);
    const struct window_axis *w = &plan->axes[W];
    const int64_t columns = plan->op == MEAN_BACKWARD ? 2 * (plan->tile[W] / w->stride + 2) + w->kernel
                                                      : plan->tile[W] * w->stride + w->kernel * w->dilation;
    const int64_t pixel = plan->op == MAX_RECORD ? 2 * VL : staged ? lanes : plan->block;
    scratch.line = take(arena, plan->walk != SEPARABLE ? 0 : 4 * (columns * pixel + VL));
    scratch.source = take(arena, source);
    scratch.record = take(arena, !staged ? 0 : plan->op == MAX_BACKWARD ? source : plan->op == MAX_RECORD ? target : 0);
    scratch.target = take(arena, target);
    scratch.planes = take(arena, staged ? target : 0);
    return scratch;
}

static int64_t volume(const int64_t size[3]) { return size[D] * size[H] * size[W]; }

static int64_t offset_of(const int64_t size[3], int64_t block, int64_t d, int64_t h, int64_t w) {
    return ((block * size[D] + d) * size[H] + h) * size[W] + w;
}

/* What the next tile reads and this one does not: the rows that follow, or the blocks that do. */
static struct prefetcher next_source(const struct job *job, const struct tile *tile, const struct run *deep) {
    const struct pooling_plan *plan = job->plan;
    const int64_t *size = job->source_size, pixel = plan->block * size_of(plan->type), plane = volume(size) * pixel;
    const char *first = (const char *)job->source + tile->block * plane;
    if (!plan->prefetch || plan->tile[W] < job->target_size[W] || plan->tile_lanes < plan->block)
        return prefetcher(first, 0, 0, 0);
    if (size[D] == 1 && plan->tile[H] == job->target_size[H])
        return prefetcher(first + tile->blocks * plane, tile->blocks * plane, 0, 1);
    const struct span high = span_at(job, H, tile->end[H] - 1);
    const int64_t length = ceil_div(plan->tile[H] * size[H], job->target_size[H]) * size[W] * pixel;
    if (size[D] == 1 && tile->end[H] == job->target_size[H])
        return prefetcher(first + tile->blocks * plane, length + size[W] * pixel, plane, tile->blocks);
    first += offset_of(size, 0, deep->start, high.start + high.count, 0) * pixel;
    return tile->blocks > 1 ? prefetcher(first, length, plane, tile->blocks)
                            : prefetcher(first, length, size[H] * size[W] * pixel, deep->taps);
}

static bool take_faster_way(const struct row *row) {
    const bool records = row->plan->op == MAX_RECORD;
    switch (row->plan->walk) {
    case BY_PIXELS: return records ? record_row(row) : pixel_row(row);
    case SLIDING: return slide_row(row);
    case SEPARABLE:
        return records ? record_row(row) : row->plan->op < MAX_BACKWARD ? separate_row(row) : share_row(row);
    case BY_STRIPS: return strip_row(row);
    case PACKED: return packed_row(row);
    default: return false;
    }
}

/* Run each row of the tile. The source is a box of `size` from the tile's source_first; target rows are `pitch` apart.
 */
static void pool_rows(const struct job *job, const struct tile *tile, const struct scratch *scratch, struct row row,
                      const int64_t size[3], int64_t pitch) {
    const struct pooling_plan *plan = job->plan;
    row.plan = plan, row.lines = scratch->lines, row.runs = scratch->runs[W], row.weights = scratch->weights[W];
    row.run_count = scratch->cuts[W]->run_count, row.period = job->period[W], row.tap_step = job->tap_step[W];
    row.first_column = tile->first[W], row.first_source_column = tile->source_first[W];
    row.columns = tile->end[W] - tile->first[W], row.source_columns = tile->source_end[W] - tile->source_first[W];
    row.mask = plan->code_mask, row.line = scratch->line;
    const struct run *deep = scratch->runs[D];
    struct prefetcher next = next_source(job, tile, deep);
    const int64_t vectors =
        (tile->end[H] - tile->first[H]) * (tile->end[W] - tile->first[W]) * row.repeats * ceil_div(row.lanes, VL);
    row.next = &next, row.prefetches = ceil_div((next.left + 1) * ceil_div(next.length, 64) * TOGETHER, vectors);
    const int64_t blocks = row.repeats;
    const struct place block = row.repeat;
    const bool is_in_order = blocks == 1 || size[D] * size[H] == 1;
    row.ahead = 4 * (is_in_order ? max(1024, plan->axes[H].stride * size[W] * row.pixel) : blocks * block.source);
    /* Long rows would push out those in use, and only memory is slow enough for that to pay. */
    if (VL < 16 && is_in_order && row.ahead > 12288 && !plan->stream) row.ahead = 2048;
    const bool keeps_lines = plan->axes[W].stride == 1 && plan->op != MAX_BACKWARD; /* as strips go down the rows */
    for (const struct run *high = scratch->runs[H]; high < scratch->runs[H] + scratch->cuts[H]->run_count; high++) {
        /* What repeats is either the blocks, or the rows that lie alike. */
        const bool by_rows = blocks == 1 || (plan->walk == BY_STRIPS && high->count > (keeps_lines ? 8 : blocks));
        const struct place down = {high->advance * size[W] * row.pixel, job->period[H] * pitch,
                                   (uint32_t)(job->forward ? high->advance : job->period[H]) * plan->code[H]};
        row.repeats = by_rows ? high->count : blocks, row.repeat = by_rows ? down : block;
        for (int64_t other = 0; other < (by_rows ? blocks : high->count); other++) {
            const int64_t n = by_rows ? 0 : other, b = by_rows ? other : 0, h = high->first + n * job->period[H];
            struct line *line = scratch->lines;
            *line = (struct line){0};
            for (int64_t i = 0, z = deep->start; i < deep->taps; i++, z += job->tap_step[D])
                for (int64_t k = 0, y = high->start + n * high->advance; k < high->taps;
                     k++, y += job->tap_step[H], line++) {
                    const int64_t plane = z - tile->source_first[D], above = y - tile->source_first[H];
                    line->offset = offset_of(size, 0, plane, above, 0) * row.pixel + b * block.source;
                    line->code = (uint32_t)z * plan->code[D] + (uint32_t)y * plan->code[H];
                    if (plan->op == MEAN_BACKWARD)
                        line->weight = scratch->weights[D][plane] * scratch->weights[H][above];
                }
            row.line_count = line - scratch->lines, row.divisor = max(1, deep->divisor * high->divisor);
            row.target_offset = (h - tile->first[H]) * pitch + b * block.target;
            row.code = job->forward ? 0 : (uint32_t)tile->first[D] * plan->code[D] + (uint32_t)h * plan->code[H];
            if (!take_faster_way(&row)) pool_row(&row);
        }
    }
}

static void zero_padding(const struct pooling_plan *plan, const struct tile *tile, void *target, int type,
                         int64_t block_pitch) {
    const int64_t real = max(0, plan->tail - tile->lane), size = size_of(type);
    for (int64_t block = 0; real < tile->lanes && block < tile->blocks; block++) {
        if ((tile->block + block + 1) % plan->image_blocks) continue;
        /* A tile of more than one row spans the width. */
        const int64_t pixels = (tile->end[H] - tile->first[H]) * (tile->end[W] - tile->first[W]);
        int32_t *first = element(target, block * block_pitch, type);
        const vmask keep = first_lanes((int)min(real, VL));
        if (size == 4 && plan->block == VL) /* one store for each pixel, not two */
            for (int64_t i = 0; i < pixels * VL; i += VL) vi_store(first + i, vi_where(keep, vi_load(first + i)));
        else zero_runs(element(first, real, type), pixels, plan->block * size, (tile->lanes - real) * size);
    }
}

/* The channels are innermost already, or the windows are wide: read the tensor where it lies. */
static void pool_in_place(const struct job *job, const struct tile *tile, const struct scratch *scratch) {
    const struct pooling_plan *plan = job->plan;
    const int type = plan->type;
    const int64_t from =
        offset_of(job->source_size, tile->block, tile->source_first[D], tile->source_first[H], tile->source_first[W]) *
            plan->block +
        tile->lane;
    const int64_t to =
        offset_of(job->target_size, tile->block, tile->first[D], tile->first[H], tile->first[W]) * plan->block +
        tile->lane;
    const int64_t rows = tile->end[H] - tile->first[H], pitch = job->target_size[W] * plan->block;
    /* A streamed tile is one piece of the target, so its offsets hold in scratch too. */
    const bool streams_rows = plan->streams_rows && (uintptr_t)job->target % 64 == 0,
               staged = plan->stream && !streams_rows;
    const struct row row = {
        .source = element(job->source, from, type),
        .source_before = from,
        .source_after = plan->blocks * volume(job->source_size) * plan->block - from,
        .stream = streams_rows,
        .target = staged ? scratch->target : element(job->target, to, type),
        .record = element(job->record, job->forward ? to : from, plan->record_type),
        .type = type,
        .record_type = plan->record_type,
        .lanes = tile->lanes,
        .pixel = plan->block,
        .repeats = tile->blocks,
        .repeat = {volume(job->source_size) * plan->block, volume(job->target_size) * plan->block, 0}};
    pool_rows(job, tile, scratch, row, job->source_size, pitch);
    zero_padding(plan, tile, row.target, type, row.repeat.target);
    if (plan->op == MAX_RECORD) zero_padding(plan, tile, row.record, plan->record_type, row.repeat.target);
    const int64_t count = tile->blocks * rows * (tile->end[W] - tile->first[W]) * plan->block;
    if (staged) write_bytes(element(job->target, to, type), row.target, count * size_of(type), true);
}

static void read_planes(const struct job *job, const struct tile *tile, const int64_t box[3], int64_t lanes,
                        int32_t *to, const void *tensor, int type) {
    const int64_t *size = job->source_size, *first = tile->source_first, block = job->plan->block;
    const int64_t together = box[W] == size[W] ? box[H] : 1, length = together * box[W];
    for (int64_t d = 0; d < box[D]; d++)
        for (int64_t h = 0; h < box[H]; h += together)
            for (int64_t i = 0; i < length; i += LONGEST_RUN) {
                const int64_t pixel = offset_of(size, tile->block, first[D] + d, first[H] + h, first[W] + i);
                const int64_t pixels = min(length - i, LONGEST_RUN);
                const void *from = element(tensor, pixel * block + tile->lane, type);
                const struct rows rows = {.base = to + offset_of(box, 0, d, h, i) * lanes,
                                          .stride = lanes,
                                          .width = lanes,
                                          .is_cached = true};
                if (block > 1)
                    read_runs(rows.base, lanes, &(struct runs){from, NULL, block, pixels, tile->lanes, type, 0});
                else transpose_runs(&rows, &(struct runs){from, NULL, volume(size), tile->blocks, pixels, type, 0});
            }
}

static void write_planes(const struct job *job, const struct tile *tile, const struct scratch *scratch, int64_t lanes,
                         const int32_t *from, void *tensor, int type) {
    /* A tile of more than one row spans the width, so it is one piece of each plane. */
    const int64_t pixels = (tile->end[H] - tile->first[H]) * (tile->end[W] - tile->first[W]),
                  plane = volume(job->target_size);
    const int64_t first = offset_of(job->target_size, tile->block, tile->first[D], tile->first[H], tile->first[W]),
                  block = job->plan->block;
    void *to = element(tensor, first * block + tile->lane, type);
    if (block > 1) return write_runs(to, type, from, is_float(type), pixels, tile->lanes, block, lanes);
    const struct runs runs = {from, NULL, lanes, pixels, tile->blocks, S32, 0};
    const bool stream = job->plan->stream;
    if (size_of(type) == 4 && (!stream || ((uintptr_t)to / 4 | pixels | plane) % LINE == 0)) {
        transpose_runs(&(struct rows){.base = to, .stride = plane, .width = pixels, .stream = stream}, &runs);
        return;
    }
    transpose_runs(&(struct rows){.base = scratch->planes, .stride = pixels, .width = pixels, .is_cached = true},
                   &runs);
    const int64_t together = pixels == plane ? tile->blocks : 1;
    for (int64_t i = 0; i < tile->blocks; i += together)
        write_row(element(to, i * plane, type), type, scratch->planes + i * pixels, is_float(type), together * pixels,
                  stream);
}

/* Staged bytes go as f32, for which there are faster ways. Less their zero point, their padding is 0. */
static void bytes_to_floats(int32_t *lanes, int64_t count, int32_t zero_point) {
    for (int64_t i = 0; i < count; i += VL) vf_store(lanes + i, to_float(vi_load(lanes + i) - zero_point));
}

static void floats_to_bytes(int32_t *lanes, int64_t count, int32_t zero_point) {
    for (int64_t i = 0; i < count; i += VL) /* the maximum of nothing is -inf */
        vi_store(lanes + i, round_byte_mean(vf_max(vf_load(lanes + i) + (float)zero_point, vf_splat(INT8_MIN))));
}

/* Stage some planes' tiles so that they are the lanes, and put the result back. Those of nchw are transposed. */
static void pool_planes(const struct job *job, const struct tile *tile, const struct scratch *scratch) {
    const struct pooling_plan *plan = job->plan;
    const int64_t lanes = round_up(tile->blocks * tile->lanes, VL);
    int64_t box[3];
    for (int axis = D; axis <= W; axis++) box[axis] = tile->source_end[axis] - tile->source_first[axis];
    if (volume(box)) {
        read_planes(job, tile, box, lanes, scratch->source, job->source, plan->type);
        if (plan->op == MAX_BACKWARD)
            read_planes(job, tile, box, lanes, scratch->record, job->record, plan->record_type);
    }
    const bool converts = is_simple_on_bytes(plan->op, plan->type);
    if (converts) bytes_to_floats(scratch->source, volume(box) * lanes, plan->zero_point);
    const struct row row = {.source = scratch->source,
                            .target = scratch->target,
                            .record = scratch->record,
                            .type = is_float(plan->type) || converts ? F32 : S32,
                            .record_type = S32,
                            .lanes = lanes,
                            .pixel = lanes,
                            .repeats = 1};
    const int64_t pitch = (tile->end[W] - tile->first[W]) * lanes;
    pool_rows(job, tile, scratch, row, box, pitch);
    if (converts) floats_to_bytes(scratch->target, (tile->end[H] - tile->first[H]) * pitch, plan->zero_point);
    write_planes(job, tile, scratch, lanes, scratch->target, job->target, plan->type);
    if (plan->op == MAX_RECORD)
        write_planes(job, tile, scratch, lanes, scratch->record, job->record, plan->record_type);
}

static void pool_tile(const void *context, void *memory, int64_t task) {
    const struct job *job = context;
    const struct pooling_plan *plan = job->plan;
    struct tile tile;
    tile.lane = next_digit(&task, ceil_div(plan->block, plan->tile_lanes)) * plan->tile_lanes;
    int64_t number[3];
    for (int axis = H; axis >= D; axis--)
        number[axis] = next_digit(&task, ceil_div(job->target_size[axis], plan->tile[axis]));
    tile.block = next_digit(&task, ceil_div(plan->blocks, plan->tile_blocks)) * plan->tile_blocks;
    number[W] = task; /* the slowest, since a cut of the width takes long to work out */
    const struct scratch scratch = carve(plan, number[H], &(struct arena){memory, 0});
    for (int axis = D; axis <= W; axis++) {
        const struct cut *cut = scratch.cuts[axis];
        tile.first[axis] = number[axis] * plan->tile[axis];
        tile.end[axis] = min(tile.first[axis] + plan->tile[axis], job->target_size[axis]);
        if (cut->end != tile.end[axis]) find_runs(job, &scratch, axis, tile.first[axis], tile.end[axis]);
        tile.source_first[axis] = cut->source_first, tile.source_end[axis] = cut->source_end;
    }
    tile.blocks = min(plan->tile_blocks, plan->blocks - tile.block),
    tile.lanes = min(plan->tile_lanes, plan->block - tile.lane);
    (plan->method == PLANES ? pool_planes : pool_in_place)(job, &tile, &scratch);
}

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

KERNEL(pooling) {
    struct job job = {.plan = plan, .source = (void *)args[0], .target = (void *)args[1], .record = (void *)args[2]};
    job.forward = plan->op < MAX_BACKWARD;
    for (int axis = D; axis <= W; axis++) {
        const struct window_axis *a = &plan->axes[axis];
        job.source_size[axis] = job.forward ? a->size : a->out, job.target_size[axis] = job.forward ? a->out : a->size;
        job.tap_step[axis] = job.forward ? a->dilation : a->dilation / gcd(a->dilation, a->stride);
        const int64_t room = a->size + a->before - (a->kernel - 1) * a->dilation - 1;
        job.inner_first[axis] = ceil_div(a->before, a->stride);
        job.inner_end[axis] = plan->adaptive || room < 0 ? 0 : room / a->stride + 1;
        job.alike_first[axis] = job.forward
                                    ? job.inner_first[axis]
                                    : job.inner_first[axis] * a->stride + (a->kernel - 1) * a->dilation - a->before;
        job.alike_end[axis] = job.forward || !job.inner_end[axis]
                                  ? job.inner_end[axis]
                                  : min(job.inner_end[axis], a->out) * a->stride - a->before;
        const bool in_order = plan->walk == SEPARABLE || (plan->walk == SLIDING && plan->method != PLANES);
        job.period[axis] = job.forward || a->out == 1 || in_order ? 1 : a->stride;
    }
    struct arena needed = {0};
    carve(plan, 0, &needed);
    const int64_t tiles = ceil_div(plan->blocks, plan->tile_blocks) * ceil_div(plan->block, plan->tile_lanes) *
                          job.target_size[D] * ceil_div(job.target_size[H], plan->tile[H]) *
                          ceil_div(job.target_size[W], plan->tile[W]);
    return parallel(threads, (struct work){pool_tile, &job, tiles, needed.used, 3 * CUTS * sizeof(struct cut)});
}
