// Softmax. A team takes one line along the axis; each thread writes only what it read, so it works in place.
#include "common.cuh"

template <class Visit> DEVICE void along_line(const softmax_plan &p, Visit visit) {
    i64 outer = team_index(p.team, blockIdx.x);
    if (outer >= p.count) return;
    i64 inner = peel(outer, p.inner);
    for (i64 i = member_of(p.team); i < p.size; i += p.team.size) visit((outer * p.size + i) * p.inner.value + inner);
}

KERNEL(forward, softmax_plan) {
    float peak = minus_infinity();
    along_line(p, [&](i64 at) { peak = greater(peak, load(args.at[0], p.type, at)); });
    peak = across(p.team, peak, [](float a, float b) { return greater(a, b); });
    double sum = 0;
    along_line(p, [&](i64 at) { sum += expf(load(args.at[0], p.type, at) - peak); });
    float share = 1 / (float)team_sum(p.team, sum);
    along_line(p, [&](i64 at) { store(args.at[2], p.type, at, expf(load(args.at[0], p.type, at) - peak) * share); });
}

KERNEL(backward, softmax_plan) {
    double sum = 0;
    along_line(p, [&](i64 at) { sum += load(args.at[0], p.type, at) * load(args.at[1], p.type, at); });
    float mean = team_sum(p.team, sum);
    along_line(p, [&](i64 at) {
        store(args.at[2], p.type, at, load(args.at[0], p.type, at) * (load(args.at[1], p.type, at) - mean));
    });
}
