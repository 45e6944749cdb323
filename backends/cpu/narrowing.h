#pragma once
#include "rows.h"

#define transpose_narrowing PER_ISA(transpose_narrowing)

/* Rows that start at `offsets`, or if that is null, are adjacent. */
struct narrow_rows {
    void *base;
    const int64_t *offsets;
    int type;
    bool scales;
    float scale;
    int32_t zero_point;
};

/* Row i's element r = run r's element i, for runs that have offsets. False if there is no loop for these types, or
 * the runs or rows are shorter than a vector. */
bool transpose_narrowing(const struct narrow_rows *rows, const struct runs *runs);
