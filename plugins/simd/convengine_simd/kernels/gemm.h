// The GEMM of the direct method, and of Winograd's backward-filter pass. It is an indirect GEMM: tables of
// offsets locate the elements of a and the rows of c, so that no im2col copy is needed.
#pragma once

#include "prefetch.h"

enum { MAX_VECTORS = REGISTERS / 8, LONG_K_BLOCK = 256, SHORT_K_BLOCK = 64 };

// The arguments of one GEMM, with M = `rows`, N = `vectors` * LANES and K = `terms`:
// c[c_rows[i] + j] = the sum over k of a[a_rows[i] + a_terms[k]] * b[k * b_pitch + j].
typedef struct {
    const real *a, *b;
    real* c;
    const int *a_rows, *a_terms, *c_rows;
    long rows, terms, vectors, b_pitch;
    bool adds;     // Whether to add to c. Its rows may then overlap.
    long k_block;  // The most terms in one K-block. Each is summed from zero, which limits rounding errors.
    PrefetchQueue* prefetches;
} Gemm;

// Computes the GEMM, and issues queued prefetches meanwhile.
void gemm(const Gemm* product);

// Fills a table of offsets, table[i * count + j] = start + i * outer_step + j * step, and returns its end.
INLINE int* tabulate(int* table, long start, long outer_count, long outer_step, long count, long step) {
    for (long i = 0; i < outer_count; ++i)
        for (long j = 0; j < count; ++j) *table++ = start + i * outer_step + j * step;
    return table;
}
