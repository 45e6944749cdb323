#include "spare.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#ifdef __SANITIZE_ADDRESS__ /* a roomy block would hide an overrun */
enum { MOST_KEPT = 0, WIDEST_GAP = 0 };
#else
enum { MOST_KEPT = 16 << 20, WIDEST_GAP = 8 << 20 };
#endif

/* Just before the memory that is lent. */
struct header {
    void *allocation;
    size_t bytes;
    int users;
};

static _Atomic(struct header *) spares[SPARES];

static void release(struct header *header) {
    if (header) free(header->allocation);
}

/* A processor's prefetcher follows a long stride far past the end of a part. It would take the lines that the next user
 * is writing, and so halve that one's speed, but for a gap that is never touched. */
static size_t with_gap(size_t bytes) {
    const size_t gap = 2 * bytes + (64 << 10);
    return (bytes + (gap > WIDEST_GAP ? WIDEST_GAP : gap) + 63) / 64 * 64;
}

void *borrow(enum spare kind, size_t bytes, int users) {
    struct header *header = atomic_exchange(&spares[kind], NULL);
    if (header && header->bytes >= bytes && header->users >= users) return header + 1;
    if (header && bytes <= MOST_KEPT) { /* or two calls might take turns to replace it */
        if (header->bytes > bytes) bytes = header->bytes;
        if (header->users > users) users = header->users;
    }
    release(header);
    const size_t size = users > 1 ? users * with_gap(bytes) : bytes;
    char *allocation = malloc(sizeof *header + 63 + size); /* aligned_alloc fragments glibc's heap */
    if (!allocation) return NULL;
    header = (struct header *)(allocation + (-(uintptr_t)(allocation + sizeof *header) & 63));
    *header = (struct header){allocation, bytes, users};
    return header + 1;
}

void *part_of(void *memory, int user) { return (char *)memory + user * with_gap(((struct header *)memory - 1)->bytes); }

void give_back(enum spare kind, void *memory) {
    struct header *header = memory ? (struct header *)memory - 1 : NULL;
    release(header && header->bytes <= MOST_KEPT ? atomic_exchange(&spares[kind], header) : header);
}
