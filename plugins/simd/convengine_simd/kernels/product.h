// A matrix product whose rows lie at a fixed pitch, and whose results go from the registers to their place.
#pragma once

#include "gemm.h"

// c[i][j] = clamp(the sum over k of a[i][k] * b[k][j], + start[i][j] + side_scale * side[i][j], low, high),
// for j below `lanes`. The rows of b and of `start` hold whole vectors. `start` and `side` may each be NULL
// or c.
typedef struct {
    const real *a, *b, *start, *side;
    real* c;
    long a_pitch, b_pitch, start_pitch, side_pitch, c_pitch;
    long terms, lanes;
    real side_scale, low, high;
    const char* ahead;  // One line is prefetched from here on with each term, `ahead_step` bytes apart.
    long ahead_step;
    bool fetches_a;  // Whether to prefetch the rows of a that follow.
} Product;

// The most rows that the registers hold sums for.
INLINE long most_rows(long vectors) { return vectors == 1 ? 12 : (REGISTERS - REGISTERS / 4) / vectors; }

// Computes that many rows, up to `most_rows`, and advances the product's pointers past them.
void multiply_rows(Product* product, long rows);
