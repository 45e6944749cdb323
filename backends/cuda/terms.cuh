// The terms and the results of a product.
#pragma once
#include "chain.cuh"

using Sum = SUM; // float; or for integers int, or double where that may overflow
__device__ float term_for(float);
__device__ int term_for(int), term_for(double);
using Term = decltype(term_for(Sum()));

DEVICE Term term_of(const Pack &pack, const factor_form &f, int lane, int zero_point) {
    unsigned bits = bits_of(pack, f.type, lane);
    return is_float(f.type) ? (Term)decode(bits, f.type)
                            : (Term)(integer_of(bits, f.type) - (f.has_zero_point ? zero_point : 0));
}

// What padding is loaded as, so that it adds nothing.
DEVICE unsigned zeros_of(const factor_form &f, int zero_point) {
    return f.has_zero_point ? repeated(zero_point, f.type) : 0;
}

// Lanes that are `stride` apart, unless the form says that they are a pack.
DEVICE Pack gather(const char *base, const factor_form &f, Index at, Index stride, int lanes, bool is_wanted,
                   unsigned fill) {
    if (f.lanes == lanes) return fetch(base, f.type, at, lanes, is_wanted, fill);
    Pack pack = {};
    EACH (i, lanes) set_bits(pack, f.type, i, fetch(base, f.type, at + i * stride, 1, is_wanted, fill).words[0]);
    return pack;
}

DEVICE Place place_of(Index lead, Index group, Index column, Index pixel, Index split = 0) {
    Index indices[] = {lead, group, column, pixel, split};
    Place place = {};
    EACH (axis, 5) place.index[axis] = indices[form.axes[axis]];
    return place;
}
