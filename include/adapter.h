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

/* A mesh joins the many cores of an Intel server to one last cache. Before Ice Lake, such a core writes more slowly
 * past the cache than through it. */
enum cpu_feature {
    HAS_AVX2 = 1,
    HAS_AVX512 = 2,
    HAS_VNNI = 4,
    HAS_MESH = 8,
    HAS_SLOW_STREAMS = 16,
    HAS_AVX_VNNI = 32,  /* on AVX2's vectors */
    HAS_BF16_PAIRS = 64 /* and they are faster than FMAs */
};
int adapter_cpu_features(void);

/* Of some s32 at an address. */
int64_t adapter_largest_magnitude(uintptr_t s32, int64_t count);

enum type { NONE, F32, BF16, F16, S32, S16, S8, U8, BIN };

/* ---- reorder: src, dst, scale, zero_point ---- */

struct loop {
    int64_t extent, src, dst, scale;
};

/* A tile is `rows` pieces of the destination, each made of `columns` runs. Up to FROM_BLOCKS, gathers need no scratch,
 * and have runs of their own: interleaved (WORDS), a window's taps (WINDOWS), or repeats of the rows and columns. */
enum tile_side { RUN, COLUMNS, ROWS, REPEATS, WHOLE };
enum gather {
    WORDS,
    SPLIT_WORDS,
    WINDOWS,
    JOINED_WINDOWS,
    TO_BLOCKS,
    FROM_BLOCKS,
    FROM_WORDS,
    COPY,
    ZEROS,
    RUNS,
    TRANSPOSE,
    INTERLEAVE,
    DEINTERLEAVE
};

enum { MOST_WINDOW_ROWS = 384 };

struct tile_loop {
    struct loop step;
    int32_t cuts; /* the side that this loop steps along, which is `last` long in its last step */
    int64_t last;
};

/* For reorder_shuffled.c. Each vector of a row takes `steps` windows of the source, each a vector long. */
struct shuffles {
    int64_t steps, reach;   /* the windows end at most so far from the row's source */
    int64_t limit;          /* just past the last element that the nest reads */
    const int64_t *windows; /* where each starts */
    const int8_t *picks;    /* for each window and lane: the element that goes there, or -1 */
};

struct reorder_nest {
    int32_t gather;
    int32_t dense;         /* each row ends where the next begins */
    int32_t rows_on_lines; /* the rows start a multiple of 16 elements apart */
    int32_t scale_varies;  /* within a row, or within a dense tile */
    int32_t one_scale;     /* for the whole of any tile */
    int32_t in_quads;      /* reorder_quads.c takes the transpose */
    int32_t in_eights;     /* and does so in blocks of 8x8 that are whole in the destination */
    struct loop start, run;
    struct loop repeat; /* of a transpose that is too small to be a task */
    int64_t padding;    /* zeros after each run, or after each row of a transpose */
    int64_t columns, rows;
    int64_t column_step, row_step; /* of column_src and of row_dst, or 0 if they are uneven */
    const int64_t *column_src, *column_scale, *row_src, *row_dst, *row_scale;
    const int64_t *row_words;        /* row_dst in 32-bit words, if reorder_windows.c takes the nest */
    const struct shuffles *shuffles; /* if not null, RUNS are gathered by these */
    int64_t depth, tiles;
    const struct tile_loop *loops; /* innermost first */
};

