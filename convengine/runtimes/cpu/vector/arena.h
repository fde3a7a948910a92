// A bump allocator over scratch memory. An arena that starts at address 0 only measures the bytes needed.
#pragma once

#include "vector.h"

typedef struct {
    uintptr_t next;
} Arena;

// Allocates `count` items, rounded up to whole cache lines.
INLINE void* take(Arena* arena, long count, long itemsize) {
    void* start = (void*)arena->next;
    arena->next += (count * itemsize + CACHE_LINE - 1) & -CACHE_LINE;
    return start;
}

#define TAKE(arena, type, count) ((type*)take(arena, count, sizeof(type)))
