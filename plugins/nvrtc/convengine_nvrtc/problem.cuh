// The problem as the kernels that are compiled for one shape see it. Everything but the addresses, the batch
// size and the scales is a compile-time constant, from a macro that geometry.py defines.
//
// Every tensor has five axes: a problem with fewer has leading spatial axes of length 1. Offsets within a
// sample must fit in an int.
#pragma once

#include "indices.cuh"

// The one parameter of every kernel, as launch.py packs it.
struct Arguments {
    void* operand[6];  // x, w, y, bias, side input and packed weights.
    const float* w_scale;
    float* workspace;
    int batch;
    int splits;  // How many thread blocks divide the tiles of the same channels among them.
    float alpha, beta;
    Encodings encodings;
};

// An activation tensor with constant strides, whose address is operand `Slot`. One aligned vector access can
// take `Along` channels or `Across` columns. At most one of the two exceeds 1.
template <int Slot, typename T, long long Sample, int Channel, int Plane, int Row, int Column, int Along,
          int Across>
struct Tensor {
    using Element = T;
    static constexpr int channel = Channel, row = Row, column = Column, along = Along, across = Across;

    __device__ static int offset(int c, int z, int y, int x) {
        return c * Channel + z * Plane + y * Row + x * Column;
    }

    __device__ static T* at(const Arguments& a, int n, int c, int z = 0, int y = 0, int x = 0) {
        return static_cast<T*>(a.operand[Slot]) + n * Sample + offset(c, z, y, x);
    }
};

// The weights with constant strides, indexed by the channels that the pass writes and reads.
template <typename T, int Group, int Output, int Input, int Plane, int Row, int Column>
struct Weights {
    using Element = T;

    __device__ static T* at(const Arguments& a, int group, int output, int input, int z, int y, int x) {
        const int offset = group * Group + output * Output + input * Input + z * Plane + y * Row + x * Column;
        return static_cast<T*>(a.operand[1]) + offset;
    }
};

// The geometry of one spatial axis. Narrow index `i` and tap `t` pair with wide index `i * stride + t *
// dilation - before`.
template <int Wide, int Narrow, int Taps, int Stride, int Dilation, int Before>
struct Axis {
    static constexpr int wide = Wide, narrow = Narrow, taps = Taps;
    static constexpr int stride = Stride, dilation = Dilation, before = Before;
};

using Depth = Axis<DEPTH>;
using Height = Axis<HEIGHT>;
using Width = Axis<WIDTH>;

// Runs `put(index, fetch(index))` for each index below `count`, over a block's threads. Each thread fetches a
// whole batch before it stores any, so that the loads are in flight together.
template <int Threads, int Batch, typename Fetch, typename Put>
__device__ inline void move_in_batches(int count, Fetch fetch, Put put) {
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += Threads * Batch) {
        decltype(fetch(0)) values[Batch];
        UNROLL (i, Batch) values[i] = fetch(smaller(first + i * Threads, count - 1));
        UNROLL (i, Batch)
            if (first + i * Threads < count) put(first + i * Threads, values[i]);
    }
}

// The batch size, up to `most`, that covers `count` in the fewest rounds, and as evenly as it can.
__device__ constexpr int batch_for(int count, int threads, int most) {
    return ceil_div(count, threads * ceil_div(count, threads * most));
}