struct reorder_plan {
    int32_t src_type, dst_type, quantized, stream, is_cached;
    int32_t keeps_half;      /* of a streamed result in the cache after all */
    int32_t staggers;        /* see rows.h */
    int64_t count, together; /* all the nests take turns, or each runs by itself */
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
enum pooling_method { CHANNELS, PLANES, WIDE }; /* PLANES stages a few: of nchw, or a slice of a block */
enum pooling_walk { BY_WINDOWS, SLIDING, SEPARABLE, BY_STRIPS, BY_PIXELS, PACKED };

struct pooling_plan {
    struct window_axis axes[3];
    int32_t op, method, type, record_type, divisor, adaptive, zero_point, stream, prefetch;
    int32_t walk, streams_rows;  /* which file takes the rows, and whether it streams them with no stop in scratch */
    uint32_t code[3], code_mask; /* the record of the input at (d, h, w) is their dot product, masked */
    int64_t blocks, block;       /* tensors are (blocks, D, H, W, block) */
    int64_t image_blocks, tail;  /* the last of each image's blocks has `tail` real channels */
    int64_t tile_blocks, tile_lanes, tile[3]; /* in the target; one deep */
    int64_t max_lines;                        /* of the source, under one target row */
    int64_t box[3];                           /* the most that a tile reads along each axis */
};

/* ---- bands: src, dst; with fields as pooling's ---- */

struct bands_plan {
    struct window_axis axes[3];
    int32_t op, type, divisor, adaptive, prefetch;
    int64_t blocks, block;
    int64_t side_by_side;                        /* how many lines are read at once */
    int64_t tile_rows, tile_columns, tile_lanes; /* rows run on through slices and blocks */
};

/* ---- listed: the source, the target, the record or 0, cells, taps; with fields as pooling's ---- */

struct listed_tap {
    int32_t offset; /* from its cell's `source` */
    float weight;   /* in the gradient of a mean */
};

/* Adjacent pixels of a plane of the target, which the same taps reach. */
struct listed_cell {
    int32_t source, target, pixels, first_tap, end_tap;
    int32_t number; /* a mean's divisor, or for the gradient of a maximum, the first pixel's code */
};

struct listed_plan {
    int32_t op, type, prefetch;
    int64_t blocks, block, source_plane, target_plane; /* a plane's elements, in one block */
    int64_t image_blocks, tail;                        /* the channels of an image's last block */
    int64_t cells, tile_blocks, tile_cells;
    int64_t slice; /* channels of a long pixel that go together; they divide it */
};

/* ---- permuted, only for AVX-512: as listed, with a plane's rows for cells, and their lines for taps ---- */

/* Up to a vector of a row of the target, and the one or two vectors of each line that reach it. */
struct row_piece {
    int32_t source, target; /* columns */
    uint16_t loads[2], stores, count;
    const int32_t *picks, *end; /* a vector for each tap: the lane of the source, or -1 */
    const float *weights;       /* a mean's divisors, or for its gradient, a factor for each lane of the source */
};

struct permuted_plan {
    int32_t op, type, vectors, stream;
    int64_t planes, source_plane, target_plane, rows;
    int64_t apart;                  /* planes in each of four runs; to stream, a whole number of cache lines */
    int64_t tile_planes, tile_rows; /* several planes only if they are whole */
    const struct row_piece *pieces, *end;
};

/* ---- shifted, only for AVX-512: the source, the target, the record or 0 ---- */

/* Its tables of pixels run on into the next planes, for 64 more. */
struct shifted_plan {
    int32_t op, type, stream;
    int32_t side;                  /* of a square window whose taps are adjacent and centred, or 0 */
    int64_t size, pixels, advance; /* the last is 64 modulo `pixels` */
    int64_t tile, reach;           /* multiples of 64; a tile reads at most `reach` to either side */
    int64_t line_count, tap_count;
    const int64_t *offsets; /* of the lines, and then of the taps along them; nearest first on each axis */
    const uint8_t *bits;    /* set for the pixels that have each: (8, lines and taps, length), from pixels 0 to 7 on */
    int64_t length;
    const uint8_t *numbers; /* a mean's divisors, or for the gradient of a maximum, the pixels' codes */
};

/* ---- scatter: diff_dst, diff_src, the record; with fields as pooling's ---- */

struct scatter_plan {
    struct window_axis axes[3];
    int32_t type, stream;
    int32_t record_type;           /* U8, or S32 if it is the winner's offset in its plane */
    uint32_t code[2], per_code[2]; /* and 2^16 / code, rounded up */
    uint32_t gaps[2];              /* how many pixels more than codes a slice has, and a row */
    int64_t blocks, block, image_blocks, tail;
    int64_t tile_blocks, tile_lanes, tile[3]; /* of diff_src; its pixels are adjacent */
    int64_t listed_planes;                    /* if not 0, these have an entry for each window of so many planes: */
    const uint32_t *first_code, *first_pixel; /* of its first tap that is not padding */
};

/* ---- spread: diff_dst (blocks, block) and diff_src (blocks, pixels, block) ---- */

struct spread_plan {
    int32_t type, stream;
    int64_t blocks, block, pixels, tile_blocks;
};

/* ---- lrn: src, diff_dst or 0, dst or diff_src ----
 * A line is some segments, and a segment some runs. Windows reach along the lines and across them. */

struct lrn_axis {
    int64_t extent, stride, tile;
};

/* What is a line, in the usual problem: f32 across channels with beta 3/4. Each must be at least four vectors long.
 * A packed line is several pixels, `pitch` floats in all, and a band is all the small planes of a tile. */
enum direct_lines { STAGED, PLANE_LINES, BAND_LINES, BLOCK_LINES, PIXEL_LINES, PACKED_LINES, SINGLE_BLOCKS };

/* Two adjacent vectors of a line of lrn_pixels.c: how many bytes in they start, and each one's place in scratch. */
struct lrn_pair {
    int64_t at, places[2];
};
enum { MOST_SPACED = 8704 }; /* floats that those places span */

struct lrn_plan {
    int32_t type, backward, three_quarters, stream, direct;
    float alpha, beta, k; /* alpha is already divided by the window's size */
    struct lrn_axis images, lines, segments, lanes;
    int64_t block;               /* a segment's lanes are adjacent in runs of this many */
    int64_t image_blocks, tail;  /* the last of this many images has `tail` real lanes */
    int64_t pitch, step;         /* in scratch: from segment to segment, and from tap to tap along a line */
    int64_t across[2], along[2]; /* taps before and after the centre */
    const struct lrn_pair *pairs;
    int64_t pair_count, line_pixels;
};

/* ---- chains of pointwise steps, which are also the post-ops ---- */

/* Activations as (N, channels / block, pixels, block). */
struct image {
    int32_t type;
    int64_t channels, block, pixels;
    int32_t stream; /* when written */
};

enum eltwise {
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

/* v is the running value, x the step's operand, and a, b and c its parameters. */
enum step_kind {
    ELTWISE,          /* f(v), with alpha a and beta b */
    ELTWISE_GRADIENT, /* v f'(x) */
    AFFINE,           /* (v - a) b + c */
    DEQUANTISE,       /* the same, of an integer v */
    QUANTISE,         /* the integer round(v / a) + b */
    INTEGER_RELU,     /* of an integer v, with slope a */
    PRELU,            /* v, times a where v is not positive */
    PRELU_GRADIENT,   /* v, times a where x is not positive */
    ADD,              /* v + (x - a) b */
    MULTIPLY,         /* v x */
    THRESHOLD         /* 1 where v > a, or else -1 */
};

/* `value`, or if `arg` is not 0, that argument: one f32 per channel, `image_step` further on for each image. */
struct parameter {
    int32_t arg, single; /* a single one stands for all channels */
    float value;
    int64_t image_step;
};

struct step {
    int32_t kind, algorithm;
    struct parameter parameters[3];
    int32_t operand; /* an argument, if not 0 */
    struct image image;
};

struct chain {
    int64_t count;
    const struct step *steps;
};

/* ---- pointwise: src, dst, and the chain's arguments ----
 * ---- channel_sums: src, f64 sums as (2, images or 1, channels) or 0, and the chain's arguments ---- */

/* Of a dense piece: the most channels, unless it is planar; and for its sums, the most lanes until a pixel starts a
 * vector again. */
enum { MOST_DENSE = 256, MOST_PERIOD = 512 };

struct pointwise_plan {
    struct image src, dst;
    struct chain chain;
    int32_t planar; /* the images' pixels are really channels, and their channels pixels */
    int32_t dense;  /* a piece's pixels adjoin in its lanes, as they do in the images */
    int32_t floats; /* the chain's result */
    int64_t images, tile_pixels, tile_channels;
};

enum second_sum { NO_SECOND, SQUARED_DEVIATIONS, PRODUCTS };

struct channel_sums_plan {
    struct pointwise_plan values;
    int32_t second, per_image;
    struct chain factor; /* for PRODUCTS: it adds the other factor to zero */
    int64_t splits;
    int32_t rounded[2]; /* the arguments that take each sum as f32, or 0 */
};

/* ---- batch_norm_factors: the variance, the scale or 0, each scale / sqrt(variance + epsilon), and what its `use`
 * lists. The sums are a channel_sums' ---- */

enum factors_use {
    GIVEN_STATISTICS,
    BATCH_STATISTICS, /* the sums, the shift or 0; and it writes the variance, the mean, and what to add */
    NORM_GRADIENT     /* the sums; and it writes diff_dst's mean, src's slope, and diff_scale and diff_shift or 0 */
};

struct batch_norm_factors_plan {
    int32_t use;
    int64_t channels, count; /* of each channel's values */
    double epsilon;
};

/* ---- convolution: source, target, and the arguments that the plan names ----
 * The source is read in words of 32 bits, and the weights in panels: (words, a few vectors of outputs). */

enum dot {
    FLOATS,    /* a word is an f32 */
    DEPTHWISE, /* likewise, and each output reads its own channel */
    PAIRS,     /* two s16 */
    QUADS,     /* four u8, against four s8: VNNI */
    NIBBLES,   /* sixteen bits, four to a byte, and the product counts those that differ */
    BF16_PAIRS /* two bf16, summed in f32 */
};

/* Target position period * j + phase reads the source at stride * j plus its taps' offsets. A tile's patch of the
 * source is `pieces` ranges: each is `length` long, from stride * (its first j) + one of `starts`. */
struct patch_axis {
    int64_t source, target, tile, period, stride;
    int64_t pieces, length, pitch;
    const int64_t *starts;
    int64_t kernel, dilation, before;
};

struct patch {
    struct patch_axis axes[4]; /* N, D, H, W */
    struct image image;
    int32_t dot, in_place;
    int32_t offset, fill;  /* added to each integer, and the word that padding holds */
    int64_t inputs, words; /* of one group, in one pixel */
    int64_t copies;        /* of each channel, side by side, if more than one */
    /* With a `kernel`, this is the real width, and a pixel of the patch is all the pixels of one of its windows. Their
     * bytes share words across pixels, as do those of the weights, which are stored so in quads but not in pairs. */
    struct window_axis unfolded;
};

/* Words that are adjacent in a panel, and in the patch too unless the product has a `step`. */
struct segment {
    int64_t patch, panel, length;
};

/* Segments that fit the first-level cache. If it `skips`, only cycles `first` to `end` reach past the padding. */
struct chunk {
    int64_t segment, segment_count, skips;
    int64_t first[4], end[4];
};

enum { BLOCK_ROWS = 6 };       /* of the micro-kernel */
enum { STREAMS = 4 };          /* panels that it reads at once, if it has only one block */
enum { WIDE_STREAM_ROWS = 2 }; /* or only so many rows, for weights that need no widening; one with AVX-512 */

enum { UNPACKED_ROWS = 4 }; /* that read a plain matrix of weights where it lies */

enum { SHORT_WORDS = 24 }; /* in a sum that product_bytes.c takes */

enum { MOST_TOGETHER = 5 };
enum { FEW_TAPS = 32 };    /* with more, each vector of channels takes a whole tile in turn, to reuse its weights */
enum { EXACT_TAPS = 258 }; /* f32 holds the sum of so many products of bytes */

/* On one axis of a depthwise window: where a tap lies in the weights, in the source and in the patch. It starts a set
 * of `together`, which follow it a stride apart; those have 0. */
struct tap {
    int64_t word, offset, place, together;
};

/* The targets that share their taps: in chunks, of which the first and the last take all the targets, or by axis. */
struct phase {
    int64_t first[4], chunk_count, segment_count;
    const struct chunk *chunks;
    const struct segment *segments;
    int64_t tap_counts[4];
    const struct tap *taps[4];
};

enum { FEW_OUTPUTS = 36 }; /* in a plane that depthwise_pixels.c takes */

struct convolution_plan {
    struct patch patch;
    int64_t groups, outputs, tile_panels; /* outputs of one group */
    int64_t width;                        /* of a panel, which is narrower than usual only if it holds them all */
    int64_t panel_words, chunk_words;
    int64_t phase_count;
    const struct phase *phases;
    const struct winograd_weights_plan *winograd; /* null for the other algorithms */
    int32_t transformed[2];                       /* its axes; the first is N if there is only one */
    int64_t pass_panels;                          /* if not 0, the call transforms the weights, so many at a time */
    int32_t compact, by_rows;                  /* or else its tasks do, in winograd_compact.c or winograd_products.c */
    int32_t sliding, flip, integers, prefetch; /* a sliding depthwise window has no phases, and is reversed if `flip` */
    int32_t in_batches;                        /* of rows, which all the panels take in turn; it then prefetches too */
    int32_t lengthwise;                        /* the weights are (group, output, words), and `width` is the outputs */
    int32_t streams;                           /* for product_streams.c */
    int32_t vnni;                              /* for depthwise_words.c: PAIRS or QUADS, or 0 without VNNI */
    int32_t group_size; /* if more than 1, each lane of a depthwise window sums over that many neighbours */
    int32_t folds;      /* if more than 1, that many adjacent sums add up to one channel of the target */
    int32_t by_planes;  /* the source is blocked, and read where it lies */
    int32_t weights, bias, weights_type, weights_zero_point;
    int32_t by_pixels;              /* for depthwise_pixels.c */
    int32_t in_words;               /* for depthwise_words.c */
    int64_t plain_steps[2];         /* between the inputs and the outputs of the weights, for unpacked.c; or 0 */
    int32_t weights_in_place;       /* those are not even packed by the chunk */
    int64_t bit_block, sums_offset; /* of binary weights; in bytes, of _s8s8 weights */
    struct chain chain;
    int32_t floats;      /* the chain's result */
    int32_t in_kernel;   /* the algorithm writes the target: f32 after at most an ADD and a CLAMP, or by requantise.c */
    int32_t requantises; /* see requantise.h */
    struct image target;
    const struct convolution_plan *producer; /* if any, it makes the source, tile by tile */
};

/* ---- depthwise_triples, only for AVX2: the source, the target, and what the plan numbers ---- */

enum { MOST_STRIP_ROWS = 20 };

struct depthwise_triples_plan {
    struct image source, target;
    int64_t images, height, width, rows, columns; /* the last two are the target's */
    int64_t tile_images, tile_channels, tile_rows, strip_rows;
    int32_t stride, top, left; /* the padding is 0 or 1 on every side */
    int32_t weights, bias, zero_point, weights_zero_point;
    struct chain chain; /* see requantise.h */
};

/* ---- Float nchw, read and written where it lies, with pixels in the lanes ---- */

/* result = clamp(sum + bias + scale * residual). The first three number arguments, or are 0. */
struct planar_ending {
    int32_t weights, bias, residual;
    float scale, low, high;
};

/* ---- planar_product: the source, the target, and what its `ending` numbers ---- */

struct planar_product_plan {
    int64_t images, groups, inputs, outputs, pixels; /* the channels of one group */
    int64_t input_step;                              /* in the weights */
    const int64_t *output_places;                    /* likewise, of each group's */
    int64_t tile_pixels, tile_outputs;
    int32_t stream; /* only if the planes are whole vectors */
    struct planar_ending ending;
};

/* ---- planar_depthwise: the source, the target, and what its `ending` numbers
 * ---- planar_depthwise_gradient: the source, the target's gradient, the weights', and the bias's or 0
 * A block of the target is a band's rows of a strip. Its taps are the band's at each of the strip's terms. Places are
 * counted in floats, from the start of a plane or of a channel's weights. */

enum planar_stride {
    SINGLE,  /* a term is one column of taps */
    HALVING, /* a term is two, in alternate lanes, so a strip is half a vector */
    DOUBLING /* the gradient of that: a term is two, and each value of the source goes to two lanes */
};

enum { BAND_PER_8_LANES = 7, MOST_PLANAR_TAPS = 7 }; /* rows */

struct planar_band {
    int64_t source, target, weights;
    int32_t rows, taps;
    int32_t first, end; /* of the source's rows that it passes over, those that are not padding */
};

struct planar_term {
    int64_t source, weights;
    uint32_t loaded, taps; /* a bit for each lane of the source, and for each of its columns that is in the window */
};

struct planar_strip {
    int64_t target, lanes, term_count;
    const struct planar_term *terms;
};

struct planar_depthwise_plan {
    int32_t stride;
    int64_t images, channels, source_pixels, target_pixels, taps;
    int64_t source_step, target_step, weights_step; /* from row to row */
    int64_t band_count, strip_count, tile_planes, tile_bands;
    int64_t source_fetched, target_fetched; /* bytes, for each row of a block; or 0 */
    const struct planar_band *bands;
    const struct planar_strip *strips;
    struct planar_ending ending;
};

struct planar_depthwise_gradient_plan {
    struct planar_depthwise_plan forward;
};

/* ---- winograd_weights: (panels, taps, run), and the result (panels, slots, run) in f32, or from bytes in s16 ---- */

/* Three taps of a window on each axis that Winograd transforms, and one on the others. */
struct window_piece {
    int64_t place;            /* in the patch */
    int64_t taps[3][3];       /* in the weights, or -1 for a zero */
    int32_t first[2], end[2]; /* on those axes, the points at which it is not zero */
};

/* The pieces that are not zero at one point, and the slot of the first. */
struct winograd_point {
    int64_t first, end, slot;
};

struct winograd_weights_plan {
    int32_t rows, side, type; /* `rows` of points are as many as `side`, or 1 if only one axis is transformed */
    float zero_point, matrix[6][3];
    int64_t panels, taps, run, slots, piece_count;
    const struct window_piece *pieces;
    struct winograd_point points[36];
};

/* ---- weight_gradient: the convolution's source, its target's gradient, and f32 panels ---- */

enum { MOST_IN_PLACE = 64 }; /* the widest depthwise window that is read where it lies */

struct weight_gradient_plan {
    int64_t width; /* as above */
    struct patch patch;
    struct image gradient;
    int64_t groups, outputs, taps, tile_inputs, tile_panels, splits;
    int64_t group_size; /* of a DEPTHWISE patch: the lanes that meet the same channels of the gradient */
    int64_t in_pairs;   /* of bf16, from two positions */
    const int64_t *tap_offsets;
    const struct winograd_weights_plan *winograd; /* null for the direct algorithm */
};

/* ---- softmax: src or dst, diff_dst or 0, dst or diff_src ---- */

struct softmax_plan {
    struct image image;
    int32_t backward, along_channels;
    int64_t images, tile_pixels, tile_channels;
};

/* ---- shuffle: src, dst, both as integers of their width ---- */

struct shuffle_plan {
    struct image image;
    int64_t images, tile_pixels;
    int32_t interleaves;   /* the groups, if they are few enough for that; or 0 */
    const int64_t *places; /* each channel's new number, times tile_pixels */
};

/* ---- roi_pooling: src, f32 rois, dst ---- */

struct roi_pooling_plan {
    struct image src, dst;
    int32_t bilinear;
    float scale;
    int64_t batch, height, width, regions, out_height, out_width, tile_channels;
};

/* ---- rnn: x, the layer's and the recurrent weights in panels, bias, and these buffers ----
 * hidden (steps + 1, batch, hidden), which starts with the initial state; cell, likewise if `keeps` and else one step;
 * gates (gate_steps, batch, slots, hidden); a GRU's r h, for each step if `keeps`; and for int8, zeroed s16 copies of
 * x and hidden, with rows of even length. */

enum cell { VANILLA, LSTM, GRU, LBR_GRU };

struct rnn_plan {
    int32_t cell, activation, gates, slots, keeps, x_type;
    int64_t steps, batch, inputs, hidden, gate_steps;
    float data_scale; /* 0 unless int8 */
    int32_t data_shift;
    const float *gate_scales;
};

/* ---- rnn_gradient: one step's gates, previous hidden state, previous cell (the next follows it), the gradient of its
 * output, and the running gradients of the hidden state and the cell ---- */

struct rnn_gradient_plan {
    int32_t cell, activation, slots, second_half;
    int64_t batch, hidden;
};

#endif
