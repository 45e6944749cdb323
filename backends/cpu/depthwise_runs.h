/* What depthwise_taps.c lists, for the loops of depthwise_runs.c. Offsets and steps are in bytes. */
#pragma once
#include "convolution.h"

#define choose_row_loop PER_ISA(choose_row_loop)

/* DENSE is f32 whose outputs read adjacent vectors. With GROUPS, each lane takes one input of its group at a time;
 * ONE_GROUP fills the vector. Integers are staged as f32, or are u8 where they lie. */
enum reading { DENSE, SPACED, GROUPS, ONE_GROUP, STAGED_INTEGERS, INTEGER_GROUPS, BYTES };

/* A row of taps that is not padding. */
struct line {
    int64_t source, weights;
    int32_t input; /* of each group */
};

/* Which of a run's columns may be padding. */
enum edges { NO_EDGE, ENDS, ANYWHERE, EDGE_KINDS };
enum { END_COLUMNS = 2 };

/* Taps along the width that are a stride apart, for one run. A run's sets end with one that has nothing `inside`. */
struct set {
    int64_t source, weights;
    uint32_t inside; /* a bit for each column */
    int32_t loop;    /* EDGE_KINDS times the number of taps, plus its `enum edges` */
};

/* A strip's outputs in one row, for some vectors of channels. */
struct row {
    struct line *lines, *lines_end;
    const struct set *sets;
    const char *source;
    const float *weights, *residual;
    const int32_t *bias;
    int32_t *to;
    const struct finish *finish;     /* unless the sums are stored as they are */
    int64_t first, end, count;       /* outputs: the strip's, and how many the tile has */
    int64_t channels, weights_pitch; /* the step from one vector's weights to the next */
    int64_t step, pitch;             /* from one output to the next: in the source, and in `to` */
    int64_t below, column;           /* in the source: to the next row's, and between the vectors to prefetch */
    int64_t fetched_lines;           /* the last so many, whose successors `below` have not been read yet */
    int32_t group_size;
    int32_t offset; /* added to each byte */
    bool zeroes;    /* the lanes past the last channel */
    bool stream;
};

/* It sums runs of `outputs`. The tile's last run overlaps the one before. */
struct row_loop {
    enum reading reading;
    int outputs;
    void (*sum_row)(const struct row *row);
};

const struct row_loop *choose_row_loop(enum reading reading, int64_t count);
