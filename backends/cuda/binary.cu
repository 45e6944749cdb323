// Binary convolution. The depth's lead counts words of 32 channels; offsets in the source count bytes.
#include "product.cuh"

// A pixel's bits start on any byte, and end with their last byte.
DEVICE unsigned load_word(const char *first, int bits) {
    if (bits == 32 && (u64)first % 4 == 0) return *(const unsigned *)first;
    unsigned word = 0;
    for (int i = 0; 8 * i < bits; i++) word |= (unsigned)(unsigned char)first[i] << 8 * i;
    return word;
}

// A thread takes four outputs of one pixel. Its neighbours read the same bits and the next weights.
KERNEL(popcount, product_plan) {
    i64 index = thread_index();
    if (index >= p.count) return;
    i64 column = 4 * peel(index, p.extents[1]);
    Point row = row_of(p, index, 0);
    int count = quad_count(p.columns - column), sums[4] = {};
    for (i64 k = 0; k < p.depth.count; k++) {
        Point depth = point_of(p.depth, k);
        bool inside = is_inside(p, row.reach, depth.reach);
        if (!inside && !p.pad_value) continue;
        int bits = lesser<i64>(p.bits - 32 * depth.lead, 32);
        unsigned x = p.pad_value > 0 ? ~0u : 0, mask = ~0u >> (32 - bits);
        if (inside) x = load_word(args.at[0] + (i64)(row.reach.source + depth.reach.source), bits);
        const char *weights = args.at[1] + 4 * (depth.other + column);
        EACH (i, 4)
            if (i < count) sums[i] += bits - 2 * __popc((x ^ load_word(weights + 4 * i, 32)) & mask);
    }
    Quad quad = {{(real)sums[0], (real)sums[1], (real)sums[2], (real)sums[3]}};
    finish(p.chain, args, {{column, row.other, row.lead}, count}, quad);
}
