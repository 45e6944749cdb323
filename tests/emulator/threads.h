// Lets a C++ compiler run CUDA kernels on an x86-64 processor: a fiber for each thread of a block, and one block at a
// time. A thread runs until it meets a barrier or a shuffle, so a missing barrier gives a wrong result in one order of
// the threads or the other.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __shared__ static
#define DEVICE static inline
#define UNROLL
#define NO_UNROLL
#define memcpy __builtin_memcpy

extern "C" {
float expf(float), expm1f(float), log1pf(float), tanhf(float), erfcf(float), sqrtf(float), fabsf(float);
float powf(float, float), roundf(float), floorf(float), ceilf(float);
double floor(double), ceil(double);
long long llrintf(float), llrint(double);
void emulator_switch(void **from, void *to);
}

static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fmul_rn(float a, float b) { return a * b; }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }

static struct {
    unsigned x;
} threadIdx, blockIdx;

asm(".text\n.hidden emulator_switch\n.globl emulator_switch\nemulator_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rcx; jmp *%rcx\n");

namespace emulator {
enum State { FINISHED, AT_BARRIER, AT_SHUFFLE };
constexpr int MOST_THREADS = 256, WARP = 32, STACK_WORDS = 4096;

static struct {
    void *top;
    State state;
    unsigned offered;
    alignas(16) void *stack[STACK_WORDS];
} fibers[MOST_THREADS];
static void *scheduler;
static void (*body)();

static void stop(State state) {
    fibers[threadIdx.x].state = state;
    emulator_switch(&fibers[threadIdx.x].top, scheduler);
}

static void fiber() {
    for (;;) body(), stop(FINISHED);
}

// Each warp goes as far as it can before the next one starts. Returns whether all threads met the same barriers.
static bool run_block(int threads, bool reversed) {
    for (;;) {
        int finished = 0;
        for (int warp = 0; warp < threads; warp += WARP) {
            int shuffling;
            do {
                shuffling = 0;
                for (int i = warp; i < warp + WARP; i++) {
                    threadIdx.x = reversed ? threads - 1 - i : i;
                    emulator_switch(&scheduler, fibers[threadIdx.x].top);
                    shuffling += fibers[threadIdx.x].state == AT_SHUFFLE;
                    finished += fibers[threadIdx.x].state == FINISHED;
                }
                if (shuffling % WARP) return false;
            } while (shuffling);
        }
        if (finished) return finished == threads;
    }
}

// Returns what went wrong, if anything did.
template <auto kernel, class Plan, class Arguments>
const char *launch(void (*)(Plan, Arguments), const void *const *values, const long *sizes, long blocks, int threads,
                   bool reversed) {
    static Plan plan;
    static Arguments arguments;
    if (sizes[0] != sizeof plan || sizes[1] != sizeof arguments) return "the arguments have the wrong sizes";
    if (threads > MOST_THREADS || threads % WARP) return "the block is too large, or not whole warps";
    memcpy(&plan, values[0], sizeof plan), memcpy(&arguments, values[1], sizeof arguments);
    body = [] { kernel(plan, arguments); };
    for (auto &each : fibers) {
        each.stack[STACK_WORDS - 2] = (void *)fiber; // above the six registers that the first switch pops
        each.top = each.stack + STACK_WORDS - 8;
    }
    unsigned modes = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(modes | 0x8040); // flush subnormals, as CuPy's -ftz=true does
    bool converged = true;
    for (long i = 0; i < blocks && converged; i++) {
        blockIdx.x = reversed ? blocks - 1 - i : i;
        converged = run_block(threads, reversed);
    }
    __builtin_ia32_ldmxcsr(modes);
    return converged ? nullptr : "some threads skipped a barrier or a shuffle";
}
} // namespace emulator

static void __syncthreads() { emulator::stop(emulator::AT_BARRIER); }

static unsigned __shfl_xor_sync(unsigned, unsigned value, int distance) {
    emulator::fibers[threadIdx.x].offered = value;
    emulator::stop(emulator::AT_SHUFFLE);
    value = emulator::fibers[threadIdx.x ^ distance % emulator::WARP].offered;
    emulator::stop(emulator::AT_SHUFFLE);
    return value;
}

#define EXPORT(kernel) \
    extern "C" __attribute__((visibility("default"))) const char *launch_##kernel( \
        const void *const *values, const long *sizes, long blocks, int threads, bool reversed) { \
        return emulator::launch<kernel>(kernel, values, sizes, blocks, threads, reversed); \
    }
