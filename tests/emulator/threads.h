// Lets a C++ compiler run CUDA kernels on an x86-64 processor: a fiber for each thread of a block, and one block at a
// time. A thread runs until it meets a barrier or a shuffle, so a missing barrier gives a wrong result in one order of
// the threads or the other. It stands in for hardware.cuh. The form is a variable here, so one build serves them all.
#define __device__
#define __noinline__
#define __shared__ static
#define DEVICE static inline
#define FIXED static
#define UNROLL
#define NO_UNROLL
#define memcpy __builtin_memcpy

extern "C" {
float expf(float), expm1f(float), log1pf(float), tanhf(float), erfcf(float), sqrtf(float), fabsf(float);
float fmaf(float, float, float), powf(float, float), exp2f(float), log2f(float), rintf(float), roundf(float),
    floorf(float), ceilf(float);
double rint(double), floor(double), ceil(double);
long long llrintf(float);
void *malloc(unsigned long), free(void *);
void emulator_switch(void **from, void *to);
}

static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fdividef(float a, float b) { return a / b; }
static float quick_exp2(float x) { return exp2f(x); }
static float __log2f(float x) { return log2f(x); }
static float maximum(float a, float b) { return a >= b || a != a ? a : b; }
static int __double2int_rn(double x) { return x >= 0x7fffffff ? 0x7fffffff : x > -0x1p31 ? rint(x) : -0x1p31; }
static int __float2int_rn(float x) { return x == x ? __double2int_rn(x) : 0; }
static float __fmul_rn(float a, float b) { return a * b; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

static unsigned short to_bfloat(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static unsigned halves(unsigned short low, unsigned short high) { return low | (unsigned)high << 16; }

template <class Byte> static Byte *in_registers(Byte *address) { return address; }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
    unsigned long long bytes = low | (unsigned long long)high << 32, word = 0;
    for (int i = 0; i < 4; i++) word |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
    return word;
}

static struct {
    unsigned x;
} threadIdx, blockIdx;

asm(".text\n.hidden emulator_switch\n.globl emulator_switch\nemulator_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rcx; jmp *%rcx\n");

namespace emulator {
enum State { FINISHED, AT_BARRIER, AT_SHUFFLE, WAITING };
constexpr int MOST_THREADS = 512, WARP = 32, STACK_WORDS = 4096, MOST_COPIES = 256;

struct Copy {
    char *target;
    const char *source; // null for zeros
    int bytes, group;
};

struct Product {
    void *sums;
    void (*run)(const Product &);
    unsigned long long matrices[2];
    int types[2], is_transposed[2], columns, group;
};

static struct {
    Product products[MOST_COPIES];
    unsigned started, done, product_groups;
    void *top;
    State state;
    const void *offered;
    Copy copies[MOST_COPIES];
    unsigned begun, ended, groups;
    alignas(16) void *stack[STACK_WORDS];
} fibers[MOST_THREADS];
static void *scheduler;
static char *shared;
static void (*body)();
static const char *fault;
static bool has_moved;

static void stop(State state) {
    fibers[threadIdx.x].state = state;
    emulator_switch(&fibers[threadIdx.x].top, scheduler);
}

static void fiber() {
    for (;;) body(), stop(FINISHED);
}

template <class Condition> static void wait_until(Condition is_met) {
    do stop(WAITING);
    while (!is_met());
    has_moved = true;
}

// Each warp goes as far as it can before the next one starts. Returns whether all threads met the same barriers.
static bool run_block(int threads, bool reversed) {
    for (int i = 0; i < threads; i++) fibers[i].state = WAITING;
    for (int idle = 0; idle < 3; idle = has_moved ? 0 : idle + 1) {
        int counts[WAITING + 1] = {};
        has_moved = false;
        for (int warp = 0; warp < threads; warp += WARP) {
            do {
                counts[AT_SHUFFLE] = 0;
                for (int i = warp; i < warp + WARP; i++) {
                    auto &own = fibers[threadIdx.x = reversed ? threads - 1 - i : i];
                    if (own.state != FINISHED) emulator_switch(&scheduler, own.top);
                    counts[own.state]++;
                }
                if (counts[AT_SHUFFLE] % WARP) return false;
            } while (counts[AT_SHUFFLE]);
        }
        if (counts[FINISHED] == threads || counts[AT_BARRIER] % threads) return !counts[AT_BARRIER];
        has_moved |= counts[AT_BARRIER];
    }
    return false;
}

// Returns what went wrong, if anything did.
template <auto kernel, class Plan, class Arguments>
const char *launch(void (*)(const Plan &, const Arguments &), const void *const *values, const long *sizes, long blocks,
                   int threads, bool reversed) {
    static Plan plan;
    static Arguments arguments;
    if (sizes[0] != sizeof plan || sizes[1] != sizeof arguments) return "the arguments have the wrong sizes";
    if (threads > MOST_THREADS || threads % WARP) return "the block is too large, or not whole warps";
    memcpy(&plan, values[0], sizeof plan), memcpy(&arguments, values[1], sizeof arguments);
    body = [] { kernel(plan, arguments); };
    __builtin_memset(shared = (char *)malloc(sizes[3]), 0xff, sizes[3]);
    for (auto &each : fibers) {
        each.ended = each.begun, each.done = each.started;
        each.stack[STACK_WORDS - 2] = (void *)fiber; // above the six registers that the first switch pops
        each.top = each.stack + STACK_WORDS - 8;
    }
    unsigned modes = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(modes | 0x8040); // flush subnormals, as CuPy's -ftz=true does
    fault = nullptr;
    for (long i = 0; i < blocks && !fault; i++) {
        blockIdx.x = reversed ? blocks - 1 - i : i;
        if (!run_block(threads, reversed)) fault = "some threads skipped a barrier or a shuffle";
    }
    __builtin_ia32_ldmxcsr(modes), free(shared);
    return fault;
}
} // namespace emulator

static void __syncthreads() { emulator::stop(emulator::AT_BARRIER); }

static char *shared_memory() { return emulator::shared; }

static int count_up(int *counter) { return (*counter)++; }
static void publish_and_count_up(int *counter) { ++*counter; }

// Blocks run one at a time, so all that counted must have finished.
static void await_count(const int *counter, int count) {
    if (*counter != count) emulator::fault = "a block would wait for ever, or not for all that it must";
}

// The target is spoilt at once, and written only when the copy is waited for.
template <int BYTES> static void begin_copy(char *target, const char *source, bool is_wanted) {
    auto &own = emulator::fibers[threadIdx.x];
    if (((unsigned long)target | (unsigned long)source * is_wanted) % BYTES) __builtin_trap();
    __builtin_memset(target, 0xff, BYTES);
    own.copies[own.begun++ % emulator::MOST_COPIES] = {target, is_wanted ? source : nullptr, BYTES, (int)own.groups};
}

static void await_copies(int groups_left) {
    auto &own = emulator::fibers[threadIdx.x];
    for (own.groups++; own.ended != own.begun; own.ended++) {
        auto &copy = own.copies[own.ended % emulator::MOST_COPIES];
        if (own.groups - copy.group <= groups_left) return;
        for (int i = 0; i < copy.bytes; i++) copy.target[i] = copy.source ? copy.source[i] : 0;
    }
}

// Each thread of a warp offers something, and `take` reads what it likes, given a function from a lane to its offer.
template <class T, class Take> static void exchange(const T *offer, Take take) {
    emulator::fibers[threadIdx.x].offered = offer;
    emulator::stop(emulator::AT_SHUFFLE);
    take([](int lane) {
        return (const T *)emulator::fibers[threadIdx.x / emulator::WARP * emulator::WARP + lane].offered;
    });
    emulator::stop(emulator::AT_SHUFFLE);
}

static unsigned __shfl_xor_sync(unsigned, unsigned value, int distance) {
    unsigned other;
    exchange(&value, [&](auto offer) { other = *offer((threadIdx.x ^ distance) % emulator::WARP); });
    return other;
}

#define ENTRY(kernel) \
    extern "C" __attribute__((visibility("default"))) const char *launch_##kernel( \
        const void *const *values, const long *sizes, long blocks, int threads, bool reversed, bool aligned) { \
        if (sizes[2] > (long)sizeof form) return "the form is too long"; \
        form = {}, memcpy(&form, values[2], sizes[2]), is_aligned = aligned; \
        return emulator::launch<kernel>(kernel, values, sizes, blocks, threads, reversed); \
    }
