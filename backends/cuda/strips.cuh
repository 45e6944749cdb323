// The positions along one axis that a thread holds, each with `depth` adjacent elements of the axis inside it.
// A pack is one position's elements, or if there is no inner axis, several positions.
#pragma once
#include "packs.cuh"

// The axis: where its position 0 is, how far apart its positions are, and how many it has.
struct Line {
    Index origin, stride, size;
};

struct Strip {
    Pack packs[2 * MAX_HELD];
};

DEVICE bool has(const Line &line, Index position) { return (Wrapping)position < (Wrapping)line.size; }

// In 64 bits, since a strip that begins in the padding may be longer than the tensor.
DEVICE i64 bytes_in(const Line &line, int type, int positions) {
    return (i64)line.stride * (positions * width_of(type));
}

// From position `start` on. What is outside the line, or not wanted, is `fill`.
DEVICE void load_strip(Strip &strip, const strip_form &f, int depth, int type, const char *base, const Line &line,
                       Index start, bool is_wanted = true, unsigned fill = 0) {
    int positions = f.lanes / depth;
    base = address_of(base, type, line.origin + (i64)(start - f.shift) * line.stride);
    EACH (j, ceil_div(f.shift + f.count, positions)) {
        Index at = start - f.shift + j * positions;
        strip.packs[j] =
            fetch(base + bytes_in(line, type, j * positions), type, 0, f.lanes, is_wanted & has(line, at), fill);
    }
}

DEVICE unsigned bits_at(const Strip &strip, const strip_form &f, int depth, int type, int position, int inner) {
    int element = (f.shift + position) * depth + inner;
    return bits_of(strip.packs[element / f.lanes], type, element % f.lanes);
}

DEVICE real value_at(const Strip &strip, const strip_form &f, int depth, int position, int inner) {
    return decode(bits_at(strip, f, depth, f.type, position, inner), f.type);
}

// `bits` is a function of the element's number in the strip.
template <class Bits>
DEVICE void store_strip(const strip_form &f, int depth, int type, char *base, const Line &line, Index start,
                        Bits bits) {
    int positions = f.lanes / depth;
    base = address_of(base, type, line.origin + (i64)start * line.stride);
    EACH (j, f.count / positions) {
        Pack pack = pack_of(type, f.lanes, [&](int i) { return bits(j * f.lanes + i); });
        if (!j || j * positions < line.size - start)
            put(base + bytes_in(line, type, j * positions), type, 0, f.lanes, pack);
    }
}

// ---- Windows

DEVICE int reach_of(const window_form &w) { return (w.kernel - 1) * w.dilation + 1; }
DEVICE int inputs_of_tile(const window_form &w) { return (w.tile - 1) * w.stride + reach_of(w); }

// Whether a window has a tap this far from its start.
DEVICE bool is_tap(const window_form &w, int distance) {
    return distance >= 0 && distance < reach_of(w) && distance % w.dilation == 0;
}

// The first output whose window may reach a tile of inputs, and how far into that window the tile begins.
struct Approach {
    int first, distance;
};

// The distance is a constant where the tile is a multiple of the stride, and with it which taps fall where.
DEVICE Approach approach_of(const window_form &w, int start) {
    int phase = w.tile % w.stride ? (unsigned)start % w.stride : 0, reach = reach_of(w);
    int back = (reach - 1 - w.before - phase + w.stride) / w.stride - 1; // rounds down
    return {(int)((unsigned)start / w.stride) - back, phase + w.before + back * w.stride};
}
