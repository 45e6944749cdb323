/* Any tile of a reorder: gathered into scratch in the destination's order, scaled, and written out in whole rows. */
#include "reorder.h"

/* Elements are packed many at a time, since a vector that is loaded just after its parts are stored waits for them. */
INLINE void read_apart(int type, int32_t *lanes, const char *from, int64_t step, int64_t count) {
    enum { PACKED = 512 };
    const int size = size_of(type);
    char buffer[2 * PACKED];
    for (int64_t n; count > 0; count -= n, lanes += n) {
        char *const packed = size == 4 ? (char *)lanes : buffer;
        n = min(count, PACKED);
        _Pragma("GCC unroll 8") for (int64_t i = 0; i < n; i++, from = element(from, step, type))
            memcpy(packed + i * size, from, size);
        for (int64_t i = 0; size < 4 && i < n; i += VL) vi_store(lanes + i, load_lanes(packed + i * size, type, VL));
    }
}

/* A run whose elements are not adjacent. Steps of 0 and -1 are common enough to load whole. */
INLINE void read_strided(int type, int32_t *lanes, const void *src, int64_t step, int64_t count) {
    if (step != 0 && step != -1) return read_apart(type, lanes, src, step, count);
    for (int64_t i = 0; i < count; i += VL) {
        const int n = (int)min(VL, count - i);
        vi_store(lanes + i, step
                                ? vi_permute(load_lanes(element(src, 1 - i - n, type), type, n), n - 1 - lane_numbers())
                                : vi_permute(load_lanes(src, type, 1), (vi){0}));
    }
}

INLINE void gather_runs(const struct job *job, const struct tile *tile, int32_t *lanes, int64_t pitch,
                        const struct runs *runs) {
    if (pads_to_block(job, tile)) pad_runs(lanes, pitch, (int)tile->run_pitch, false, runs);
    else read_runs(lanes, pitch, runs);
}

static void gather(const struct job *job, const struct tile *tile, int32_t *lanes) {
    const struct reorder_nest *nest = job->nest;
    const int type = job->plan->src_type;
    const int64_t rows = tile->size[ROWS], columns = tile->size[COLUMNS], length = tile->size[RUN];
    if (nest->gather == ZEROS) {
        memset(lanes, 0, 4 * rows * tile->row_pitch);
    } else if (nest->shuffles) {
        shuffle_tile(job, tile, &(struct rows){.base = lanes, .stride = tile->row_pitch, .width = tile->row_pitch});
    } else if (nest->gather != RUNS) {
        transpose_tile(
            job, tile,
            (struct rows){.base = lanes, .stride = tile->row_pitch, .width = tile->row_pitch, .is_cached = true},
            &UNSCALED);
    } else if (type != BIN && nest->run.src == 1 && is_tall(tile)) {
        for (int64_t i = 0; i < columns; i++) {
            const struct runs runs = runs_of_column(job, tile, i);
            gather_runs(job, tile, lanes + i * tile->run_pitch, tile->row_pitch, &runs);
        }
    } else {
        for (int64_t row = 0; row < rows; row++, lanes += tile->row_pitch) {
            const struct runs runs = runs_of_row(job, tile, row);
            if (type != BIN && nest->run.src == 1) {
                gather_runs(job, tile, lanes, tile->run_pitch, &runs);
                continue;
            }
            for (int64_t column = 0; column < columns; column++) {
                const int64_t at = tile->src + nest->row_src[row] + nest->column_src[column];
                int32_t *to = lanes + column * tile->run_pitch;
                if (type == BIN) read_bits(to, job->src, at, nest->run.src, length);
                FOR_TYPE(type, NUMBER_CASES, read_strided, to, element(job->src, at, type), nest->run.src, length)
            }
        }
    }
}

