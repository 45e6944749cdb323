/* The C interface. cffi reads this file too, less its preprocessor lines.
 *
 * Each kernel is exported once per instruction set, as
 *
 *     int adapter_NAME_ISA(const struct NAME_plan *plan, const uintptr_t *args, int threads);
 *
 * and returns 0, or 1 if it could not get its scratch memory. A kernel trusts its plan and its
 * arguments, which are addresses in the order given here. Sizes and offsets count elements. */
#ifndef ADAPTER_H
#define ADAPTER_H
#include <stdint.h>

enum cpu_feature { HAS_AVX2 = 1, HAS_AVX512 = 2, HAS_VNNI = 4 };
int adapter_cpu_features(void);

enum type { NONE, F32, BF16, F16, S32, S16, S8, U8, BIN };

/* ---- reorder: src, dst, scale, zero_point ---- */

struct loop {
    int64_t extent, src, dst, scale;
};

/* A tile is `rows` pieces of the destination, each made of `columns` runs. */
enum tile_side { RUN, COLUMNS, ROWS, WHOLE };
enum gather { COPY, ZEROS, RUNS, TRANSPOSE, INTERLEAVE, DEINTERLEAVE };

struct tile_loop {
    struct loop step;
    int32_t cuts; /* the side that this loop steps along, which is `last` long in its last step */
    int64_t last;
};

struct reorder_nest {
    int32_t gather;
    int32_t dense;         /* each row ends where the next begins */
    int32_t rows_on_lines; /* the rows start a multiple of 16 elements apart */
    int32_t scale_varies;  /* within a row, or within a dense tile */
    struct loop start, run;
    int64_t padding; /* zeros after each run, or after each row of a transpose */
    int64_t columns, rows;
    const int64_t *column_src, *column_scale, *row_src, *row_dst, *row_scale;
    int64_t depth;
    const struct tile_loop *loops; /* innermost first */
};

struct reorder_plan {
    int32_t src_type, dst_type, quantized, stream;
    int64_t count;
    const struct reorder_nest *nests;
};

/* ---- weight_sums: s8 weights, their s32 sums ---- */

struct weight_sums_plan {
    int64_t count; /* of sums */
    int64_t width; /* each pass adds this many adjacent weights, into the sums at `targets` */
    const int64_t *targets;
    int64_t depth;
    const struct loop *loops; /* innermost first; `dst` is 0 in those that are summed over */
};

/* ---- pooling: source, target, record ----
 * Forward, the source is src and the target dst; backward, they are diff_dst and diff_src. */

struct window_axis {
    int64_t size, out, kernel, stride, dilation, before, after;
};

enum pooling_op { MAX, MAX_RECORD, MEAN, MEAN_EXACT, MAX_BACKWARD, MEAN_BACKWARD };
enum divisor { VALID_TAPS, PADDED_TAPS, ALL_TAPS };
enum pooling_method { CHANNELS, PLANES, WIDE };

struct pooling_plan {
    struct window_axis axes[3];
    int32_t op, method, type, record_type, divisor, adaptive, zero_point, stream, prefetch;
    uint32_t code[3], code_mask;              /* the record of the input at (d, h, w) is their dot product, masked */
    int64_t blocks, block;                    /* tensors are (blocks, D, H, W, block) */
    int64_t image_blocks, tail;               /* the last of each image's blocks has `tail` real channels */
    int64_t tile_blocks, tile_lanes, tile[3]; /* in the target; one deep */
    int64_t max_lines;                        /* of the source, under one target row */
    int64_t box[3];                           /* the most that a tile reads along each axis */
};

/* ---- lrn: src, diff_dst or 0, dst or diff_src ----
 * A line is some segments, and a segment some runs. Windows reach along the lines and across them. */

struct lrn_axis {
    int64_t extent, stride, tile;
};

struct lrn_plan {
    int32_t type, backward, three_quarters, stream;
    float alpha, beta, k; /* alpha is already divided by the window's size */
    struct lrn_axis images, lines, segments, lanes;
    int64_t block;               /* a segment's lanes are adjacent in runs of this many */
    int64_t image_blocks, tail;  /* the last of this many images has `tail` real lanes */
    int64_t pitch, step;         /* in scratch: from segment to segment, and from tap to tap along a line */
    int64_t across[2], along[2]; /* taps before and after the centre */
};

#endif
