// Runs one nest of loops, and converts and quantises on the way.
#include "packs.cuh"

struct Offsets {
    Index src, dst, scale;
};

DEVICE Offsets moved(Offsets from, const loop &along, Index steps) {
    return {from.src + steps * (Index)along.src, from.dst + steps * (Index)along.dst,
            form.scale_varies ? from.scale + steps * (Index)along.scale : from.scale};
}

DEVICE Index next_digit(const Plan &p, int loop, Index &index) {
    return loop == form.depth - 1 ? index : peel(index, p.loops[loop].extent);
}

DEVICE Offsets outer_offsets(const Plan &p, int first_loop, Index index) {
    Offsets at = {(Index)p.src, (Index)p.dst, (Index)p.scale};
    EACH (i, form.depth - first_loop) at = moved(at, p.loops[first_loop + i], next_digit(p, first_loop + i, index));
    return at;
}

// A bit is read as an s8 of +1 or -1.
DEVICE Pack read(const char *src, Index at, bool is_wanted) {
    if (form.source.type != BIN) return fetch(src, form.source.type, at, form.source.lanes, is_wanted);
    return {{fetch(src, U8, at >> 3, 1, is_wanted).words[0] >> (at & 7) & 1 ? 1u : 0xffu}};
}

struct Quant {
    float scale;
    int zero_point;
};

DEVICE Quant quant_at(const arguments &args, Index at) {
    return form.is_quantized ? Quant{((const float *)args.at[2])[at], ((const int *)args.at[3])[at]} : Quant{};
}

DEVICE unsigned convert(unsigned bits, Quant quant) {
    int from = form.source.type == BIN ? S8 : form.source.type, to = form.target.type;
    float value = decode(bits, from);
    if (to == BIN) return __float_as_uint(value) - 1 < 0x7f800000; // above zero, subnormals included
    if (!form.is_quantized && from == to) return bits;
    if (!form.is_quantized)
        return is_float(from) || is_float(to) ? encode(value, to) : saturate(integer_of(bits, from), to);
    if (is_float(to)) return encode((float)((i64)integer_of(bits, from) - quant.zero_point) * quant.scale, to);
    float steps = value / quant.scale;
    return saturate((steps == steps ? llrintf(clamp(steps, -1e12f, 1e12f)) : 0) + quant.zero_point, to);
}

// Writes the pack at `at`, of which the first `values` are values. `bits` gives the source's for each lane.
template <class Bits>
DEVICE void write(const Plan &p, const arguments &args, char *dst, Offsets at, Index values, Quant only, Bits bits) {
    store_bits(dst, form.target.type, at.dst, form.target.lanes, [&](int i) {
        if (form.pads && i >= values) return 0u;
        return convert(bits(i), form.scale_varies ? quant_at(args, moved(at, p.loops[0], i).scale) : only);
    });
}

// For sides that run the same way. In each turn a thread writes one pack, which it may have to read lane by lane.
KERNEL(copy) {
    const loop &run = p.loops[0];
    int lanes = form.target.lanes, reads = lanes / form.source.lanes, turns = form.target.turns;
    Pack held[MAX_HELD];
    Offsets at[MAX_HELD];
    Index values[MAX_HELD];
    EACH (turn, turns) {
        Index index = lesser<Index>(turn_index(turn, turns), p.count - 1), column = lanes * next_digit(p, 0, index);
        at[turn] = moved(outer_offsets(p, 1, index), run, column), values[turn] = p.values - column;
        EACH (i, reads)
            held[turn * reads + i] = read(args.at[0], moved(at[turn], run, i * form.source.lanes).src,
                                          !form.pads || i * form.source.lanes < values[turn]);
    }
    Quant only = quant_at(args, p.scale);
    EACH (turn, turns) {
        if (turn_index(turn, turns) >= (Index)p.count) continue;
        write(p, args, args.at[1], at[turn], values[turn], only, [&](int i) {
            return bits_of(held[turn * reads + i / form.source.lanes], form.source.type, i % form.source.lanes);
        });
    }
}

// Visits a thread's packs in a side of a tile: their number, line and place in it, and how much of the line is left.
template <class Visit>
DEVICE void each_pack(const reorder_side &side, const tile_threads &threads, int lines, int length, Visit visit) {
    int first_line = threadIdx.x, first = side.lanes * (side.is_flat ? first_line : peel(first_line, threads.abreast));
    if (side.is_flat) first_line = 0, length *= lines, lines = length > 0;
    if (first_line >= threads.apart) lines = 0;
    EACH (n, side.turns * side.line_turns) {
        int line = first_line + n / side.turns * threads.apart;
        int along = first + n % side.turns * side.lanes * (side.is_flat ? THREADS : (int)threads.abreast.value);
        visit(n, line, along, line < lines ? length - along : -PACK_BYTES);
    }
}

