/* One step back through a recurrent cell: its activations become the gradients of their sums, in place. */
#include "eltwise.h"

enum { GATES, PREVIOUS, CELL, DIFF_OUT, DIFF_HIDDEN, DIFF_CELL };

struct job {
    const struct rnn_gradient_plan *plan;
    const uintptr_t *args;
};

static void step_row(const void *context, void *scratch, int64_t row) {
    const struct job *job = context;
    const struct rnn_gradient_plan *plan = job->plan;
    const int64_t width = plan->hidden;
    (void)scratch;
    for (int64_t unit = 0; unit < width; unit += VL) {
        const int bytes = 4 * (int)min(VL, width - unit);
        float *gates = (float *)job->args[GATES] + row * plan->slots * width + unit;
#define PLACE(arg) ((float *)job->args[arg] + row * width + unit)
#define READ(pointer) ((vf)load_bytes(pointer, bytes))
        vf g[4] = {0}, carried = {0};
        for (int i = 0; i < plan->slots; i++) g[i] = READ(gates + i * width);
        const vf dh = READ(PLACE(DIFF_OUT)) + (plan->second_half ? (vf){0} : READ(PLACE(DIFF_HIDDEN)));
        if (plan->cell == VANILLA) {
            g[0] = plan->activation == RELU
                       ? vf_where(vf_less((vf){0}, g[0]), dh)
                       : dh * (plan->activation == TANH ? 1.0f - g[0] * g[0] : g[0] * (1.0f - g[0]));
        } else if (plan->cell == LSTM) {
            const vf squashed = vf_tanh(READ(PLACE(CELL) + plan->batch * width)), i = g[0], f = g[1], c = g[2],
                     o = g[3];
            const vf dc = READ(PLACE(DIFF_CELL)) + dh * o * (1.0f - squashed * squashed);
            g[0] = dc * c * i * (1.0f - i), g[1] = dc * READ(PLACE(CELL)) * f * (1.0f - f);
            g[2] = dc * i * (1.0f - c * c), g[3] = dh * squashed * o * (1.0f - o);
            store_bytes(PLACE(DIFF_CELL), (vi)(dc * f), bytes);
        } else if (plan->second_half) { /* dh is the gradient of r h */
            carried = READ(PLACE(DIFF_HIDDEN)) + dh * g[1];
            g[1] = dh * READ(PLACE(PREVIOUS)) * g[1] * (1.0f - g[1]);
        } else {
            const vf u = g[0], r = g[1], c = g[2];
            carried = dh * u;
            g[0] = dh * (READ(PLACE(PREVIOUS)) - c) * u * (1.0f - u), g[2] = dh * (1.0f - u) * (1.0f - c * c);
            if (plan->cell == LBR_GRU) g[1] = g[2] * g[3] * r * (1.0f - r), g[3] = g[2] * r;
        }
        for (int i = 0; i < plan->slots; i++) store_bytes(gates + i * width, (vi)g[i], bytes);
        store_bytes(PLACE(DIFF_HIDDEN), (vi)carried, bytes);
    }
}

KERNEL(rnn_gradient) {
    return parallel(threads, (struct work){step_row, &(struct job){plan, args}, plan->batch, 0, 0});
}
