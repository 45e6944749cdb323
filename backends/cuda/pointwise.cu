// A chain over whole tensors: stored, or summed along some axes. Sums are in f64, and in a fixed order.
#include "chain.cuh"

// Sets the axes that are summed, or those that are not.
DEVICE void locate(const Plan &p, bool summed, Index index, Place &place) {
    int axes = (summed ? form.summed : ~form.summed) & ((1 << form.rank) - 1);
    EACH (axis, form.rank)
        if (axes >> axis & 1)
            place.index[axis] =
                (axes >> axis == 1 ? index : peel(index, p.extents[axis])) * (axis ? 1 : form.chain.lanes);
}

KERNEL(map) {
    finish(p.chain, args, form.turns, [&](int turn, Place &place, Lanes &) {
        locate(p, false, lesser<Index>(turn_index(turn, form.turns), p.count - 1), place);
        return turn_index(turn, form.turns) < (Index)p.count;
    });
}

// Where axis 0 is summed, all the lanes make one sum.
DEVICE int sum_lanes() { return form.summed & 1 ? 1 : form.chain.lanes; }

DEVICE void store_sums(const Plan &p, const arguments &args, Index result, const double *sums) {
    Place place = {};
    locate(p, false, result, place);
    Lanes rounded, lost;
    EACH (i, sum_lanes()) {
        // An integer mean must be exact where it is a tie.
        double exact = is_float(form.chain.target.type) ? sums[i] * p.factor : sums[i] / p.denominator;
        rounded.values[i] = exact, lost.values[i] = exact - rounded.values[i];
    }
    evaluate(p.chain, args, place, rounded, form.term_steps, form.chain.count, sum_lanes());
    store_like_target(p.chain, args.at[form.chain.target.argument], place, rounded, sum_lanes());
    if (form.keeps_lost) store_like_target(p.chain, args.at[1], place, lost, sum_lanes());
}

// A team takes one split of the terms of one pack of results.
KERNEL(sum) {
    Index block = blockIdx.x, split = form.is_split ? peel(block, p.splits) : 0, result = team_index(form.team, block);
    Index terms = p.terms, share = form.turns * form.team.size, splits = form.is_split ? p.splits.value : 1;
    Place place = {};
    locate(p, false, lesser<Index>(result, p.count - 1), place);
    double sums[PACK_BYTES] = {};
    NO_UNROLL
    for (Index first = split * share + member_of(form.team); first < terms; first += splits * share) {
        Lanes x[MAX_TURNS];
        EACH (turn, form.turns) {
            locate(p, true, lesser<Index>(first + turn * form.team.size, terms - 1), place);
            evaluate(p.chain, args, place, x[turn], 0, form.term_steps);
        }
        EACH (turn, form.turns)
            EACH (i, form.chain.lanes)
                sums[i % sum_lanes()] += first + turn * form.team.size < terms ? x[turn].values[i] : 0;
    }
    EACH (i, sum_lanes()) sums[i] = team_sum(form.team, sums[i]);
    if (result >= (Index)p.count || member_of(form.team)) return;
    if (!form.is_split) store_sums(p, args, result, sums);
    else
        EACH (i, sum_lanes()) ((double *)args.at[0])[(result * sum_lanes() + i) * splits + split] = sums[i];
}

// A warp takes one pack of results.
KERNEL(join_splits) {
    team warp = {32, 1};
    Index result = team_index(warp, blockIdx.x), splits = p.splits.value;
    double sums[PACK_BYTES] = {};
    for (Index split = member_of(warp); split < splits && result < (Index)p.count; split += warp.size)
        EACH (i, sum_lanes()) sums[i] += ((const double *)args.at[0])[(result * sum_lanes() + i) * splits + split];
    EACH (i, sum_lanes()) sums[i] = team_sum(warp, sums[i]);
    if (result < (Index)p.count && !member_of(warp)) store_sums(p, args, result, sums);
}
