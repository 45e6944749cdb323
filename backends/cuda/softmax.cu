// Softmax. A team takes its lines a piece at a time, and where one piece is all there is, reads them only once.
// Each thread writes only what it read, so it works in place.
#include "packs.cuh"

struct Piece {
    Pack packs[MAX_HELD];
};

struct Share {
    Index origin, stride, size; // in elements; `size` counts packs, and is 0 for a team past the last
};

DEVICE Share share_of(const Plan &p) {
    Index outer = team_index(form.team, blockIdx.x), size = outer < (Index)p.count ? p.size : 0;
    Index inner = peel(outer, p.inner), stride = (Index)p.inner.value * form.lanes;
    return {outer * size * stride + inner * form.lanes, stride, size};
}

template <class Visit> DEVICE void each_piece(const Share &share, Visit visit) {
    Index first = member_of(form.team);
    NO_UNROLL
    do visit(first);
    while (!form.is_held && (first += form.turns * form.team.size) < share.size);
}

DEVICE void load_piece(Piece &piece, const char *base, const Share &share, Index first, float fill) {
    EACH (turn, form.turns) {
        Index at = first + turn * form.team.size;
        piece.packs[turn] = fetch(base, form.type, share.origin + at * share.stride, form.lanes, at < share.size,
                                  repeated(encode(fill, form.type), form.type));
    }
}

DEVICE int piece_size() { return form.turns * form.lanes; }
DEVICE float value_in(const Piece &piece, int i) {
    return value_of(piece.packs[i / form.lanes], form.type, i % form.lanes);
}

template <class Value> DEVICE void store_piece(char *base, const Share &share, Index first, Value value) {
    EACH (turn, form.turns) {
        Index at = first + turn * form.team.size;
        if (at < share.size)
            store_bits(base, form.type, share.origin + at * share.stride, form.lanes,
                       [&](int i) { return encode(value(turn * form.lanes + i), form.type); });
    }
}

DEVICE float exponential(float x) { return quick_exp2(x * 1.44269504f); }

// Only the sum over many pieces needs f64.
DEVICE float total_of(double sum) { return team_sum(form.team, (float)sum); }

KERNEL(forward) {
    Share share = share_of(p);
    Piece piece;
    float peaks[PACK_BYTES], factors[PACK_BYTES], powers[2 * MAX_HELD];
    double sums[PACK_BYTES] = {};
    EACH (line, form.lines) peaks[line] = -3.4028235e38f; // finite, so that a piece of nothing but -inf adds 0
    each_piece(share, [&](Index first) {
        load_piece(piece, args.at[0], share, first, minus_infinity());
        EACH (line, form.lines) {
            float peak = peaks[line], sum = 0;
            EACH (i, piece_size() / form.lines) peak = maximum(peak, value_in(piece, i * form.lines + line));
            EACH (i, piece_size() / form.lines)
                sum += powers[i * form.lines + line] = exponential(value_in(piece, i * form.lines + line) - peak);
            sums[line] = form.is_held ? sum : sums[line] * exponential(peaks[line] - peak) + sum, peaks[line] = peak;
        }
    });
    EACH (line, form.lines) {
        float peak = across(form.team, peaks[line], [](float a, float b) { return maximum(a, b); });
        float correction = exponential(peaks[line] - peak);
        factors[line] = (form.is_held ? correction : 1) / total_of((float)sums[line] * correction), peaks[line] = peak;
    }
    each_piece(share, [&](Index first) {
        if (!form.is_held) load_piece(piece, args.at[0], share, first, 0);
        store_piece(args.at[2], share, first, [&](int i) {
            return (form.is_held ? powers[i] : exponential(value_in(piece, i) - peaks[i % form.lines])) *
                   factors[i % form.lines];
        });
    });
}

KERNEL(backward) {
    Share share = share_of(p);
    Piece results, gradients;
    auto load_both = [&](Index first) {
        load_piece(results, args.at[0], share, first, 0), load_piece(gradients, args.at[1], share, first, 0);
    };
    double sums[PACK_BYTES] = {};
    each_piece(share, [&](Index first) {
        load_both(first);
        float parts[PACK_BYTES] = {};
        EACH (i, piece_size()) parts[i % form.lines] += value_in(results, i) * value_in(gradients, i);
        EACH (line, form.lines) sums[line] = form.is_held ? parts[line] : sums[line] + parts[line];
    });
    float means[PACK_BYTES];
    EACH (line, form.lines) means[line] = total_of(sums[line]);
    each_piece(share, [&](Index first) {
        if (!form.is_held) load_both(first);
        store_piece(args.at[2], share, first,
                    [&](int i) { return value_in(results, i) * (value_in(gradients, i) - means[i % form.lines]); });
    });
}
