// A list of pointwise steps on four values in registers: the post-ops, and all the pointwise primitives.
#pragma once
#include "eltwise.cuh"

// The first of `count` neighbours along axis 0.
struct Place {
    i64 index[MAX_AXES];
    int count;
};

DEVICE i64 offset_of(const chain &c, operand of, const Place &place) {
    i64 offset = 0;
    EACH (axis, MAX_AXES)
        if (axis < c.rank) offset += place.index[axis] * c.patterns[of.pattern][axis];
    return offset;
}

DEVICE Quad evaluate(const chain &c, const arguments &args, const Place &place, Quad quad) {
    real *x = quad.v;
    NO_UNROLL
    for (int number = 0; number < c.count; number++) {
        const step &s = c.steps[number];
        real alpha = s.alpha, beta = s.beta;
        if (s.kind == QUANTISE) {
            EACH (i, 4) x[i] = round_to_integer((float)x[i] / s.alpha) + beta;
        } else if (s.kind == ELTWISE && s.algorithm == RELU) {
            EACH (i, 4) x[i] = x[i] < 0 ? gated(x[i], alpha) : x[i];
        } else if (s.kind == ELTWISE && s.algorithm == LINEAR) {
            EACH (i, 4) x[i] = alpha * x[i] + beta;
        } else if (s.kind == ELTWISE) {
            EACH (i, 4) x[i] = function(s.algorithm, x[i], s.alpha, s.beta);
        } else {
            operand of = s.operand;
            Quad y =
                load(args.at[of.argument], of.type, offset_of(c, of, place), c.patterns[of.pattern][0], place.count);
            switch (s.kind) {
            case LOAD: quad = y; break;
            case ADD:
                EACH (i, 4) x[i] += alpha * (y.v[i] - beta);
                break;
            case MULTIPLY:
                EACH (i, 4) x[i] *= y.v[i];
                break;
            case GRADIENT:
                EACH (i, 4) x[i] *= derivative(s.algorithm, y.v[i], s.alpha, s.beta);
                break;
            case PRELU:
                EACH (i, 4) x[i] = x[i] > 0 ? x[i] : x[i] * y.v[i];
                break;
            case PRELU_SLOPE:
                EACH (i, 4) x[i] = x[i] > 0 ? 1 : y.v[i];
                break;
            case THRESHOLD:
                EACH (i, 4) x[i] = x[i] > y.v[i] ? 1 : -1;
                break;
            default: EACH (i, 4) x[i] *= rsqrtf(y.v[i] + alpha);
            }
        }
    }
    return quad;
}

DEVICE void store_like_target(const chain &c, char *base, const Place &place, Quad quad) {
    store(base, c.target.type, offset_of(c, c.target, place), c.patterns[c.target.pattern][0], place.count, quad);
}

DEVICE void finish(const chain &c, const arguments &args, const Place &place, Quad quad) {
    store_like_target(c, args.at[c.target.argument], place, evaluate(c, args, place, quad));
}
