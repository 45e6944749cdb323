// What Python tells the kernels. Both NVRTC and cffi read this file, so it is plain C.
// A kernel is compiled for its form: the types, the window, the steps and the tile, but never a tensor's size. A form
// holds nothing but ints. The kernel takes its plan and its `arguments` by value, in a line of blocks of THREADS, or
// for a pipeline, twice that.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

enum { THREADS = 256, MAX_ARGUMENTS = 72, MAX_STEPS = 72, MAX_PATTERNS = 8, MAX_AXES = 6, MAX_LOOPS = 21 };

// A pack is the `lanes` adjacent elements of one access, a power of two of them, at a multiple of that.
enum { PACK_BYTES = 16, SECTOR_BYTES = 32, MAX_HELD = 32 };

enum type { F32, BF16, F16, S32, S16, S8, U8, BIN };

struct arguments {
    char *at[MAX_ARGUMENTS];
};

// Below 2^31, n / value is (the high word of n * magic, plus n) >> shift.
struct divisor {
    i64 value;
    unsigned magic, shift;
};

// The threads that share one result: `size` of them, `step` apart. Both are powers of two.
struct team {
    int size, step;
};

// ---- reorder.cu. Arguments: src, dst, scale, zero_point.

// The source's or the target's. A tile's side is flat if its lines follow on, and is then taken as one line.
// It is ragged if they begin anywhere in a pack.
struct reorder_side {
    int type, lanes, turns, line_turns, is_flat, is_ragged;
};

struct reorder_form {
    struct reorder_side source, target; // a target of BIN is one byte for each bit, which `pack` then reads
    int is_quantized, scale_varies, pads;
    int depth;
};

struct loop {
    struct divisor extent;
    i64 src, dst, scale;
};

// In each turn they take `abreast` packs from each of `apart` lines.
struct tile_threads {
    struct divisor abreast;
    int apart;
};

// The first loop is counted in packs by `copy`, and the first two in tiles by `transpose`.
struct reorder_plan {
    i64 count;
    i64 values, columns; // the first loop has `columns` steps, of which those past `values` write zeros
    i64 rows;            // the steps of the second
    i64 src, dst, scale;
    i64 src_end;       // past the last element that it reads
    int width, height; // of a tile
    int pitch, skew;   // in shared memory: the bytes of a line, and those skipped after each pack's worth of lines
    struct tile_threads source, target;
    struct loop loops[MAX_LOOPS];
};

// ---- chain.cuh

enum algorithm {
    RELU,
    TANH,
    ELU,
    SQUARE,
    ABS,
    SQRT,
    LINEAR,
    BOUNDED_RELU,
    SOFT_RELU,
    LOGISTIC,
    CLAMP,
    EXP,
    NOT,
    HARDSWISH,
    HARDSIGMOID,
    SWISH,
    GELU
};

// What a step makes of the value x, given its operand y.
enum step_kind {
    ELTWISE,     // algorithm(x)
    QUANTISE,    // round(x / alpha) + beta
    LOAD,        // y
    ADD,         // x + alpha * (y - beta)
    MULTIPLY,    // x * y
    GRADIENT,    // x * algorithm'(y)
    PRELU,       // x > 0 ? x : x * y
    PRELU_SLOPE, // x > 0 ? 1 : y
    THRESHOLD,   // x > y ? 1 : -1
    NORMALISE    // x / sqrt(y + alpha)
};

struct operand {
    int argument, type, pattern;
    int axes;      // a bit for each one that it moves along
    int is_packed; // it is read or written a pack at a time
};

struct step {
    int kind, algorithm;
    struct operand operand;
};

// A thread takes `lanes` neighbours along axis 0.
struct chain_form {
    int lanes, count;
    struct operand target;
    struct step steps[MAX_STEPS];
};

struct step_numbers {
    float alpha, beta;
    float reciprocal; // of alpha, rounded to nearest
};

// An operand's strides are one of the patterns.
struct chain {
    i64 patterns[MAX_PATTERNS][MAX_AXES];
    struct step_numbers numbers[MAX_STEPS];
};

// ---- pointwise.cu. For sums, the first three arguments are the partial sums, what rounding lost, and a second target.

// What else is summed in the same pass, into the second target.
enum second_sum { NO_SECOND, OTHER_TERM, VARIANCE };

