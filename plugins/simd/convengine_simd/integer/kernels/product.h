// The matrix product of a dense or grouped layer. Each build has it from dots.c or from tiles.c.
#pragma once

#include "dot.h"
#include "requantize.h"

#ifdef __AMX_INT8__
enum { PANEL_VECTORS = 2, SLOTS = 32, MAX_PIECE = 16, RESIDENT_BYTES = 128 << 10 };
#else
enum { PANEL_VECTORS = REGISTERS / 8, SLOTS = 24, MAX_PIECE = 1 << 20, RESIDENT_BYTES = 24 << 10 };
#endif

// Weights that are needed next, of which each step of a product prefetches so many lines.
typedef struct {
    const char *next, *end;
    long lines;
} Ahead;

INLINE Ahead in_steps(Ahead ahead, long steps) {
    ahead.lines = ceil_div(ahead.end - ahead.next, steps * CACHE_LINE);
    return ahead;
}

INLINE void prefetch_some(Ahead* ahead) {
    const char* end = ahead->next + min(ahead->lines * CACHE_LINE, ahead->end - ahead->next);
    for (; ahead->next < end; ahead->next += CACHE_LINE) __builtin_prefetch(ahead->next, 0, 2);
}

// Some positions, times some strips of the weights.
//
// A position's terms lie in pieces of `words` words, at `x + source * pitch + offsets[piece]`. The weights
// lie in panels of up to PANEL_VECTORS, each as [piece, word, vector].
typedef struct {
    const char* x;
    long pitch, pieces, words;
    const int32_t* offsets;
    const Place* places;
    long count;
    const ivec* weights;
    const Strip* strips;
    long strip_count;
    Ahead ahead;
} Product;

// The slot of the place with that index and source.
INLINE long slot_of(long index, long source) {
#ifdef __AMX_INT8__
    return source % SLOTS;
#else
    return index % SLOTS;
#endif
}

// It may read the sources up to the next multiple of 16.
void multiply(const Product* product);
// Only in dots.c: the sums of up to SLOTS places with one strip, whose weights' end it returns. It may write
// SPARE_SLOTS further rows.
enum { SPARE_SLOTS = 3 };
const ivec* multiply_strip(const Product* product, long lanes, const Place* places, long count,
                           const ivec* weights, Sums* sums, Ahead* ahead);
// These come before and after a thread's products.
void enter_products(long words);
void leave_products(void);