// A whole pack, but for the last of the source, of which only `elements` are there.
DEVICE void copy_to_tile(char *place, const char *source, Index elements) {
    int width = width_of(form.source.type), lanes = form.source.lanes;
    if (is_aligned && elements >= lanes) return begin_copy<PACK_BYTES>(place, source, true);
    NO_UNROLL
    for (int i = 0; i < lesser<Index>(elements, lanes); i++)
        write_bytes(place + i * width, width, fetch(source, form.source.type, i));
}

// A block reads a tile down its columns, which are runs of the source, and writes it along its rows.
// In shared memory the tile lies as it does in the source, or in the target if that is flat. So one side moves whole
// packs, and the other goes across them lane by lane. The lines of a ragged source are copied from the start of their
// first pack, and the pitch is such that they begin as far into a pack of the tile.
KERNEL(transpose) {
    const loop &across = p.loops[0], &down = p.loops[1];
    const reorder_side &source = form.source, &target = form.target;
    Index index = blockIdx.x;
    Index left = next_digit(p, 0, index) * p.width, top = next_digit(p, 1, index) * p.height;
    Offsets corner = moved(moved(outer_offsets(p, 2, index), across, left), down, top);
    int rows = lesser<Index>(p.rows - top, p.height), columns = lesser<Index>(p.columns - left, p.width);
    int values = form.pads ? clamp<Index>(p.values - left, 0, p.width) : columns;
    int bytes = width_of(target.is_flat ? target.type : source.type);
    char *tile = shared_memory() + (source.is_ragged ? corner.src & (source.lanes - 1) : 0) * bytes;
    auto in_tile = [&](int line, int along) {
        int skew = source.is_flat || target.is_flat ? 0 : (unsigned)line / target.lanes * p.skew;
        return tile + line * p.pitch + skew + along * bytes;
    };

    Pack held[2 * MAX_HELD];
    const char *src = address_of(args.at[0], source.type, source.type == BIN ? 0 : corner.src);
    each_pack(source, p.source, values, rows, [&](int n, int line, int along, int remaining) {
        Index at = line * (Index)across.src + along * (source.lanes > 1 ? 1 : (Index)down.src);
        int early = (corner.src + at) & (source.lanes - 1);
        if (!source.is_ragged) held[n] = read(src, at + (source.type == BIN ? corner.src : 0), remaining > 0);
        else if (remaining + early > 0)
            copy_to_tile(in_tile(line, along - early), src + (i64)(at - early) * bytes,
                         (Index)p.src_end - (corner.src + at - early));
    });
    Quant only = quant_at(args, corner.scale);
    each_pack(source, p.source, values, rows, [&](int n, int line, int along, int remaining) {
        bool is_inside = remaining > 0 && !source.is_ragged;
        if (is_inside && !target.is_flat) write_bytes(in_tile(line, along), source.lanes * bytes, held[n]);
        if (is_inside && target.is_flat)
            EACH (i, source.lanes)
                write_bytes(in_tile(along, line) + i * p.pitch, bytes,
                            {{convert(bits_of(held[n], source.type, i), only)}});
    });
    if (source.is_ragged) await_copies(0);
    __syncthreads();
    char *dst = address_of(args.at[1], target.type, corner.dst);
    each_pack(target, p.target, rows, columns, [&](int, int line, int along, int remaining) {
        if (remaining <= 0) return;
        Offsets at = moved({0, 0, corner.scale}, down, line);
        if (target.is_ragged) { // The first threads take the end of the line, so that the others' begin on a sector.
            along -= lesser<int>((corner.dst + at.dst) & (SECTOR_BYTES / width_of(target.type) - 1), columns);
            along += along < 0 ? columns : 0;
        }
        at = moved(at, across, along);
        Pack pack = {};
        if (target.is_flat) {
            read_bytes(pack, in_tile(0, along), target.lanes * bytes),
                put(dst, target.type, at.dst, target.lanes, pack);
            return;
        }
        write(p, args, dst, at, values - along, only, [&](int i) {
            read_bytes(pack, in_tile(along, line) + i * p.pitch, bytes);
            return pack.words[0];
        });
    });
}

// Eight bytes of 0 or 1 become one byte: the product moves each to its place in the top byte.
KERNEL(pack) {
    Index index = thread_index();
    if (index < p.count) args.at[1][index] = ((const u64 *)args.at[0])[index] * 0x0102040810204080 >> 56;
}
