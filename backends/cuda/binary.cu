// Binary convolution. The depth's lead counts words of 32 channels; offsets in the source count bytes.
#include "product.cuh"

// A pixel's bits start on any byte, and end with their last byte.
DEVICE unsigned load_word(const char *first, int bits) {
    if (bits == 32 && (u64)first % 4 == 0) return *(const unsigned *)first;
    unsigned word = 0;
    for (int i = 0; 8 * i < bits; i++) word |= (unsigned)(unsigned char)first[i] << 8 * i;
    return word;
}

// A thread takes a few outputs of one pixel. Its neighbours read the same bits and the next weights.
KERNEL(popcount) {
    Index index = thread_index();
    if (index >= (Index)p.count) return;
    int lanes = form.chain.lanes, sums[PACK_BYTES] = {};
    Index column = lanes * peel(index, p.extents[0]);
    Point row = row_of(p, index, 0);
    for (Index k = 0; k < (Index)p.depth.count; k++) {
        Point depth = depth_of(p, k);
        bool inside = is_inside(p, row.reach, depth.reach);
        if (!inside && !p.pad_value) continue;
        int bits = lesser<Index>(p.bits - 32 * depth.lead, 32);
        unsigned x = p.pad_value > 0 ? ~0u : 0, mask = ~0u >> (32 - bits);
        if (inside) x = load_word(args.at[0] + (Index)(row.reach.source + depth.reach.source), bits);
        const char *weights = args.at[1] + 4 * (depth.other + column);
        EACH (i, lanes) sums[i] += bits - 2 * __popc((x ^ load_word(weights + 4 * i, 32)) & mask);
    }
    finish(p.chain, args, 1, [&](int, Place &place, Lanes &results) {
        place = place_of(row.lead, 0, column, row.other);
        EACH (i, lanes) results.values[i] = sums[i];
        return true;
    });
}
