// A tile's sums cross shared memory, a part at a time, so that the stores are adjacent in either layout.
#pragma once
#include "slices.cuh"

struct Part {
    Sum *sums;
    int rows, columns, threads;
};

// The pitch spreads a warp's writes over the banks, and the swap its reads, if each thread's are two chunks.
DEVICE Sum *sum_at(const Part &part, unsigned line, unsigned along) {
    int length = form.along_rows ? part.rows : part.columns;
    int pitch = length + (uses_tensor_cores() && !form.along_rows ? 8 : 4);
    return part.sums + line * pitch + (form.chain.lanes == 8 ? along ^ ((line * length + along) >> 3 & 4) : along);
}

// Where a thread's sum number `i` goes.
DEVICE Sum &place_in(const Part &part, int i) {
    int row = first_cell().row % part.rows + cell_of(i).row % part.rows;
    int column = first_cell().column + cell_of(i).column % part.columns;
    int step = (form.along_rows ? cell_of(i).row : cell_of(i).column) % 4; // so that the writes are merged
    return (form.along_rows ? sum_at(part, column, row - step) : sum_at(part, row, column - step))[step];
}

// `first` is where in the tile it lies.
DEVICE void store_part(const Plan &p, const arguments &args, const Corner &corner, const Part &part, Cell first) {
    int lanes = form.chain.lanes, member = threadIdx.x % part.threads;
    int length = form.along_rows ? part.rows : part.columns, lines = part.rows * part.columns / length;
    int abreast = length / lanes, apart = part.threads / abreast, turns = ceil_div(lines, apart);
    int together = lesser(turns, 4);
    NO_UNROLL
    for (int done = 0; done < turns; done += together)
        finish(p.chain, args, together, [&](int turn, Place &place, Lanes &x) {
            int along = member % abreast * lanes, line = member / abreast + (done + turn) * apart;
            bool is_own = apart <= lines || line < lines;
            EACH (i, lanes) x.values[i] = sum_at(part, is_own ? line : 0, along + i / 4 * 4)[i % 4];
            Index row = corner.top + first.row + (form.along_rows ? along : line);
            Index column = corner.left + first.column + (form.along_rows ? line : along);
            is_own &= row < (Index)p.rows.count && column < (Index)p.columns;
            row = lesser<Index>(row, p.rows.count - (form.along_rows ? lanes : 1));
            column = lesser<Index>(column, p.columns - (form.along_rows ? 1 : lanes));
            Point point = form.has_flat_rows ? Point{{}, 0, row} : row_of(p, row, corner.group);
            place = place_of(point.lead, corner.group, column, point.other, corner.split);
            return is_own;
        });
}
