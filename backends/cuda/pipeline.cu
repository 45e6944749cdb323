// The GEMM of convolution.cu on sm_90, for factors that are copied as they are. A block of twice THREADS takes tile
// after tile. Its second half only brings slices, into a ring of stages, and so goes on with the next tile while the
// two warp groups of the first half store their results.
#include "results.cuh"

struct Ring {
    Barrier *filled, *emptied;
    int stage, lap;

    __device__ char *slices() const { return shared_memory() + stage * stage_bytes(); }
    __device__ void advance() {
        if (++stage == form.tile.stages) stage = 0, lap ^= 1;
    }
};

DEVICE void supply(const Plan &p, const arguments &args, Ring &ring, const Corner &corner) {
    Lines lines = lines_of(p, corner);
    const char *bases[] = {in_registers(args.at[0]), in_registers(args.at[1])};
    NO_UNROLL
    for (Index at = 0; at < corner.length; at += form.tile.depth, ring.advance()) {
        Held held;
        await_phase(ring.emptied[ring.stage], ring.lap ^ 1);
        bring_slice(p, bases, lines, ring.slices(), held, [&](int term) { return depth_in(p, corner, at + term); });
        stash_slice(p, ring.slices(), held);
        if (is_copied(form.source) && is_copied(form.weights)) arrive_when_copied(ring.filled[ring.stage]);
        else await_copies(0), arrive(ring.filled[ring.stage]);
    }
}

DEVICE void consume(const Plan &p, const arguments &args, Ring &ring, const Corner &corner) {
    const tile_form &tile = form.tile;
    Sums sums = {};
    int last = 0;
    NO_UNROLL
    for (Index at = 0; at < corner.length; at += tile.depth, last = ring.stage, ring.advance()) {
        await_phase(ring.filled[ring.stage], ring.lap);
        publish_to_tensor_cores();
        start_products(sums, ring.slices(), ring.slices() + source_bytes());
        await_products(1);
        if (at) arrive(ring.emptied[last]);
    }
    await_products(0);
    if (corner.length) arrive(ring.emptied[last]);
    EACH (i, sum_count()) settle(sums.values[i]);

    Sum *memory = (Sum *)(shared_memory() + tile.stages * stage_bytes());
    Part part = {memory + threadIdx.x / 128 * (64 + 4) * (tile.part + 8), 64, tile.part, 128};
    int across = tile.columns / part.columns, each = part.columns / 2;
    NO_UNROLL
    for (int n = 0; n < sum_count() / each; n++) {
        meet_warp_group();
        EACH (i, sum_count())
            if (i / each == n) place_in(part, i) = sums.values[i];
        meet_warp_group();
        store_part(p, args, corner, part, {group_top() + n / across * 64, n % across * part.columns});
    }
}

KERNEL(tiles) {
    __shared__ Barrier filled[MAX_STAGES], emptied[MAX_STAGES];
    if (threadIdx.x < form.tile.stages) expect(filled[threadIdx.x], THREADS), expect(emptied[threadIdx.x], THREADS);
    __syncthreads();
    Ring ring = {filled, emptied};
    if (same_in_warp(threadIdx.x / THREADS)) {
        if (sum_count() > 64) give_registers();
        NO_UNROLL
        for (Wrapping tile = blockIdx.x; tile < (Wrapping)p.count; tile += p.blocks)
            supply(p, args, ring, corner_of(p, tile));
        await_copies(0);
    } else {
        if (sum_count() > 64) take_registers();
        NO_UNROLL
        for (Wrapping tile = blockIdx.x; tile < (Wrapping)p.count; tile += p.blocks)
            consume(p, args, ring, corner_of(p, tile));
    }
}
