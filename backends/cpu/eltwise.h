/* The eltwise algorithms and their derivatives. NaN passes through each but NOT. */
#pragma once
#include "simd/functions.h"

/* x times a factor that may be 0, where the product is 0 even if x is infinite. */
INLINE vf gated(vf x, vf factor) { return vf_select(vf_equal(factor, (vf){0}), (vf){0}, x * factor); }

INLINE vf eltwise(int algorithm, vf x, vf alpha, vf beta) {
    const vf zero = {0}, one = vf_splat(1);
    vf e;
    switch (algorithm) {
    case RELU: return vf_select(vf_less(x, zero), gated(x, alpha), x);
    case TANH: return vf_tanh(x);
    case ELU: return vf_select(vf_less(x, zero), alpha * vf_expm1(vf_min(zero, x)), x);
    case SQUARE: return x * x;
    case ABS: return vf_abs(x);
    case SQRT: return vf_sqrt(x);
    case LINEAR: return alpha * x + beta;
    case BOUNDED_RELU: return vf_clamp(x, zero, alpha);
    case SOFT_RELU: /* the last term puts back what rounding took from 1 + e */
        e = vf_exp(-vf_abs(x));
        return vf_max(zero, x) + (vf_log(one + e) + (e - (one + e - one)) / (one + e));
    case LOGISTIC: return vf_logistic(x);
    case CLAMP: return vf_clamp(x, alpha, beta);
    case EXP: return vf_exp(x);
    case NOT: return vf_where(vf_equal(x, zero), one);
    case HARDSWISH: return gated(x, vf_clamp((x + 3.0f) * (1.0f / 6), zero, one));
    case HARDSIGMOID: return vf_clamp(alpha * x + beta, zero, one);
    case SWISH: return gated(x, vf_logistic(alpha * x));
    default: e = vf_min(vf_abs(x), vf_splat(6)); return vf_max(zero, x) - e * normal_tail(e);
    }
}

INLINE vmask between(vf x, vf low, vf high) { return vf_less(low, x) & vf_less(x, high); }

INLINE vf logistic_slope(vf x) {
    const vf e = vf_exp(-vf_abs(x));
    return e / ((1.0f + e) * (1.0f + e));
}

INLINE vf eltwise_gradient(int algorithm, vf gradient, vf x, vf alpha, vf beta) {
    const vf zero = {0}, one = vf_splat(1);
    vf density, tail;
    switch (algorithm) {
    case RELU: return vf_select(vf_less(zero, x), gradient, gated(gradient, alpha));
    case TANH: return gradient * (4.0f * logistic_slope(2.0f * x));
    case ELU: return vf_select(vf_less(zero, x), gradient, gradient * alpha * vf_exp(x));
    case SQUARE: return gradient * 2.0f * x;
    case ABS: return vf_where(vf_less(zero, x), gradient) - vf_where(vf_less(x, zero), gradient);
    case SQRT: return gradient / (2.0f * vf_sqrt(x));
    case LINEAR: return gradient * alpha;
    case BOUNDED_RELU: return vf_where(between(x, zero, alpha), gradient);
    case SOFT_RELU: return gradient * vf_logistic(x);
    case LOGISTIC: return gradient * logistic_slope(x);
    case CLAMP: return vf_where(between(x, alpha, beta), gradient);
    case EXP: return gradient * vf_exp(x);
    case NOT: return zero;
    case HARDSWISH:
        return vf_where(vf_less(vf_splat(-3), x),
                        vf_select(vf_less(x, vf_splat(3)), gradient * (x * (1.0f / 3) + 0.5f), gradient));
    case HARDSIGMOID: return vf_where(between(alpha * x + beta, zero, one), gradient * alpha);
    case SWISH: return gradient * (vf_logistic(alpha * x) + gated(alpha * x, logistic_slope(alpha * x)));
    default:
        tail = normal_tail(vf_abs(x)), density = 0.398942280f * vf_exp_negative(-0.5f * x * x);
        return gradient * (vf_select(vf_less(x, zero), tail, 1.0f - tail) + gated(x, density));
    }
}
