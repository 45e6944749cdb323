// Pooling with a small window that is known when it is compiled. A thread takes a tile of pixels, and loads each row
// once.
#include "pooling.cuh"
#include "strips.cuh"

DEVICE int row_length() { return form.across.tile * form.channels; }

DEVICE Line row_of(const Plan &p, const Pixel &pixel, bool is_output, int d, int h) {
    return {row_start(p, pixel, is_output, d, h), inner_size(p), is_output ? p.axes[2].out : p.axes[2].size};
}

KERNEL(forward) {
    if (thread_index() >= (Index)p.count) return;
    const window_form &down = form.down, &across = form.across;
    const pooling_axis *a = p.axes;
    Pixel pixel = pixel_of(p, thread_index());
    int top = pixel.at[1] * down.stride - down.before, left = pixel.at[2] * across.stride - across.before;
    unsigned fill = form.kind == MAXIMUM ? lowest_bits() : 0;
    Span deep = span_of(p, 0, pixel.at[0]);
    auto rows = [&](int u) { return span_of(down, a[1], pixel.at[1] + u); };
    auto columns = [&](int i) { return span_of(across, a[2], pixel.at[2] + i / form.channels); };

    real results[MAX_HELD];
    unsigned winners[MAX_HELD];
    EACH (u, down.tile)
        EACH (i, row_length()) {
            bool is_empty = !deep.valid || !rows(u).valid || !columns(i).valid;
            results[u * row_length() + i] = decode(fill, form.type);
            winners[u * row_length() + i] =
                is_empty ? ~0u : deep.first * a[0].code + rows(u).first * a[1].code + columns(i).first;
        }
    NO_UNROLL
    for (int d = deep.first; d < deep.end; d += form.has_depth ? a[0].dilation : 1)
        EACH (r, form.rows_read) {
            Strip row;
            load_strip(row, form.source, form.channels, form.type, args.at[0], row_of(p, pixel, false, d, top + r),
                       left, (unsigned)(top + r) < a[1].size, repeated(fill, form.type));
            EACH (i, row_length()) {
                int first = i / form.channels * across.stride, winner = first;
                real best = value_at(row, form.source, form.channels, first, i % form.channels);
                EACH (tap, across.kernel - 1) {
                    int x = first + (tap + 1) * across.dilation;
                    take(value_at(row, form.source, form.channels, x, i % form.channels), x, best, (unsigned &)winner);
                }
                unsigned code = d * a[0].code + (top + r) * a[1].code + left + winner;
                EACH (u, down.tile)
                    if (is_tap(down, r - u * down.stride))
                        take(best, code, results[u * row_length() + i], winners[u * row_length() + i]);
            }
        }
    EACH (u, down.tile) {
        if (pixel.at[1] + u >= a[1].out) continue;
        Line line = row_of(p, pixel, true, pixel.at[0], pixel.at[1] + u);
        store_strip(form.target, form.channels, form.type, args.at[1], line, pixel.at[2], [&](int i) {
            real result = results[u * row_length() + i], valid = (real)deep.valid * (rows(u).valid * columns(i).valid);
            real counted = (real)deep.counted * (rows(u).counted * columns(i).counted);
            return encode(form.kind == MAXIMUM ? result : mean_of(p, result, valid, counted), form.type);
        });
        if (form.records)
            store_strip(form.target, form.channels, form.winner_type, args.at[2], line, pixel.at[2],
                        [&](int i) { return winners[u * row_length() + i]; });
    }
}

KERNEL(backward) {
    if (thread_index() >= (Index)p.count) return;
    const window_form &down = form.down, &across = form.across;
    const pooling_axis *a = p.axes;
    Pixel pixel = pixel_of(p, thread_index());
    Approach y = approach_of(down, pixel.at[1]), x = approach_of(across, pixel.at[2]);
    unsigned corner = pixel.at[0] * a[0].code + pixel.at[1] * a[1].code + pixel.at[2];
    real totals[MAX_HELD] = {};
    outputs_over(p, 0, pixel.at[0], [&](int d) {
        EACH (r, form.rows_read) {
            Strip gradients, winners;
            Line line = row_of(p, pixel, true, d, y.first + r);
            bool is_inside = (unsigned)(y.first + r) < a[1].out;
            load_strip(gradients, form.source, form.channels, form.type, args.at[0], line, x.first, is_inside);
            if (form.records)
                load_strip(winners, form.source, form.channels, form.winner_type, args.at[2], line, x.first, is_inside);
            real row_share = __fdividef(1, (real)span_of(p, 0, d).counted * span_of(down, a[1], y.first + r).counted);
            EACH (i, row_length()) {
                int t = i / form.channels, channel = i % form.channels;
                real sum = 0;
                EACH (j, form.source.count) {
                    real gradient = value_at(gradients, form.source, form.channels, j, channel);
                    bool is_over = is_tap(across, x.distance + t - j * across.stride);
                    if (form.kind != MAXIMUM) {
                        if (is_over) sum += gradient * __fdividef(1, span_of(across, a[2], x.first + j).counted);
                        continue;
                    }
                    unsigned winner = bits_at(winners, form.source, form.channels, form.winner_type, j, channel);
                    EACH (u, down.tile)
                        if (is_over & is_tap(down, y.distance + u - r * down.stride) &
                            is_winner(winner, corner + u * a[1].code + t))
                            totals[u * row_length() + i] += gradient;
                }
                if (form.kind != MAXIMUM)
                    EACH (u, down.tile)
                        if (is_tap(down, y.distance + u - r * down.stride))
                            totals[u * row_length() + i] += sum * row_share;
            }
        }
    });
    EACH (u, down.tile)
        if (pixel.at[1] + u < a[1].size)
            store_strip(form.target, form.channels, form.type, args.at[1],
                        row_of(p, pixel, false, pixel.at[0], pixel.at[1] + u), pixel.at[2],
                        [&](int i) { return encode(totals[u * row_length() + i], form.type); });
}
