/* The weights of a depthwise layer of bytes, as words of adjacent taps or of a group's channels. */
#pragma once
#include "convolution.h"

enum { WIDEST = 7 }; /* window */

/* Of the source, as u8. */
INLINE int zero_point(const struct patch *patch) { return 128 * (patch->image.type == S8) - patch->offset; }

INLINE int per_word(int vnni) { return VL == 16 && vnni == QUADS ? 4 : 2; }

/* What one vector of channels needs. */
struct filter {
    union {
        vi rows[WIDEST][WIDEST + 1]; /* entry k of a row holds its taps from k - 1 on, or zeros past its ends */
        vi inputs[VL / 4][3][3];     /* each word of a group, on each tap */
    };
    vi bias;
    int group;
};

/* Returns the word with one more weight, in front of the others. */
INLINE vi push_weight(const struct convolution_plan *plan, vi word, const float *from, vu *total) {
    const vu weight = (vu) __builtin_convertvector(vf_load(from), vi) - (uint32_t)plan->weights_zero_point;
    const int bits = 32 / per_word(plan->vnni);
    *total += weight;
    return (vi)((vu)word << bits | (weight & ((1u << bits) - 1)));
}

INLINE void prepare(int side, const struct task *task, int64_t channel, int lanes, struct filter *filter) {
    const struct convolution_plan *plan = task->plan;
    const float *panel = (const float *)task->weights + channel / PANEL * plan->panel_words * PANEL + channel % PANEL;
    const int group = plan->group_size, count = per_word(plan->vnni);
    const int64_t step = (plan->flip ? -PANEL : PANEL) * group;
    if (plan->flip) panel -= (side * side - 1) * step;
    vu total = {0};
    for (int y = 0; y < side && group == 1; y++, panel += side * step) {
        vi word = {0};
        UNROLLED (int k = side; k > 0; k--)
            filter->rows[y][k] = word = push_weight(plan, word, panel + (k - 1) * step, &total);
        filter->rows[y][0] = (vi)((vu)word << 32 / count);
    }
    for (int i = 0; (i + 1) * count <= group; i++)
        for (int tap = 0; tap < 9; tap++) {
            vi word = {0};
            for (int input = (i + 1) * count - 1; input >= i * count; input--)
                word = push_weight(plan, word, panel + tap * step + input * PANEL, &total);
            filter->inputs[i][tap / 3][tap % 3] = word;
        }
    const vi bias = task->bias ? load_bytes(task->bias + channel, 4 * lanes) : (vi){0};
    filter->bias = (vi)((vu)bias - total * (uint32_t)zero_point(&plan->patch)), filter->group = group;
}

#ifdef ISA_avx512
/* From four pixels of a block: in each lane, its own channel of them. */
INLINE vi as_quads(vi pixels) {
    const vi lane = lane_numbers(), by_channels = vi_permute(pixels, (lane & 3) << 2 | lane >> 2);
    return (vi)_mm512_shuffle_epi8(M(by_channels), M((lane & 3) * 0x01010101 + 0x0c080400));
}

INLINE bool descends(const struct task *task) {
    const struct convolution_plan *plan = task->plan;
    const bool is_small = plan->group_size == 1 && plan->patch.axes[W].kernel <= 5;
    return is_small && plan->vnni == QUADS && plan->by_planes && task->finish.out && size_of(plan->target.type) == 1;
}

void descend_planes(const struct task *task);
#endif
