// Pooling with a large window, as two passes over a band of rows: down each column, then across by way of shared
// memory. A result then costs the sum of the window's sides, not their product.
#include "pooling.cuh"
#include "strips.cuh"

// A column's results for four rows. For each, a maximum also marks a byte: which row won, or going back, which column.
struct alignas(16) Four {
    float values[4];
};

struct Column {
    Four fours[MAX_BAND / 4];
    unsigned marks[MAX_BAND / 4];
};

DEVICE int fours() { return ceil_div(form.down.tile, 4); }
DEVICE float &value_in(Column &column, int u) { return column.fours[u / 4].values[u % 4]; }
DEVICE unsigned mark_in(const Column &column, int u) { return column.marks[u / 4] >> u % 4 * 8 & 0xff; }
DEVICE Four *shared_four(int i, int number) { return (Four *)shared_memory() + i * form.held_columns + number; }
DEVICE unsigned *shared_marks(int i, int number) {
    return (unsigned *)shared_four(fours(), 0) + i * form.held_columns + number;
}

DEVICE void share(int number, const float *values, const unsigned *marks) {
    EACH (i, fours()) {
        *shared_four(i, number) = {{values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]}};
        if (form.records) *shared_marks(i, number) = pack_of(U8, 4, [&](int u) { return marks[4 * i + u]; }).words[0];
    }
}

DEVICE Column shared_column(int number) {
    Column column;
    EACH (i, fours())
        column.fours[i] = *shared_four(i, number), column.marks[i] = form.records ? *shared_marks(i, number) : 0;
    return column;
}

// A block takes a few bands, and of each, the same columns and channels.
struct Part {
    Index band, inner;
    int column;
};

DEVICE Part part_of(const Plan &p) {
    Index index = blockIdx.x, inner = form.is_planar ? 0 : peel(index, p.packs) * (Index)p.part.channels.value;
    int column = peel(index, p.extents[2]) * (int)p.part.written.value;
    return {index * p.part.bands, inner, column};
}

// Visits this thread's columns of the part: where each begins, and the number in shared memory of its band's first.
template <class Visit> DEVICE void each_column(const Plan &p, Part part, const divisor &width, int left, Visit visit) {
    int channels = form.is_planar ? 1 : p.part.channels.value, count = p.part.bands * (int)width.value * channels;
    NO_UNROLL
    for (int task = threadIdx.x; task < count; task += THREADS) {
        int band = task, channel = form.is_planar ? 0 : peel(band, p.part.channels), x = left + peel(band, width);
        Index outer = part.band + band;
        if (outer >= (Index)p.count || part.inner + channel >= inner_size(p)) continue;
        int y = form.down.tile * peel(outer, p.extents[1]);
        visit(Pixel{outer, part.inner + channel, {0, y, x}}, band * (int)p.part.read.value * channels + channel);
    }
}

DEVICE int columns_apart(const Plan &p) { return form.is_planar ? 1 : p.part.channels.value; }

// The rows of one column, as the positions of a strip.
DEVICE Line column_of(const Plan &p, const Pixel &pixel, bool is_output) {
    const pooling_axis *a = p.axes;
    return {row_start(p, pixel, is_output, 0, 0) + pixel.at[2] * inner_size(p),
            (is_output ? a[2].out : a[2].size) * inner_size(p), is_output ? a[1].out : a[1].size};
}

