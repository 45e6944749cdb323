// What Python tells the kernels. Both NVRTC and cffi read this file, so it is plain C.
// A kernel takes its plan and its `arguments` by value, in a one-dimensional grid of blocks of THREADS threads.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

enum { THREADS = 256, MAX_ARGUMENTS = 72, MAX_STEPS = 72, MAX_PATTERNS = 8, MAX_AXES = 6, MAX_LOOPS = 20 };

// A file is compiled with TYPE set to one of these. A data type fixes the type of every tensor. With the last three
// each tensor has its own, and the arithmetic is in f32, in f64, or for sums of products in s32 and then in f64.
enum type { F32, BF16, F16, S32, S16, S8, U8, BIN, MIXED, WIDE, INTEGER };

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

enum { TILE_ELEMENTS = 4096 };

struct loop {
    struct divisor extent;
    i64 src, dst, scale;
};

// The first loop is counted in quads by `copy`, and the first two in tiles by `transpose`.
struct reorder_plan {
    int src_type, dst_type; // a dst of BIN is one byte for each bit, which `pack` then reads
    int quantized, depth;
    int column_bits; // a tile has 1 << column_bits columns
    i64 count;
    i64 values, columns; // the first loop has `columns` steps, of which those past `values` write zeros
    i64 rows;            // the steps of the second
    i64 src, dst, scale;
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
    unsigned char argument, type, pattern;
};

struct step {
    unsigned char kind, algorithm;
    struct operand operand;
    float alpha, beta;
};

// Threads take quads along axis 0. An operand's strides are one of the patterns.
struct chain {
    int rank, count;
    struct operand target;
    i64 patterns[MAX_PATTERNS][MAX_AXES];
    struct step steps[MAX_STEPS];
};

// ---- pointwise.cu. For sums, the first two arguments are the partial sums and, if not null, what rounding lost.

struct pointwise_plan {
    i64 count, width;                 // quads that are stored; the elements along axis 0
    struct divisor extents[MAX_AXES]; // axis 0 in quads
    int summed;                       // a bit for each axis
    int splits;
    i64 terms; // quads in each sum
    double factor;
    struct team team;
    struct chain chain;
};

// ---- pooling.cu. A tensor is (outer, depth, height, width, inner). Arguments: source, target, winners.

enum pooling_kind { MAXIMUM, MEAN_OF_VALID, MEAN_OF_PADDED, MEAN_OF_KERNEL };

struct pooling_axis {
    int size, out, kernel, dilation, before, after;
    unsigned code; // a winner is recorded as the dot product of its position with these
    struct divisor stride;
};

struct pooling_plan {
    int type, winner_type, kind, adaptive, zero_point;
    int is_usual; // no depth, no dilation, and a window within 3 x 3
    i64 count, inner;
    struct divisor extents[4], plane; // of the threads: inner, width, height, depth
    struct pooling_axis axes[3];
    struct team team;
};

// ---- lrn.cu. A tensor is (outer, three axes that the window spans, inner). Arguments: src, diff_dst, target, scratch.

enum { LRN_REACH = 2, LRN_CHANNELS = 8 }; // of the kernels that keep a window in registers

struct lrn_plan {
    float alpha, beta, k;
    i64 count, channels;
    struct divisor inner, extents[3];
    int before[3], after[3];
};

// ---- softmax.cu. A tensor is (outer, size, inner). Arguments: src or dst, diff_dst, target.

struct softmax_plan {
    int type;
    i64 count, size;
    struct divisor inner;
    struct team team;
};

// ---- convolution.cu and binary.cu: target(row, column) = chain(sum over depth of source(row, depth) * weights).
// Arguments: source, weights. The chain's axes are (column, pixel, the row's lead, group, split); where the quads run
// along the groups, those and the columns change places.

enum { TILE_DEPTH = 16 };

// The rows, or the depth: a lead index and three spatial ones. Offsets and positions wrap, so only their sums need fit.
struct side {
    i64 count;
    int lead_is_fastest;
    struct divisor extents[4];
    u64 source[4];
    i64 other[4];      // for the rows, in the target's pixels; for the depth, in the weights
    unsigned steps[3]; // in the source's positions
};

struct product_plan {
    int source_type, weights_type, source_zero, weights_zero;
    int source_along_rows, weights_along_columns, target_along_rows; // which way neighbouring threads should go
    int pad_value, bits;                                             // of a binary convolution
    unsigned sizes[3], before[3];
    u64 first_source;
    i64 first_weight, first_pixel;
    i64 columns, column_stride, groups, group_source, group_weights;
    i64 split_depth, count;
    struct divisor extents[3]; // rows, columns and groups, in the units that the kernel takes them in
    struct side rows, depth;
    struct chain chain;
};

// ---- roi_pooling.cu. Arguments: src, rois, dst, and in place of an address, the number of regions before the end.

struct roi_pooling_plan {
    int type, bilinear, height, width;
    float scale;
    i64 count, channels;
    struct divisor extents[3]; // quads of channels, width, height
    i64 src[3], dst[3];        // strides of the image, channel and pixel
};

// ---- rnn.cu. See the kernels for their arguments.

enum cell { VANILLA, LSTM, GRU, LBR_GRU };

struct rnn_plan {
    int cell, activation, gates, slots, second_half;
    i64 count;
    struct divisor hidden;
};
