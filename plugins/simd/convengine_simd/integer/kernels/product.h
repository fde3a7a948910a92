// The matrix product of a dense or grouped layer. Each build has it from dots.c or from tiles.c.
#pragma once

#include "dot.h"
#include "requantize.h"

#ifdef __AMX_INT8__
enum { PANEL_VECTORS = 2, SLOTS = 32, MAX_PIECE = 16, RESIDENT_BYTES = 128 << 10 };
#else
enum { PANEL_VECTORS = REGISTERS / 8, SLOTS = 24, MAX_PIECE = 1 << 20, RESIDENT_BYTES = 24 << 10 };
#endif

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
    const char *ahead, *ahead_end;  // The weights that are needed next, which it prefetches.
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
// These come before and after a thread's products.
void enter_products(long words);
void leave_products(void);
