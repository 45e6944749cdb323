// Local response normalisation. Each window is summed afresh: a running sum loses small values after a large one.
#include "strips.cuh"

static __device__ __noinline__ float any_power(float base, float exponent) { return powf(base, exponent); }

DEVICE float factor_of(const Plan &p, float base) {
    return form.has_positive_base ? quick_exp2(-p.beta * __log2f(base)) : any_power(base, -p.beta);
}

DEVICE int reach() { return form.before + form.after; }

template <class Term> DEVICE float window_sum(int first, Term term) {
    float sum = term(first);
    EACH (i, reach()) sum += term(first + 1 + i);
    return sum;
}

DEVICE float base_of(const Plan &p, const float *x, int first) {
    return p.k + p.alpha * window_sum(first, [&](int at) { return x[at] * x[at]; });
}

// An input's gradient is its own scaled one, less the shares of the windows that hold it.
DEVICE float less_shares(const Plan &p, float scaled, float x, float shares) {
    return scaled - 2 * p.alpha * p.beta * x * shares;
}

// ---- Short windows across adjacent channels. A thread takes a strip of one pixel's.

template <bool BACKWARD> DEVICE void in_pixels(const Plan &p, const arguments &args) {
    Index index = thread_index();
    if (index >= (Index)p.count) return;
    Index start = form.target.count * peel(index, p.extents[1]);
    Line line = {index * (Index)p.length, 1, (Index)p.length};
    int lead = BACKWARD ? form.after : 0; // the first window that holds a channel is this far before it
    Strip source, gradient;
    load_strip(source, form.source, 1, form.type, args.at[0], line, start - lead - form.before);
    if (BACKWARD) load_strip(gradient, form.gradient, 1, form.type, args.at[1], line, start - lead);
    float x[2 * MAX_HELD], scaled[2 * MAX_HELD], shares[2 * MAX_HELD];
    EACH (i, form.source.count) x[i] = value_at(source, form.source, 1, i, 0);
    EACH (i, form.target.count + (BACKWARD ? reach() : 0)) {
        float base = base_of(p, x, i), own = x[form.before + i];
        scaled[i] = (BACKWARD ? value_at(gradient, form.gradient, 1, i, 0) : own) * factor_of(p, base);
        if (BACKWARD) shares[i] = has(line, start - lead + i) ? __fdividef(scaled[i] * own, base) : 0;
    }
    store_strip(form.target, 1, form.type, args.at[2], line, start, [&](int i) {
        if (!BACKWARD) return encode(scaled[i], form.type);
        float owed = window_sum(i, [&](int at) { return shares[at]; });
        return encode(less_shares(p, scaled[lead + i], x[reach() + i], owed), form.type);
    });
}

KERNEL(pixels_forward) { in_pixels<false>(p, args); }
KERNEL(pixels_backward) { in_pixels<true>(p, args); }

// ---- Short windows across planes. A thread takes a strip of the channels of a few pixels. Going back it takes a run
// of strips, and carries over what the next one's windows share with this one's.

template <bool BACKWARD> DEVICE void through_planes(const Plan &p, const arguments &args) {
    Index index = thread_index();
    if (index >= (Index)p.count) return;
    int pixels = form.target.lanes, count = form.target.count, lag = BACKWARD ? reach() : form.after;
    Index pixel = pixels * peel(index, p.packs), start = (Index)p.run * peel(index, p.extents[1]);
    Line line = {index * (Index)p.length * (Index)p.inner + pixel, (Index)p.inner, (Index)p.length};
    Index end = lesser<Index>(start + p.run, line.size), at = start + (BACKWARD ? 0 : lag);
    float x[4][MAX_HELD] = {}, scaled[4][MAX_HELD] = {}, shares[4][MAX_HELD] = {}; // the first `reach` are carried
    Strip source, gradient;
    auto load = [&](Index first) {
        Line needed = {line.origin, line.stride, lesser<Index>(end + lag, line.size)};
        load_strip(source, form.target, pixels, form.type, args.at[0], needed, first);
        if (BACKWARD) load_strip(gradient, form.target, pixels, form.type, args.at[1], needed, first - form.after);
    };
    Strip before;
    load_strip(before, form.source, pixels, form.type, args.at[0], line, at - reach());
    load(at);
    EACH (j, pixels)
        EACH (i, reach()) x[j][i] = value_at(before, form.source, pixels, i, j);
    NO_UNROLL
    do {
        EACH (j, pixels)
            EACH (i, count) {
                x[j][reach() + i] = value_at(source, form.target, pixels, i, j);
                scaled[j][reach() + i] =
                    BACKWARD ? value_at(gradient, form.target, pixels, i, j) : x[j][form.before + i];
            }
        if (BACKWARD) load(at + count);
        char *target = address_of(args.at[2], form.type, line.origin + (i64)(at - lag) * line.stride);
        EACH (i, count) {
            Pack results = pack_of(form.type, pixels, [&](int j) {
                float base = base_of(p, x[j], i), &own = scaled[j][reach() + i] *= factor_of(p, base);
                if (!BACKWARD) return encode(own, form.type);
                bool is_window = has(line, at + i - form.after);
                shares[j][reach() + i] = is_window ? __fdividef(own * x[j][form.before + i], base) : 0;
                float owed = window_sum(i, [&](int k) { return shares[j][k]; });
                return encode(less_shares(p, scaled[j][form.after + i], x[j][i], owed), form.type);
            });
            if (has({0, 0, end - start}, at + i - lag - start))
                put(target + bytes_in(line, form.type, i), form.type, 0, pixels, results);
        }
        EACH (j, pixels)
            EACH (i, reach())
                x[j][i] = x[j][count + i], scaled[j][i] = scaled[j][count + i], shares[j][i] = shares[j][count + i];
    } while (BACKWARD && (at += count) < end + lag);
}

