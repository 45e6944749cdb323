// A product whose groups are too narrow to fill a tile. A thread takes one result of a few groups.
#include "product.cuh"

KERNEL(direct) {
    Index index = thread_index(), group = 0;
    if (index >= (Index)p.count) return;
    const factor_form &x = form.source, &w = form.weights;
    int lanes = form.chain.lanes;
    if (!form.along_rows) group = lanes * peel(index, p.extents[2]);
    Index row_index = peel(index, p.extents[1]), column = peel(index, p.extents[0]);
    if (form.along_rows) group = lanes * peel(index, p.extents[2]);
    Point row = row_of(p, row_index, group);
    Index first_weight = p.first_weight + group * p.group_weights + column * p.column_stride;
    Index begin = index * (Index)p.split_depth, end = lesser<Index>(begin + p.split_depth, p.depth.count);
    constexpr int TURNS = 4;
    Sum sums[PACK_BYTES] = {};
    NO_UNROLL
    for (Index k = begin; k < end; k += TURNS) {
        Pack source[TURNS], weights[TURNS];
        EACH (turn, TURNS) {
            Point depth = depth_of(p, lesser(k + turn, end - 1));
            bool is_wanted = (k + turn < end) & is_inside(p, row.reach, depth.reach);
            source[turn] = gather(args.at[0], x, row.reach.source + depth.reach.source, p.group_source, lanes,
                                  is_wanted, zeros_of(x, p.source_zero));
            weights[turn] = gather(args.at[1], w, first_weight + depth.other, p.group_weights, lanes, is_wanted,
                                   zeros_of(w, p.weights_zero));
        }
        EACH (turn, TURNS)
            EACH (i, lanes)
                sums[i] +=
                    (Sum)term_of(source[turn], x, i, p.source_zero) * term_of(weights[turn], w, i, p.weights_zero);
    }
    finish(p.chain, args, 1, [&](int, Place &place, Lanes &results) {
        place = place_of(row.lead, group, column, row.other, index);
        EACH (i, lanes) results.values[i] = sums[i];
        return true;
    });
}
