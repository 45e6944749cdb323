/* What reorder.c shares with the files that move its tiles. */
#pragma once
#include "few_channels.h"
#include "lines.h"

#define transpose_tile PER_ISA(transpose_tile)
#define transpose_directly PER_ISA(transpose_directly)
#define move_runs_directly PER_ISA(move_runs_directly)
#define pack_windows PER_ISA(pack_windows)
#define split_words PER_ISA(split_words)
#define unpack_windows PER_ISA(unpack_windows)
#define transpose_quads PER_ISA(transpose_quads)
#define shuffle_tile PER_ISA(shuffle_tile)
#define shuffle_directly PER_ISA(shuffle_directly)
#define reorder_in_scratch PER_ISA(reorder_in_scratch)

struct job {
    const struct reorder_plan *plan;
    const struct reorder_nest *nest;
    const void *src;
    void *dst;
    const float *scale;
    const int32_t *zero_point;
};

struct tile {
    int64_t src, dst, scale; /* where it starts */
    int64_t size[WHOLE + 1]; /* by enum tile_side */
    int64_t run_pitch, row_pitch, ahead;
};

struct scratch {
    int64_t *scales_from, *scales_count; /* which scales are laid out below */
    int32_t *lanes, *zero_points;
    float *scales;
};

INLINE struct runs columns_of(const struct job *job, const struct tile *tile) {
    const int type = job->plan->src_type;
    return (struct runs){element(job->src, tile->src, type),
                         job->nest->column_src,
                         0,
                         tile->size[COLUMNS],
                         tile->size[ROWS],
                         type,
                         tile->ahead};
}

INLINE struct runs runs_of_row(const struct job *job, const struct tile *tile, int64_t row) {
    struct runs runs = columns_of(job, tile);
    runs.base = element(runs.base, job->nest->row_src[row], runs.type), runs.length = tile->size[RUN];
    return runs;
}

/* One run of each row. */
INLINE struct runs runs_of_column(const struct job *job, const struct tile *tile, int64_t column) {
    struct runs runs = columns_of(job, tile);
    runs.base = element(runs.base, runs.offsets[column], runs.type), runs.offsets = job->nest->row_src;
    runs.count = tile->size[ROWS], runs.length = tile->size[RUN];
    return runs;
}

/* Whether its rows are so short that it is best moved a column at a time. */
INLINE bool is_tall(const struct tile *tile) { return tile->size[ROWS] >= 4 * tile->size[COLUMNS]; }

/* In the destination's type, by the scale at this place. */
INLINE struct joined_row row_of(const struct job *job, int64_t scale, void *base, bool stream) {
    const bool scales = job->plan->quantized;
    return (struct joined_row){
        base, job->plan->dst_type, stream, scales, scales ? job->scale[scale] : 1, scales ? job->zero_point[scale] : 0};
}

/* Whether the destination's elements are the source's lanes, or those as floats. */
INLINE bool holds_lanes(const struct reorder_plan *plan) {
    return plan->dst_type == F32 || (plan->dst_type == S32 && !is_float(plan->src_type));
}

/* Whether pad_runs takes its rows. */
INLINE bool pads_to_block(const struct job *job, const struct tile *tile) {
    const struct reorder_nest *nest = job->nest;
    const bool is_plain =
        nest->gather == RUNS && nest->run.src == 1 && nest->run.dst == 1 && job->plan->src_type != BIN;
    return is_plain && nest->padding && (tile->run_pitch == 4 || tile->run_pitch == 8 || tile->run_pitch == 16);
}

static const struct channel_scales UNSCALED = {{1, 1, 1, 1}, {0}};

/* Only few channels can be scaled on the way. */
void transpose_tile(const struct job *job, const struct tile *tile, struct rows rows,
                    const struct channel_scales *scales);

/* For a nest that has shuffles. Its padding is written too. */
void shuffle_tile(const struct job *job, const struct tile *tile, const struct rows *rows);

/* False, with nothing written, if the tile has to be staged in lanes. */
bool shuffle_directly(const struct job *job, const struct tile *tile);
bool transpose_directly(const struct job *job, const struct tile *tile, char *scratch);
bool move_runs_directly(const struct job *job, const struct tile *tile, char *scratch);

/* With all its repeats. False, with nothing written, if there is no loop for its types or so short a tile. */
bool transpose_quads(const struct job *job, const struct tile *tile);

/* For a nest that has row_words. False, with nothing written, if there is no loop for its types or so short a tile. */
bool pack_windows(const struct job *job, const struct tile *tile);
void unpack_windows(const struct job *job, const struct tile *tile, int32_t *scratch);

void split_words(const struct job *job, const struct tile *tile);

void reorder_in_scratch(const struct job *job, const struct tile *tile, const struct scratch *scratch);