KERNEL(planes_forward) { through_planes<false>(p, args); }
KERNEL(planes_backward) { through_planes<true>(p, args); }

// ---- Any window. A thread takes a strip along the middle axis, whose window is the form's, or if long, the plan's.

struct Place {
    Line line;
    Index at[3];
};

DEVICE Place place_of(const Plan &p) {
    Index index = thread_index(), inner = peel(index, p.packs), width = p.extents[2].value * p.inner;
    Place place;
    EACH (i, 3) place.at[2 - i] = peel(index, p.extents[2 - i]);
    Index plane = index * (Index)p.extents[0].value + place.at[0];
    place.line = {plane * (Index)p.length * width + place.at[2] * (Index)p.inner + inner, width, (Index)p.length};
    place.at[1] *= form.target.count;
    return place;
}

// For each of a thread's positions, the sum over its window of a tensor's squares, or of the shares that it is owed.
template <bool OWED> DEVICE void sum_windows(const Plan &p, const char *base, const Place &place, float *sums) {
    Index low[3], high[3];
    EACH (i, 3) {
        low[i] = -lesser<Index>(OWED ? p.after[i] : p.before[i], place.at[i]);
        high[i] =
            lesser<Index>(OWED ? p.before[i] : p.after[i], (i == 1 ? p.length : p.extents[i].value) - 1 - place.at[i]);
    }
    int type = OWED ? F32 : form.type;
    float rows[MAX_HELD] = {};
    for (Index d = low[0]; d <= high[0]; d++)
        for (Index h = low[1]; h <= high[1]; h++)
            for (Index w = low[2]; w <= high[2]; w++) {
                Line line = place.line;
                line.origin += d * line.size * line.stride + w * (Index)p.inner;
                Strip strip;
                load_strip(strip, form.source, 1, type, base, line,
                           place.at[1] + h - (OWED ? form.after : form.before));
                EACH (i, form.source.count) {
                    float x = value_of(strip.packs[i], type, 0);
                    rows[i] += OWED ? x : x * x;
                }
            }
    EACH (i, form.target.count) sums[i] = window_sum(i, [&](int at) { return rows[at]; });
}

// Stores `result(x, gradient, base, owed)` for each of a thread's positions.
template <bool BACKWARD, bool OWED, class Result>
DEVICE void in_general(const Plan &p, const arguments &args, char *target, int type, Result result) {
    if (thread_index() >= (Index)p.count) return;
    Place place = place_of(p);
    Strip x, gradient;
    load_strip(x, form.target, 1, form.type, args.at[0], place.line, place.at[1]);
    load_strip(gradient, form.target, 1, form.type, args.at[1], place.line, place.at[1], BACKWARD);
    float squares[MAX_HELD], owed[MAX_HELD] = {};
    sum_windows<false>(p, args.at[0], place, squares);
    if (OWED) sum_windows<true>(p, args.at[3], place, owed);
    store_strip(form.target, 1, type, target, place.line, place.at[1], [&](int i) {
        float own = value_at(x, form.target, 1, i, 0), base = p.k + p.alpha * squares[i];
        return encode(result(own, value_at(gradient, form.target, 1, i, 0), base, owed[i]), type);
    });
}

KERNEL(general_forward) {
    in_general<false, false>(p, args, args.at[2], form.type,
                             [&](float x, float, float base, float) { return x * factor_of(p, base); });
}

// The first half of the backward pass: what each element owes to those in its window.
KERNEL(general_shares) {
    in_general<true, false>(p, args, args.at[3], F32, [&](float x, float gradient, float base, float) {
        return __fdividef(gradient * factor_of(p, base) * x, base);
    });
}

KERNEL(general_backward) {
    in_general<true, true>(p, args, args.at[2], form.type, [&](float x, float gradient, float base, float owed) {
        return less_shares(p, gradient * factor_of(p, base), x, owed);
    });
}
