// A list of pointwise steps on a pack's values in registers: the post-ops, and all the pointwise primitives.
#pragma once
#include "eltwise.cuh"
#include "packs.cuh"

// Where the first lane is.
struct Place {
    Index index[MAX_AXES];
};

struct Lanes {
    real values[PACK_BYTES];
};

DEVICE Index offset_of(const chain &c, const operand &of, const Place &place, int lane = 0) {
    Index offset = 0;
    EACH (axis, MAX_AXES)
        if (of.axes >> axis & 1)
            offset += (place.index[axis] + (axis ? 0 : lane)) *
                      (!axis && of.is_packed ? 1 : (Index)c.patterns[of.pattern][axis]);
    return offset;
}

// The true f32 quotient, by one correction of a product with the reciprocal, rounded to a whole number. NaN gives 0.
DEVICE float rounded_quotient(float x, float divisor, float reciprocal) {
    float near = x * reciprocal;
    float exact = fabsf(near) < 1e30f ? fmaf(fmaf(-near, divisor, x), reciprocal, near) : near;
    return exact == exact ? rintf(exact) : 0;
}

DEVICE real apply(const step &s, real x, real y, const step_numbers &numbers) {
    float alpha = numbers.alpha, beta = numbers.beta;
    switch (s.kind) {
    case ELTWISE: // these two keep an s32 exact
        if (s.algorithm == RELU) return x < 0 ? gated<real>(x, alpha) : x;
        return s.algorithm == LINEAR ? alpha * x + beta : function(s.algorithm, x, alpha, beta);
    case QUANTISE: return (real)rounded_quotient(x, alpha, numbers.reciprocal) + beta;
    case LOAD: return y;
    case ADD: return x + alpha * (y - beta);
    case MULTIPLY: return x * y;
    case GRADIENT: return x * derivative(s.algorithm, y, alpha, beta);
    case PRELU: return x > 0 ? x : x * y;
    case PRELU_SLOPE: return x > 0 ? 1 : y;
    case THRESHOLD: return x > y ? 1 : -1;
    default: return x * rsqrtf(y + alpha);
    }
}

// The steps from `first` to before `end`, on the first `lanes` values.
DEVICE void evaluate(const chain &c, const arguments &args, const Place &place, Lanes &x, int first = 0,
                     int end = form.chain.count, int lanes = form.chain.lanes) {
    UNROLL
    for (int number = first; number < end; number++) {
        const step &s = form.chain.steps[number];
        const operand &of = s.operand;
        const char *base = args.at[of.argument];
        Pack pack = fetch(base, of.type, offset_of(c, of, place), lanes, of.is_packed);
        Lanes y;
        EACH (i, lanes)
            y.values[i] = s.kind < LOAD  ? 0
                          : of.is_packed ? value_of(pack, of.type, i)
                                         : load(base, of.type, offset_of(c, of, place, i));
        EACH (i, lanes) x.values[i] = apply(s, x.values[i], y.values[i], c.numbers[number]);
    }
}

DEVICE void store_like_target(const chain &c, char *base, const Place &place, const Lanes &x,
                              int lanes = form.chain.lanes) {
    const operand &target = form.chain.target;
    if (target.is_packed) store(base, target.type, offset_of(c, target, place), lanes, x.values);
    else
        EACH (i, lanes) store(base, target.type, offset_of(c, target, place, i), x.values[i]);
}

DEVICE void store_result(const chain &c, const arguments &args, const Place &place, const Lanes &x) {
    store_like_target(c, args.at[form.chain.target.argument], place, x);
}

constexpr int MAX_TURNS = 16;

// Runs the chain and stores its results, for several packs whose loads are then in flight together.
// `start(turn, place, values)` sets a place that can be read, and returns whether it is also this thread's to write.
template <class Start> DEVICE void finish(const chain &c, const arguments &args, int turns, Start start) {
    Place places[MAX_TURNS];
    Lanes results[MAX_TURNS];
    bool is_own[MAX_TURNS];
    EACH (turn, turns)
        is_own[turn] = start(turn, places[turn], results[turn]), evaluate(c, args, places[turn], results[turn]);
    EACH (turn, turns)
        if (is_own[turn]) store_result(c, args, places[turn], results[turn]);
}
