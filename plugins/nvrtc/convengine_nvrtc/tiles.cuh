// The register tiles of the direct kernels: a thread's tile of outputs, and the patch of inputs that it
// reads.
#pragma once

#include "problem.cuh"

// The indices of a tile or a patch on one axis: `Count` of them, `Gap` apart, starting `First` past an
// origin. Origins lie in [0, LastOrigin], and the tensor ends at `Extent`.
template <int First, int Count, int Gap, int Extent, int LastOrigin>
struct Span {
    static constexpr int first = First, count = Count, last = First + (Count - 1) * Gap;

    __device__ static constexpr int at(int i) { return First + i * Gap; }

    // Whether `origin + offset` is inside the tensor. For a constant offset, the compiler drops each test
    // that cannot fail.
    __device__ static bool holds(int origin, int offset) {
        return (offset >= 0 || origin + offset >= 0) &&
               (LastOrigin + offset < Extent || origin + offset < Extent);
    }
};

// One axis, cut into register tiles of `Size` outputs. `Transposed` passes write the wide tensor, and their
// Size is a multiple of the stride. At stride 1 a tile's outputs lie a dilation apart, so that they share
// inputs.
template <typename A, int Size, bool Transposed, int Taps = A::taps>
struct TiledAxis {
    static constexpr int size = Size, gap = A::stride == 1 ? A::dilation : 1;
    static constexpr int inputs = Transposed ? A::narrow : A::wide,
                         outputs = Transposed ? A::wide : A::narrow;
    static constexpr int tiles = ceil_div(outputs, Size* gap) * gap;

    __device__ static constexpr int tile_origin(int tile) { return tile / gap * Size * gap + tile % gap; }
    __device__ static constexpr int patch_origin(int origin) {
        return Transposed ? unsigned(origin) / A::stride : origin * A::stride;
    }

    static constexpr int last_origin = tile_origin(tiles - 1), reach = (Taps - 1) * A::dilation;
    static constexpr int first = Transposed ? ceil_div(A::before - reach, A::stride) : -A::before;
    static constexpr int last = Transposed ? ((Size - 1) * gap + A::before) / A::stride
                                           : (Size - 1) * gap * A::stride + reach - A::before;
    using Tile = Span<0, Size, gap, outputs, last_origin>;
    using Patch = Span<first, (last - first) / gap + 1, gap, inputs, patch_origin(last_origin)>;

    // The tap that pairs the patch's position `i` with the tile's position `o`, or -1 if there is none.
    __device__ static constexpr int tap(int i, int o) {
        const int from = Patch::at(i), to = Tile::at(o);
        const int distance = A::before + (Transposed ? to - from * A::stride : from - to * A::stride);
        return distance >= 0 && distance <= reach && distance % A::dilation == 0 ? distance / A::dilation
                                                                                 : -1;
    }
};

// Reads the columns `S` of one row, from a pointer to their origin, with zeros for what is outside the
// tensor. `T::across` must divide both the tensor's width and the origin.
template <typename T, typename S, int Channels>
__device__ inline void read_row(float (&values)[S::count][Channels], const typename T::Element* row,
                                int origin, bool row_inside, int zero_point = 0) {
    if constexpr (T::across > 1) {
        UNROLL (c, Channels)
#pragma unroll
            for (int x = floor_div(S::first, T::across) * T::across; x <= S::last; x += T::across) {
                float vector[T::across];
                load<T::across>(vector, row + c * T::channel + x, row_inside && S::holds(origin, x),
                                zero_point);
                UNROLL (j, T::across)
                    if (x + j >= S::first && x + j <= S::last) values[x + j - S::first][c] = vector[j];
            }
    } else {
        UNROLL (i, S::count)
#pragma unroll
            for (int c = 0; c < Channels; c += T::along)
                load<T::along>(&values[i][c], row + c * T::channel + S::at(i) * T::column,
                               row_inside && S::holds(origin, S::at(i)), zero_point);
    }
}

// Writes those of the columns `S` of one row that are inside the tensor.
template <typename T, typename S, int Channels>
__device__ inline void write_row(typename T::Element* row, const float (&values)[S::count][Channels],
                                 int origin, const Encodings& encodings) {
    if constexpr (T::across > 1) {
        UNROLL (c, Channels)
#pragma unroll
            for (int x = 0; x < S::count; x += T::across) {
                float vector[T::across];
                UNROLL (j, T::across) vector[j] = values[x + j][c];
                if (S::holds(origin, x))
                    store_results<T::across>(encodings, row + c * T::channel + x, vector);
            }
    } else {
        UNROLL (i, S::count)
#pragma unroll
            for (int c = 0; c < Channels; c += T::along)
                if (S::holds(origin, S::at(i)))
                    store_results<T::along>(encodings, row + c * T::channel + S::at(i) * T::column,
                                            &values[i][c]);
    }
}

// The thread's unit (set of channels) in its block, which has UNITS units by LANES tiles. Neighbouring
// threads differ in whichever of the two is closer in memory.
__device__ inline int unit_in_block() {
    return CHANNELS_INNERMOST ? threadIdx.x % UNITS : threadIdx.x / LANES;
}
// The thread's tile in its block.
__device__ inline int lane_in_block() {
    return CHANNELS_INNERMOST ? threadIdx.x / UNITS : threadIdx.x % LANES;
}
