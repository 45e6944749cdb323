// A chain over whole tensors: stored, or summed along some axes. Sums are in f64, and in a fixed order.
#include "chain.cuh"

// Sets the axes that are summed, or those that are not.
DEVICE void locate(const pointwise_plan &p, bool summed, i64 index, Place &place) {
    EACH (axis, MAX_AXES)
        if (axis < p.chain.rank && (p.summed >> axis & 1) == summed)
            place.index[axis] = peel(index, p.extents[axis]) * (axis ? 1 : 4);
    place.count = quad_count(p.width - place.index[0]);
}

KERNEL(map, pointwise_plan) {
    if (thread_index() >= p.count) return;
    Place place = {};
    locate(p, false, thread_index(), place);
    finish(p.chain, args, place, {});
}

DEVICE void store_sums(const pointwise_plan &p, const arguments &args, i64 result, Four<double> sums) {
    Place place = {};
    locate(p, false, result, place);
    if (p.summed & 1) sums.v[0] += sums.v[1] + sums.v[2] + sums.v[3], place.count = 1;
    Quad rounded, lost;
    EACH (i, 4) rounded.v[i] = sums.v[i] * p.factor, lost.v[i] = sums.v[i] * p.factor - rounded.v[i];
    store_like_target(p.chain, args.at[p.chain.target.argument], place, rounded);
    if (args.at[1]) store_like_target(p.chain, args.at[1], place, lost);
}

// A team takes one split of the terms of one quad of results.
KERNEL(sum, pointwise_plan) {
    i64 split = blockIdx.x % p.splits, result = team_index(p.team, blockIdx.x / p.splits);
    Four<double> sums = {};
    if (result < p.count) {
        Place place = {};
        locate(p, false, result, place);
        for (i64 term = split * p.team.size + member_of(p.team); term < p.terms; term += p.splits * p.team.size) {
            locate(p, true, term, place);
            Quad quad = evaluate(p.chain, args, place, {});
            EACH (i, 4) sums.v[i] += i < place.count ? quad.v[i] : 0;
        }
    }
    sums = across(p.team, sums, [](Four<double> a, Four<double> b) {
        EACH (i, 4) a.v[i] += b.v[i];
        return a;
    });
    if (result >= p.count || member_of(p.team)) return;
    if (p.splits == 1) store_sums(p, args, result, sums);
    else ((Four<double> *)args.at[0])[split * p.count + result] = sums;
}

KERNEL(join_splits, pointwise_plan) {
    if (thread_index() >= p.count) return;
    Four<double> sums = {};
    for (int split = 0; split < p.splits; split++)
        EACH (i, 4) sums.v[i] += ((const Four<double> *)args.at[0])[split * p.count + thread_index()].v[i];
    store_sums(p, args, thread_index(), sums);
}
