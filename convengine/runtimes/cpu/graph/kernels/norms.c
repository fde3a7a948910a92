// Group norm's statistics, layer norm and softmax.
//
// Variances are summed about a pivot that is near the data, since E[x^2] - E[x]^2 cancels on a large mean.
// For the same reason a mean is subtracted in two parts: its nearest `real`, and then the rest.

#include "folds.h"

typedef struct {
    long groups;
    Columns source;
    double epsilon;
} GroupStatistics;

// Writes, for each lane, the sum and the sum of squares of its differences from the first row.
INLINE void sum_block(const real* row, long rows, long step, long lanes, real* sums, real* squares) {
    vec pivots[COLUMN_VECTORS], firsts[COLUMN_VECTORS] = {0}, seconds[COLUMN_VECTORS] = {0};
    UNROLL (v, COLUMN_VECTORS) pivots[v] = load_column(row, v, lanes);
    for (long i = 0; i < rows; ++i, row += step) {
        UNROLL (v, COLUMN_VECTORS) {
            const vec difference = load_column(row, v, lanes) - pivots[v];
            firsts[v] += difference;
            seconds[v] += difference * difference;
        }
    }
    UNROLL (v, COLUMN_VECTORS) {
        if (v * LANES >= lanes) break;
        store_first(sums + v * LANES, firsts[v], lanes - v * LANES);
        store_first(squares + v * LANES, seconds[v], lanes - v * LANES);
    }
}

static void finish_group(const GroupStatistics* p, const convengine_operands* operands, const real* partials,
                         long sample, long group) {
    const Columns c = p->source;
    const long chunks = chunks_of(&c), size = c.lanes / p->groups, first = group * size;
    const real* x = (const real*)operands->x + sample * c.outer_step;
    double sum = 0, squares = 0;  // Of the differences from the group's first element.
    for (long chunk = 0; chunk < chunks; ++chunk) {
        const real* sums = partials + (sample * chunks + chunk) * 2 * c.lanes;
        const long row = chunk * c.chunk_rows, rows = min(c.rows - row, c.chunk_rows);
        for (long i = first; i < first + size; ++i) {
            const double offset = (double)x[row * c.row_step + i] - x[first];
            sum += sums[i] + rows * offset;
            squares += sums[c.lanes + i] + offset * (2 * sums[i] + rows * offset);
        }
    }
    const double shift = sum / (size * c.rows), variance = squares / (size * c.rows) - shift * shift;
    const double mean = x[first] + shift, inverse = 1 / sqrt((variance < 0 ? 0 : variance) + p->epsilon);
    const real *scales = operands->w, *shifts = operands->bias, centre = mean;
    real* y = (real*)operands->y + sample * c.lanes;
    for (long i = first, plane = c.outer * c.lanes; i < first + size; ++i) {
        y[i] = centre;
        y[plane + i] = scales[i] * inverse;
        y[2 * plane + i] = shifts[i] - (mean - centre) * scales[i] * inverse;
    }
}

int run_group_statistics(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    enum { BLOCK = COLUMN_VECTORS * LANES };
    const GroupStatistics* p = context;
    const Columns c = p->source;
    const long chunks = chunks_of(&c), blocks = ceil_div(c.lanes, BLOCK);
#pragma omp parallel if (c.outer * c.rows * c.lanes >= MIN_THREADED_ELEMENTS)
    {
        for (Share share = share_of(c.outer * chunks * blocks); share.start < share.stop; ++share.start) {
            long task = share.start;
            const long lane = pop_digit(&task, blocks) * BLOCK;
            real* sums = (real*)workspace + task * 2 * c.lanes + lane;
            const long row = pop_digit(&task, chunks) * c.chunk_rows, rows = min(c.rows - row, c.chunk_rows);
            const real* from = (const real*)operands->x + task * c.outer_step + row * c.row_step + lane;
            if (c.lanes - lane >= BLOCK) sum_block(from, rows, c.row_step, BLOCK, sums, sums + c.lanes);
            else sum_block(from, rows, c.row_step, c.lanes - lane, sums, sums + c.lanes);
        }
#pragma omp barrier
        for (Share share = share_of(c.outer * p->groups); share.start < share.stop; ++share.start)
            finish_group(p, operands, workspace, share.start / p->groups, share.start % p->groups);
    }
    return CONVENGINE_OK;
}

typedef struct {
    enum { LAYER_NORM, SOFTMAX, LOG_SOFTMAX } kind;
    long rows, columns, source_step, result_step;
    double epsilon;
} RowNorm;

INLINE void layer_norm(const real* x, real* y, long count, const real* scales, const real* shifts,
                       real epsilon) {
    const real share = (real)1 / count, centre = fold_row(SUM, x, count, 0) * share;
    const real rest = fold_row(SUM, x, count, centre) * share;
    const real variance = fold_row(SUM_OF_SQUARES, x, count, centre) * share - rest * rest;
    const real inverse = 1 / sqrt((variance < 0 ? 0 : variance) + epsilon);
    for (long i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        const vec normal = (load_first(x + i, left) - centre - rest) * inverse;
        store_first(y + i, normal * load_first(scales + i, left) + load_first(shifts + i, left), left);
    }
}

INLINE void softmax(const real* x, real* y, long count, bool is_log) {
    const real largest = fold_row(MAX, x, count, 0);
    const double total = fold_row(SUM_OF_EXPONENTIALS, x, count, largest);
    const real factor = is_log ? log(total) : 1 / total;
    for (long i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        const vec shifted = load_first(x + i, left) - largest;
        if (is_log) store_first(y + i, shifted - factor, left);
        else store_first(y + i, exp_of_negative(shifted) * factor, left);
    }
}

int run_row_norm(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const RowNorm* p = context;
#pragma omp parallel if (p->rows * p->columns >= MIN_THREADED_ELEMENTS)
    for (Share share = share_of(p->rows); share.start < share.stop; ++share.start) {
        const real* x = (const real*)operands->x + share.start * p->source_step;
        real* y = (real*)operands->y + share.start * p->result_step;
        if (p->kind == LAYER_NORM) layer_norm(x, y, p->columns, operands->w, operands->bias, p->epsilon);
        else softmax(x, y, p->columns, p->kind == LOG_SOFTMAX);
    }
    return CONVENGINE_OK;
}
