// What the pooling kernels share. Both directions gather, so no result depends on the order of the threads.
#pragma once
#include "packs.cuh"

DEVICE bool wins(real x, real best) { return !(x <= best) && best == best; } // NaN wins, and a tie goes to the first

DEVICE real larger(real best, real x) { return sizeof(real) == 4 ? maximum(best, x) : greater(best, x); }

DEVICE void take(real x, unsigned code, real &best, unsigned &winner) {
    if (form.kind != MAXIMUM) best += x;
    else if (!form.records) best = larger(best, x);
    else if (wins(x, best)) best = x, winner = code;
}

DEVICE unsigned lowest_bits() { return encode(minus_infinity(), form.type); }

DEVICE bool is_winner(unsigned recorded, unsigned code) {
    return recorded == (form.winner_type == U8 ? code & 0xff : code);
}

// An integer mean must be exact where it is a tie.
DEVICE real mean_of(const Plan &p, real sum, real valid, real counted) {
    return is_float(form.type) ? sum * __fdividef(1, counted) : (sum + p.zero_point * (counted - valid)) / counted;
}

// Where a thread's results begin.
struct Pixel {
    Index outer, inner;
    int at[3];
};

DEVICE Pixel pixel_of(const Plan &p, Index index) {
    Pixel pixel;
    pixel.inner = form.is_planar ? 0 : form.channels * peel(index, p.packs);
    pixel.at[2] = form.across.tile * peel(index, p.extents[2]);
    pixel.at[1] = form.down.tile * peel(index, p.extents[1]);
    pixel.at[0] = form.has_depth ? peel(index, p.extents[0]) : 0;
    pixel.outer = index;
    return pixel;
}

DEVICE Index inner_size(const Plan &p) { return form.is_planar ? 1 : p.inner; }

// Of the first channel of a thread in the first pixel of a row, among the inputs or the outputs.
DEVICE Index row_start(const Plan &p, const Pixel &pixel, bool is_output, int d, int h) {
    auto size = [&](int axis) { return is_output ? p.axes[axis].out : p.axes[axis].size; };
    Index plane = form.has_depth ? pixel.outer * size(0) + d : pixel.outer;
    Index row = size(2) * inner_size(p);
    return plane * size(1) * row + pixel.inner + h * row;
}

// The inputs of one output along one axis: from `first` to before `end`, and how many taps a mean divides by.
struct Span {
    int first, end, valid, counted;
};

DEVICE int taps_in(int length, int dilation) {
    return length <= 0 ? 0 : dilation == 1 ? length : (length - 1) / dilation + 1;
}

DEVICE Span span_of(const window_form &w, const pooling_axis &a, int out) {
    if (form.is_adaptive) {
        int first = divide((i64)out * a.size, a.by_out), end = divide((out + 1LL) * a.size + a.out - 1, a.by_out);
        return {first, end, end - first, end - first};
    }
    int start = out * w.stride - w.before, stop = start + (w.kernel - 1) * w.dilation + 1;
    int first = start + taps_in(-start, w.dilation) * w.dilation, end = lesser(stop, a.size);
    int valid = taps_in(end - first, w.dilation), padded = taps_in(lesser(stop, a.size + a.after) - start, w.dilation);
    return {first, end, valid,
            greater(form.kind == MEAN_OF_KERNEL   ? w.kernel
                    : form.kind == MEAN_OF_PADDED ? padded
                                                  : valid,
                    1)};
}

DEVICE Span span_of(const Plan &p, int axis, int out) {
    const pooling_axis &a = p.axes[axis];
    return axis || form.has_depth
               ? span_of({a.kernel, (int)a.stride.value, form.is_dilated ? a.dilation : 1, a.before}, a, out)
               : Span{0, 1, 1, 1};
}

// The outputs whose windows reach an input.
DEVICE Span outputs_reaching(const Plan &p, int axis, int at) {
    const pooling_axis &a = p.axes[axis];
    if (!axis && !form.has_depth) return {0, 1};
    if (form.is_adaptive)
        return {(int)divide((i64)at * a.out, a.by_size), (int)divide((at + 1LL) * a.out + a.size - 1, a.by_size)};
    int behind = at + a.before - (a.kernel - 1) * a.dilation;
    return {behind > 0 ? divide(behind - 1, a.stride) + 1 : 0, lesser(divide(at + a.before, a.stride) + 1, a.out)};
}

// Visits those that have a tap on it.
template <class Visit> DEVICE void outputs_over(const Plan &p, int axis, int at, Visit visit) {
    const pooling_axis &a = p.axes[axis];
    Span outputs = outputs_reaching(p, axis, at);
    int dilation = form.is_dilated && (axis || form.has_depth) ? a.dilation : 1;
    NO_UNROLL
    for (int out = outputs.first; out < outputs.end; out++)
        if (dilation == 1 || (at + a.before - out * (int)a.stride.value) % dilation == 0) visit(out);
}
