// The matrix product under every dense method. Tables say where its operands' elements are, so a window
// of an image needs no copy of its own.
#pragma once

#include "prefetch.h"

enum { MAX_VECTORS = REGISTERS / 8, LONG_K_BLOCK = 256, SHORT_K_BLOCK = 64 };

// c[c_rows[i] + j] = the sum over k of a[a_rows[i] + a_terms[k]] * b[k * b_pitch + j], for whole vectors of
// j.
typedef struct {
    const real *a, *b;
    real* c;
    const int *a_rows, *a_terms, *c_rows;
    long rows, terms, vectors, b_pitch;
    bool adds;     // To c, whose rows may then overlap.
    long k_block;  // Sums start afresh after so many terms, which keeps their rounding errors small.
    PrefetchQueue* prefetches;
} Gemm;

void gemm(const Gemm* product);

// table[i * count + j] = start + i * outer_step + j * step. Returns the table's end.
INLINE int* tabulate(int* table, long start, long outer_count, long outer_step, long count, long step) {
    for (long i = 0; i < outer_count; ++i)
        for (long j = 0; j < count; ++j) *table++ = start + i * outer_step + j * step;
    return table;
}
