// The reductions of a graph, and what a team of threads needs to share one.
#pragma once

#include <formula.cuh>

enum class Map { none, abs, square };
enum class Combine { sum, max, min };

// Folds values that `map` has been applied to.
template <Map map, Combine combine>
struct Fold {
    __device__ static MATH start() {
        return combine == Combine::sum ? 0 : combine == Combine::max ? -infinity() : infinity();
    }
    __device__ static MATH term(MATH x) { return map == Map::abs ? fabs(x) : map == Map::square ? x * x : x; }
    template <typename T>
    __device__ static T join(T x, T y) {
        if constexpr (combine == Combine::sum) return x + y;
        else return combine == Combine::max ? larger(x, y) : lesser(x, y);
    }
};

using Sum = Fold<Map::none, Combine::sum>;

// The last step of a reduction.
struct Finish {
    double factor;
    int takes_root;
    float origin;  // The total of a source that is all zero point.
    Encoder encoder;

    __device__ MATH operator()(MATH total) const {
        return takes_root ? sqrt(total) : (total - origin) * MATH(factor);
    }
};

// The value of the lane whose number differs from this one's in the bit `gap`.
template <typename T>
__device__ inline T of_lane_across(T own, int gap) {
    return __shfl_xor_sync(~0u, own, gap);
}

// Gives each of `Team` neighbouring threads the fold of their values. A team is within a warp, or the block.
template <int Team, typename F, typename T>
__device__ inline T fold_team(T value) {
#pragma unroll
    for (int gap = (Team < 32 ? Team : 32) / 2; gap; gap /= 2)
        value = F::join(value, of_lane_across(value, gap));
    if constexpr (Team > 32) {
        __shared__ T totals[Team / 32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
        __syncthreads();
        value = totals[0];
        UNROLL (i, Team / 32 - 1) value = F::join(value, totals[i + 1]);
    }
    return value;
}
