/* A vector's work is a long chain of steps, and the processor does not look far enough ahead to overlap such chains.
 * So each turn of a loop finds the bases of two vectors, takes the roots of the last two, and scales an earlier two. */
#pragma once
#include "lrn.h"

#define BOTH(u) UNROLLED (int u = 0; u < 2; u++)

/* Constants, of which each combination has its own loop. A `reach` of 0 is known only at run time. */
struct loop_shape {
    int reach;
    bool backward;
};

enum { LONGEST_DELAY = 3 }; /* in turns */

struct pipeline {
    vf base[LONGEST_DELAY][2], half[LONGEST_DELAY][2];
    vf root[2]; /* of the last halves, where there are registers for that */
};

INLINE struct pipeline empty_pipeline(void) { return (struct pipeline){.base = {{vf_splat(1), vf_splat(1)}}}; }

/* Leaves room for two more bases. */
INLINE void advance(struct pipeline *p) {
    UNROLLED (int turn = LONGEST_DELAY - 1; turn; turn--)
        BOTH (u) {
            p->half[turn][u] = turn > 1 ? p->half[turn - 1][u] : half_power(p->base[0][u]);
            if (turn > 1 && VL == 16) p->root[u] = vf_rough_rsqrt(p->half[turn][u]);
            p->base[turn][u] = p->base[turn - 1][u];
        }
}

/* Multiplies what it loads by the factors whose bases were found `delay` turns ago. */
INLINE void scale_both(const struct pipeline *p, int delay, const void *first, const void *second, vf scaled[2]) {
    const vf *base = p->base[delay - 1], *half = p->half[delay - 1];
    vf root[2];
    BOTH (u) root[u] = VL == 16 && delay == LONGEST_DELAY ? p->root[u] : vf_rough_rsqrt(half[u]);
    BOTH (u) scaled[u] = times_three_quarter_factor(vf_load(u ? second : first), base[u], half[u], root[u]);
}

/* From the including file's `run_tile`, a function for each shape: in one with more loops, the compiler would spill the
 * pointers of the innermost. `axis` is the plan's field that holds the window. */
enum { MOST_FIXED_REACH = 3 };
#define TILE_FUNCTION(name, ...) \
    static void name(const struct job *job, void *scratch, const struct tile *tile) { \
        run_tile((struct loop_shape){__VA_ARGS__}, job, scratch, tile); \
    }
#define FUNCTIONS_OF(reach) TILE_FUNCTION(forward_##reach, reach, false) TILE_FUNCTION(backward_##reach, reach, true)
#define DEFINE_NORMALISE(name, axis) \
    FUNCTIONS_OF(0) \
    FUNCTIONS_OF(1) \
    FUNCTIONS_OF(2) \
    FUNCTIONS_OF(3) \
    static void name(const struct job *job, void *scratch, const struct tile *tile) { \
        static normaliser *const functions[2][MOST_FIXED_REACH + 1] = { \
            {forward_0, forward_1, forward_2, forward_3}, {backward_0, backward_1, backward_2, backward_3}}; \
        const int64_t *reach = job->plan->axis; \
        const bool is_fixed = reach[0] == reach[1] && reach[0] <= MOST_FIXED_REACH; \
        functions[job->plan->backward][is_fixed ? reach[0] : 0](job, scratch, tile); \
    }
