// The split-K reduction of a backward-filter pass. Thread blocks that have the same channels each store a
// float32 partial sum of dw in the workspace. A second kernel adds those in a fixed order, so that the result
// is deterministic.
//
// A partial sum has the layout in which its writers coalesce: with TAPS_OUTERMOST it is [tap][narrow
// channel][wide channel of the group], and otherwise the narrow channel is outermost.
#pragma once

#include "problem.cuh"

constexpr int kTaps = Depth::taps * Height::taps * Width::taps;
constexpr int kGradients = GROUPS * OUTPUTS * kTaps * INPUTS;

// Stores one element of a partial sum. `output` counts the narrow channels of all groups.
__device__ inline void store_partial(const Arguments& a, int partial, int output, int input, int z, int y,
                                     int x, float sum) {
    const int tap = (z * Height::taps + y) * Width::taps + x;
    const int row = TAPS_OUTERMOST ? tap * GROUPS * OUTPUTS + output : output * kTaps + tap;
    a.workspace[(long long)partial * kGradients + row * INPUTS + input] = sum;
}

// Adds the partial sums and writes dw. A thread block takes 32 elements, and each of its REDUCE_WARPS warps
// takes some of the partial sums.
template <int PartialsPerSplit>
__device__ inline void sum_partials(const Arguments& a) {
    __shared__ float sums[REDUCE_WARPS][32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, index = blockIdx.x * 32 + lane;
    await_earlier_kernels();
    float sum = 0;
    if (index < kGradients) {
#pragma unroll 8
        for (int partial = warp; partial < a.splits * PartialsPerSplit; partial += REDUCE_WARPS)
            sum += a.workspace[(long long)partial * kGradients + index];
    }
    sums[warp][lane] = sum;
    __syncthreads();
    if (warp || index >= kGradients) return;
#pragma unroll
    for (int other = 1; other < REDUCE_WARPS; ++other) sum += sums[other][lane];

    Digits digits{unsigned(index)};
    const int input = digits.take(INPUTS), inner = digits.take(TAPS_OUTERMOST ? GROUPS * OUTPUTS : kTaps);
    const int output = TAPS_OUTERMOST ? inner : digits.rest;
    Digits tap{TAPS_OUTERMOST ? digits.rest : inner};
    const int x = tap.take(Width::taps), y = tap.take(Height::taps);
    store<1>(Weights<WEIGHTS>::at(a, output / OUTPUTS, output % OUTPUTS, input, tap.rest, y, x), &sum);
}
