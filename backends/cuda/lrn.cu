// Local response normalisation. Each window is summed afresh: a running sum loses small values after a large one.
#include "common.cuh"

static __device__ __noinline__ float any_power(float base, float exponent) { return powf(base, exponent); }

DEVICE float factor_of(const lrn_plan &p, float base) {
    if (p.beta != 0.75f) return any_power(base, -p.beta);
    float root = rsqrtf(base);
    return root * sqrtf(root);
}

// ---- Short windows across channels. A thread holds LRN_CHANNELS channels of one pixel, and a quad on each side.

constexpr int HELD = LRN_CHANNELS + 8;

struct Strip {
    i64 at, channel; // of the first that is held
};

DEVICE Strip strip_of(const lrn_plan &p, i64 index) {
    i64 inner = peel(index, p.inner), channel = LRN_CHANNELS * peel(index, p.extents[2]) - 4;
    return {(index * p.channels + channel) * p.inner.value + inner, channel};
}

DEVICE int count_at(const lrn_plan &p, Strip strip, int i) {
    return strip.channel + i < 0 ? 0 : quad_count(p.channels - strip.channel - i);
}

DEVICE void load_strip(const lrn_plan &p, const char *base, Strip strip, float *held) {
    EACH (q, HELD / 4) {
        Quad quad = load(base, TYPE, strip.at + 4 * q * p.inner.value, p.inner.value, count_at(p, strip, 4 * q));
        EACH (i, 4) held[4 * q + i] = quad.v[i];
    }
}

DEVICE void store_strip(const lrn_plan &p, char *base, Strip strip, const float *held) {
    EACH (q, LRN_CHANNELS / 4) {
        int i = 4 + 4 * q;
        Quad quad = {{held[i], held[i + 1], held[i + 2], held[i + 3]}};
        store(base, TYPE, strip.at + i * p.inner.value, p.inner.value, count_at(p, strip, i), quad);
    }
}

DEVICE float window_sum(const float *centre, int before, int after) {
    float sum = *centre;
    EACH (i, LRN_REACH) sum += (i < before ? centre[-1 - i] : 0) + (i < after ? centre[1 + i] : 0);
    return sum;
}

template <bool BACKWARD> DEVICE void across_channels(const lrn_plan &p, const arguments &args) {
    if (thread_index() >= p.count) return;
    Strip strip = strip_of(p, thread_index());
    float x[HELD], squares[HELD], result[HELD], shares[HELD];
    load_strip(p, args.at[0], strip, x);
    if (BACKWARD) load_strip(p, args.at[1], strip, result);
    EACH (i, HELD) squares[i] = x[i] * x[i];
    constexpr int MARGIN = BACKWARD ? LRN_REACH : 0;
    EACH (j, LRN_CHANNELS + 2 * MARGIN) {
        int i = 4 - MARGIN + j;
        float base = p.k + p.alpha * window_sum(squares + i, p.before[2], p.after[2]);
        result[i] = (BACKWARD ? result[i] : x[i]) * factor_of(p, base);
        if (BACKWARD) shares[i] = count_at(p, strip, i) ? result[i] * x[i] / base : 0;
    }
    if (BACKWARD)
        EACH (i, LRN_CHANNELS)
            result[4 + i] -= 2 * p.alpha * p.beta * x[4 + i] * window_sum(shares + 4 + i, p.after[2], p.before[2]);
    store_strip(p, args.at[2], strip, result);
}

KERNEL(across_forward, lrn_plan) { across_channels<false>(p, args); }
KERNEL(across_backward, lrn_plan) { across_channels<true>(p, args); }

// ---- Any window. A thread takes one element.

template <class Term> DEVICE float sum_around(const lrn_plan &p, const int *before, const int *after, Term term) {
    i64 index = divide(thread_index(), p.inner), stride = p.inner.value, strides[3];
    int low[3], high[3];
    EACH (j, 3) {
        int i = 2 - j;
        i64 at = peel(index, p.extents[i]), size = p.extents[i].value;
        low[i] = -lesser<i64>(before[i], at), high[i] = lesser<i64>(after[i], size - 1 - at);
        strides[i] = stride, stride *= size;
    }
    float sum = 0;
    for (int d = low[0]; d <= high[0]; d++)
        for (int h = low[1]; h <= high[1]; h++)
            for (int w = low[2]; w <= high[2]; w++)
                sum += term(thread_index() + d * strides[0] + h * strides[1] + w * strides[2]);
    return sum;
}

DEVICE float base_of(const lrn_plan &p, const char *src) {
    return p.k + p.alpha * sum_around(p, p.before, p.after, [src](i64 at) {
                     float x = load(src, TYPE, at);
                     return x * x;
                 });
}

KERNEL(general_forward, lrn_plan) {
    i64 at = thread_index();
    if (at < p.count) store(args.at[2], TYPE, at, load(args.at[0], TYPE, at) * factor_of(p, base_of(p, args.at[0])));
}

// The first half of the backward pass: what each element owes to those in its window.
KERNEL(general_shares, lrn_plan) {
    i64 at = thread_index();
    if (at >= p.count) return;
    float base = base_of(p, args.at[0]);
    ((float *)args.at[3])[at] = load(args.at[1], TYPE, at) * factor_of(p, base) * load(args.at[0], TYPE, at) / base;
}

KERNEL(general_backward, lrn_plan) {
    i64 at = thread_index();
    if (at >= p.count) return;
    const float *shares = (const float *)args.at[3];
    float owed = sum_around(p, p.after, p.before, [shares](i64 other) { return shares[other]; });
    float own = load(args.at[1], TYPE, at) * factor_of(p, base_of(p, args.at[0]));
    store(args.at[2], TYPE, at, own - 2 * p.alpha * p.beta * load(args.at[0], TYPE, at) * owed);
}
