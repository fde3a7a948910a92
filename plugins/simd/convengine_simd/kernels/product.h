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
    // Two streams, of each of which one line is prefetched with each term. The first runs on through b.
    PrefetchRequest ahead, other;
    bool fetches_a;  // Whether to prefetch the rows of a that follow.
} Product;

// The most rows that the registers hold sums for.
INLINE long most_rows(long vectors) { return vectors == 1 ? 12 : (REGISTERS - REGISTERS / 4) / vectors; }

// Rows that are cut into even blocks for the registers. The first `taller` have one more than `height`.
typedef struct {
    long count, height, taller;
} RowBlocks;

INLINE RowBlocks row_blocks(long rows, long lanes) {
    const long count = ceil_div(rows, most_rows(whole_vectors(lanes) / LANES));
    return (RowBlocks){count, rows / count, rows % count};
}

INLINE long height_of(RowBlocks blocks, long block) { return blocks.height + (block < blocks.taller); }

// The stream that fetches the part of b after a product's own, a slice with each of `blocks` blocks of rows.
INLINE PrefetchRequest following_weights(const Product* p, long blocks) {
    return (PrefetchRequest){(const char*)(p->b + p->terms * p->b_pitch),
                             min(ceil_div(p->b_pitch * sizeof(real), blocks), CACHE_LINE)};
}

// Computes that many rows, up to `most_rows`, and advances the product's pointers past them.
void multiply_rows(Product* product, long rows);
