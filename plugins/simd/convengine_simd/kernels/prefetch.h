// A queue of the cache lines that a task will need next. The microkernels prefetch them one at a time from
// their inner loops, so that memory latency overlaps with arithmetic. Requests are only hints: those that do
// not fit in the queue, or that are not issued before it is cleared, are dropped.
#pragma once

#include "vector.h"

enum { MAX_PREFETCH_REQUESTS = 256 };

// A request to prefetch `lines` cache lines, from `address` on and `step` bytes apart.
typedef struct {
    const char* address;
    long step, lines;
} PrefetchRequest;

// One thread's pending requests, first in and first out.
typedef struct {
    long next, count;
    PrefetchRequest items[MAX_PREFETCH_REQUESTS];
} PrefetchQueue;

// Drops all pending requests.
INLINE void clear_prefetches(PrefetchQueue* prefetches) { prefetches->next = prefetches->count = 0; }

// Appends a request, unless the queue is full.
INLINE void push_prefetch(PrefetchQueue* prefetches, PrefetchRequest request) {
    if (prefetches->count < MAX_PREFETCH_REQUESTS) prefetches->items[prefetches->count++] = request;
}

// Removes up to `lines` lines from the front of the queue. An empty queue returns no address.
INLINE PrefetchRequest next_prefetch(PrefetchQueue* prefetches, long lines) {
    if (prefetches->next == prefetches->count) return (PrefetchRequest){0};
    PrefetchRequest* request = &prefetches->items[prefetches->next];
    const PrefetchRequest taken = {request->address, request->step, min(request->lines, lines)};
    request->address += taken.lines * request->step;
    request->lines -= taken.lines;
    prefetches->next += !request->lines;
    return taken;
}

// The same, but an empty queue returns `lines` times a line that is already cached, so that the caller's loop
// needs no branch.
INLINE PrefetchRequest pop_prefetch(PrefetchQueue* prefetches, long lines) {
    if (prefetches->next == prefetches->count) return (PrefetchRequest){(const char*)prefetches, 0, lines};
    return next_prefetch(prefetches, lines);
}

// Prefetches one line into the L2 cache.
INLINE void prefetch_to_l2(const char* address) { __builtin_prefetch(address, 0, 2); }