/* Give each of `rows` rows' lanes its scale and zero point, unless the last tile left the same ones. */
static void lay_out_scales(const struct job *job, const struct tile *tile, const struct scratch *scratch, int64_t first,
                           int64_t rows) {
    const struct reorder_nest *nest = job->nest;
    if (*scratch->scales_from == first && *scratch->scales_count == rows * tile->row_pitch) return;
    *scratch->scales_from = first, *scratch->scales_count = rows * tile->row_pitch;
    for (int64_t i = 0; i < rows * tile->row_pitch + VL; i++) scratch->scales[i] = 1, scratch->zero_points[i] = 0;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < tile->size[COLUMNS]; column++)
            for (int64_t i = 0; i < tile->size[RUN]; i++) {
                const int64_t from = first + nest->row_scale[row] + nest->column_scale[column] + i * nest->run.scale;
                const int64_t to = row * tile->row_pitch + column * tile->run_pitch + i;
                scratch->scales[to] = job->scale[from], scratch->zero_points[to] = job->zero_point[from];
            }
}

/* `wide` integers, with their zero point, need more bits than f32 or s32 has. */
INLINE vi apply_scale(vi v, vf scale, vi zero_point, bool from_float, bool to_floats, bool wide) {
    vd halves[2];
    if (to_floats) {
        UNROLLED (int i = 0; i < 2; i++) halves[i] = widen_half(v, i, false) - widen_half(zero_point, i, false);
        return (vi)((wide ? (vf)narrow_halves(halves, true) : to_float(v - zero_point)) * scale);
    }
    const vf steps = (from_float ? (vf)v : to_float(v)) / scale, number = vf_where(vf_equal(steps, steps), steps);
    if (!wide) return quantise_narrow(steps, zero_point);
    UNROLLED (int i = 0; i < 2; i++) {
        const vd sum = widen_half((vi)vf_round(number), i, true) + widen_half(zero_point, i, false);
        const vd low = INT32_MIN - (vd){0}, high = INT32_MAX - (vd){0};
        const vi is_low = (vi)(sum < low), is_high = (vi)(sum > high);
        halves[i] = (vd)(((vi)sum & ~(is_low | is_high)) | ((vi)low & is_low) | ((vi)high & is_high));
    }
    return narrow_halves(halves, false);
}

INLINE void scale_lanes(int32_t *lanes, int64_t count, const float *scales, const int32_t *zero_points, bool varies,
                        bool from_float, bool to_floats, bool wide) {
    vf scale = vf_splat(*scales);
    vi zero_point = vi_splat(*zero_points);
    for (int64_t i = 0; i < count; i += VL) {
        if (varies) scale = vf_load(scales + i), zero_point = vi_load(zero_points + i);
        if (i + VL <= count) {
            vi_store(lanes + i, apply_scale(vi_load(lanes + i), scale, zero_point, from_float, to_floats, wide));
        } else {
            const int bytes = 4 * (int)(count - i);
            store_bytes(lanes + i,
                        apply_scale(load_bytes(lanes + i, bytes), scale, zero_point, from_float, to_floats, wide),
                        bytes);
        }
    }
}

static void rescale(const struct job *job, const struct tile *tile, const struct scratch *scratch, int64_t row,
                    int64_t rows) {
    const int src_type = job->plan->src_type, dst_type = job->plan->dst_type;
    const int64_t first = tile->scale + job->nest->row_scale[row], count = rows * tile->row_pitch;
    const bool varies = job->nest->scale_varies;
    if (varies) lay_out_scales(job, tile, scratch, first, rows);
    const float *scales = varies ? scratch->scales : job->scale + first;
    const int32_t *zeros = varies ? scratch->zero_points : job->zero_point + first;
    int32_t *lanes = scratch->lanes + row * tile->row_pitch;
    if (!is_float(dst_type) && dst_type != S32)
        scale_lanes(lanes, count, scales, zeros, varies, is_float(src_type), false, false);
    else if (is_float(dst_type) && src_type != S32)
        scale_lanes(lanes, count, scales, zeros, varies, false, true, false);
    else scale_lanes(lanes, count, scales, zeros, varies, is_float(src_type), is_float(dst_type), true);
}

