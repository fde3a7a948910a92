// Reduces the middle axis of [outer, rows, lanes].
//
// With one lane, a thread folds whole dense rows. Otherwise each chunk of rows leaves partial results in the
// workspace, which are joined in a fixed order. So the bits do not depend on the number of threads.

#include "folds.h"

typedef struct {
    long fold, result_step;
    Columns source;
} Reduce;

enum { COLUMN_VECTORS = 4 };  // How many vectors of a chunk's lanes are folded at once, in registers.

// Loads vector `v` of a row that has `lanes` left, or zeros if it has ended.
INLINE vec load_column(const real* row, int v, long lanes) {
    return v * LANES < lanes ? load_first(row + v * LANES, lanes - v * LANES) : splat(0);
}

INLINE real finish(Fold fold, double total, long count) {
    return fold == MEAN ? total / count : fold == L2 ? sqrt(total) : total;
}

INLINE void fold_block(Fold fold, const real* row, long rows, long step, long lanes, real* partials) {
    vec totals[COLUMN_VECTORS];
    UNROLL (v, COLUMN_VECTORS) totals[v] = splat(start_of(fold));
    for (long i = 0; i < rows; ++i, row += step)
        UNROLL (v, COLUMN_VECTORS)
            totals[v] = join(fold, totals[v], term_of(fold, load_column(row, v, lanes)));
    UNROLL (v, COLUMN_VECTORS)
        if (v * LANES < lanes) store_first(partials + v * LANES, totals[v], lanes - v * LANES);
}

INLINE void reduce_as(Fold fold, const Reduce* p, const real* x, real* y, real* partials) {
    enum { BLOCK = COLUMN_VECTORS * LANES };
    const Columns c = p->source;
    if (c.lanes == 1) {
        for (Share share = share_of(c.outer); share.start < share.stop; ++share.start)
            y[share.start * p->result_step] =
                finish(fold, fold_row(fold, x + share.start * c.outer_step, c.rows, 0), c.rows);
        return;
    }
    const long chunks = chunks_of(&c), blocks = ceil_div(c.lanes, BLOCK);
    for (Share share = share_of(c.outer * chunks * blocks); share.start < share.stop; ++share.start) {
        long task = share.start;
        const long lane = pop_digit(&task, blocks) * BLOCK;
        real* to = partials + task * c.lanes + lane;
        const long row = pop_digit(&task, chunks) * c.chunk_rows, rows = min(c.rows - row, c.chunk_rows);
        const real* from = x + task * c.outer_step + row * c.row_step + lane;
        if (c.lanes - lane >= BLOCK) fold_block(fold, from, rows, c.row_step, BLOCK, to);
        else fold_block(fold, from, rows, c.row_step, c.lanes - lane, to);
    }
#pragma omp barrier
    for (Share share = share_of(c.outer * blocks); share.start < share.stop; ++share.start) {
        const long outer = share.start / blocks, lane = share.start % blocks * BLOCK;
        const long lanes = min(c.lanes - lane, BLOCK);
        double totals[BLOCK];
        for (long i = 0; i < lanes; ++i) totals[i] = start_of(fold);
        for (long chunk = outer * chunks; chunk < (outer + 1) * chunks; ++chunk)
            for (long i = 0; i < lanes; ++i)
                totals[i] = join_one(fold, totals[i], partials[chunk * c.lanes + lane + i]);
        for (long i = 0; i < lanes; ++i)
            y[outer * p->result_step + lane + i] = finish(fold, totals[i], c.rows);
    }
}

int run_reduce(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Reduce* p = context;
#define CASE(fold) \
    case fold: reduce_as(fold, p, operands->x, operands->y, workspace); break
#pragma omp parallel if (p->source.outer * p->source.rows * p->source.lanes >= MIN_THREADED_ELEMENTS)
    switch (p->fold) {
        CASE(SUM);
        CASE(MEAN);
        CASE(MAX);
        CASE(MIN);
        CASE(L1);
        CASE(L2);
        CASE(SUM_OF_SQUARES);
    }
    return CONVENGINE_OK;
}
