// The implicit matrix of a convolution: which element of the source a row and a depth meet at.
#pragma once
#include "terms.cuh"

// One side's share of an offset in the source, and of the position that must be inside it.
struct Reach {
    Wrapping source;
    unsigned position[3];
};

struct Point {
    Reach reach;
    Index lead, other;
};

DEVICE Point point_of(const side_form &f, const side &s, Index index) {
    Point point = {};
    int left = f.digits;
    EACH (j, 4) {
        int i = f.lead_is_fastest ? (4 - j) % 4 : 3 - j;
        if (!(left >> i & 1)) continue;
        left ^= 1 << i;
        Index digit = left ? peel(index, s.extents[i]) : index;
        point.reach.source += digit * (Wrapping)s.source[i], point.other += digit * (Index)s.other[i];
        if (i) point.reach.position[i - 1] = (unsigned)digit * s.steps[i - 1];
        else point.lead = digit;
    }
    return point;
}

DEVICE Point depth_of(const Plan &p, Index index) { return point_of(form.depth, p.depth, index); }

DEVICE Point row_of(const Plan &p, Index index, Index group) {
    Point row = point_of(form.rows, p.rows, index);
    row.reach.source += p.first_source + group * p.group_source, row.other += p.first_pixel;
    EACH (axis, 3) row.reach.position[axis] -= p.before[axis];
    return row;
}

DEVICE bool is_inside(const Plan &p, const Reach &row, const Reach &depth) {
    bool inside = true;
    EACH (axis, 3)
        if (form.checked >> axis & 1) inside &= row.position[axis] + depth.position[axis] < p.sizes[axis];
    return inside;
}
