// The types of a convolution's operands, and what its integers stand for. The module
// plugin_api/quantized.py gives the macros, and packs an Encodings.
//
// QUANTIZED is defined for a quantized problem, with RESULT_ELEMENT, SIDE_ELEMENT, ROUNDS_SUMS and HAS_TABLE.
// For any other, an Encodings changes nothing, so one kernel serves both.
#pragma once

#include <numbers.cuh>

#ifdef QUANTIZED

template <typename Element>
struct OperandsOf {
    using Weight = int8;
    using Result = RESULT_ELEMENT;
    using Side = SIDE_ELEMENT;
    using Sum = int;
};

constexpr bool kQuantized = true;

// The entries of a table, for a place in shared memory.
struct Table {
    unsigned words[HAS_TABLE ? 64 : 1];
};

struct alignas(8) Encodings {
    float unit;        // Times a channel's `w_scale`, it is what 1 in a sum stands for.
    float side_scale;  // The epilogue's, times that of the side input's integers.
    int x_zero_point, side_zero_point;
    Encoder y, sums;      // The zero points of the sums and the entries are those of uint8.
    float rounded_scale;  // These two are the table's, or else the sums'.
    int rounded_zero_point;
    Table table;

    // A block's threads call this together, and a barrier must follow.
    __device__ void share(Table& shared) const {
        if (HAS_TABLE)
            for (unsigned i = threadIdx.x; i < 64; i += blockDim.x) shared.words[i] = table.words[i];
    }

    // A sum with its bias, as the rest of the epilogue takes it.
    __device__ float rounded(float value, const Table& shared) const {
        if (!ROUNDS_SUMS) return value;
        const unsigned least = kWholeBits - sums.zero_point;
        value = fmaxf(fmaf(value, sums.factor, kWhole), __uint_as_float(least));
        value = fminf(value, __uint_as_float(least + 255));
        if (!HAS_TABLE) return (value - kWhole) * rounded_scale;
        const uint8* entries = reinterpret_cast<const uint8*>(shared.words);
        load<1>(&value, entries + (__float_as_uint(value) - least), true, rounded_zero_point);
        return value * rounded_scale;
    }
};

#else

template <typename Element>
struct OperandsOf {
    using Weight = Element;
    using Result = Element;
    using Side = Element;
    using Sum = float;
};

constexpr bool kQuantized = false;

struct Table {};

struct alignas(8) Encodings {
    float unit, side_scale;  // The epilogue's two scales.
    static constexpr int x_zero_point = 0, side_zero_point = 0;

    __device__ void share(Table&) const {}
    __device__ float rounded(float value, const Table&) const { return value; }
};

#endif

// Stores N results.
template <int N, typename T>
__device__ inline void store_results(const Encodings& encodings, T* to, const float* values) {
#ifdef QUANTIZED
    store<N>(to, values, encodings.y);
#else
    store<N>(to, values);
#endif
}
