/* The thread pool under TSan: several callers at once, with workers that are spinning, asleep, or not yet started. */
#define _GNU_SOURCE
#include "threads.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CALLERS = 3, ROUNDS = 400, MOST_TASKS = 97 };

/* Plain memory, so that a missing order between a worker and its caller is a reported race. */
static void count(const void *context, void *scratch, int64_t task) {
    ++*(int *)scratch;
    ((int *)context)[task]++;
}

static void *call(void *argument) {
    unsigned seed = (unsigned)(uintptr_t)argument;
    for (int round = 0; round < ROUNDS; round++) {
        int runs[MOST_TASKS] = {0};
        const int tasks = rand_r(&seed) % MOST_TASKS, threads = 1 + rand_r(&seed) % (2 + round / 50);
        const int failed = parallel(threads, (struct work){count, runs, tasks, sizeof(int), sizeof(int)});
        for (int i = 0; i < MOST_TASKS; i++)
            if (failed || runs[i] != (i < tasks)) fprintf(stderr, "task %d ran %d times\n", i, runs[i]), exit(1);
        if (round % 16 == 0) usleep(2000);
    }
    return NULL;
}

int main(void) {
    pthread_t callers[CALLERS];
    for (uintptr_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)i);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    call(NULL);
    puts("The thread pool ran every task once.");
    return 0;
}
