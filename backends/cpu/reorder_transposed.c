/* Picks the loop for a reorder's tile whose rows cross the source's runs. */
#include "narrow_channels.h"
#include "narrowing.h"
#include "reorder.h"

/* Whether rows so many bytes apart fall in one set of the first-level cache. */
INLINE bool share_sets(int64_t pitch) { return pitch && pitch % 4096 == 0; }

static bool has_few_channels(const struct job *job, const struct tile *tile) {
    const int gather = job->nest->gather;
    return (gather == INTERLEAVE || gather == DEINTERLEAVE) && tile->size[gather == INTERLEAVE ? ROWS : COLUMNS] >= VL;
}

void transpose_tile(const struct job *job, const struct tile *tile, struct rows rows,
                    const struct channel_scales *scales) {
    const struct reorder_nest *nest = job->nest;
    struct runs runs = columns_of(job, tile);
    if (has_few_channels(job, tile)) {
        shuffle_channels(nest->gather == INTERLEAVE, &rows, &runs, scales);
        return;
    }
    if (nest->column_step) runs.offsets = NULL, runs.stride = nest->column_step;
    if (nest->row_step && rows.offsets) rows.offsets = NULL, rows.stride = nest->row_step;
    const bool is_simple = runs.count <= LINE || (runs.stride > 0 && runs.stride * size_of(runs.type) <= 64);
    if (is_simple && !job->plan->stream) runs.ahead = 0; /* the processor's own prefetcher is enough */
    const bool crowd = runs.stride && runs.stride * size_of(runs.type) % (VL < LINE ? 1024 : 4096) == 0;
    if (crowd && !job->plan->stream) runs.ahead = 0; /* it would push out lines of which only half is read */
    if (rows.staggers) runs.ahead = 0;
    transpose_runs(&rows, &runs);
}

/* False unless each row of the tile has one scale, which suits shuffle_channels. */
static bool find_channel_scales(const struct job *job, const struct tile *tile, struct channel_scales *scales) {
    const struct reorder_nest *nest = job->nest;
    const bool splits = nest->gather == DEINTERLEAVE;
    if (!has_few_channels(job, tile) || job->plan->dst_type != F32 || job->plan->src_type == S32) return false;
    /* The last column has taken a step of every loop. */
    if (splits ? nest->column_scale[nest->columns - 1] != 0 : !nest->one_scale) return false;
    for (int64_t row = 0; row < (splits ? tile->size[ROWS] : 1); row++) {
        const int64_t at = tile->scale + nest->row_scale[row];
        scales->scale[row] = job->scale[at], scales->zero_point[row] = job->zero_point[at];
    }
    return true;
}

/* A transpose into a 32-bit type needs no scratch, unless that is the only way to stream whole lines. */
static bool transpose_to_lanes(const struct job *job, const struct tile *tile, int32_t *scratch) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    if (!holds_lanes(plan) || nest->gather < TRANSPOSE || (nest->gather == INTERLEAVE && !nest->dense)) return false;
    struct channel_scales scales = UNSCALED;
    if (plan->quantized && !find_channel_scales(job, tile, &scales)) return false;
    int32_t *dst = element(job->dst, tile->dst, S32);
    const bool in_order =
        nest->dense && (nest->gather == INTERLEAVE ? tile->size[ROWS] % VL == 0 : tile->row_pitch == min(VL, 8));
    const bool whole_lines = nest->rows_on_lines && tile->row_pitch % LINE == 0 && (uintptr_t)dst % 64 == 0;
    const bool to_floats = plan->dst_type == F32 && !is_float(plan->src_type);
    const struct rows rows = {
        dst, nest->row_dst, 0, tile->row_pitch, to_floats, plan->stream, plan->is_cached, plan->staggers};
    if (plan->stream && !whole_lines && !(in_order && (uintptr_t)dst % (4 * VL) == 0)) {
        if (nest->gather != TRANSPOSE || nest->padding || !nest->column_step) return false;
        struct runs runs = columns_of(job, tile);
        runs.offsets = NULL, runs.stride = nest->column_step;
        nest->dense ? stream_adjoining(&rows, &runs, scratch) : stream_transposed(&rows, &runs);
        return true;
    }
    transpose_tile(job, tile, rows, &scales);
    return true;
}

