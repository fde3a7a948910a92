// The types of a convolution's operands, and what its integers stand for. The module
// plugin_api/quantized.py gives the macros, and packs an Encodings.
//
// QUANTIZED is defined for a quantized problem, with RESULT_ELEMENT, SIDE_ELEMENT, ROUNDS_SUMS, HAS_TABLE and
// ENDS_WITH_TABLE, which says that the entries are the results.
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
    using Part = Packet<unsigned, 2>;
    Part parts[HAS_TABLE ? 32 : 1];
};

struct alignas(8) Encodings {
    float unit;        // Times a channel's `w_scale`, it is what 1 in a sum stands for.
    float side_scale;  // The epilogue's, times that of the side input's integers.
    int x_zero_point, side_zero_point;
    Encoder y, sums;      // The zero points of the sums and the entries are those of uint8.
    float rounded_scale;  // These two are the table's, or else the sums'.
    int rounded_zero_point;
    Table table;

    // Starts to read this thread's part of the table, in a parameter that is `__grid_constant__`. It takes
    // the way of global memory, since the constant cache would serve one thread at a time.
    __device__ Table::Part fetch(unsigned number = threadIdx.x) const {
        const Table::Part* parts = table.parts;
        if (HAS_TABLE) keep(parts);
        return HAS_TABLE && number < 32 ? parts[number] : Table::Part{};
    }

    // A block's threads call this together, and a barrier must follow.
    __device__ void share(Table& shared, Table::Part fetched) const {
        if (!HAS_TABLE) return;
        if (threadIdx.x < 32) shared.parts[threadIdx.x] = fetched;
#pragma unroll 1
        for (unsigned i = threadIdx.x + blockDim.x; i < 32; i += blockDim.x) shared.parts[i] = fetch(i);
    }

    // A sum with its bias, as the rest of the epilogue takes it.
    __device__ float rounded(float value, const Table& shared) const {
        if (!ROUNDS_SUMS) return value;
        const unsigned least = kWholeBits - sums.zero_point;
        value = fmaxf(fmaf(value, sums.factor, kWhole), __uint_as_float(least));
        value = fminf(value, __uint_as_float(least + 255));
        if (!HAS_TABLE) return (value - kWhole) * rounded_scale;
        const uint8* entry =
            reinterpret_cast<const uint8*>(shared.parts) + int(__float_as_uint(value) - least);
        if (ENDS_WITH_TABLE) return __uint_as_float(*entry);  // For `store_results` alone.
        load<1>(&value, entry, true, rounded_zero_point);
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

struct Table {
    struct Part {};
};

struct alignas(8) Encodings {
    float unit, side_scale;  // The epilogue's two scales.
    static constexpr int x_zero_point = 0, side_zero_point = 0;

    __device__ Table::Part fetch() const { return {}; }
    __device__ void share(Table&, Table::Part) const {}
    __device__ float rounded(float value, const Table&) const { return value; }
};

#endif

// Stores N results.
template <int N, typename T>
__device__ inline void store_results(const Encodings& encodings, T* to, const float* values) {
#if defined(QUANTIZED) && ENDS_WITH_TABLE
    Bytes<N> words = {};
    UNROLL (i, N) words.lane[i / 4] += __float_as_uint(values[i]) << i % 4 * 8;
    *reinterpret_cast<Bytes<N>*>(to) = words;
#elif defined(QUANTIZED)
    store<N>(to, values, encodings.y);
#else
    store<N>(to, values);
#endif
}
