// A recurrent layer: one step of it, between launches of the GEMM; or all its steps with their products.
#include "packs.cuh"
#include "rnn.cuh"

DEVICE Unit unit_of_thread(const Plan &p) {
    Index sequence = thread_index(), number = peel(sequence, p.hidden);
    return {0, sequence, number};
}

// The seventh argument is the recurrent sums.
KERNEL(forward) {
    Unit unit = unit_of_thread(p);
    if (unit.sequence >= p.batch) return;
    float recurrent[4] = {};
    EACH (i, form.gates) recurrent[i] = value_at(p, args.at[6], unit, form.gates, i);
    step_forward(p, args, unit, values_of(p, args, unit, true), recurrent);
}

KERNEL(backward) {
    Unit unit = unit_of_thread(p);
    if (unit.sequence < p.batch) step_back(p, args, unit, values_of(p, args, unit, false));
}

// ---- All the steps. A block takes a few units of a few sequences in one step, and holds their weights in registers.
// The seventh argument is the recurrent weights, and the eighth is counters that begin at zero.

// A thread multiplies four columns by `turns` packs of the depth. Forward, its columns are in one of the gates, and
// going back, each pack of its depth is.
DEVICE int abreast() { return UNITS / 4 * (form.is_forward && form.gates > 1 ? 4 : 1); }
DEVICE int packs_in_depth() { return form.turns * THREADS / abreast(); }
DEVICE int sums_pitch() { return THREADS / 32 * 4 * abreast() + UNITS; }

struct Depth {
    int gate, unit;
};

DEVICE Depth depth_of(const Plan &p, int pack) {
    int unit = 4 * (form.is_forward ? pack : peel(pack, p.packs));
    return {form.is_forward ? 0 : pack, unit};
}

// Each of a turn's packs is a line of the weights, which forward runs along the columns, and back, along the depth.
DEVICE void load_weights(const Plan &p, const char *weights, int first_unit, Pack (*held)[4]) {
    int hidden = p.hidden.value, column = threadIdx.x % abreast() * 4, unit = first_unit + column % UNITS;
    EACH (turn, form.turns) {
        Depth depth = depth_of(p, (turn * THREADS + threadIdx.x) / abreast());
        int gate = form.is_forward ? column / UNITS : depth.gate;
        int line = form.is_forward ? depth.unit : unit, along = form.is_forward ? unit : depth.unit;
        EACH (i, 4) {
            auto part = [&](int lane, int lanes) {
                bool is_wanted = gate < form.gates && line + i < hidden && along + lane < hidden;
                return fetch(weights, F32, ((line + i) * form.gates + gate) * hidden + along + lane, lanes, is_wanted);
            };
            held[turn][i] = form.is_packed ? part(0, 4) : pack_of(F32, 4, [&](int j) { return part(j, 1).words[0]; });
        }
    }
}

// Brings what `count` sequences multiply the weights by: the old h, or the gradients of the last step's gates.
DEVICE void stage(const Plan &p, const arguments &args, Unit first, int count, Pack *staged) {
    int lanes = form.is_packed && is_aligned ? 4 : 1;
    for (int at = lanes * threadIdx.x; at < 4 * packs_in_depth() * count; at += lanes * THREADS) {
        Depth depth = depth_of(p, (unsigned)at / 4 % packs_in_depth());
        Unit unit = {first.time, first.sequence + at / 4 / packs_in_depth(), depth.unit + at % 4};
        int slot = depth.gate + (form.cell == LBR_GRU && depth.gate == 2);
        bool is_wanted = depth.gate < form.gates && unit.number < p.hidden.value;
        float &source =
            form.is_forward ? value_at(p, args.at[1], unit) : value_at(p, args.at[0], unit, form.slots, slot);
        if (lanes == 4) begin_copy<16>((char *)staged + 4 * at, (char *)&source, is_wanted);
        else begin_copy<4>((char *)staged + 4 * at, (char *)&source, is_wanted);
    }
    await_copies(0);
}

// Leaves each warp's sums for one sequence. Lanes swap halves of theirs until each has the sum of one column.
DEVICE void multiply(const Pack (*held)[4], const Pack *staged, float *sums) {
    float s[4] = {};
    EACH (turn, form.turns) {
        Pack source = staged[(turn * THREADS + threadIdx.x) / abreast()];
        EACH (k, 4)
            EACH (i, 4)
                s[i] += __uint_as_float(source.words[k]) *
                        __uint_as_float(form.is_forward ? held[turn][k].words[i] : held[turn][i].words[k]);
    }
    auto swapped = [](float low, float high, int distance) {
        bool is_high = threadIdx.x & distance;
        unsigned given = __float_as_uint(is_high ? low : high);
        return (is_high ? high : low) + __uint_as_float(__shfl_xor_sync(0xffffffff, given, distance));
    };
    float even = swapped(s[0], s[2], 16), odd = swapped(s[1], s[3], 16);
    float sum = team_sum({8 / abreast(), abreast()}, swapped(even, odd, 8));
    if (threadIdx.x % 8 < abreast())
        sums[(threadIdx.x / 32 * abreast() + threadIdx.x % 8) * 4 + threadIdx.x / 8 % 4] = sum;
}

// Blocks number themselves as they start, so all that one waits for are running, however few the GPU has room for.
// Those of the next steps load their weights meanwhile.
KERNEL(steps) {
    __shared__ int number;
    int *counters = (int *)args.at[7];
    if (!threadIdx.x) number = count_up(counters);
    __syncthreads();
    int step = number, first_unit = UNITS * peel(step, p.tiles[0]);
    int *finished = counters + (step + 1LL) * COUNTER_BYTES / 4, first = form.sequences * peel(step, p.tiles[1]);
    Pack held[MAX_HELD / 4][4], *staged = (Pack *)shared_memory();
    load_weights(p, args.at[6], first_unit, held);
    if (step && !threadIdx.x) await_count(finished - p.tiles[1].value * COUNTER_BYTES / 4, p.tiles[0].value);
    __syncthreads();

    int count = lesser<int>(p.batch - first, form.sequences), own = threadIdx.x / UNITS;
    Unit unit = {step * p.time, first + own, first_unit + (int)threadIdx.x % UNITS};
    bool is_own = own < count && unit.number < p.hidden.value, has_product = form.is_forward || step;
    Values values = is_own ? values_of(p, args, unit, form.is_forward) : Values{};
    float *sums = (float *)(staged + form.staged * packs_in_depth());
    NO_UNROLL
    for (int done = 0; done < count * has_product; done += form.staged) {
        int part = lesser(count - done, form.staged), together = lesser(form.staged, 4);
        stage(p, args, {unit.time - !form.is_forward * p.time, first + done}, part, staged);
        __syncthreads();
        NO_UNROLL
        for (int row = 0; row < part; row += together) // past the last, the sums are of anything and never read
            EACH (i, together)
                multiply(held, staged + (row + i) * packs_in_depth(), sums + (done + row + i) * sums_pitch());
        __syncthreads();
    }
    if (is_own) {
        float recurrent[4] = {};
        EACH (gate, form.is_forward ? form.gates : 1)
            EACH (warp, THREADS / 32)
                recurrent[gate] += sums[own * sums_pitch() + warp * 4 * abreast() + gate * UNITS + threadIdx.x % UNITS];
        if (has_product) values.dh += recurrent[0];
        form.is_forward ? step_forward(p, args, unit, values, recurrent) : step_back(p, args, unit, values);
    }
    __syncthreads();
    if (!threadIdx.x) publish_and_count_up(finished);
}
