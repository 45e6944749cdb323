// How THREADS threads bring a slice of a tile's depth from both factors into shared memory.
#pragma once
#include "multiply.cuh"
#include "product.cuh"

// Of a tile, with its share of the depth.
struct Corner {
    Index top, left, group, split, begin, length;
};

DEVICE Corner corner_of(const Plan &p, Index tile) {
    Corner corner;
    corner.left = form.tile.columns * peel(tile, p.extents[0]), corner.top = form.tile.rows * peel(tile, p.extents[1]);
    corner.group = peel(tile, p.extents[2]), corner.split = tile;
    corner.begin = tile * (Index)p.split_depth;
    corner.length = clamp<Index>(p.depth.count - corner.begin, 0, p.split_depth);
    return corner;
}

DEVICE int source_bytes() { return slice_bytes(form.source, form.tile.rows); }
DEVICE int stage_bytes() { return source_bytes() + slice_bytes(form.weights, form.tile.columns); }

// Where one term is.
struct Depth {
    Reach reach;
    Index weights; // negative past the end
};

DEVICE Depth depth_in(const Plan &p, const Corner &corner, Wrapping at) {
    Point point = depth_of(p, corner.begin + lesser<Index>(at, corner.length));
    return {point.reach, (Index)at < corner.length ? point.other : -1};
}

// The packs that a thread loads from each slice of a factor: a few lines by a few depths.
struct Share {
    int line, depth, line_step, depth_step, lines, depths;
    bool is_any;
};

DEVICE Share share_of(const factor_form &f, int size) {
    int packs = (f.along_depth ? form.tile.depth : size) / f.lanes;
    // A pipeline has no table of depths, so each thread takes few.
    int abreast = lesser(packs, f.along_depth ? 8 : form.tile.multiplier == IN_PIPELINE ? 64 / f.lanes : packs);
    int fast = threadIdx.x % abreast * f.lanes, slow = threadIdx.x % THREADS / abreast, apart = THREADS / abreast;
    Share s = f.along_depth ? Share{slow, fast, apart, abreast * f.lanes} : Share{fast, slow, abreast * f.lanes, apart};
    int limit = f.along_depth ? size : form.tile.depth;
    s.lines = ceil_div(size, s.line_step), s.depths = ceil_div(form.tile.depth, s.depth_step);
    s.is_any = apart <= limit || slow < limit;
    return s;
}

// Visits the pieces in which pack number `n` of a thread lies in a slice: their place, first lane and bytes.
template <class Visit>
DEVICE void each_piece(char *slice, const factor_form &f, int size, int n, bool may_be_whole, Visit visit) {
    Share share = share_of(f, size);
    bool is_whole = may_be_whole && keeps_depth_inside(f) == f.along_depth;
    EACH (i, is_whole ? 1 : f.lanes) {
        int lines = n % share.lines * share.line_step, depths = n / share.lines * share.depth_step;
        (f.along_depth ? depths : lines) += i;
        visit(place_in(slice, f, size, share.line, share.depth, lines, depths), i,
              (is_whole ? f.lanes : 1) * shared_width(f));
    }
}

DEVICE bool is_copied(const factor_form &f) { return f.is_copied && (is_aligned || width_of(f.type) == 4); }

// Starts a pack on its way: straight to the slice if it can go as it is, and otherwise into registers.
DEVICE void bring(char *slice, const factor_form &f, int size, int n, const char *base, Index at, bool is_wanted,
                  int zero_point, Pack *held) {
    if (!is_copied(f)) {
        held[n] = fetch(base, f.type, at, f.lanes, is_wanted, zeros_of(f, zero_point));
        return;
    }
    each_piece(slice, f, size, n, is_aligned, [&](char *place, int lane, int bytes) {
        const char *source = base + ((i64)at + lane) * width_of(f.type);
        if (bytes == 16) begin_copy<16>(place, source, is_wanted);
        else if (bytes == 8) begin_copy<8>(place, source, is_wanted);
        else begin_copy<4>(place, source, is_wanted);
    });
}

DEVICE void stash(char *slice, const factor_form &f, int size, const Pack *held, int zero_point) {
    Share share = share_of(f, size);
    if (is_copied(f) || !share.is_any) return;
    EACH (n, share.lines * share.depths) {
        Pack pack = held[n];
        if (!uses_tensor_cores())
            EACH (i, f.lanes) {
                Term term = term_of(held[n], f, i, zero_point);
                memcpy(pack.words + i, &term, sizeof term);
            }
        each_piece(slice, f, size, n, true, [&](char *place, int lane, int bytes) {
            write_bytes(place, bytes, lane ? Pack{{bits_of(pack, uses_tensor_cores() ? f.type : S32, lane)}} : pack);
        });
    }
}

// Where a thread's lines of a tile begin. Those past the last are not read.
struct Lines {
    Reach rows[8];
    Index columns[8];
    int rows_left, columns_left;
};

DEVICE Lines lines_of(const Plan &p, const Corner &corner) {
    Share rows = share_of(form.source, form.tile.rows), columns = share_of(form.weights, form.tile.columns);
    Index top = corner.top + rows.line, left = corner.left + columns.line;
    Lines lines;
    lines.rows_left = lesser<Index>(p.rows.count - top, form.tile.rows);
    lines.columns_left = lesser<Index>(p.columns - left, form.tile.columns);
    EACH (i, rows.lines)
        lines.rows[i] =
            row_of(p, i * rows.line_step < lines.rows_left ? top + i * rows.line_step : 0, corner.group).reach;
    EACH (i, columns.lines)
        lines.columns[i] =
            p.first_weight + corner.group * p.group_weights +
            (i * columns.line_step < lines.columns_left ? left + i * columns.line_step : 0) * p.column_stride;
    return lines;
}

struct Held {
    Pack source[MAX_HELD], weights[MAX_HELD];
};

// `find` gives the Depth of a term from its number in the slice.
template <class Find>
DEVICE void bring_slice(const Plan &p, const char *const *bases, const Lines &lines, char *stage, Held &held,
                        Find find) {
    const tile_form &tile = form.tile;
    Share rows = share_of(form.source, tile.rows), columns = share_of(form.weights, tile.columns);
    Depth depths[MAX_HELD]; // all found first, since no read of shared memory may pass a copy
    Index offsets[MAX_HELD];
    EACH (j, rows.depths) depths[j] = find((rows.depth + j * rows.depth_step) * rows.is_any);
    EACH (j, columns.depths) offsets[j] = find((columns.depth + j * columns.depth_step) * columns.is_any).weights;
    if (rows.is_any)
        EACH (j, rows.depths)
            EACH (i, rows.lines)
                bring(stage, form.source, tile.rows, j * rows.lines + i, bases[0],
                      lines.rows[i].source + depths[j].reach.source,
                      (depths[j].weights >= 0) & (i * rows.line_step < lines.rows_left) &
                          is_inside(p, lines.rows[i], depths[j].reach),
                      p.source_zero, held.source);
    if (columns.is_any)
        EACH (j, columns.depths)
            EACH (i, columns.lines)
                bring(stage + source_bytes(), form.weights, tile.columns, j * columns.lines + i, bases[1],
                      lines.columns[i] + offsets[j], (offsets[j] >= 0) & (i * columns.line_step < lines.columns_left),
                      p.weights_zero, held.weights);
}

DEVICE void stash_slice(const Plan &p, char *stage, const Held &held) {
    stash(stage, form.source, form.tile.rows, held.source, p.source_zero);
    stash(stage + source_bytes(), form.weights, form.tile.columns, held.weights, p.weights_zero);
}
