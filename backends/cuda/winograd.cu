// The transforms of Winograd's F(4,3), at the points 0, +-5/8, +-3/2 and infinity. A thread takes one tile of one
// channel. The products between them are ordinary ones, a group for each of the 36 pairs of points.
#include "terms.cuh"

// What position `i` of a patch, a window or a tile of results has to do with a point.
DEVICE float coefficient(int point, int i) {
    constexpr float P = 0.625f, Q = 1.5f;
    float at = point == 0 ? 0 : (point < 3 ? P : Q) * (point % 2 ? 1 : -1), other = point < 3 ? Q * Q : P * P;
    if (form.side == POINTS) { // the polynomial that is zero at the other points
        const float even[] = {0, P * P * Q * Q, 0, -(P * P + Q * Q), 0, 1, 0},
                    rest[] = {0, -at * other, -other, at, 1, 0};
        return point == 0 ? even[i + 1] : point == POINTS - 1 ? even[i] : rest[i];
    }
    if (point == POINTS - 1) return i == form.side - 1;
    float power = i == 0 ? 1 : i == 1 ? at : i == 2 ? at * at : at * at * at;
    return form.side == TILE ? power : power / (point ? 2 * at * at * (at * at - other) : P * P * Q * Q);
}

template <class Term> DEVICE float combination(int count, Term term, int fixed, bool is_to_points) {
    float sum = -0.f;
    EACH (i, count) {
        float factor = is_to_points ? coefficient(fixed, i) : coefficient(i, fixed);
        if (factor != 0) sum += factor * term(i);
    }
    return sum;
}

struct Tile {
    Index lead, channel, among_points;
    int top, left;
};

DEVICE Tile tile_of(const Plan &p) {
    Index index = thread_index(), number, channel;
    if (form.is_planar) number = peel(index, p.fastest), channel = index;
    else channel = peel(index, p.fastest), number = index;
    Index among_points = form.is_planar ? channel * (Index)p.pitch + number : number * (Index)p.pitch + channel;
    int left = TILE * peel(number, p.tiles[1]), top = TILE * peel(number, p.tiles[0]);
    return {number + (Index)p.first_lead, channel, among_points, top, left};
}

KERNEL(to_points) {
    if (thread_index() >= (Index)p.count) return;
    Tile tile = tile_of(p);
    int top = tile.top - p.before[0], left = tile.left - p.before[1];
    const char *source =
        address_of(args.at[0], F32,
                   p.first + tile.lead * p.lead + tile.channel * p.channel + top * p.steps[0] + left * p.steps[1]);
    float patch[POINTS][POINTS];
    EACH (y, form.side)
        EACH (x, form.side) {
            bool is_inside = ((unsigned)(top + y) < p.sizes[0]) & ((unsigned)(left + x) < p.sizes[1]);
            patch[y][x] = value_of(fetch(source + 4 * (y * p.steps[0] + x * p.steps[1]), F32, 0, 1, is_inside), F32, 0);
        }
    float *points = (float *)args.at[1] + tile.among_points;
    EACH (i, POINTS) {
        float row[POINTS];
        EACH (x, form.side) row[x] = combination(form.side, [&](int y) { return patch[y][x]; }, i, true);
        EACH (j, POINTS)
            points[(i * POINTS + j) * (Index)p.point] = combination(form.side, [&](int x) { return row[x]; }, j, true);
    }
}

KERNEL(from_points) {
    if (thread_index() >= (Index)p.count) return;
    Tile tile = tile_of(p);
    const float *points = (const float *)args.at[0] + tile.among_points;
    float rows[POINTS][TILE];
    EACH (i, POINTS)
        EACH (x, form.side)
            rows[i][x] =
                combination(POINTS, [&](int j) { return points[(i * POINTS + j) * (Index)p.point]; }, x, false);
    int lanes = form.chain.lanes;
    finish(p.chain, args, form.side * form.side / lanes, [&](int turn, Place &place, Lanes &results) {
        int y = turn * lanes / form.side, x = turn * lanes % form.side;
        bool is_own = tile.top + y < p.sizes[0] && tile.left + x < p.sizes[1];
        place = place_of(tile.lead, 0, tile.channel, is_own ? (Index)(tile.top + y) * p.sizes[1] + tile.left + x : 0);
        EACH (k, lanes) results.values[k] = combination(POINTS, [&](int i) { return rows[i][x + k]; }, y, false);
        return is_own;
    });
}