struct pointwise_form {
    int rank, turns;
    int summed;                  // a bit for each axis
    int term_steps, other_steps; // where in the chain a term ends, and the other; the rest are applied to the sum
    int second, is_split;
    int joins_turns; // before they become f64, since the terms are far coarser than f32
    struct team team;
    struct chain_form chain;
};

struct pointwise_plan {
    i64 count, terms;                 // in packs: the results, and the terms of each
    struct divisor extents[MAX_AXES]; // axis 0 in packs
    struct divisor splits;
    double factor, denominator;
    struct chain chain;
};

// ---- strips.cuh

enum { MAX_REACH = 7 }; // of a window

// `count` positions of a line, which begin `shift` after the start of a pack.
struct strip_form {
    int type, lanes, count, shift;
};

// Along one axis, a thread writes `tile` positions and reads those that their windows reach.
struct window_form {
    int kernel, stride, dilation, before, tile;
};

// ---- pooling.cu. A tensor is (outer, depth, height, width, inner). Arguments: source, target, winners.

enum { PLANE_TURNS = 4, MAX_BAND = 16 };

enum pooling_kind { MAXIMUM, MEAN_OF_VALID, MEAN_OF_PADDED, MEAN_OF_KERNEL };

struct pooling_form {
    int type, kind, records, winner_type, is_adaptive, is_dilated, has_depth;
    int is_planar, channels; // of the inner axis, a thread takes `channels`
    int rows_read, held_columns;
    struct window_form down, across;
    struct strip_form source, target;
    struct team team;
};

struct pooling_axis {
    int size, out, kernel, dilation, before, after;
    unsigned code; // a winner is recorded as the dot product of its position with these
    struct divisor stride, by_size, by_out;
};

// What a block of pooling_bands.cu takes: some bands, and of each, some channels of some columns.
struct pooling_part {
    int bands;
    struct divisor channels, read, written;
};

struct pooling_plan {
    int zero_point;
    i64 count, inner;
    struct divisor packs, extents[3], plane; // of the threads: the inner axis, and the spatial ones apart or together
    struct pooling_axis axes[3];
    struct divisor row_code;
    struct pooling_part part;
};

// ---- lrn.cu. A tensor is (outer, three axes that the window spans, inner). Arguments: src, diff_dst, target, scratch.

struct lrn_form {
    int type, has_positive_base;
    int before, after; // along the middle axis
    struct strip_form source, gradient, target;
};

struct lrn_plan {
    float alpha, beta, k;
    i64 count, inner;
    i64 length, run;                  // of the middle axis, and of a thread's part of it
    struct divisor packs, extents[3]; // of the threads: the inner axis, and the window's
    int before[3], after[3];
};

// ---- softmax.cu. A tensor is (outer, size, inner). Arguments: src or dst, diff_dst, target.

struct softmax_form {
    int type, lanes, turns;
    int lines;   // of a thread: 1 if the lanes run along the line, or else one for each lane
    int is_held; // a team's registers hold its whole line
    struct team team;
};

struct softmax_plan {
    i64 count, size; // the teams, and the packs along a line
    struct divisor inner;
};

// ---- convolution.cu, pipeline.cu, few_columns.cu, narrow_groups.cu and binary.cu:
// target(row, column) = chain(sum over depth of source * weights).
// Arguments: source, weights. The chain's axes are those that `axes` names.

enum product_axis { LEAD, GROUP, COLUMN, PIXEL, SPLIT };

struct factor_form {
    int type, lanes, has_zero_point;
    int along_depth; // the way that its lanes and neighbouring threads go
    int is_copied;   // into shared memory as it is, with zeros for padding
};

struct side_form {
    int lead_is_fastest, digits; // a bit for each of the four that is longer than 1
};

enum { MAX_STAGES = 8 };

// What multiplies: each thread, or tensor cores for each warp, or for four warps together. In a pipeline,
// those leave the loads to other warps.
enum multiplier { BY_THREAD, BY_WARP, BY_WARP_GROUP, IN_PIPELINE };

// A warp sums `warp_rows` x `warp_columns` of a block's tile.
struct tile_form {
    int rows, columns, depth, warp_rows, warp_columns, multiplier;
    int stages;  // the slices that shared memory holds
    int lingers; // a slice may still be multiplied while the next is
    int part;    // the rows of the sums that later cross it at a time; in a pipeline, the columns
};

// Of few_columns.cu: a pack's channels, a thread's columns, a block's groups, and the floats of a row of the depth.
struct few_form {
    int is_planar, channels, columns, groups, pitch;
    struct team team;
    struct window_form across;
    struct strip_form strip;
};

