// Group norm's statistics, layer norm and softmax.
//
// Variances are summed about a pivot that is near the data, since E[x^2] - E[x]^2 cancels on a large mean.
// For the same reason a mean is subtracted in two parts: its nearest `real`, and then the rest.

#include "spans.h"

typedef struct {
    long groups, type;
    Columns source;
    double epsilon;
} GroupStatistics;

// Sums the differences from the sample's first row, and their squares. That row may be an outlier, which
// float32 would not bear.
INLINE void sum_tile(Tile t, const void* x, long first_row, Sums sums) {
    vec values[ROWS], pivot = FOR_TYPE(t.type, load_elements, x, first_row + t.lane, t.lanes);
    load_tile(values, x, t, pivot);
    UNROLL (part, PARTS) {
        wide_vec sum = {0}, squares = {0};
        UNROLL (r, ROWS) {
            const wide_vec difference = widened(values[r], part) - widened(pivot, part);
            sum += difference;
            squares += difference * difference;
        }
        add_to(sums, t, part, sum, squares);
    }
}

static void sum_span(const Columns c, const void* x, Span span, Sums sums) {
    FOR_TILES(c, span, sum_tile, x, span.sample * c.outer_step, sums);
}

static double first_of(const GroupStatistics* p, const void* x, long sample, long lane) {
    return FOR_TYPE(p->type, load_elements, x, sample * p->source.outer_step + lane, 1)[0];
}

static void finish_group(const GroupStatistics* p, const convengine_operands* operands, void* workspace,
                         long sample, long group) {
    const Columns c = p->source;
    const long size = c.lanes / p->groups, first = group * size;
    const double pivot = first_of(p, operands->x, sample, first);
    double sum = 0, squares = 0;  // Of the differences from the group's first element.
    for (long i = first; i < first + size; ++i) {
        double own_sum, own_squares, offset = first_of(p, operands->x, sample, i) - pivot;
        total_of(&c, workspace, sample, i, &own_sum, &own_squares);
        sum += own_sum + c.rows * offset;
        squares += own_squares + offset * (2 * own_sum + c.rows * offset);
    }
    const double shift = sum / (size * c.rows), spread = squares / (size * c.rows) - shift * shift;
    const double variance = spread < 0 ? 0 : spread, inverse = 1 / sqrt(variance + p->epsilon);
    const real *scales = operands->w, *shifts = operands->bias, centre = pivot + shift;
    const double remainder = (pivot - centre) + shift;
    real* y = (real*)operands->y + sample * c.lanes;
    for (long i = first, plane = c.outer * c.lanes; i < first + size; ++i) {
        y[CENTRES * plane + i] = centre;
        y[FACTORS * plane + i] = scales[i] * inverse;
        y[OFFSETS * plane + i] = shifts[i] - remainder * scales[i] * inverse;
        y[REMAINDERS * plane + i] = remainder;
        y[VARIANCES * plane + i] = variance;
    }
}

int run_group_statistics(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const GroupStatistics* p = context;
    const Columns c = p->source;
#pragma omp parallel if (is_worth_threads(&c))
    {
        for (Share share = share_of(spans_of(&c)); share.start < share.stop; ++share.start)
            sum_span(c, operands->x, span_of(&c, share.start, p->type),
                     cleared_sums_of(&c, workspace, share.start));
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
