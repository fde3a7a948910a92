// Cache lines that a task will need next. Its inner loops fetch them one at a time, so that waiting for
// memory and arithmetic overlap. They are only hints, and what does not fit or is not done is dropped.
#pragma once

#include "vector.h"

enum { MAX_ERRANDS = 256 };

typedef struct {
    const char* address;
    long step, lines;
} Errand;

typedef struct {
    long next, count;
    Errand items[MAX_ERRANDS];
} Errands;

INLINE void forget_errands(Errands* errands) { errands->next = errands->count = 0; }

INLINE void add_errand(Errands* errands, Errand errand) {
    if (errands->count < MAX_ERRANDS) errands->items[errands->count++] = errand;
}

// Up to `lines`. With none left, it gives that many of a line that is at hand.
INLINE Errand take_errand(Errands* errands, long lines) {
    if (errands->next == errands->count) return (Errand){(const char*)errands, 0, lines};
    Errand* errand = &errands->items[errands->next];
    const Errand taken = {errand->address, errand->step, least(errand->lines, lines)};
    errand->address += taken.lines * errand->step;
    errand->lines -= taken.lines;
    errands->next += !errand->lines;
    return taken;
}

// Into the second-level cache.
INLINE void fetch(const char* address) { __builtin_prefetch(address, 0, 2); }
