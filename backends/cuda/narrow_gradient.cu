// The weight gradient of a small window whose groups have a few columns, as a depthwise one has. A thread sums the
// whole window for one column and a pack of channels, over tile after tile of pixels.
#include "strips.cuh"
#include "terms.cuh"

// What a thread sums. A pack is several channels of a group, or if those have one each, several groups.
struct Task {
    Index column, channel, group;
};

DEVICE Task task_of(const Plan &p, Index index) {
    Index column = peel(index, p.columns), channel = form.channels * peel(index, p.packs);
    return {column, channel, index * form.groups};
}

DEVICE void load_row(Strip &strip, const strip_form &f, int depth, const char *base, const gradient_side &side,
                     Index first, Index image, int row, int left) {
    Line line = {first + image * (Index)side.image + row * (Index)side.steps[0],
                 form.is_planar ? 1 : (Index)side.steps[1], side.sizes[1]};
    load_strip(strip, f, depth, f.type, base, line, left, row >= 0 && row < side.sizes[0]);
}

DEVICE void add_tile(const Plan &p, const arguments &args, const Task &task, Index image, int row, int column,
                     float *sums) {
    const window_form &down = form.down, &across = form.across;
    int channels = form.channels, groups = form.groups;
    Index first_source = task.group * (Index)p.source.group + task.channel * (Index)p.source.channel;
    Index first_given = task.group * (Index)p.given.group + task.column * (Index)p.given.channel;
    float given[MAX_HELD], values[2 * MAX_HELD];
    Strip strip;
    EACH (u, down.tile) {
        load_row(strip, form.given, groups, args.at[1], p.given, first_given, image, row + u, column);
        EACH (i, across.tile * groups)
            given[u * across.tile * groups + i] = value_at(strip, form.given, groups, i / groups, i % groups);
    }
    EACH (r, inputs_of_tile(down)) {
        load_row(strip, form.source, channels, args.at[0], p.source, first_source, image,
                 row * down.stride - down.before + r, column * across.stride - across.before);
        EACH (i, inputs_of_tile(across) * channels)
            values[i] = value_at(strip, form.source, channels, i / channels, i % channels);
        EACH (u, down.tile)
            EACH (x, across.tile) {
                // Past the edge, a zero would still spread an infinity.
                bool is_past = form.overhangs && (row + u >= p.given.sizes[0] || column + x >= p.given.sizes[1]);
                if (is_past || !is_tap(down, r - u * down.stride)) continue;
                float *line = sums + (r - u * down.stride) / down.dilation * across.kernel * channels;
                EACH (i, across.kernel * channels)
                    line[i] += values[(x * across.stride + i / channels * across.dilation) * channels + i % channels] *
                               given[(u * across.tile + x) * groups + i % groups];
            }
    }
}

// A block takes the tasks that are `abreast`, and one part of the tiles.
KERNEL(windows) {
    int abreast = form.abreast, each = form.down.kernel * form.across.kernel * form.channels;
    Index split = blockIdx.x, number = peel(split, p.blocks) * abreast + threadIdx.x % abreast;
    Index end = number < p.tasks ? lesser<Index>((split + 1) * p.split_tiles, p.count) : 0;
    Task task = task_of(p, number);
    float sums[2 * MAX_HELD] = {}, *of_warps = (float *)shared_memory();
    NO_UNROLL
    for (Index tile = split * p.split_tiles + threadIdx.x / abreast; tile < end; tile += THREADS / abreast) {
        Index image = tile;
        int column = form.across.tile * peel(image, p.tiles[1]), row = form.down.tile * peel(image, p.tiles[0]);
        add_tile(p, args, task, image, row, column, sums);
    }
    EACH (i, each) {
        float sum = team_sum({32 / abreast, abreast}, sums[i]);
        if (threadIdx.x % 32 < abreast) of_warps[(threadIdx.x / 32 * each + i) * abreast + threadIdx.x % 32] = sum;
    }
    __syncthreads();
    for (int at = threadIdx.x; at < each * abreast && number < p.tasks; at += THREADS)
        finish(p.chain, args, 1, [&](int, Place &place, Lanes &results) {
            int lane = at / abreast % form.channels, tap = at / abreast / form.channels;
            place =
                place_of(task.channel + lane / form.groups, task.group + lane % form.groups, task.column, tap, split);
            results.values[0] = 0;
            EACH (warp, THREADS / 32) results.values[0] += of_warps[warp * each * abreast + at];
            return true;
        });
}
