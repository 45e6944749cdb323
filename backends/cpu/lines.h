#pragma once
#include "rows.h"

#define join_runs PER_ISA(join_runs)
#define join_short_rows PER_ISA(join_short_rows)
#define convert_run PER_ISA(convert_run)

struct joined_row {
    char *base;
    int type;
    bool stream, scales;
    float scale;
    int32_t zero_point;
};

/* The row is the runs, which have offsets, end to end. False if there is no loop for their length and these types, or
 * they do not fill a cache line. */
bool join_runs(const struct joined_row *row, const struct runs *runs);

/* Likewise for one run of any length. `ahead` is as in struct runs. */
bool convert_run(const struct joined_row *row, const void *from, int type, int64_t count, int64_t ahead);

/* How far from the first one's runs, and from its start, each row's are. */
struct short_rows {
    const int64_t *run_offsets, *offsets;
    int64_t count;
};

/* Likewise for rows of blocks that are too short to be worth aligning or streaming. */
bool join_short_rows(const struct joined_row *first, const struct runs *runs, struct short_rows rows);
