// The eltwise algorithms and their derivatives.
#pragma once
#include "common.cuh"

DEVICE float logistic(float x) { return __fdividef(1, 1 + expf(-x)); }
DEVICE float logistic_slope(float x) { return logistic(x) * logistic(-x); }

// The share of the normal distribution below x. The fit is the CPU's, of the base-2 logarithm of a tail.
DEVICE float normal(float x) {
    const float fit[] = {-1.10067529e-06f, 1.79686751e-05f, -8.19332715e-05f,
                         -0.000392586383f, 0.00739741533f,  -0.0527217553f,
                         -0.459138603f,    -1.15111218f,    -1};
    float y = fit[0];
    EACH (i, 8) y = y * fabsf(x) + fit[i + 1];
    float tail = fabsf(x) >= 6 ? 0 : quick_exp2(y);
    return x < 0 ? tail : 1 - tail;
}

// 0 where the factor is, even if x is infinite.
template <class T> DEVICE T gated(T x, T factor) { return factor == 0 ? 0 : x * factor; }

DEVICE float function(int algorithm, float x, float a, float b) {
    switch (algorithm) {
    case RELU: return x < 0 ? gated(x, a) : x;
    case TANH: return tanhf(x);
    case ELU: return x < 0 ? a * expm1f(x) : x;
    case SQUARE: return x * x;
    case ABS: return fabsf(x);
    case SQRT: return sqrtf(x);
    case LINEAR: return a * x + b;
    case BOUNDED_RELU: return clamp(x, 0.f, a);
    case SOFT_RELU: return greater(x, 0.f) + log1pf(expf(-fabsf(x)));
    case LOGISTIC: return logistic(x);
    case CLAMP: return clamp(x, a, b);
    case EXP: return expf(x);
    case NOT: return x == 0;
    case HARDSWISH: return gated(x, clamp((x + 3) * (1.f / 6), 0.f, 1.f));
    case HARDSIGMOID: return clamp(a * x + b, 0.f, 1.f);
    case SWISH: return gated(x, logistic(a * x));
    default: return gated(x, normal(x));
    }
}

DEVICE float derivative(int algorithm, float x, float a, float b) {
    switch (algorithm) {
    case RELU: return x > 0 ? 1 : a;
    case TANH: return 4 * logistic_slope(2 * x);
    case ELU: return x > 0 ? 1 : a * expf(x);
    case SQUARE: return 2 * x;
    case ABS: return (x > 0) - (x < 0);
    case SQRT: return 0.5f / sqrtf(x);
    case LINEAR: return a;
    case BOUNDED_RELU: return x > 0 && x < a;
    case SOFT_RELU: return logistic(x);
    case LOGISTIC: return logistic_slope(x);
    case CLAMP: return x > a && x < b;
    case EXP: return expf(x);
    case NOT: return 0;
    case HARDSWISH: return x > -3 ? (x < 3 ? x * (1.f / 3) + 0.5f : 1) : 0;
    case HARDSIGMOID: return a * (a * x + b > 0 && a * x + b < 1);
    case SWISH: return logistic(a * x) + gated(a * x, logistic_slope(a * x));
    default: return normal(x) + gated(x, expf(-x * x / 2) * 0.39894228f);
    }
}
