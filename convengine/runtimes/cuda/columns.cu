// Sums down the rows of [outer, rows, dense columns]: a reduction, or with MOMENTS a group norm's statistics.
//
// A block takes one span of rows, and `across` vectors of LANES columns. Several spans leave partial results
// for a second launch, which adds them in order, so that the bits never vary.

#include <columns.cuh>

// The kernels' parameter, as reductions.py packs it.
struct Arguments {
    RESULT* result;
    const ELEMENT* source;
    const MATH *scale, *shift;
    Moments* partials;  // [outer, span, column].
    long long outers, rows, columns, outer_stride, row_stride, result_stride, span_rows;
    unsigned spans, tiles, across, group_columns;
    double epsilon;
    Finish finish;
};

// What a block adds its threads' totals in, one after another. For 16 bits, float32 has digits to spare.
#if WIDE
using Total = double;
#else
using Total = MATH;
#endif

extern "C" __global__ void __launch_bounds__(THREADS) fold(const Arguments a) {
    const unsigned tile = blockIdx.x % a.tiles, span = blockIdx.x / a.tiles % a.spans;
    const long long outer = blockIdx.x / a.tiles / a.spans, left = (long long)tile * a.across * LANES;
    const int down = THREADS / a.across, own_row = threadIdx.x / a.across;
    const long long column = left + threadIdx.x % a.across * LANES, top = span * a.span_rows;
    const int span_rows = a.rows - top < a.span_rows ? a.rows - top : a.span_rows;
    const int count = own_row < down && column < a.columns ? span_rows - own_row : 0;
    const ELEMENT* const corner = a.source + outer * a.outer_stride + column;
    const Rows rows{corner + (top + own_row) * a.row_stride, a.row_stride, count, down};
    const bool writes = threadIdx.x < a.across * LANES && left + threadIdx.x < a.columns;
    await_earlier_kernels();
#if MOMENTS
    __shared__ Moments all[kBlockTotals];
    MATH pivots[LANES];  // The columns' first elements, so that a large mean costs no digits.
    load<LANES>(pivots, corner, rows.count > 0);
    const Moments total = moments_of_block(rows, pivots, all, a.across);
    if (writes) a.partials[(outer * a.spans + span) * a.columns + left + threadIdx.x] = total;
#else
    using F = Fold<FOLD>;
    __shared__ Total all[kBlockTotals];
    MATH totals[LANES];
    UNROLL (i, LANES) totals[i] = F::start();
    rows.each([&](const MATH(&values)[LANES], int) {
        UNROLL (i, LANES) totals[i] = F::join(totals[i], F::term(values[i]));
    });
    Total wide[LANES];
    UNROLL (i, LANES) wide[i] = totals[i];
    const MATH total =
        a.finish(fold_block(wide, all, a.across, [](Total x, Total y) { return F::join(x, y); }));
    if (writes)
        store<1>(a.result + (outer * a.spans + span) * a.result_stride + left + threadIdx.x, &total,
                 a.finish.encoder);
#endif
}

#if MOMENTS

// A block joins the partial moments of one group of one sample, and writes its part of the five planes.
extern "C" __global__ void __launch_bounds__(THREADS) conclude(const Arguments a) {
    const unsigned groups = a.columns / a.group_columns, left = blockIdx.x % groups * a.group_columns;
    const long long outer = blockIdx.x / groups;
    const auto pivot_of = [&](unsigned column) {
        MATH pivot;
        load<1>(&pivot, a.source + outer * a.outer_stride + left + column);
        return double(pivot);
    };
    const unsigned own = left + threadIdx.x % a.group_columns;
    await_earlier_kernels();
    MATH scale = a.scale[own], shift = a.shift[own];
    const double pivot = pivot_of(0);
    Moments total = {};
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < a.spans * a.group_columns; i += THREADS) {
        const unsigned span = i / a.group_columns, column = i % a.group_columns;
        const Moments part = a.partials[(outer * a.spans + span) * a.columns + left + column];
        total = total + part.moved(pivot_of(column) - pivot, span ? 0 : a.rows);
    }
    total = fold_team<THREADS, Sum>(total);
    const double gap = total.first * a.finish.factor;
    const double variance = larger(total.second * a.finish.factor - gap * gap, 0.0);
    const MATH centre = pivot + gap;
    const double remainder = pivot - centre + gap, inverse = rsqrt(variance + a.epsilon);
    for (unsigned column = left + threadIdx.x; column < left + a.group_columns; column += THREADS) {
        if (column != own) scale = a.scale[column], shift = a.shift[column];
        const double factor = scale * inverse;
        const double planes[] = {centre, factor, shift - remainder * factor, remainder, variance};
        UNROLL (i, 5) a.result[(i * a.outers + outer) * a.columns + column] = planes[i];
    }
}

#endif
