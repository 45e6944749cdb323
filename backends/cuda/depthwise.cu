// A depthwise convolution with a small window. A thread takes a tile of pixels, and loads each row and weight once.
#include "strips.cuh"
#include "terms.cuh"

KERNEL(tiles) {
    Index index = thread_index(), group = 0;
    if (index >= (Index)p.count) return;
    const window_form &down = form.down, &across = form.across;
    const factor_form &x = form.source, &w = form.weights;
    int channels = form.channels, row_length = across.tile * channels;
    if (!form.is_planar) group = channels * peel(index, p.groups);
    int column = across.tile * peel(index, p.tiles[1]), row = down.tile * peel(index, p.tiles[0]);
    if (form.is_planar) group = peel(index, p.groups);
    int top = row * down.stride - down.before, left = column * across.stride - across.before;

    Pack window[MAX_REACH * MAX_REACH];
    EACH (tap, down.kernel * across.kernel) {
        Index at = p.first_weight + group * p.group_weights + tap / across.kernel * p.weights[0] +
                   tap % across.kernel * p.weights[1];
        window[tap] = gather(args.at[1], w, at, p.group_weights, channels, true, 0);
    }
    Sum sums[MAX_HELD] = {};
    EACH (r, inputs_of_tile(down)) {
        Strip strip;
        Line line = {index * (Index)p.image_source + group * (Index)p.group_source + (top + r) * (Index)p.source[0],
                     form.is_planar ? 1 : (Index)p.source[1], p.sizes[1]};
        load_strip(strip, form.strip, channels, x.type, args.at[0], line, left, top + r >= 0 && top + r < p.sizes[0],
                   zeros_of(x, p.source_zero));
        EACH (u, down.tile) {
            if (!is_tap(down, r - u * down.stride)) continue;
            EACH (tap, across.kernel) {
                const Pack &weights = window[(r - u * down.stride) / down.dilation * across.kernel + tap];
                EACH (i, row_length) {
                    int position = i / channels * across.stride + tap * across.dilation;
                    Pack one = {{bits_at(strip, form.strip, channels, x.type, position, i % channels)}};
                    sums[u * row_length + i] +=
                        term_of(one, x, 0, p.source_zero) * term_of(weights, w, i % channels, p.weights_zero);
                }
            }
        }
    }
    int lanes = form.chain.lanes;
    finish(p.chain, args, down.tile * row_length / lanes, [&](int turn, Place &place, Lanes &results) {
        int y = row + turn * lanes / row_length, at = column + turn * lanes % row_length / channels;
        bool is_own = y < p.outs[0] && at < p.outs[1];
        place = place_of(index, group, 0,
                         (Index)p.first_pixel + (is_own ? y * (Index)p.pixels[0] + at * (Index)p.pixels[1] : 0));
        EACH (i, lanes) results.values[i] = sums[turn * lanes + i];
        return is_own;
    });
}
