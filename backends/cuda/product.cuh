// The implicit matrix of a convolution: which element of the source a row and a depth meet at.
#pragma once
#include "chain.cuh"

// One side's share of an offset in the source, and of the position that must be inside it.
struct Reach {
    u64 source;
    unsigned position[3];
};

struct Point {
    Reach reach;
    i64 lead, other;
};

DEVICE Point point_of(const side &s, i64 index) {
    Point point = {};
    if (s.lead_is_fastest) point.lead = peel(index, s.extents[0]);
    EACH (j, 3) {
        int axis = 2 - j;
        i64 digit = peel(index, s.extents[1 + axis]);
        point.reach.source += digit * s.source[1 + axis], point.other += digit * s.other[1 + axis];
        point.reach.position[axis] = (unsigned)digit * s.steps[axis];
    }
    if (!s.lead_is_fastest) point.lead = index;
    point.reach.source += point.lead * s.source[0], point.other += point.lead * s.other[0];
    return point;
}

DEVICE Point row_of(const product_plan &p, i64 index, i64 group) {
    Point row = point_of(p.rows, index);
    row.reach.source += p.first_source + group * p.group_source, row.other += p.first_pixel;
    EACH (axis, 3) row.reach.position[axis] -= p.before[axis];
    return row;
}

DEVICE bool is_inside(const product_plan &p, const Reach &row, const Reach &depth) {
    bool inside = true;
    EACH (axis, 3) inside &= row.position[axis] + depth.position[axis] < p.sizes[axis];
    return inside;
}
