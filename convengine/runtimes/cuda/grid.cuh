// Spreads a result's elements over threads, and finds them in other tensors. grid.py packs the numbers.
//
// Shapes and strides are arguments, so one build serves many tensors. A thread writes LANES aligned
// neighbours of the result, which may span several short axes. Each operand's offset, and each of COORDINATES
// further numbers, is a sum over the RANK axes with one row of steps. INDEX holds any of them.
#pragma once

#include <numbers.cuh>

using Index = INDEX;
using Unsigned = unsigned INDEX;

constexpr int kSources = 4;
enum Row {
    kResult,
    kFirstSource,
    kFirstCoordinate = kFirstSource + kSources,
    kRows = kFirstCoordinate + COORDINATES
};
// How an operand holds the values of a thread's lanes: contiguously, as one value, or at any offsets.
enum Reading { kVector, kBroadcast, kGather };

struct Grid {
    void* address[kFirstCoordinate];
    long long count;             // The number of threads, or of tiles.
    long long counts[RANK];      // On each axis: threads or tiles.
    long long reciprocal[RANK];  // 2 ** shift / count, for a division by multiplication, exact below 2 ** 31.
    long long shift[RANK];
    long long step[kRows][RANK];
    long long lane[kRows][LANES];
};

// The place of a thread, an element or a tile on the RANK axes.
struct Position {
    Index at[RANK];

    __device__ Position(const Grid& g, Unsigned number) {
        UNROLL (axis, RANK - 1) {
            const Unsigned rest =
                sizeof(Index) > 4
                    ? number / g.counts[axis]
                    : (unsigned long long)number * unsigned(g.reciprocal[axis]) >> unsigned(g.shift[axis]);
            at[axis] = number - rest * Unsigned(g.counts[axis]);
            number = rest;
        }
        at[RANK - 1] = number;
    }

    __device__ Index sum(const Grid& g, int row) const {
        Index total = 0;
        UNROLL (axis, RANK) total += at[axis] * Index(g.step[row][axis]);
        return total;
    }
};

// Addresses and reads one operand.
template <int row, typename T, Reading reading>
struct Operand {
    using Element = T;

    __device__ static T* at(const Grid& g, const Position& position) {
        return static_cast<T*>(g.address[row]) + position.sum(g, row);
    }

    // A lane that is not `inside` is not read, and gets zero. Only gathered lanes may differ in that.
    template <typename Inside>
    __device__ static void read(MATH (&values)[LANES], const Grid& g, const T* first, Inside inside,
                                int zero_point = 0) {
        if constexpr (reading == kVector) {
            load<LANES>(values, first, inside(0), zero_point);
        } else {
            UNROLL (i, LANES) {
                if (reading == kBroadcast && i) values[i] = values[0];
                else load<1>(values + i, first + Index(g.lane[row][i]), inside(i), zero_point);
            }
        }
    }
};

using Result = Operand<kResult, RESULT>;
