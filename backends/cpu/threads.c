#define _GNU_SOURCE
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "spare.h"

enum { MAX_THREADS = 256, SPIN_NANOSECONDS = 300000, GRABS_PER_SHARE = 16 };
enum state { IDLE, POSTED, RUNNING };

/* Each thread starts on its own share, so that a repeated call finds its data in the same cache, then helps others. */
struct share {
    _Alignas(64) atomic_int_fast64_t next;
    int64_t end;
};

struct job {
    struct work work;
    int threads;
    char *scratch;
    struct share *shares;
};

static struct worker {
    _Alignas(64) atomic_int state;
    atomic_bool asleep;
    const struct job *job;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} workers[MAX_THREADS];
static int started = 1; /* the caller is thread 0 */
static atomic_flag in_use = ATOMIC_FLAG_INIT;

static void relax(void) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void take_part(const struct job *job, int thread) {
#ifdef __x86_64__
    /* A framework may have set this thread to flush subnormals, and results must not depend on the thread. */
    const unsigned callers = _mm_getcsr(), standard = 0x1f80, flags = 0x3f;
    if ((callers & ~flags) != standard) _mm_setcsr(standard);
#endif
    const struct work *work = &job->work;
    char *scratch = part_of(job->scratch, thread);
    if (work->zeroed) memset(scratch, 0, work->zeroed);
    const int64_t grab = work->tasks / (job->threads * GRABS_PER_SHARE) + 1;
    for (int i = 0; i < job->threads; i++) {
        struct share *share = &job->shares[(thread + i) % job->threads];
        for (int64_t first; (first = atomic_fetch_add(&share->next, grab)) < share->end;)
            for (int64_t task = first; task < first + grab && task < share->end; task++)
                work->run(work->context, scratch, task);
    }
#ifdef __x86_64__
    _mm_sfence(); /* streaming stores are not ordered by the release that follows */
    if ((callers & ~flags) != standard) _mm_setcsr(callers);
#endif
}

static void await_post(struct worker *self) {
    const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (int spins = 1; atomic_load(&self->state) != POSTED; spins++) {
        relax();
        if (spins % 256) continue;
        if (nanoseconds() > deadline) break;
        sched_yield();
    }
    if (atomic_load(&self->state) == POSTED) return;
    pthread_mutex_lock(&self->mutex);
    atomic_store(&self->asleep, true);
    if (atomic_load(&self->state) != POSTED) pthread_cond_wait(&self->wake, &self->mutex);
    atomic_store(&self->asleep, false);
    pthread_mutex_unlock(&self->mutex);
}

static void *serve(void *argument) {
    struct worker *self = argument;
    for (;;) {
        await_post(self);
        int expected = POSTED;
        if (!atomic_compare_exchange_strong(&self->state, &expected, RUNNING)) continue;
        take_part(self->job, (int)(self - workers));
        atomic_store(&self->state, IDLE);
    }
    return NULL;
}

static void forget_workers(void) {
    started = 1;
    atomic_flag_clear(&in_use);
}

__attribute__((constructor)) static void watch_for_fork(void) { pthread_atfork(NULL, NULL, forget_workers); }

/* Returns how many threads there are, which is fewer than asked if the system has no more. */
static int start_workers(int threads) {
    if (started >= threads) return threads;
    sigset_t all, callers; /* signals belong to the interpreter's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    for (; started < threads; started++) {
        struct worker *worker = &workers[started];
        memset(worker, 0, sizeof *worker);
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->wake, NULL);
        if (pthread_create(&worker->thread, NULL, serve, worker)) break;
        pthread_detach(worker->thread);
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return started;
}

/* After a pause, Linux may wake a thread on its waker's processor, and leave the two to take turns for milliseconds. */
static void wake_elsewhere(struct worker *worker) {
#ifdef __linux__
    cpu_set_t allowed = {0}, others;
    const int here = sched_getcpu();
    pthread_getaffinity_np(worker->thread, sizeof allowed, &allowed);
    others = allowed;
    CPU_CLR(here, &others);
    const bool is_barred = CPU_COUNT(&others) && !pthread_setaffinity_np(worker->thread, sizeof others, &others);
    pthread_cond_signal(&worker->wake);
    if (is_barred) pthread_setaffinity_np(worker->thread, sizeof allowed, &allowed);
#else
    pthread_cond_signal(&worker->wake);
#endif
}

static void post(struct worker *worker, const struct job *job) {
    worker->job = job;
    atomic_store(&worker->state, POSTED);
    if (!atomic_load(&worker->asleep)) return;
    pthread_mutex_lock(&worker->mutex);
    pthread_mutex_unlock(&worker->mutex);
    wake_elsewhere(worker);
}

/* A worker that has not woken yet is not waited for: the others have done its share. */
static void recall(struct worker *worker) {
    int expected = POSTED;
    if (atomic_compare_exchange_strong(&worker->state, &expected, IDLE)) return;
    for (unsigned spins = 1; atomic_load(&worker->state) != IDLE; spins++) spins % 1024 ? relax() : (void)sched_yield();
}

int parallel(int threads, struct work work) {
    if (work.tasks <= 0) return 0;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (threads > work.tasks) threads = (int)work.tasks;
    const bool pooled = threads > 1 && !atomic_flag_test_and_set(&in_use); /* a second caller works alone */
    threads = pooled ? start_workers(threads) : 1;

    const enum spare kind = pooled ? POOLED : ALONE;
    char *memory = borrow(kind, work.scratch, threads);
    if (memory) {
        struct share shares[MAX_THREADS];
        for (int i = 0; i < threads; i++) {
            atomic_init(&shares[i].next, work.tasks * i / threads);
            shares[i].end = work.tasks * (i + 1) / threads;
        }
        const struct job job = {work, threads, memory, shares};
        for (int i = 1; i < threads; i++) post(&workers[i], &job);
        take_part(&job, 0);
        for (int i = 1; i < threads; i++) recall(&workers[i]);
    }
    const int failed = !memory;
    give_back(kind, memory);
    if (pooled) atomic_flag_clear(&in_use);
    return failed;
}
