// Pooling of regions of interest. A thread takes a pack of channels of one bin. Python has checked the batch indices.
#include "packs.cuh"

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

KERNEL(pool) {
    Index region = thread_index();
    if (region >= p.count) return;
    Index channel = form.lanes * peel(region, p.extents[0]);
    int width = p.extents[1].value, height = p.extents[2].value;
    int column = peel(region, p.extents[1]), row = peel(region, p.extents[2]);
    const float *roi = (const float *)args.at[1] + 5 * region;
    auto pixel = [&](i64 y, i64 x) {
        i64 at = (i64)roi[0] * p.src[0] + channel + (y * p.width + x) * p.src[2];
        return fetch(args.at[0], form.type, at, form.lanes);
    };
    float results[PACK_BYTES] = {};
    bool is_live = region < (i64)args.at[3] / PACK_BYTES;
    if (is_live && form.is_bilinear) {
        double y = sample_of(roi[2], roi[4], row, height, p.height),
               x = sample_of(roi[1], roi[3], column, width, p.width);
        if (y >= 0 && y <= p.height - 1 && x >= 0 && x <= p.width - 1) {
            float down = y - floor(y), right = x - floor(x);
            EACH (corner, 4) {
                Pack pack = pixel(corner / 2 ? ceil(y) : floor(y), corner % 2 ? ceil(x) : floor(x));
                EACH (i, form.lanes)
                    results[i] += value_of(pack, form.type, i) * (corner / 2 ? down : 1 - down) *
                                  (corner % 2 ? right : 1 - right);
            }
        }
    } else if (is_live) {
        Bin ys = bin_of(roi[2], roi[4], p.scale, row, height, p.height);
        Bin xs = bin_of(roi[1], roi[3], p.scale, column, width, p.width);
        for (int y = ys.first; y < ys.end; y++)
            for (int x = xs.first; x < xs.end; x++) {
                Pack pack = pixel(y, x);
                EACH (i, form.lanes) {
                    float value = value_of(pack, form.type, i);
                    results[i] = y == ys.first && x == xs.first ? value : maximum(results[i], value);
                }
            }
    }
    i64 at = region * p.dst[0] + channel * p.dst[1] + ((i64)row * width + column) * p.dst[2];
    EACH (i, form.lanes) store(args.at[2], form.type, at + i * p.dst[1], results[i]);
}
