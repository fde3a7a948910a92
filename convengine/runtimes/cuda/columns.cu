// Sums down the rows of [outer, rows, dense columns]: a reduction, or with MOMENTS a group norm's statistics.
//
// A block takes one span of rows, and `across` vectors of LANES columns. Several spans leave partial results
// for a second launch, which adds them in order, so that the bits never vary.

#include <folds.cuh>

constexpr int kBatch = 4;  // The loads that a thread has in flight.

// The sums of x - pivot and of its square. The pivot is a column's first element, so that a large mean costs
// no digits.
struct Moments {
    double first, second;

    __device__ Moments operator+(const Moments& other) const {
        return {first + other.first, second + other.second};
    }

    // The same for `count` values, about a pivot that is lower by `gap`.
    __device__ Moments moved(double gap, double count) const {
        return {first + count * gap, second + gap * (2 * first + count * gap)};
    }
};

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

// Calls `visit(values)` for the vector at `first` of every `gap`-th of `count` rows.
template <typename Visit>
__device__ inline void walk(const Arguments& a, const ELEMENT* first, int count, int gap, Visit visit) {
#pragma unroll 2
    for (int row = 0; row < count; row += kBatch * gap) {
        MATH values[kBatch][LANES];
        UNROLL (i, kBatch)
            load<LANES>(values[i], first + (row + i * gap) * a.row_stride, row + i * gap < count);
        UNROLL (i, kBatch)
            if (row + i * gap < count) visit(values[i]);
    }
}

// Joins the totals of the threads that have the same columns, and gives thread t that of the block's column
// t.
template <typename T, typename Join>
__device__ inline T fold_block(const T (&totals)[LANES], int across, Join join) {
    __shared__ T all[THREADS * LANES];
    const int width = across * LANES, parts = THREADS / width, count = THREADS / across * width;
    UNROLL (i, LANES) all[threadIdx.x * LANES + i] = totals[i];
    __syncthreads();
    T total = all[threadIdx.x];
    if (threadIdx.x < parts * width) {
        for (int i = threadIdx.x + parts * width; i < count; i += parts * width) total = join(total, all[i]);
        all[threadIdx.x] = total;
    }
    __syncthreads();
    if (threadIdx.x < width)
        for (int part = 1; part < parts; ++part) total = join(total, all[threadIdx.x + part * width]);
    return total;
}

extern "C" __global__ void __launch_bounds__(THREADS) fold(const Arguments a) {
    const unsigned tile = blockIdx.x % a.tiles, span = blockIdx.x / a.tiles % a.spans;
    const long long outer = blockIdx.x / a.tiles / a.spans, left = (long long)tile * a.across * LANES;
    const int down = THREADS / a.across, own_row = threadIdx.x / a.across;
    const long long column = left + threadIdx.x % a.across * LANES, top = span * a.span_rows;
    const int span_rows = a.rows - top < a.span_rows ? a.rows - top : a.span_rows;
    const int count = own_row < down && column < a.columns ? span_rows - own_row : 0;
    const ELEMENT* const corner = a.source + outer * a.outer_stride + column;
    const ELEMENT* const first = corner + (top + own_row) * a.row_stride;
    const bool writes = threadIdx.x < a.across * LANES && left + threadIdx.x < a.columns;
    await_earlier_kernels();
#if MOMENTS
    // A thread sums about its own first values, so that one stray pivot spoils little.
    MATH pivots[LANES], own[LANES], sums[LANES] = {}, squares[LANES] = {};
    load<LANES>(pivots, corner, count > 0), load<LANES>(own, first, count > 0);
    walk(a, first, count, down, [&](const MATH(&values)[LANES]) {
        UNROLL (i, LANES) {
            const MATH gap = values[i] - own[i];
            sums[i] += gap, squares[i] += gap * gap;
        }
    });
    const double taken = count > 0 ? (count + down - 1) / down : 0;
    Moments totals[LANES];
    UNROLL (i, LANES) totals[i] = Moments{sums[i], squares[i]}.moved(double(own[i]) - pivots[i], taken);
    const Moments total = fold_block(totals, a.across, [](Moments x, Moments y) { return x + y; });
    if (writes) a.partials[(outer * a.spans + span) * a.columns + left + threadIdx.x] = total;
#else
    using F = Fold<FOLD>;
    MATH totals[LANES];
    UNROLL (i, LANES) totals[i] = F::start();
    walk(a, first, count, down, [&](const MATH(&values)[LANES]) {
        UNROLL (i, LANES) totals[i] = F::join(totals[i], F::term(values[i]));
    });
    const MATH total = a.finish(fold_block(totals, a.across, [](MATH x, MATH y) { return F::join(x, y); }));
    if (writes) store<1>(a.result + (outer * a.spans + span) * a.result_stride + left + threadIdx.x, &total);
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
    if (threadIdx.x == 0) prefetch(a.scale + left), prefetch(a.shift + left);
    await_earlier_kernels();
    const double pivot = pivot_of(0);
    Moments total = {};
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < a.spans * a.group_columns; i += THREADS) {
        const unsigned span = i / a.group_columns, column = i % a.group_columns;
        const Moments part = a.partials[(outer * a.spans + span) * a.columns + left + column];
        total = total + part.moved(pivot_of(column) - pivot, span ? 0 : a.rows);
    }
    const double gap = fold_team<THREADS, Sum>(total.first) * a.finish.factor;
    const double variance = larger(fold_team<THREADS, Sum>(total.second) * a.finish.factor - gap * gap, 0.0);
    const MATH centre = pivot + gap;
    const double remainder = pivot - centre + gap, inverse = 1 / sqrt(variance + a.epsilon);
    for (unsigned column = left + threadIdx.x; column < left + a.group_columns; column += THREADS) {
        const double factor = a.scale[column] * inverse;
        const double planes[] = {centre, factor, a.shift[column] - remainder * factor, remainder, variance};
        UNROLL (i, 5) a.result[(i * a.outers + outer) * a.columns + column] = planes[i];
    }
}

#endif
