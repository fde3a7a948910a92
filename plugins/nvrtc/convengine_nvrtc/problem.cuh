// What all kernels know of their problem. Everything but addresses, the batch and the scales is constant.
//
// Every tensor has five axes: a problem with fewer has leading spatial axes of length 1. Offsets within a
// sample fit in an int.
#pragma once

#include <numbers.cuh>

__device__ constexpr int floor_div(int a, int b) { return a / b - (a % b < 0); }
__device__ constexpr int ceil_div(int a, int b) { return floor_div(a + b - 1, b); }
__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

// Splits a number into digits of mixed bases, the least significant first.
struct Digits {
    unsigned rest;

    __device__ int take(unsigned base) {
        const int digit = rest % base;
        rest /= base;
        return digit;
    }
};

struct Arguments {
    void* operand[6];  // x, w, y, bias, side input and packed weights.
    float* workspace;
    int batch;
    int splits;  // How many blocks take turns at the same channels.
    float conv_scale, side_scale, alpha;
};

// `Along` channels or `Across` columns are aligned neighbours in memory. At most one of the two exceeds 1.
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

// The weights, as seen from the channels that a pass reads and writes.
template <typename T, int Group, int Output, int Input, int Plane, int Row, int Column>
struct Weights {
    __device__ static T* at(const Arguments& a, int group, int output, int input, int z, int y, int x) {
        const int offset = group * Group + output * Output + input * Input + z * Plane + y * Row + x * Column;
        return static_cast<T*>(a.operand[1]) + offset;
    }
};

// One spatial axis. Narrow index `i` and tap `t` meet wide index `i * stride + t * dilation - before`.
template <int Wide, int Narrow, int Taps, int Stride, int Dilation, int Before>
struct Axis {
    static constexpr int wide = Wide, narrow = Narrow, taps = Taps;
    static constexpr int stride = Stride, dilation = Dilation, before = Before;
};

using Depth = Axis<DEPTH>;
using Height = Axis<HEIGHT>;
using Width = Axis<WIDTH>;

__device__ inline bool within(int index, int extent) { return unsigned(index) < unsigned(extent); }

template <typename T>
__device__ inline float value_of(const T* element) {
    float value;
    load<1>(&value, element);
    return value;
}

// A block's threads `place(index, fetch(index))` for each index below `count`. Each fetches a batch before
// it places any, so that the loads are in flight together.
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

// The batch that takes `count` in the fewest rounds, and as evenly as it can.
__device__ constexpr int batch_for(int count, int threads, int most) {
    return ceil_div(count, threads * ceil_div(count, threads * most));
}
