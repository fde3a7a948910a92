// Cache lines that a task will need next. Its inner loops fetch them one at a time, so that waiting for
// memory and arithmetic overlap. They are only hints, and what does not fit or is not done is dropped.
#pragma once

#include "vector.h"

enum { MAX_PREFETCH_REQUESTS = 256 };

typedef struct {
    const char* address;
    long step, lines;
} PrefetchRequest;

typedef struct {
    long next, count;
    PrefetchRequest items[MAX_PREFETCH_REQUESTS];
} PrefetchQueue;

INLINE void clear_prefetches(PrefetchQueue* prefetches) { prefetches->next = prefetches->count = 0; }

INLINE void push_prefetch(PrefetchQueue* prefetches, PrefetchRequest request) {
    if (prefetches->count < MAX_PREFETCH_REQUESTS) prefetches->items[prefetches->count++] = request;
}

// Up to `lines`. With none left, it gives that many of a line that is at hand.
INLINE PrefetchRequest pop_prefetch(PrefetchQueue* prefetches, long lines) {
    if (prefetches->next == prefetches->count) return (PrefetchRequest){(const char*)prefetches, 0, lines};
    PrefetchRequest* request = &prefetches->items[prefetches->next];
    const PrefetchRequest taken = {request->address, request->step, min(request->lines, lines)};
    request->address += taken.lines * request->step;
    request->lines -= taken.lines;
    prefetches->next += !request->lines;
    return taken;
}

// Into the second-level cache.
INLINE void prefetch_to_l2(const char* address) { __builtin_prefetch(address, 0, 2); }
