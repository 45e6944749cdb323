// Pooling. Both directions gather, so each result is written once and none depends on the order of the threads.
#include "common.cuh"

DEVICE bool wins(real x, real best) { return !(x <= best) && best == best; } // NaN wins, and a tie goes to the first

DEVICE bool is_winner(const pooling_plan &p, unsigned recorded, unsigned code) {
    return recorded == (p.winner_type == U8 ? code & 0xff : code);
}

// ---- Whole planes

struct Candidate {
    real value;
    i64 position;
};

// A team reduces one plane.
KERNEL(global_forward, pooling_plan) {
    i64 result = team_index(p.team, blockIdx.x), outer = result, plane = p.plane.value;
    i64 first = peel(outer, p.extents[0]), end = result < p.count ? plane : 0;
    first += outer * plane * p.inner;
    bool stores = result < p.count && !member_of(p.team);
    if (p.kind != MAXIMUM) {
        double total = 0;
#pragma unroll 4
        for (i64 at = member_of(p.team); at < end; at += p.team.size)
            total += load(args.at[0], p.type, first + at * p.inner);
        total = team_sum(p.team, total);
        if (stores) store(args.at[1], p.type, result, total / plane);
        return;
    }
    Candidate best = {minus_infinity(), member_of(p.team)};
#pragma unroll 4
    for (i64 at = member_of(p.team); at < end; at += p.team.size) {
        real x = load(args.at[0], p.type, first + at * p.inner);
        if (wins(x, best.value)) best = {x, at};
    }
    best = across(p.team, best, [](Candidate a, Candidate b) {
        Candidate early = a.position < b.position ? a : b, late = a.position < b.position ? b : a;
        return wins(late.value, early.value) ? late : early;
    });
    if (stores) store(args.at[1], p.type, result, best.value);
    if (stores && args.at[2]) store_bits(args.at[2], p.winner_type, result, best.position);
}

// A thread writes four adjacent elements, whichever planes they are in.
KERNEL(global_backward, pooling_plan) {
    i64 first = 4 * thread_index();
    int count = quad_count(p.count - first);
    Quad quad = {};
    EACH (i, 4) {
        if (i >= count) continue;
        i64 outer = first + i, inner = peel(outer, p.extents[0]), position = peel(outer, p.plane);
        i64 at = outer * p.inner + inner;
        real gradient = load(args.at[0], p.type, at);
        if (p.kind != MAXIMUM) quad.v[i] = gradient / p.plane.value;
        else if (is_winner(p, load_bits(args.at[2], p.winner_type, at), position)) quad.v[i] = gradient;
    }
    store(args.at[1], p.type, first, 1, count, quad);
}

// ---- Windows. A thread takes WIDTH channels of one pixel.

struct Pixel {
    i64 outer, inner;
    int at[3];
};

template <int WIDTH> DEVICE Pixel pixel_of(const pooling_plan &p, i64 index) {
    Pixel pixel;
    pixel.inner = WIDTH * peel(index, p.extents[0]);
    EACH (i, 3) pixel.at[2 - i] = peel(index, p.extents[1 + i]);
    pixel.outer = index;
    return pixel;
}

// The inputs of one output along one axis: from `first` to before `end`, and how many taps a mean divides by.
struct Span {
    int first, end, valid, counted;
};

DEVICE int taps_in(int length, int dilation) {
    return length <= 0 ? 0 : dilation == 1 ? length : (length - 1) / dilation + 1;
}

DEVICE Span span_of(const pooling_plan &p, const pooling_axis &a, int out) {
    if (p.adaptive) {
        int first = (i64)out * a.size / a.out, end = ((out + 1LL) * a.size + a.out - 1) / a.out;
        return {first, end, end - first, end - first};
    }
    int start = out * (int)a.stride.value - a.before, stop = start + (a.kernel - 1) * a.dilation + 1;
    int first = start + taps_in(-start, a.dilation) * a.dilation, end = lesser(stop, a.size);
    int valid = taps_in(end - first, a.dilation);
    if (p.kind != MEAN_OF_PADDED) return {first, end, valid, p.kind == MEAN_OF_KERNEL ? a.kernel : valid};
    return {first, end, valid, taps_in(lesser(stop, a.size + a.after) - start, a.dilation)};
}

