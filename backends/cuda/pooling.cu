// Pooling with any window, and the maximum of whole planes.
#include "pooling.cuh"

// ---- Whole planes. The lanes of a pack are channels, or if the tensor is planar, positions.

struct Candidate {
    real value;
    Index position;
};

DEVICE Candidate better(Candidate a, Candidate b) {
    if (!form.records) return {larger(a.value, b.value)};
    Candidate early = a.position < b.position ? a : b, late = a.position < b.position ? b : a;
    return wins(late.value, early.value) ? late : early;
}

// A team reduces one plane of `channels` channels.
KERNEL(plane_forward) {
    int lanes = form.source.lanes, positions = lanes / form.channels, step = form.team.size * positions;
    Index result = team_index(form.team, blockIdx.x), outer = lesser<Index>(result, p.count - 1), plane = p.plane.value;
    Index first = form.is_planar ? 0 : form.channels * peel(outer, p.packs), start = member_of(form.team) * positions;
    first += outer * plane * inner_size(p);
    Candidate best[PACK_BYTES];
    EACH (c, form.channels) best[c] = {decode(lowest_bits(), form.type), start};
    for (Index at = start; at < plane; at += PLANE_TURNS * step) {
        Pack held[PLANE_TURNS];
        EACH (turn, PLANE_TURNS)
            held[turn] = fetch(args.at[0], form.type, first + (at + turn * step) * inner_size(p), lanes,
                               at + turn * step < plane, repeated(lowest_bits(), form.type));
        EACH (i, PLANE_TURNS * lanes) {
            real x = value_of(held[i / lanes], form.type, i % lanes);
            Candidate &so_far = best[i % form.channels];
            if (!form.records) so_far.value = larger(so_far.value, x);
            else if (wins(x, so_far.value)) so_far = {x, at + i / lanes * step + i % lanes / form.channels};
        }
    }
    EACH (c, form.channels) best[c] = across(form.team, best[c], [](Candidate a, Candidate b) { return better(a, b); });
    if (result >= (Index)p.count || member_of(form.team)) return;
    Index at = result * form.channels;
    store_bits(args.at[1], form.type, at, form.channels, [&](int c) { return encode(best[c].value, form.type); });
    if (form.records)
        store_bits(args.at[2], form.winner_type, at, form.channels, [&](int c) { return (unsigned)best[c].position; });
}

KERNEL(plane_backward) {
    int lanes = form.target.lanes;
    Pack gradients[PLANE_TURNS], winners[PLANE_TURNS];
    Index positions[PLANE_TURNS];
    EACH (turn, PLANE_TURNS) {
        Index outer = lesser<Index>(turn_index(turn, PLANE_TURNS), p.count - 1);
        Index inner = form.is_planar ? 0 : form.channels * peel(outer, p.packs);
        positions[turn] = peel(outer, p.plane) * (lanes / form.channels);
        gradients[turn] = fetch(args.at[0], form.type, outer * inner_size(p) + inner, form.channels);
        winners[turn] = fetch(args.at[2], form.winner_type, outer * inner_size(p) + inner, form.channels);
    }
    EACH (turn, PLANE_TURNS)
        if (turn_index(turn, PLANE_TURNS) < (Index)p.count)
            store_bits(args.at[1], form.type, turn_index(turn, PLANE_TURNS) * lanes, lanes, [&](int i) {
                unsigned winner = bits_of(winners[turn], form.winner_type, i % form.channels);
                bool won = is_winner(winner, positions[turn] + i / form.channels);
                return won ? bits_of(gradients[turn], form.type, i % form.channels) : 0;
            });
}

// ---- Windows. A thread takes `channels` channels of one pixel.

KERNEL(forward) {
    if (thread_index() >= (Index)p.count) return;
    Pixel pixel = pixel_of(p, thread_index());
    const pooling_axis *a = p.axes;
    int lanes = form.channels;
    Span s[3];
    EACH (i, 3) s[i] = span_of(p, i, pixel.at[i]);
    real valid = (real)s[0].valid * s[1].valid * s[2].valid, results[PACK_BYTES];
    unsigned winners[PACK_BYTES];
    EACH (i, lanes) {
        results[i] = form.kind == MAXIMUM ? minus_infinity() : 0;
        winners[i] = valid ? s[0].first * a[0].code + s[1].first * a[1].code + s[2].first : ~0u;
    }
    for (int d = s[0].first; d < s[0].end; d += form.has_depth ? a[0].dilation : 1)
        for (int h = s[1].first; h < s[1].end; h += a[1].dilation) {
            real row[PACK_BYTES] = {}; // summed apart, which keeps a large window's mean accurate
            Index start = row_start(p, pixel, false, d, h);
#pragma unroll 4
            for (int tap = 0; tap < s[2].valid; tap++) {
                int w = s[2].first + tap * a[2].dilation;
                Pack pack = fetch(args.at[0], form.type, start + w * inner_size(p), lanes);
                EACH (i, lanes) {
                    real x = value_of(pack, form.type, i);
                    if (form.kind != MAXIMUM) row[i] += x;
                    else if (!form.records) results[i] = larger(results[i], x);
                    else if (wins(x, results[i])) results[i] = x, winners[i] = d * a[0].code + h * a[1].code + w;
                }
            }
            if (form.kind != MAXIMUM)
                EACH (i, lanes) results[i] += row[i];
        }
    if (form.kind != MAXIMUM)
        EACH (i, lanes) results[i] = mean_of(p, results[i], valid, (real)s[0].counted * s[1].counted * s[2].counted);
    store(args.at[1], form.type, lanes * thread_index(), lanes, results);
    if (form.records)
        store_bits(args.at[2], form.winner_type, lanes * thread_index(), lanes, [&](int i) { return winners[i]; });
}

KERNEL(backward) {
    if (thread_index() >= (Index)p.count) return;
    Pixel pixel = pixel_of(p, thread_index());
    int lanes = form.channels;
    unsigned code = pixel.at[0] * p.axes[0].code + pixel.at[1] * p.axes[1].code + pixel.at[2];
    real totals[PACK_BYTES] = {};
    outputs_over(p, 0, pixel.at[0], [&](int d) {
        outputs_over(p, 1, pixel.at[1], [&](int h) {
            real counted = (real)span_of(p, 0, d).counted * span_of(p, 1, h).counted;
            outputs_over(p, 2, pixel.at[2], [&](int w) {
                Index at = row_start(p, pixel, true, d, h) + w * inner_size(p);
                Pack gradients = fetch(args.at[0], form.type, at, lanes);
                Pack winners = fetch(args.at[2], form.winner_type, at, lanes, form.records);
                EACH (i, lanes) {
                    real gradient = value_of(gradients, form.type, i);
                    if (form.kind != MAXIMUM) totals[i] += gradient * __fdividef(1, counted * span_of(p, 2, w).counted);
                    else if (is_winner(bits_of(winners, form.winner_type, i), code)) totals[i] += gradient;
                }
            });
        });
    });
    store(args.at[1], form.type, lanes * thread_index(), lanes, totals);
}
