// Models the tensor cores' instructions, for the fibers of threads.h.

static void load_matrices(unsigned *words, const void *line, bool transposed) {
    struct alignas(16) Line {
        unsigned short halves[8];
    };
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    exchange((const Line *)line, [&](auto offer) {
        for (int i = 0; i < 4; i++) {
            auto half = [&](int k) -> unsigned {
                return offer(8 * i + (transposed ? k : group))->halves[transposed ? group : k];
            };
            words[i] = half(pair) | half(pair + 1) << 16;
        }
    });
}

// The types are those of plans.h: 1 is bf16, 2 f16, 5 s8 and 6 u8.
static float factor_value(unsigned bits, int type) {
    return type == 1   ? __uint_as_float(bits << 16)
           : type == 2 ? from_half(bits)
           : type == 5 ? (signed char)bits
                       : (unsigned char)bits;
}

template <class Sum>
static void multiply_matrices(Sum *sums, const unsigned *a, int a_type, const unsigned *b, int b_type) {
    int count = a_type < 5 ? 2 : 4, group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    float mine[6][4];
    for (int i = 0; i < 6; i++)
        for (int k = 0; k < count; k++) {
            unsigned bits = (i < 4 ? a[i] : b[i - 4]) >> 32 / count * k, type = i < 4 ? a_type : b_type;
            mine[i][k] = factor_value(bits, type);
        }
    exchange(mine, [&](auto offer) {
        for (int i = 0; i < 4; i++) {
            float sum = 0; // exact for integers
            for (int part = 0; part < 8; part++) {
                auto row = offer(4 * group + part % 4)[i / 2 + part / 4 * 2],
                     column = offer(4 * (pair + i % 2) + part % 4)[4 + part / 4];
                for (int k = 0; k < count; k++) sum += row[k] * column[k];
            }
            sums[i] = count == 2 ? (Sum)(sums[i] + sum) : (Sum)(int)((unsigned)sums[i] + (int)sum);
        }
    });
}

// ---- Warp groups. A product reads shared memory only when it is waited for, so a slice replaced too soon shows.

static unsigned shared_address(const char *place) { return place - emulator::shared; }
static unsigned same_in_warp(unsigned value) { return value; }
static void publish_to_tensor_cores() {}
static void open_products() {}
static void close_products() { emulator::fibers[threadIdx.x].product_groups++; }
template <class Sum> static void settle(Sum &) {}

// The 32 bytes of depth of one line of a factor, by PTX's layouts for a matrix descriptor.
static void read_line(float *values, const emulator::Product &product, int side, int line) {
    unsigned long long matrix = product.matrices[side];
    unsigned start = (matrix & 0x3fff) * 16, leading = (matrix >> 16 & 0x3fff) * 16,
             stride = (matrix >> 32 & 0x3fff) * 16;
    unsigned swizzle = 256 >> (matrix >> 62), width = product.types[side] < 5 ? 2 : 1;
    for (unsigned k = 0; k < 32 / width; k++) {
        unsigned at = start + (product.is_transposed[side] ? line * width / swizzle * leading + line * width % swizzle +
                                                                 k / 8 * stride + k % 8 * swizzle
                                                           : line / 8 * stride + line % 8 * swizzle + k * width);
        const char *place = emulator::shared + (at ^ (at >> 3 & (swizzle - 16)));
        values[k] = factor_value(width == 2 ? *(const unsigned short *)place : *(const unsigned char *)place,
                                 product.types[side]);
    }
}

template <class Sum> static void run_product(const emulator::Product &product) {
    float rows[2][32], column[32];
    bool is_float = product.types[0] < 5;
    for (int i = 0; i < 2; i++)
        read_line(rows[i], product, 0, threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * i);
    for (int j = 0; j < product.columns / 4; j++) {
        read_line(column, product, 1, j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2);
        for (int i = 0; i < 2; i++) {
            float sum = 0; // exact for integers
            for (int k = 0; k < (is_float ? 16 : 32); k++) sum += rows[i][k] * column[k];
            Sum &total = ((Sum *)product.sums)[j / 2 * 4 + 2 * i + j % 2];
            total = is_float ? (Sum)(total + sum) : (Sum)(int)((unsigned)total + (int)sum);
        }
    }
}

template <class Sum, class Factor>
static void start_product(Sum *sums, int columns, unsigned long long a, const Factor &x, unsigned long long b,
                          const Factor &w) {
    auto &own = emulator::fibers[threadIdx.x];
    own.products[own.started++ % emulator::MOST_COPIES] = {sums,
                                                           run_product<Sum>,
                                                           {a, b},
                                                           {x.type, w.type},
                                                           {x.type < 5 && !x.along_depth, w.type < 5 && !w.along_depth},
                                                           columns,
                                                           (int)own.product_groups};
}

static void await_products(int groups_left) {
    for (auto &own = emulator::fibers[threadIdx.x]; own.done != own.started; own.done++) {
        auto &product = own.products[own.done % emulator::MOST_COPIES];
        if (own.product_groups - product.group <= groups_left) return;
        product.run(product);
    }
}

// ---- The halves of a block

struct Barrier {
    int expected, arrived, phase;
};

static void give_registers() {}
static void take_registers() {}
static void expect(Barrier &barrier, int threads) { barrier = {threads}; }

static void arrive(Barrier &barrier) {
    if (++barrier.arrived == barrier.expected) barrier.arrived = 0, barrier.phase ^= 1;
}

static void arrive_when_copied(Barrier &barrier) { await_copies(0), arrive(barrier); }

static void await_phase(Barrier &barrier, int parity) {
    emulator::wait_until([&] { return barrier.phase != parity; });
}

static void meet_warp_group() {
    static Barrier groups[] = {{128}, {128}};
    Barrier &own = groups[threadIdx.x / 128];
    int parity = own.phase;
    arrive(own), await_phase(own, parity);
}