template <int WIDTH, bool IS_MAXIMUM> DEVICE void forward(const pooling_plan &p, const arguments &args) {
    if (thread_index() >= p.count) return;
    Pixel pixel = pixel_of<WIDTH>(p, thread_index());
    const pooling_axis *a = p.axes;
    Span s[3];
    EACH (i, 3) s[i] = span_of(p, a[i], pixel.at[i]);
    real valid = (real)s[0].valid * s[1].valid * s[2].valid;
    Quad result;
    Bits winners;
    EACH (i, 4) {
        result.v[i] = IS_MAXIMUM ? minus_infinity() : 0;
        winners.v[i] = valid ? s[0].first * a[0].code + s[1].first * a[1].code + s[2].first : ~0u;
    }
    auto tap = [&](int d, int h, int w) {
        i64 row = (pixel.outer * a[0].size + d) * a[1].size + h;
        return load(args.at[0], p.type, (row * a[2].size + w) * p.inner + pixel.inner, 1, WIDTH);
    };
    auto take = [&](int d, int h, int w, const Quad &x, Quad &sum) {
        EACH (i, WIDTH) {
            if (!IS_MAXIMUM) sum.v[i] += x.v[i];
            else if (wins(x.v[i], result.v[i])) result.v[i] = x.v[i], winners.v[i] = d * a[0].code + h * a[1].code + w;
        }
    };
    if (p.is_usual) { // all the loads are in flight at once
        Quad held[9];
        auto has = [&](int i) { return i / 3 < s[1].valid && i % 3 < s[2].valid; };
        EACH (i, 9)
            if (has(i)) held[i] = tap(0, s[1].first + i / 3, s[2].first + i % 3);
        EACH (i, 9)
            if (has(i)) take(0, s[1].first + i / 3, s[2].first + i % 3, held[i], result);
    } else {
        for (int d = s[0].first; d < s[0].end; d += a[0].dilation)
            for (int h = s[1].first; h < s[1].end; h += a[1].dilation) {
                Quad row = {}; // summed apart, which keeps a large window's mean accurate
                for (int w = s[2].first; w < s[2].end; w += a[2].dilation) take(d, h, w, tap(d, h, w), row);
                if (!IS_MAXIMUM)
                    EACH (i, WIDTH) result.v[i] += row.v[i];
            }
    }
    if (!IS_MAXIMUM) {
        real counted = greater<real>((real)s[0].counted * s[1].counted * s[2].counted, 1);
        EACH (i, WIDTH) result.v[i] = (result.v[i] + p.zero_point * (counted - valid)) / counted;
    }
    store(args.at[1], p.type, WIDTH * thread_index(), 1, WIDTH, result);
    if (IS_MAXIMUM && args.at[2]) store_bits(args.at[2], p.winner_type, WIDTH * thread_index(), 1, WIDTH, winners);
}

// The outputs whose windows reach over an input.
DEVICE Span outputs_over(const pooling_plan &p, const pooling_axis &a, int at) {
    if (p.adaptive) return {(int)((i64)at * a.out / a.size), (int)(((at + 1LL) * a.out + a.size - 1) / a.size)};
    int behind = at + a.before - (a.kernel - 1) * a.dilation;
    int first = behind > 0 ? divide(behind - 1, a.stride) + 1 : 0;
    return {first, lesser<int>(divide(at + a.before, a.stride) + 1, a.out)};
}

DEVICE bool is_tap(const pooling_axis &a, int at, int out) {
    return a.dilation == 1 || (at + a.before - out * (int)a.stride.value) % a.dilation == 0;
}

template <int WIDTH> DEVICE void backward(const pooling_plan &p, const arguments &args) {
    if (thread_index() >= p.count) return;
    Pixel pixel = pixel_of<WIDTH>(p, thread_index());
    const pooling_axis *a = p.axes;
    Span s[3];
    EACH (i, 3) s[i] = outputs_over(p, a[i], pixel.at[i]);
    unsigned code = pixel.at[0] * a[0].code + pixel.at[1] * a[1].code + pixel.at[2];
    Quad total = {};
    for (int d = s[0].first; d < s[0].end; d++)
        for (int h = s[1].first; h < s[1].end; h++) {
            if (!is_tap(a[0], pixel.at[0], d) || !is_tap(a[1], pixel.at[1], h)) continue;
            real counted = p.kind == MAXIMUM ? 1 : (real)span_of(p, a[0], d).counted * span_of(p, a[1], h).counted;
            for (int w = s[2].first; w < s[2].end; w++) {
                if (!is_tap(a[2], pixel.at[2], w)) continue;
                i64 at = (((pixel.outer * a[0].out + d) * a[1].out + h) * a[2].out + w) * p.inner + pixel.inner;
                Quad gradient = load(args.at[0], p.type, at, 1, WIDTH);
                if (p.kind == MAXIMUM) {
                    Bits winners = load_bits(args.at[2], p.winner_type, at, 1, WIDTH);
                    EACH (i, WIDTH) total.v[i] += is_winner(p, winners.v[i], code) ? gradient.v[i] : 0;
                } else {
                    real share = 1 / (counted * span_of(p, a[2], w).counted);
                    EACH (i, WIDTH) total.v[i] += gradient.v[i] * share;
                }
            }
        }
    store(args.at[1], p.type, WIDTH * thread_index(), 1, WIDTH, total);
}

KERNEL(channels_forward, pooling_plan) { p.kind == MAXIMUM ? forward<4, true>(p, args) : forward<4, false>(p, args); }
KERNEL(general_forward, pooling_plan) { p.kind == MAXIMUM ? forward<1, true>(p, args) : forward<1, false>(p, args); }
KERNEL(channels_backward, pooling_plan) { backward<4>(p, args); }
KERNEL(general_backward, pooling_plan) { backward<1>(p, args); }
