#include "spare.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#ifdef __SANITIZE_ADDRESS__ /* a roomy block would hide an overrun */
enum { MOST_KEPT = 0 };
#else
enum { MOST_KEPT = 16 << 20 };
#endif

/* Just before the memory that is lent. */
struct header {
    void *allocation;
    size_t bytes;
};

static _Atomic(struct header *) spares[SPARES];

static void release(struct header *header) {
    if (header) free(header->allocation);
}

void *borrow(enum spare kind, size_t bytes) {
    struct header *header = atomic_exchange(&spares[kind], NULL);
    if (header && header->bytes >= bytes) return header + 1;
    release(header);
    char *allocation = malloc(sizeof *header + 63 + bytes); /* aligned_alloc fragments glibc's heap */
    if (!allocation) return NULL;
    header = (struct header *)(allocation + (-(uintptr_t)(allocation + sizeof *header) & 63));
    *header = (struct header){allocation, bytes};
    return header + 1;
}

void give_back(enum spare kind, void *memory, int users) {
    struct header *header = memory ? (struct header *)memory - 1 : NULL;
    release(header && header->bytes <= (size_t)MOST_KEPT * users ? atomic_exchange(&spares[kind], header) : header);
}
