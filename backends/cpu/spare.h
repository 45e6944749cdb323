/* Memory for the length of a call. The last block of each kind is kept for the next call: malloc would often return it
 * to the system, and fresh pages can take longer than the work on them. */
#pragma once
#include <stddef.h>

enum spare { PER_THREAD, SHARED, SPARES };

/* 64-byte aligned, or null if there is no memory. */
void *borrow(enum spare kind, size_t bytes);
/* How large a block is kept grows with the threads that used it. */
void give_back(enum spare kind, void *memory, int users);
