// Divides numbered tasks evenly among threads, with work stealing.
//
// A thread starts on its own range, whose data it may still have cached from the previous layer, and then
// helps the others. So all tasks run even if OpenMP provides fewer threads than there are ranges.
#pragma once

#include <stdatomic.h>

#include "vector.h"

// How many tasks of one range have been taken. It must start at zero.
typedef struct {
    _Alignas(CACHE_LINE) atomic_long taken;
} Queue;

// One thread's way through the ranges. Fields after `thread` must start at zero.
typedef struct {
    Queue* queues;
    long ranges, tasks, thread;
    long visited, start, count;
    atomic_long* taken;
} Worker;

// Takes a task that no other thread will get, and gives its number, or -1 if none is left.
INLINE long take_task(Worker* w) {
    for (long i;;) {
        if (w->count && *w->taken < w->count &&
            (i = atomic_fetch_add_explicit(w->taken, 1, memory_order_relaxed)) < w->count)
            return w->start + i;
        if (w->visited == w->ranges) return -1;
        const long owner = (w->thread + w->visited++) % w->ranges;
        w->taken = &w->queues[owner].taken;
        w->start = ceil_div(owner * w->tasks, w->ranges);
        w->count = ceil_div((owner + 1) * w->tasks, w->ranges) - w->start;
    }
}
