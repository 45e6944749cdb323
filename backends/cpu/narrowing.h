#pragma once
#include "rows.h"

#define transpose_narrowing PER_ISA(transpose_narrowing)
#define interleave_words PER_ISA(interleave_words)

/* Rows that start at `offsets`, or if that is null, are adjacent. */
struct narrow_rows {
    void *base;
    const int64_t *offsets;
    int type;
    bool stream, scales; /* to stream, the rows must be whole lines, or follow each other in whole vectors */
    float scale;
    int32_t zero_point;
    bool is_cached;
};

/* Whether rows of so many bytes fill a vector between them. */
INLINE bool is_short_row(int64_t bytes) { return bytes >= 8 && bytes < 4 * VL && 4 * VL % bytes == 0; }

/* Row i's element r = run r's element i, for runs that have offsets. False if there is no loop for these types, or
 * the runs are shorter than a vector, or the rows are, unless they are adjacent short rows. */
bool transpose_narrowing(const struct narrow_rows *rows, const struct runs *runs);

/* Rows of 32-bit words, and how far from the first row's runs each one's are. */
struct word_rows {
    void *base;
    const int64_t *run_offsets, *offsets;
    int64_t count;
    int type;
};

/* Word i of a row = element i of each of its two or four runs, which are whole vectors of f32 or of the row's type.
 * Elements of 32 bits are interleaved likewise. */
void interleave_words(const struct word_rows *rows, const struct runs *runs);
