// Convolution, deconvolution, inner product, all their gradients and the RNN's products, as one implicit GEMM.
// A block takes a tile of the results. The next slices of the depth are on their way while one is multiplied.
#include "results.cuh"

// The block works out where each depth is only once, into a table of which it reads one half and fills the other.
constexpr int HALF_TABLE = 128;

struct Table {
    struct alignas(16) Entry {
        Wrapping source;
        Index weights;
        unsigned position[2];
    } entries[2 * HALF_TABLE * 9 / 8];
    unsigned third_position[2 * HALF_TABLE * 9 / 8];
};

// Neighbouring threads read entries a pack apart, which a gap after every eight puts in different banks.
DEVICE int slot_of(unsigned entry) { return entry + entry / 8; }

DEVICE void enter(const Plan &p, Table &table, const Corner &corner, Wrapping at) {
    Depth depth = depth_in(p, corner, at);
    const unsigned *position = depth.reach.position;
    table.entries[slot_of(at % (2 * HALF_TABLE))] = {depth.reach.source, depth.weights, {position[1], position[2]}};
    if (form.checked & 1) table.third_position[slot_of(at % (2 * HALF_TABLE))] = position[0];
}

DEVICE Depth look_up(const Table &table, int slot) {
    Table::Entry entry = table.entries[slot];
    unsigned third = form.checked & 1 ? table.third_position[slot] : 0;
    return {{entry.source, {third, entry.position[0], entry.position[1]}}, entry.weights};
}

KERNEL(tiles) {
    char *memory = shared_memory();
    __shared__ Table table;
    const tile_form &tile = form.tile;
    Corner corner = corner_of(p, blockIdx.x);
    if (threadIdx.x < HALF_TABLE) enter(p, table, corner, threadIdx.x);
    Lines lines = lines_of(p, corner);
    const char *bases[] = {in_registers(args.at[0]), in_registers(args.at[1])};
    Held held;
    Sums sums = {};
    int leading = tile.stages - 1 - tile.lingers, filled = 0, ready = 0; // the last two are offsets in `memory`
    Index ahead = 0;
    auto next = [&](int stage) {
        return stage + stage_bytes() == tile.stages * stage_bytes() ? 0 : stage + stage_bytes();
    };
    // Brings the slice that is `ahead`, and meanwhile multiplies an earlier one, if there is one yet.
    auto advance = [&](bool is_ready) {
        char *slice = memory + ready;
        int first_slot = slot_of((unsigned)ahead % (2 * HALF_TABLE));
        if (is_ready && uses_warp_groups()) start_products(sums, slice, slice + source_bytes());
        if (ahead < corner.length)
            bring_slice(p, bases, lines, memory + filled, held,
                        [&](int term) { return look_up(table, first_slot + slot_of(term)); });
        if (ahead % HALF_TABLE == 0 && threadIdx.x < HALF_TABLE)
            enter(p, table, corner, ahead + HALF_TABLE + threadIdx.x);
        if (is_ready) multiply(p, sums, slice, slice + source_bytes());
        if (ahead < corner.length) stash_slice(p, memory + filled, held);
        await_copies(leading - 1);
        if (uses_warp_groups()) publish_to_tensor_cores();
        __syncthreads();
        filled = next(filled), ahead += tile.depth;
    };
    __syncthreads();
    NO_UNROLL
    for (int i = 0; i < leading; i++) advance(false);
    NO_UNROLL
    for (; ahead < corner.length + leading * tile.depth; ready = next(ready)) advance(true);
    if (tile.lingers) await_products(0), __syncthreads();
    if (uses_warp_groups())
        EACH (i, sum_count()) settle(sums.values[i]);

    Part part = {(Sum *)memory, tile.part, tile.columns, THREADS};
    NO_UNROLL
    for (int top = 0; top < tile.rows; top += part.rows) {
        if (top) __syncthreads();
        if (part.rows == tile.rows || warp_top() / part.rows == top / part.rows)
            EACH (i, sum_count()) place_in(part, i) = sum_of(p, sums, i, ahead - leading * tile.depth);
        __syncthreads();
        store_part(p, args, corner, part, {top, 0});
    }
}
