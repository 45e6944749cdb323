/* The thread pool. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef void task_function(const void *context, void *scratch, int64_t task);

struct work {
    task_function *run;
    const void *context;
    int64_t tasks;
    size_t scratch; /* bytes for each thread, 64-byte aligned */
    size_t zeroed;  /* how many of them are zero before the thread's first task */
};

/* Run every task on at most `threads` threads. Returns 1, with none run, if there is no memory for the scratch. */
int parallel(int threads, struct work work);
