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

DEVICE int sum_count() { return sum_lanes() * (form.second ? 2 : 1); }

// A variance is summed about the first term, so that a large mean does not cancel it.
DEVICE Lanes pivots_of(const Plan &p, const arguments &args, Place place) {
    Lanes x = {};
    if (form.second != VARIANCE || !p.terms) return x;
    locate(p, true, 0, place);
    evaluate(p.chain, args, place, x, 0, form.term_steps, sum_lanes());
    EACH (i, sum_lanes()) x.values[i] = fabsf(x.values[i]) <= 3.4028235e38f ? x.values[i] : 0;
    return x;
}

DEVICE void store_sums(const Plan &p, const arguments &args, Index result, const double *sums) {
    Place place = {};
    locate(p, false, result, place);
    Lanes pivots = pivots_of(p, args, place), rounded, lost, second;
    EACH (i, sum_lanes()) {
        // An integer mean must be exact where it is a tie.
        double exact = is_float(form.chain.target.type) ? sums[i] * p.factor : sums[i] / p.denominator;
        if (form.second) second.values[i] = sums[sum_lanes() + i] * p.factor;
        if (form.second == VARIANCE) {
            second.values[i] = greater(sums[sum_lanes() + i] * p.factor - exact * exact, 0.0);
            exact += pivots.values[i];
        }
        rounded.values[i] = exact, lost.values[i] = exact - rounded.values[i];
    }
    evaluate(p.chain, args, place, rounded, form.other_steps, form.chain.count, sum_lanes());
    store_like_target(p.chain, args.at[form.chain.target.argument], place, rounded, sum_lanes());
    if (form.second == VARIANCE) store_like_target(p.chain, args.at[1], place, lost, sum_lanes());
    if (form.second) store_like_target(p.chain, args.at[2], place, second, sum_lanes());
}

// A team takes one split of the terms of one pack of results.
KERNEL(sum) {
    Index block = blockIdx.x, split = form.is_split ? peel(block, p.splits) : 0, result = team_index(form.team, block);
    Index terms = p.terms, share = form.turns * form.team.size, splits = form.is_split ? p.splits.value : 1;
    Place place = {};
    locate(p, false, lesser<Index>(result, p.count - 1), place);
    Lanes pivots = pivots_of(p, args, place);
    double sums[2 * PACK_BYTES] = {};
    NO_UNROLL
    for (Index first = split * share + member_of(form.team); first < terms; first += splits * share) {
        Lanes x[MAX_TURNS], other[MAX_TURNS];
        EACH (turn, form.turns) {
            locate(p, true, lesser<Index>(first + turn * form.team.size, terms - 1), place);
            evaluate(p.chain, args, place, x[turn], 0, form.term_steps);
            evaluate(p.chain, args, place, other[turn], form.term_steps, form.other_steps);
        }
        real joined[2 * PACK_BYTES] = {};
        EACH (turn, form.turns) {
            bool is_term = first + turn * form.team.size < terms;
            EACH (i, form.chain.lanes) {
                int own = i % sum_lanes(), second = sum_lanes() + own;
                auto add = [&](int at, real term) {
                    form.joins_turns ? void(joined[at] += term) : void(sums[at] += term);
                };
                real term = is_term ? x[turn].values[i] : pivots.values[own];
                double distance = (double)term - pivots.values[own];
                if (form.second == VARIANCE) sums[own] += distance, sums[second] += distance * distance;
                else add(own, term);
                if (form.second == OTHER_TERM) add(second, is_term ? other[turn].values[i] : 0);
            }
        }
        if (form.joins_turns)
            EACH (i, sum_count()) sums[i] += joined[i];
    }
    EACH (i, sum_count()) sums[i] = team_sum(form.team, sums[i]);
    if (result >= (Index)p.count || member_of(form.team)) return;
    if (!form.is_split) store_sums(p, args, result, sums);
    else
        EACH (i, sum_count()) ((double *)args.at[0])[(result * sum_count() + i) * splits + split] = sums[i];
}

// A team takes one pack of results.
KERNEL(join_splits) {
    Index result = team_index(form.team, blockIdx.x), splits = p.splits.value;
    double sums[2 * PACK_BYTES] = {};
    for (Index split = member_of(form.team); split < splits && result < (Index)p.count; split += form.team.size)
        EACH (i, sum_count()) sums[i] += ((const double *)args.at[0])[(result * sum_count() + i) * splits + split];
    EACH (i, sum_count()) sums[i] = team_sum(form.team, sums[i]);
    if (result < (Index)p.count && !member_of(form.team)) store_sums(p, args, result, sums);
}
