// Folds many values into one. Sums go on in float64 after each short run, so long ones stay accurate.
#pragma once

#include "exponentials.h"
#include "kernels.h"

// The first seven are in the order of Python's Reduction.
typedef enum { SUM, MEAN, MAX, MIN, L1, L2, SUM_OF_SQUARES, SUM_OF_EXPONENTIALS } Fold;

INLINE bool is_sum(Fold fold) { return fold != MAX && fold != MIN; }
INLINE real start_of(Fold fold) { return fold == MAX ? -INFINITY : fold == MIN ? INFINITY : 0; }

// What one value adds to a fold.
INLINE vec term_of(Fold fold, vec x) {
    if (fold == SUM_OF_EXPONENTIALS) return exp_of_negative(x);
    if (fold == L2 || fold == SUM_OF_SQUARES) return x * x;
    if (fold == L1) return magnitude(x);
    return x;
}

INLINE vec join(Fold fold, vec a, vec b) {
    if (is_sum(fold)) return a + b;
    return fold == MAX ? larger(a, b) : smaller(a, b);
}

INLINE double join_one(Fold fold, double a, double b) {
    return is_sum(fold) ? a + b : join(fold, splat(a), splat(b))[0];
}

// Folds a dense row, with `pivot` taken from each of its elements first.
INLINE double fold_row(Fold fold, const real* row, long count, real pivot) {
    enum { RUN = 64 * LANES };
    double total = start_of(fold);
    for (long start = 0; start < count; start += RUN) {
        const long stop = min(start + RUN, count);
        vec even = splat(start_of(fold)), odd = even;
        long i = start;
        for (; i + 2 * LANES <= stop; i += 2 * LANES) {
            even = join(fold, even, term_of(fold, load(row + i) - pivot));
            odd = join(fold, odd, term_of(fold, load(row + i + LANES) - pivot));
        }
        for (; i < stop; i += LANES) {
            const vec term = term_of(fold, load_first(row + i, stop - i) - pivot);
            odd = choose(lane_numbers() < (lane_int)(stop - i), join(fold, odd, term), odd);
        }
        even = join(fold, even, odd);
        UNROLL (halving, __builtin_ctz(LANES))
            even = join(fold, even, permute(even, lane_numbers() ^ (1 << halving)));
        total = join_one(fold, total, even[0]);
    }
    return total;
}

// A tensor of [outer, rows, dense lanes], whose rows are folded in chunks that threads take.
typedef struct {
    long outer, rows, lanes, outer_step, row_step, chunk_rows;
} Columns;

INLINE long chunks_of(const Columns* columns) { return ceil_div(columns->rows, columns->chunk_rows); }
