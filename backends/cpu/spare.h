/* Memory for the length of a call. The last block of each kind is kept for the next call: malloc would often return it
 * to the system, and fresh pages can take longer than the work on them. */
#pragma once
#include <stddef.h>

/* Callers that work alone would take the pool's block from under it, and its gaps would scatter over the heap. */
enum spare { POOLED, ALONE, SHARED, SPARES };

/* `bytes` for each of the `users`, or null if there is no memory. */
void *borrow(enum spare kind, size_t bytes, int users);
/* 64-byte aligned. It stays in one place while the block is kept, so its lines stay in that user's caches. */
void *part_of(void *memory, int user);
void give_back(enum spare kind, void *memory);