KERNEL(forward) {
    const window_form &down = form.down;
    const pooling_axis *a = p.axes;
    Part part = part_of(p);
    int left = greater(part.column * (int)a[2].stride.value - a[2].before, 0);
    unsigned fill = form.kind == MAXIMUM ? lowest_bits() : 0;
    each_column(p, part, p.part.read, left, [&](const Pixel &pixel, int first) {
        if (pixel.at[2] >= a[2].size) return;
        int top = pixel.at[1] * down.stride - down.before;
        Strip rows;
        load_strip(rows, form.source, 1, form.type, args.at[0], column_of(p, pixel, false), top, true, fill);
        float best[MAX_BAND] = {};
        unsigned winners[MAX_BAND] = {};
        EACH (u, down.tile) {
            best[u] = value_at(rows, form.source, 1, u * down.stride, 0);
            winners[u] = span_of(down, a[1], pixel.at[1] + u).first - top;
            EACH (tap, down.kernel - 1) {
                int r = u * down.stride + (tap + 1) * down.dilation;
                take(value_at(rows, form.source, 1, r, 0), r, best[u], winners[u]);
            }
        }
        share(first + (pixel.at[2] - left) * columns_apart(p), best, winners);
    });
    __syncthreads();
    each_column(p, part, p.part.written, part.column, [&](const Pixel &pixel, int first) {
        if (pixel.at[2] >= a[2].out) return;
        Span span = span_of(p, 2, pixel.at[2]);
        float best[MAX_BAND];
        unsigned rows[MAX_BAND], columns[MAX_BAND];
        EACH (u, down.tile) best[u] = decode(fill, form.type), rows[u] = ~0u, columns[u] = 0;
#pragma unroll 2
        for (int tap = 0; tap < span.valid; tap++) {
            int x = span.first + tap * a[2].dilation;
            Column column = shared_column(first + (x - left) * columns_apart(p));
            EACH (u, down.tile) {
                float value = value_in(column, u);
                if (!form.records) take(value, 0, best[u], rows[u]);
                else if (mark_in(column, u) < rows[u] ? !wins(best[u], value) : wins(value, best[u]))
                    best[u] = value, rows[u] = mark_in(column, u), columns[u] = x;
            }
        }
        auto height = [&](int u) { return span_of(down, a[1], pixel.at[1] + u); };
        Line line = column_of(p, pixel, true);
        store_strip(form.target, 1, form.type, args.at[1], line, pixel.at[1], [&](int u) {
            float valid = (float)height(u).valid * span.valid, counted = (float)height(u).counted * span.counted;
            return encode(form.kind == MAXIMUM ? best[u] : mean_of(p, best[u], valid, counted), form.type);
        });
        if (form.records)
            store_strip(form.target, 1, form.winner_type, args.at[2], line, pixel.at[1], [&](int u) {
                unsigned row = pixel.at[1] * down.stride - down.before + rows[u];
                return height(u).valid && span.valid ? row * a[1].code + columns[u] : ~0u;
            });
    });
}

// The windows of one column of outputs that chose the same row all chose the same place in it, its first maximum. So
// their gradients can be summed before that place is looked at.
KERNEL(backward) {
    const window_form &down = form.down;
    const pooling_axis *a = p.axes;
    Part part = part_of(p);
    int left = outputs_reaching(p, 2, part.column).first;
    each_column(p, part, p.part.read, left, [&](const Pixel &pixel, int first) {
        if (pixel.at[2] >= a[2].out) return;
        Approach y =
            form.is_adaptive ? Approach{outputs_reaching(p, 1, pixel.at[1]).first} : approach_of(down, pixel.at[1]);
        Strip gradients, winners;
        Line line = column_of(p, pixel, true);
        load_strip(gradients, form.source, 1, form.type, args.at[0], line, y.first);
        if (form.records) load_strip(winners, form.source, 1, form.winner_type, args.at[2], line, y.first);
        Span across = span_of(p, 2, pixel.at[2]);
        float totals[MAX_BAND] = {};
        unsigned columns[MAX_BAND] = {};
        EACH (r, form.source.count) {
            Span rows = span_of(down, a[1], y.first + r);
            float gradient = value_at(gradients, form.source, 1, r, 0);
            unsigned x = 0, row = 0;
            if (form.records) {
                x = bits_at(winners, form.source, 1, form.winner_type, r, 0) - rows.first * a[1].code - across.first;
                int offset = x & (form.winner_type == U8 ? 0xff : 0x7fffffff);
                x = across.first + peel(offset, p.row_code), row = rows.first + offset - pixel.at[1];
            } else gradient *= __fdividef(1, (float)rows.counted * across.counted);
            EACH (u, down.tile) {
                bool is_over = form.is_adaptive ? pixel.at[1] + u >= rows.first && pixel.at[1] + u < rows.end
                                                : is_tap(down, y.distance + u - r * down.stride);
                if (is_over && (!form.records || (row == u && has(line, y.first + r))))
                    totals[u] += gradient, columns[u] = x;
            }
        }
        share(first + (pixel.at[2] - left) * columns_apart(p), totals, columns);
    });
    __syncthreads();
    each_column(p, part, p.part.written, part.column, [&](const Pixel &pixel, int first) {
        if (pixel.at[2] >= a[2].size) return;
        float totals[MAX_BAND] = {};
        outputs_over(p, 2, pixel.at[2], [&](int x) {
            Column column = shared_column(first + (x - left) * columns_apart(p));
            EACH (i, fours()) column.marks[i] ^= repeated(pixel.at[2], U8);
            EACH (u, down.tile)
                if (!form.records || !mark_in(column, u)) totals[u] += value_in(column, u);
        });
        store_strip(form.target, 1, form.type, args.at[1], column_of(p, pixel, false), pixel.at[1],
                    [&](int u) { return encode(totals[u], form.type); });
    });
}
