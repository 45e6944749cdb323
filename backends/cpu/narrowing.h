#pragma once
#include "rows.h"

#define transpose_narrowing PER_ISA(transpose_narrowing)
#define interleave_words PER_ISA(interleave_words)

/* Rows that start at `offsets`, or if that is null, are adjacent. */
struct narrow_rows {
    void *base;
    const int64_t *offsets;
    int type;
    bool stream, scales; /* to stream, the rows must be whole lines, or adjacent vectors of a wider source */
    float scale;
    int32_t zero_point;
    bool is_cached;
};

/* Row i's element r = run r's element i, for runs that have offsets. False if there is no loop for these types, or
 * the runs or rows are shorter than a vector. */
bool transpose_narrowing(const struct narrow_rows *rows, const struct runs *runs);

/* Rows of 32-bit words, and how far from the first row's runs each one's are. */
struct word_rows {
    void *base;
    const int64_t *run_offsets, *offsets;
    int64_t count;
    int type;
};

/* Word i of a row = element i of each of its two or four runs, which are whole vectors of f32 or of the row's type. */
void interleave_words(const struct word_rows *rows, const struct runs *runs);