/* A transpose into a narrow type stops in scratch only to stream whole lines, or to write far rows one by one. */
static bool transpose_to_narrow(const struct job *job, const struct tile *tile, char *scratch) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    if (nest->gather != TRANSPOSE || nest->padding || (plan->quantized && !nest->one_scale)) return false;
    const int type = plan->dst_type;
    void *dst = element(job->dst, tile->dst, type);
    const int64_t bytes = tile->size[COLUMNS] * size_of(type), pitch = nest->row_step * size_of(type);
    if (bytes < 4 * VL && !nest->dense) return false;
    const bool in_order =
        is_short_row(bytes) ? tile->size[ROWS] % VL == 0 : pitch == 4 * VL && bytes == pitch && plan->src_type == F32;
    const bool on_lines = (uintptr_t)dst % 64 == 0 && !collide(pitch) && (in_order || (pitch | bytes) % 64 == 0);
    const bool stops = plan->stream ? !(pitch && on_lines) : share_sets(pitch) && bytes < pitch;
    const struct narrow_rows rows = {stops ? scratch : dst,
                                     stops || nest->dense ? NULL : nest->row_dst,
                                     type,
                                     plan->stream && !stops,
                                     plan->quantized,
                                     plan->quantized ? job->scale[tile->scale] : 1,
                                     plan->quantized ? job->zero_point[tile->scale] : 0,
                                     plan->is_cached};
    const struct runs runs = columns_of(job, tile);
    if (!transpose_narrowing(&rows, &runs)) return false;
    const int64_t together = nest->dense ? runs.length : 1;
    for (int64_t row = 0; stops && row < runs.length; row += together)
        write_bytes(element(dst, nest->row_dst[row], type), scratch + row * bytes, together * bytes, plan->stream);
    return true;
}

/* A few channels that keep a narrow type stop in scratch only to stream. */
static bool shuffle_narrowly(const struct job *job, const struct tile *tile, char *scratch) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    const int type = plan->dst_type;
    const bool joins = nest->gather == INTERLEAVE;
    if (!has_few_channels(job, tile) || (joins && !nest->dense)) return false;
    if (plan->quantized || type != plan->src_type || size_of(type) == 4) return false;
    struct narrow_channels c = {.count = tile->size[joins ? ROWS : COLUMNS],
                                .ways = (int)tile->size[joins ? COLUMNS : ROWS],
                                .size = size_of(type)};
    const int inputs = joins ? c.ways : 1, outputs = joins ? 1 : c.ways;
    const int64_t bytes = c.count * inputs * c.size; /* of each output */
    char **const in = joins ? c.planes : &c.pixels, **const out = joins ? &c.pixels : c.planes;
    void *dst = element(job->dst, tile->dst, type);
    for (int k = 0; k < inputs; k++) in[k] = element(job->src, tile->src + nest->column_src[k], type);
    for (int k = 0; k < outputs; k++)
        out[k] = plan->stream ? scratch + k * bytes : element(dst, nest->row_dst[k], type);
    if (!shuffle_narrow_channels(joins, &c)) return false;
    for (int k = 0; plan->stream && k < outputs; k++)
        write_bytes(element(dst, nest->row_dst[k], type), out[k], bytes, true);
    return true;
}

/* Blocks of channels change to a narrow type where they are still one run, in scratch. */
static bool split_narrowly(const struct job *job, const struct tile *tile, char *scratch) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    const int type = plan->dst_type, size = size_of(type), ways = (int)tile->size[ROWS];
    const int64_t count = tile->size[COLUMNS], bytes = count * size;
    const bool is_blocked = nest->gather == TRANSPOSE && (ways == 8 || ways == 16) && nest->column_step == ways;
    if (!is_blocked || !nest->row_step || nest->padding || size == 4 || type == BIN || bytes < 4 * VL) return false;
    char *const dst = element(job->dst, tile->dst, type);
    struct narrow_blocks b = {
        element(job->src, tile->src, plan->src_type), dst, count, nest->row_step * size, ways, size};
    if (plan->src_type != type || plan->quantized) {
        if (plan->stream) return false; /* memory would stand idle between the passes */
        const struct joined_row row = row_of(job, tile->scale, scratch, false);
        if ((plan->quantized && !nest->one_scale) || !convert_run(&row, b.pixels, plan->src_type, count * ways, 0))
            return false;
        b.pixels = scratch;
    }
    const bool stops = plan->stream || (share_sets(b.plane) && ways > 8 && b.pixels != scratch);
    if (stops) b.planes = scratch, b.plane = bytes;
    split_narrow_blocks(&b);
    for (int k = 0; stops && k < ways; k++)
        write_bytes(dst + k * nest->row_step * size, b.planes + k * bytes, bytes, plan->stream);
    return true;
}

bool transpose_directly(const struct job *job, const struct tile *tile, char *scratch) {
    return transpose_to_lanes(job, tile, (int32_t *)scratch) || split_narrowly(job, tile, scratch) ||
           transpose_to_narrow(job, tile, scratch) || shuffle_narrowly(job, tile, scratch);
}
