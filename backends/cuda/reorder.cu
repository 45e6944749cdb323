// Runs one nest of loops. With TYPE fixed it moves bits; as MIXED it converts and quantises.
#include "common.cuh"

struct Offsets {
    i64 src, dst, scale;
};

DEVICE Offsets moved(Offsets from, const loop &along, i64 steps) {
    return {from.src + steps * along.src, from.dst + steps * along.dst, from.scale + steps * along.scale};
}

DEVICE Offsets outer_offsets(const reorder_plan &p, int first_loop, i64 index) {
    Offsets at = {p.src, p.dst, p.scale};
    for (int i = first_loop; i < p.depth; i++) at = moved(at, p.loops[i], peel(index, p.loops[i].extent));
    return at;
}

// A bit is read as an s8 of +1 or -1.
DEVICE unsigned read(const reorder_plan &p, const arguments &args, i64 at) {
    if (fixed(p.src_type) != BIN) return load_bits(args.at[0], fixed(p.src_type), at);
    return args.at[0][at >> 3] >> (at & 7) & 1 ? 1 : 0xff;
}

DEVICE unsigned convert(const reorder_plan &p, const arguments &args, unsigned bits, i64 scale_at) {
    if (TYPE != MIXED) return bits;
    int from = p.src_type == BIN ? S8 : p.src_type, to = p.dst_type;
    float value = decode(bits, from);
    if (to == BIN) return __float_as_uint(value) - 1 < 0x7f800000; // above zero, subnormals included
    if (!p.quantized) return is_float(from) || is_float(to) ? encode(value, to) : saturate(integer_of(bits, from), to);
    float scale = ((const float *)args.at[2])[scale_at];
    i64 zero_point = ((const int *)args.at[3])[scale_at];
    if (is_float(to)) return encode((float)(integer_of(bits, from) - zero_point) * scale, to);
    return saturate(round_to_integer(value / scale) + zero_point, to);
}

// For sides that run the same way: a thread takes four steps of the first loop.
KERNEL(copy, reorder_plan) {
    i64 index = thread_index();
    if (index >= p.count) return;
    const loop &run = p.loops[0];
    i64 column = 4 * peel(index, run.extent);
    Offsets at = moved(outer_offsets(p, 1, index), run, column);
    int values = quad_count(p.values - column);
    Bits bits;
    if (fixed(p.src_type) != BIN) bits = load_bits(args.at[0], fixed(p.src_type), at.src, run.src, values);
    else
        EACH (i, 4) bits.v[i] = i < values ? read(p, args, at.src + i * run.src) : 0;
    EACH (i, 4) bits.v[i] = i < values ? convert(p, args, bits.v[i], at.scale + i * run.scale) : 0;
    store_bits(args.at[1], fixed(p.dst_type), at.dst, run.dst, quad_count(p.columns - column), bits);
}

// A block reads a tile along its rows, which are adjacent in the source, and writes it along its columns.
KERNEL(transpose, reorder_plan) {
    __shared__ unsigned tile[TILE_ELEMENTS / 4 * 5];
    constexpr int TURNS = TILE_ELEMENTS / THREADS;
    const loop &across = p.loops[0], &down = p.loops[1];
    int row_bits = 12 - p.column_bits, height = 1 << row_bits, width = 1 << p.column_bits;
    static_assert(TILE_ELEMENTS == 1 << 12, "row_bits");
    int pitch = height + greater(32 >> p.column_bits, 1); // so that a warp's writes come from different banks

    i64 index = blockIdx.x;
    i64 left = peel(index, across.extent) * width, top = peel(index, down.extent) * height;
    Offsets corner = moved(moved(outer_offsets(p, 2, index), across, left), down, top);
    int rows = lesser<i64>(p.rows - top, height), columns = lesser<i64>(p.columns - left, width);
    int values = clamp<i64>(p.values - left, 0, width);

    unsigned held[TURNS]; // all the loads are in flight at once
    EACH (turn, TURNS) {
        int place = turn * THREADS + threadIdx.x, row = place & (height - 1), column = place >> row_bits;
        held[turn] =
            row < rows && column < values ? read(p, args, corner.src + column * across.src + row * down.src) : 0;
    }
    EACH (turn, TURNS) {
        int place = turn * THREADS + threadIdx.x;
        tile[(place >> row_bits) * pitch + (place & (height - 1))] = held[turn];
    }
    __syncthreads();
#pragma unroll 4
    for (int place = threadIdx.x; place < TILE_ELEMENTS; place += THREADS) {
        int row = place >> p.column_bits, column = place & (width - 1);
        if (row >= rows || column >= columns) continue;
        Offsets at = moved(moved(corner, across, column), down, row);
        unsigned bits = column < values ? convert(p, args, tile[column * pitch + row], at.scale) : 0;
        store_bits(args.at[1], fixed(p.dst_type), at.dst, bits);
    }
}

// Eight bytes of 0 or 1 become one byte: the product moves each to its place in the top byte.
KERNEL(pack, reorder_plan) {
    i64 index = thread_index();
    if (index < p.count) args.at[1][index] = ((const u64 *)args.at[0])[index] * 0x0102040810204080 >> 56;
}
