// One step of a recurrent layer, between its products. A thread takes one hidden unit of one sequence.
// The first argument is the step's gates, (batch, slots, hidden). They come in as the input's share of each sum, the
// forward pass leaves their values there, and the backward pass the gradients of their sums.
#include "eltwise.cuh"

// One unit's values among others that are (batch, gates, hidden).
struct Gates {
    float *first;
    i64 stride;
    __device__ float &operator[](int gate) const { return first[gate * stride]; }
};

DEVICE Gates gates_of(const Plan &p, char *base, int count) {
    Index sequence = thread_index(), unit = peel(sequence, p.hidden);
    return {(float *)base + sequence * count * p.hidden.value + unit, p.hidden.value};
}

DEVICE float &own(char *base) { return ((float *)base)[thread_index()]; }

// Arguments: gates, the old h, the old c, the new h, the new c, the recurrent sums, the bias.
// A GRU has r * h in place of the new c, and comes back for its second half once that has been multiplied.
KERNEL(forward) {
    if (thread_index() >= p.count) return;
    Gates g = gates_of(p, args.at[0], form.slots), recurrent = gates_of(p, args.at[5], form.gates);
    float h = own(args.at[1]), &new_h = own(args.at[3]);
    if (form.cell == VANILLA) {
        new_h = function(form.activation, g[0] += recurrent[0], 0, 0);
    } else if (form.cell == LSTM) {
        EACH (i, 4) g[i] = i == 2 ? tanhf(g[i] + recurrent[i]) : logistic(g[i] + recurrent[i]);
        new_h = g[3] * tanhf(own(args.at[4]) = g[1] * own(args.at[2]) + g[0] * g[2]);
    } else {
        if (!form.second_half)
            EACH (i, 2) g[i] = logistic(g[i] + recurrent[i]);
        if (form.cell == GRU && !form.second_half) {
            own(args.at[4]) = g[1] * h;
            return;
        }
        if (form.cell == LBR_GRU) {
            const float *bias = (const float *)args.at[6];
            g[3] = recurrent[2] + (bias ? bias[3 * p.hidden.value + thread_index() % p.hidden.value] : 0);
        }
        g[2] = tanhf(g[2] + (form.cell == GRU ? recurrent[2] : g[1] * g[3]));
        new_h = g[0] * h + (1 - g[0]) * g[2];
    }
}

// Arguments: gates, the old h, the old c, the gradients of the output, of h and of c. The last two are updated, but
// for what the products add. In a GRU's second half, the gradient of r * h takes the place of the output's.
KERNEL(backward) {
    if (thread_index() >= p.count) return;
    Gates g = gates_of(p, args.at[0], form.slots);
    float h = own(args.at[1]), given = own(args.at[3]), &carried = own(args.at[4]), dh = given + carried;
    if (form.cell == VANILLA) {
        g[0] = dh * derivative(form.activation, g[0], 0, 0), carried = 0;
    } else if (form.cell == LSTM) {
        float i = g[0], f = g[1], candidate = g[2], o = g[3], c = own(args.at[2]);
        float squashed = tanhf(f * c + i * candidate), dc = own(args.at[5]) + dh * o * (1 - squashed * squashed);
        g[0] = dc * candidate * i * (1 - i), g[1] = dc * c * f * (1 - f);
        g[2] = dc * i * (1 - candidate * candidate), g[3] = dh * squashed * o * (1 - o);
        own(args.at[5]) = dc * f, carried = 0;
    } else if (form.second_half) {
        carried += given * g[1];
        g[1] = given * h * g[1] * (1 - g[1]);
    } else {
        float u = g[0], r = g[1], candidate = g[2];
        g[0] = dh * (h - candidate) * u * (1 - u), g[2] = dh * (1 - u) * (1 - candidate * candidate), carried = dh * u;
        if (form.cell == LBR_GRU) g[1] = g[2] * g[3] * r * (1 - r), g[3] = g[2] * r;
    }
}