// The last spatial axis, which the rows and the depth then leave out.
struct few_plan {
    int size, out;
    i64 source, pixels, tap_weights, channel_weights;
};

struct product_form {
    struct factor_form source, weights;
    struct side_form rows, depth;
    int checked; // a bit for each spatial axis along which a window may leave the source
    int axes[5];
    int along_rows;    // the way that neighbouring threads write
    int has_flat_rows; // in every operand, the pixels of one lead index go on into the next's
    struct tile_form tile;
    struct few_form few;
    struct chain_form chain;
};

// The rows, or the depth: a lead index and three spatial ones. Offsets and positions wrap, so only their sums need fit.
struct side {
    i64 count;
    struct divisor extents[4];
    u64 source[4];
    i64 other[4];      // for the rows, in the target's pixels; for the depth, in the weights
    unsigned steps[3]; // in the source's positions
};

struct product_plan {
    int source_zero, weights_zero;
    int pad_value, bits; // of a binary convolution
    unsigned sizes[3], before[3];
    u64 first_source;
    i64 first_weight, first_pixel;
    i64 columns, column_stride, groups, group_source, group_weights;
    i64 split_depth, count, blocks;
    struct divisor extents[3]; // columns, rows and groups, in the units that the kernel takes them in
    struct side rows, depth;
    struct few_plan few;
    struct chain chain;
};

// ---- depthwise.cu: a product with one column, and no depth but a small window. Pairs are (down, across).

struct depthwise_form {
    struct factor_form source, weights;
    int is_planar, channels;
    struct window_form down, across;
    struct strip_form strip;
    int axes[5];
    struct chain_form chain;
};

struct depthwise_plan {
    int source_zero, weights_zero;
    int sizes[2], outs[2];
    i64 count;
    struct divisor groups, tiles[2]; // of the threads
    i64 image_source, group_source, source[2];
    i64 first_weight, group_weights, weights[2];
    i64 first_pixel, pixels[2];
    struct chain chain;
};

// ---- narrow_gradient.cu. Arguments: the source, and the gradient that is given for the results.

struct narrow_gradient_form {
    int is_planar, channels, groups; // the last two are those of a pack
    int abreast, overhangs;          // the tasks of a block; and whether the last tiles pass the edge
    struct window_form down, across;
    struct strip_form source, given;
    int axes[5];
    struct chain_form chain;
};

// Pairs are (down, across).
struct gradient_side {
    int sizes[2];
    i64 image, group, channel, steps[2];
};

struct narrow_gradient_plan {
    i64 count, split_tiles, tasks; // the tiles of all the images, and of one part
    struct divisor blocks, columns, packs, tiles[2];
    struct gradient_side source, given;
    struct chain chain;
};

// ---- winograd.cu. Arguments: the tensor and its points, or coming back, the points. Pairs are (down, across).

enum { TILE = 4, POINTS = 6 };

struct winograd_form {
    int side;      // of what a thread takes: a patch of the source, a tile of results, or a window
    int is_planar; // among the points, tiles are adjacent, and not channels
    int axes[5];
    struct chain_form chain;
};

struct winograd_plan {
    int sizes[2], before[2];
    i64 count;
    struct divisor fastest, tiles[2]; // of the threads
    i64 point, pitch;                 // strides among the points
    i64 first_lead, first, lead, channel, steps[2];
    struct chain chain;
};

// ---- roi_pooling.cu. Arguments: src, rois, dst, and in place of an address, PACK_BYTES for each live region.

struct roi_pooling_form {
    int type, lanes, is_bilinear;
};

struct roi_pooling_plan {
    int height, width;
    float scale;
    i64 count;
    struct divisor extents[3]; // packs of channels, width, height
    i64 src[3], dst[3];        // strides of the image, channel and pixel
};

// ---- rnn.cu. See the kernels for their arguments.

enum cell { VANILLA, LSTM, GRU, LBR_GRU };

enum { UNITS = 8, COUNTER_BYTES = 128 }; // of a block; and from one counter to the next

struct rnn_form {
    int cell, activation, gates, slots, second_half;
    int is_forward, is_packed, turns;
    int sequences, staged; // of a block, and of those, in shared memory at once
};

struct rnn_plan {
    i64 batch, time;                        // a step goes on by 1, or back
    struct divisor hidden, packs, tiles[2]; // the packs of a gate; and the blocks of a step, by units and sequences
};