INLINE void scatter(int type, void *dst, int64_t step, const void *packed, int64_t count) {
    for (int64_t i = 0; i < count; i++) memcpy(element(dst, i * step, type), element(packed, i, type), size_of(type));
}

static void write_piece(const struct job *job, int64_t at, int32_t *lanes, bool floats, int64_t count) {
    const struct reorder_plan *plan = job->plan;
    const int type = plan->dst_type;
    const int64_t step = job->nest->run.dst;
    if (type == BIN && step == 1) {
        write_bits(job->dst, at, lanes, floats, count);
    } else if (type == BIN) {
        for (int64_t i = 0; i < count; i++) write_bits(job->dst, at + i * step, lanes + i, floats, 1);
    } else if (step == 1) {
        write_row(element(job->dst, at, type), type, lanes, floats, count, plan->stream);
    } else {
        write_row(lanes, type, lanes, floats, count, false);
        FOR_TYPE(type, NUMBER_CASES, scatter, element(job->dst, at, type), step, lanes, count)
    }
}

/* The lines at the ends of streamed rows are partly another tile's, so they go through the cache. */
static void fetch_row_ends(const struct job *job, const struct tile *tile) {
    const int64_t together = job->nest->dense ? tile->size[ROWS] : 1;
    for (int64_t row = 0; row < tile->size[ROWS]; row += together) {
        const void *first = element(job->dst, tile->dst + job->nest->row_dst[row], job->plan->dst_type);
        __builtin_prefetch(first, 0, 2);
        __builtin_prefetch(element(first, together * tile->row_pitch - 1, job->plan->dst_type), 0, 2);
    }
}

static void write_tile(const struct job *job, const struct tile *tile, int32_t *lanes) {
    const struct reorder_plan *plan = job->plan;
    const struct reorder_nest *nest = job->nest;
    const int type = plan->dst_type;
    const bool floats = is_float(plan->quantized ? type : plan->src_type);
    const int64_t rows = tile->size[ROWS], pitch = tile->row_pitch;
    int64_t together = nest->dense ? rows : 1; /* a tile's rows adjoin in equal groups, if at all */
    while (nest->run.dst == 1 && together < rows && nest->row_dst[together] == together * pitch) together++;
    if (together > 1 || nest->dense)
        for (int64_t row = 0; row < rows; row += together)
            write_piece(job, tile->dst + nest->row_dst[row], lanes + row * pitch, floats, together * pitch);
    else if (type != BIN && nest->run.dst == 1 && !(plan->stream && pitch * size_of(type) >= 64))
        convert_runs(&(struct runs){.base = element(job->dst, tile->dst, type), .offsets = nest->row_dst, .type = type},
                     &(struct runs){lanes, NULL, pitch, rows, pitch, floats ? F32 : S32, 0});
    else
        for (int64_t row = 0; row < rows; row++)
            write_piece(job, tile->dst + nest->row_dst[row], lanes + row * pitch, floats, pitch);
}

void reorder_in_scratch(const struct job *job, const struct tile *tile, const struct scratch *scratch) {
    const struct reorder_nest *nest = job->nest;
    if (job->plan->stream && !nest->rows_on_lines) fetch_row_ends(job, tile);
    gather(job, tile, scratch->lanes);
    const int64_t rows = tile->size[ROWS], together = nest->dense || nest->one_scale ? rows : 1;
    if (job->plan->quantized && nest->gather != ZEROS)
        for (int64_t row = 0; row < rows; row += together) rescale(job, tile, scratch, row, together);
    if (nest->padding &&
        ((nest->gather == RUNS && !pads_to_block(job, tile) && !nest->shuffles) || job->plan->quantized)) {
        const int64_t pitch = nest->gather == RUNS ? tile->run_pitch : tile->row_pitch;
        zero_runs(scratch->lanes + pitch - nest->padding, rows * tile->row_pitch / pitch, 4 * pitch, 4 * nest->padding);
    }
    write_tile(job, tile, scratch->lanes);
}
