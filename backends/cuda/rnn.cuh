// What one hidden unit of one sequence does in a step of a recurrent layer, between the products.
// The first argument is the step's gates, (batch, slots, hidden). They come in as the input's share of each sum, the
// forward pass leaves their values there, and the backward pass the gradients of their sums.
#pragma once
#include "eltwise.cuh"

// `time` counts from the step that the arguments point to.
struct Unit {
    i64 time;
    Index sequence, number;
};

// In an argument that is (time, batch, slots, hidden).
DEVICE float &value_at(const Plan &p, char *base, const Unit &unit, int slots = 1, int slot = 0) {
    return ((float *)base)[((unit.time * p.batch + unit.sequence) * slots + slot) * p.hidden.value + unit.number];
}

// In one that every step updates.
DEVICE float &carried_at(const Plan &p, char *base, const Unit &unit) {
    return value_at(p, base, {0, unit.sequence, unit.number});
}

// All are read before any is written, so that the loads are in flight together.
struct Values {
    float gates[4], h, c, bias, given, dh, dc;
};

DEVICE Values values_of(const Plan &p, const arguments &args, const Unit &unit, bool is_forward) {
    Values v = {};
    EACH (i, is_forward ? form.gates : form.slots) v.gates[i] = value_at(p, args.at[0], unit, form.slots, i);
    v.h = value_at(p, args.at[1], unit);
    if (form.cell == LSTM) v.c = value_at(p, args.at[2], unit);
    if (is_forward) {
        if (form.cell == LBR_GRU && args.at[5]) v.bias = value_at(p, args.at[5], {0, 0, unit.number}, 4, 3);
        return v;
    }
    v.given = value_at(p, args.at[3], unit), v.dh = carried_at(p, args.at[4], unit);
    if (form.cell == LSTM) v.dc = carried_at(p, args.at[5], unit);
    return v;
}

// Arguments: gates, the old h, the old c, the new h, the new c, the bias.
// A GRU has r * h in place of the new c, and comes back for its second half once that has been multiplied.
DEVICE void step_forward(const Plan &p, const arguments &args, const Unit &unit, Values v, const float *recurrent) {
    float *g = v.gates, &new_h = value_at(p, args.at[3], unit);
    if (form.cell == VANILLA) {
        new_h = function(form.activation, g[0] += recurrent[0], 0, 0);
    } else if (form.cell == LSTM) {
        EACH (i, 4) g[i] = i == 2 ? tanhf(g[i] + recurrent[i]) : logistic(g[i] + recurrent[i]);
        new_h = g[3] * tanhf(value_at(p, args.at[4], unit) = g[1] * v.c + g[0] * g[2]);
    } else {
        if (!form.second_half)
            EACH (i, 2) g[i] = logistic(g[i] + recurrent[i]);
        if (form.cell == GRU && !form.second_half) {
            value_at(p, args.at[4], unit) = g[1] * v.h;
        } else {
            g[3] = recurrent[2] + v.bias;
            g[2] = tanhf(g[2] + (form.cell == GRU ? recurrent[2] : g[1] * g[3]));
            new_h = g[0] * v.h + (1 - g[0]) * g[2];
        }
    }
    EACH (i, form.slots) value_at(p, args.at[0], unit, form.slots, i) = g[i];
}

// Arguments: gates, the old h, the old c, the gradients of the output, of h and of c. The last two are updated, but
// for what the products add. In a GRU's second half, the gradient of r * h takes the place of the output's.
DEVICE void step_back(const Plan &p, const arguments &args, const Unit &unit, Values v) {
    float *g = v.gates, &carried = carried_at(p, args.at[4], unit), dh = v.given + v.dh;
    if (form.cell == VANILLA) {
        g[0] = dh * derivative(form.activation, g[0], 0, 0), carried = 0;
    } else if (form.cell == LSTM) {
        float i = g[0], f = g[1], candidate = g[2], o = g[3];
        float squashed = tanhf(f * v.c + i * candidate), dc = v.dc + dh * o * (1 - squashed * squashed);
        g[0] = dc * candidate * i * (1 - i), g[1] = dc * v.c * f * (1 - f);
        g[2] = dc * i * (1 - candidate * candidate), g[3] = dh * squashed * o * (1 - o);
        carried_at(p, args.at[5], unit) = dc * f, carried = 0;
    } else if (form.second_half) {
        carried = v.dh + v.given * g[1];
        g[1] = v.given * v.h * g[1] * (1 - g[1]);
    } else {
        float u = g[0], r = g[1], candidate = g[2];
        g[0] = dh * (v.h - candidate) * u * (1 - u), g[2] = dh * (1 - u) * (1 - candidate * candidate);
        if (form.cell == LBR_GRU) g[1] = g[2] * g[3] * r * (1 - r), g[3] = g[2] * r;
        carried = dh * u;
    }
    EACH (i, form.slots) value_at(p, args.at[0], unit, form.slots, i) = g[i];
}
