// Pooling of regions of interest. A thread takes four channels of one bin. Python has checked the batch indices.
#include "common.cuh"

struct Bin {
    int first, end;
};

DEVICE i64 corner_of(float corner, float scale) {
    float scaled = __fmul_rn(corner, scale); // never fused with the rounding
    return scaled == scaled ? (i64)roundf(clamp(scaled, -1073741824.f, 1073741824.f)) : 0;
}

DEVICE Bin bin_of(float low, float high, float scale, int bin, int bins, int size) {
    i64 first = corner_of(low, scale);
    float length = (float)greater<i64>(corner_of(high, scale) - first + 1, 1) / (float)bins;
    i64 start = first + (i64)floorf(bin * length), end = first + (i64)ceilf((bin + 1) * length);
    return {(int)clamp<i64>(start, 0, size), (int)clamp<i64>(end, 0, size)};
}

// In f64, so that a sample on the map's edge is not rounded off it.
DEVICE double sample_of(double low, double high, int sample, int samples, int size) {
    return (samples > 1 ? low + (high - low) * sample / (samples - 1) : (low + high) / 2) * (size - 1);
}

KERNEL(pool, roi_pooling_plan) {
    i64 region = thread_index();
    if (region >= p.count) return;
    i64 channel = 4 * peel(region, p.extents[0]);
    int width = p.extents[1].value, height = p.extents[2].value;
    int column = peel(region, p.extents[1]), row = peel(region, p.extents[2]), count = quad_count(p.channels - channel);
    const float *roi = (const float *)args.at[1] + 5 * region;
    auto pixel = [&](i64 y, i64 x) {
        i64 at = (i64)roi[0] * p.src[0] + channel * p.src[1] + (y * p.width + x) * p.src[2];
        return load(args.at[0], p.type, at, p.src[1], count);
    };
    Quad result = {};
    bool is_live = region < (i64)args.at[3];
    if (is_live && p.bilinear) {
        double y = sample_of(roi[2], roi[4], row, height, p.height),
               x = sample_of(roi[1], roi[3], column, width, p.width);
        if (y >= 0 && y <= p.height - 1 && x >= 0 && x <= p.width - 1) {
            float down = y - floor(y), right = x - floor(x);
            EACH (corner, 4) {
                Quad value = pixel(corner / 2 ? ceil(y) : floor(y), corner % 2 ? ceil(x) : floor(x));
                EACH (i, 4)
                    result.v[i] += value.v[i] * (corner / 2 ? down : 1 - down) * (corner % 2 ? right : 1 - right);
            }
        }
    } else if (is_live) {
        Bin ys = bin_of(roi[2], roi[4], p.scale, row, height, p.height);
        Bin xs = bin_of(roi[1], roi[3], p.scale, column, width, p.width);
        for (int y = ys.first; y < ys.end; y++)
            for (int x = xs.first; x < xs.end; x++) {
                Quad value = pixel(y, x);
                EACH (i, 4)
                    if ((y == ys.first && x == xs.first) || value.v[i] > result.v[i] || value.v[i] != value.v[i])
                        result.v[i] = value.v[i];
            }
    }
    i64 at = region * p.dst[0] + channel * p.dst[1] + ((i64)row * width + column) * p.dst[2];
    store(args.at[2], p.type, at, p.dst[1], count, result);
}
