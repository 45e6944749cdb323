/* The commonest transposes of 32-bit elements, in which one side's places are constants. They do not stream. */
#pragma once
#include "rows.h"

#define split_windows PER_ISA(split_windows)
#define shuffle_windows PER_ISA(shuffle_windows)
#define transpose_slabs PER_ISA(transpose_slabs)

/* Each run is VL adjacent 3x3 windows. Each tap of those goes to one vector of its row, `step` apart. */
void split_windows(const struct rows *rows, int64_t step, const struct runs *runs);

/* The same for windows of 2 to 4 taps; or to `join` them, the reverse, from vectors that are `step` apart in each run.
 */
void shuffle_windows(bool joins, int taps, const struct rows *rows, int64_t step, const struct runs *runs);

/* A slab is 8 or 16 planes, in whole vectors, or their pixels as blocks. If it has fewer than VL pixels, either its
 * planes are adjacent, or it is the end of a longer one, some of which is written again. */
struct slabs {
    const int32_t *from;
    int32_t *to;
    bool to_blocks;
    int64_t block, pixels, plane; /* `plane` is the step between planes */
    struct loop repeat;
};

void transpose_slabs(const struct slabs *slabs);
