// How a block of THREADS sums down some rows of `across` vectors, each of LANES columns.
#pragma once

#include <folds.cuh>

constexpr int kBlockTotals = THREADS * (LANES + 1);

// The sums of x - pivot and of its square.
struct alignas(16) Moments {
    double first, second;

    __device__ Moments operator+(const Moments& other) const {
        return {first + other.first, second + other.second};
    }

    // The same for `count` values, about a pivot that is lower by `gap`.
    __device__ Moments moved(double gap, double count) const {
        return {first + count * gap, second + gap * (2 * first + count * gap)};
    }
};

__device__ inline Moments of_lane_across(Moments own, int gap) {
    return {of_lane_across(own.first, gap), of_lane_across(own.second, gap)};
}

// One thread's vectors: those of every `gap`-th of `count` rows.
struct Rows {
    static constexpr int kBatch = 4;  // The loads that are in flight.
    const ELEMENT* first;
    long long stride;
    int count, gap;

    // Calls `visit(values, row)` for each.
    template <typename Visit>
    __device__ void each(Visit visit) const {
#pragma unroll 2
        for (int row = 0; row < count; row += kBatch * gap) {
            MATH values[kBatch][LANES];
            UNROLL (i, kBatch)
                load<LANES>(values[i], first + (row + i * gap) * stride, row + i * gap < count);
            UNROLL (i, kBatch)
                if (row + i * gap < count) visit(values[i], row + i * gap);
        }
    }
};

// Joins the totals of the threads that have the same columns, and gives thread t that of the block's column
// t. `all` is shared memory for kBlockTotals of them.
template <typename T, typename Join>
__device__ inline T fold_block(const T (&totals)[LANES], T* all, int across, Join join) {
    const int width = across * LANES, parts = THREADS / width, count = THREADS / across * width;
    const auto at = [&](unsigned i) -> T& { return all[i + i / LANES]; };  // The gaps spread the banks.
    UNROLL (i, LANES) at(threadIdx.x * LANES + i) = totals[i];
    __syncthreads();
    T total = at(threadIdx.x);
    if (threadIdx.x < parts * width) {
#pragma unroll 4
        for (int i = threadIdx.x + parts * width; i < count; i += parts * width) total = join(total, at(i));
        at(threadIdx.x) = total;
    }
    __syncthreads();
    if (threadIdx.x < width)
#pragma unroll 4
        for (int part = 1; part < parts; ++part) total = join(total, at(threadIdx.x + part * width));
    return total;
}

// Likewise for the moments about `pivots`. A thread sums about its own first values, and only then in
// float64.
__device__ inline Moments moments_of_block(const Rows& rows, const MATH (&pivots)[LANES], Moments* all,
                                           int across) {
    MATH own[LANES], sums[LANES] = {}, squares[LANES] = {};
    load<LANES>(own, rows.first, rows.count > 0);
    rows.each([&](const MATH(&values)[LANES], int) {
        UNROLL (i, LANES) {
            const MATH gap = values[i] - own[i];
            sums[i] += gap, squares[i] += gap * gap;
        }
    });
    const double taken = rows.count > 0 ? (rows.count + rows.gap - 1) / rows.gap : 0;
    Moments totals[LANES];
    UNROLL (i, LANES) totals[i] = Moments{sums[i], squares[i]}.moved(double(own[i]) - pivots[i], taken);
    return fold_block(totals, all, across, [](Moments x, Moments y) { return x + y; });
}
