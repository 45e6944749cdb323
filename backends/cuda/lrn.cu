// Local response normalisation. Each window is summed afresh: a running sum loses small values after a large one.
#include "strips.cuh"

static __device__ __noinline__ float any_power(float base, float exponent) { return powf(base, exponent); }

DEVICE float factor_of(const Plan &p, float base) {
    return form.has_positive_base ? quick_exp2(-p.beta * __log2f(base)) : any_power(base, -p.beta);
}

// ---- Short windows across channels. A thread takes a strip of the channels of a few pixels.

template <class Term> DEVICE float window_sum(int first, Term term) {
    float sum = term(first);
    EACH (i, form.before + form.after) sum += term(first + 1 + i);
    return sum;
}

template <bool BACKWARD> DEVICE void across_channels(const Plan &p, const arguments &args) {
    Index index = thread_index(), stride = form.is_innermost ? 1 : p.inner;
    if (index >= (Index)p.count) return;
    int pixels = form.pixels, reach = form.before + form.after;
    Index pixel = form.is_innermost ? 0 : pixels * peel(index, p.packs),
          start = form.target.count * peel(index, p.extents[2]);
    Line line = {index * (Index)p.channels * stride + pixel, stride, (Index)p.channels};
    // An input's gradient needs the windows that hold it, which are those of the channels from `after` before it.
    int lead = BACKWARD ? form.after : 0;
    Strip source, gradient;
    load_strip(source, form.source, pixels, form.type, args.at[0], line, start - lead - form.before);
    if (BACKWARD) load_strip(gradient, form.gradient, pixels, form.type, args.at[1], line, start - lead);
    float results[MAX_HELD];
    EACH (j, pixels) {
        auto x = [&](int i) { return value_at(source, form.source, pixels, form.before + i, j); };
        float squares[3 * MAX_HELD], scaled[2 * MAX_HELD], shares[2 * MAX_HELD];
        EACH (i, form.source.count) squares[i] = x(i - form.before) * x(i - form.before);
        EACH (i, form.target.count + (BACKWARD ? reach : 0)) {
            float base = p.k + p.alpha * window_sum(i, [&](int at) { return squares[at]; });
            scaled[i] = (BACKWARD ? value_at(gradient, form.gradient, pixels, i, j) : x(i)) * factor_of(p, base);
            if (BACKWARD) shares[i] = has(line, start - lead + i) ? __fdividef(scaled[i] * x(i), base) : 0;
        }
        EACH (i, form.target.count) {
            float &result = results[i * pixels + j] = scaled[lead + i];
            if (BACKWARD)
                result -= 2 * p.alpha * p.beta * x(lead + i) * window_sum(i, [&](int at) { return shares[at]; });
        }
    }
    store_strip(form.target, pixels, form.type, args.at[2], line, start,
                [&](int i) { return encode(results[i], form.type); });
}

KERNEL(across_forward) { across_channels<false>(p, args); }
KERNEL(across_backward) { across_channels<true>(p, args); }

// ---- Any window. A thread takes one element.

template <class Term> DEVICE float sum_around(const Plan &p, const int *before, const int *after, Term term) {
    Index index = divide(thread_index(), p.packs), stride = p.inner, strides[3];
    int low[3], high[3];
    EACH (j, 3) {
        int i = 2 - j;
        Index at = peel(index, p.extents[i]), size = p.extents[i].value;
        low[i] = -lesser<Index>(before[i], at), high[i] = lesser<Index>(after[i], size - 1 - at);
        strides[i] = stride, stride *= size;
    }
    float sum = 0;
    for (int d = low[0]; d <= high[0]; d++)
        for (int h = low[1]; h <= high[1]; h++)
            for (int w = low[2]; w <= high[2]; w++)
                sum += term(thread_index() + d * strides[0] + h * strides[1] + w * strides[2]);
    return sum;
}

DEVICE float base_of(const Plan &p, const char *src) {
    return p.k + p.alpha * sum_around(p, p.before, p.after, [src](Index at) {
                     float x = load(src, form.type, at);
                     return x * x;
                 });
}

DEVICE float own(const char *base) { return load(base, form.type, thread_index()); }

KERNEL(general_forward) {
    if (thread_index() < (Index)p.count)
        store(args.at[2], form.type, thread_index(), own(args.at[0]) * factor_of(p, base_of(p, args.at[0])));
}

// The first half of the backward pass: what each element owes to those in its window.
KERNEL(general_shares) {
    if (thread_index() >= (Index)p.count) return;
    float base = base_of(p, args.at[0]);
    ((float *)args.at[3])[thread_index()] = own(args.at[1]) * factor_of(p, base) * own(args.at[0]) / base;
}

KERNEL(general_backward) {
    if (thread_index() >= (Index)p.count) return;
    const float *shares = (const float *)args.at[3];
    float owed = sum_around(p, p.after, p.before, [shares](Index other) { return shares[other]; });
    float scaled = own(args.at[1]) * factor_of(p, base_of(p, args.at[0]));
    store(args.at[2], form.type, thread_index(), scaled - 2 * p.alpha * p.beta * own(args.at[0]) * owed);
}
