// result = activation(conv_scale * source + side_scale * side + bias), between any strides and types.
//
// Shapes, strides and scales are arguments, so one build serves many tensors. The source or the side
// input may be the result itself, as each element is read and then written by one thread.
//
// A thread writes LANES aligned neighbours of the result, which may span several short axes. Each operand
// that is present is defined as `type, Reading`, to say how it holds the values for those lanes.
// Outside any of the LIMITS the source counts as zero or, with CLIPS, nothing is written. With CLIPS or
// a source that is not gathered, a thread's lanes are all inside or all outside.
//
// ACROSS = 0: the RANK axes count threads.
// ACROSS > 0: they count elements. Axis 0 is the result's innermost and axis 1 the source's, which is read
//             ACROSS at a time. A block transposes one TILE x TILE square of the two in shared memory, so
//             that both its reads and its writes are coalesced. There are no limits.
//
// Also defined: THREADS, INDEX (holds any offset), MATH and ACTIVATION.

#include <numbers.cuh>

using Index = INDEX;
using Unsigned = unsigned INDEX;

// The rows of the table of steps. Each operand's offset and each limit's coordinate is a sum over the axes,
// with one row of steps.
enum Row { kResult, kSource, kBias, kSide, kFirstLimit, kRows = kFirstLimit + LIMITS };
// How an operand holds the values of a thread's lanes: contiguously, as one value, or at any offsets.
enum Reading { kVector, kBroadcast, kGather };

// The kernel's parameter, as elementwise.py packs it.
struct Arguments {
    void* address[kFirstLimit];
    double conv_scale, side_scale, alpha, beta;
    long long count;  // The number of threads, or of tiles.
    long long tiled_extent[2];
    long long counts[RANK];      // On each axis: threads, elements or tiles.
    long long reciprocal[RANK];  // 2 ** shift / count, for a division by multiplication, exact below 2 ** 31.
    long long shift[RANK];
    long long step[kRows][RANK];
    long long lane[kRows][LANES];
    long long limit[kRows];
};

// The coordinates of a thread, an element or a tile on the RANK axes.
struct Position {
    Index at[RANK];

    __device__ Position(const Arguments& a, Unsigned number) {
        UNROLL (axis, RANK - 1) {
            const Unsigned rest =
                sizeof(Index) > 4
                    ? number / a.counts[axis]
                    : (unsigned long long)number * unsigned(a.reciprocal[axis]) >> unsigned(a.shift[axis]);
            at[axis] = number - rest * Unsigned(a.counts[axis]);
            number = rest;
        }
        at[RANK - 1] = number;
    }

    __device__ Index sum(const Arguments& a, int row) const {
        Index total = 0;
        UNROLL (axis, RANK) total += at[axis] * Index(a.step[row][axis]);
        return total;
    }

    __device__ bool is_inside(const Arguments& a, int lane) const {
        bool inside = true;
#pragma unroll
        for (int row = kFirstLimit; row < kRows; ++row)
            inside &= Unsigned(sum(a, row) + Index(a.lane[row][lane])) < Unsigned(a.limit[row]);
        return inside;
    }
};

// Addresses and reads one operand at a Position.
template <Row row, typename T, Reading reading>
struct Operand {
    __device__ static T* at(const Arguments& a, const Position& position) {
        return static_cast<T*>(a.address[row]) + position.sum(a, row);
    }

    __device__ static void read(MATH (&values)[LANES], const Arguments& a, const Position& position) {
        const T* first = at(a, position);
        const auto inside = [&](int lane) { return row != kSource || position.is_inside(a, lane); };
        if constexpr (reading == kVector) {
            load<LANES>(values, first, inside(0));
        } else {
            UNROLL (i, LANES) {
                if (reading == kBroadcast && i) values[i] = values[0];
                else load<1>(values + i, first + Index(a.lane[row][i]), inside(i));
            }
        }
    }
};

// Applies the epilogue to a thread's values, and writes them to the result.
__device__ void apply_epilogue_and_store(const Arguments& a, const Position& position,
                                         MATH (&values)[LANES]) {
#ifdef SIDE
    MATH side[LANES];
    Operand<kSide, SIDE>::read(side, a, position);
#endif
#ifdef BIAS
    MATH bias[LANES];
    Operand<kBias, BIAS>::read(bias, a, position);
#endif
    UNROLL (i, LANES) {
        values[i] *= MATH(a.conv_scale);
#ifdef SIDE
        values[i] += MATH(a.side_scale) * side[i];
#endif
#ifdef BIAS
        values[i] += bias[i];
#endif
        values[i] = activate(Activation::ACTIVATION, values[i], MATH(a.alpha), MATH(a.beta));
    }
    store<LANES>(Operand<kResult, RESULT>::at(a, position), values);
}

#if ACROSS

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const Arguments a) {
    __shared__ MATH square[TILE][TILE + 1];  // The odd row length spreads a column over all banks.
    const Position tile(a, blockIdx.x);
    const auto within = [&](int along0, int along1) {
        Position position = tile;
        position.at[0] = tile.at[0] * TILE + along0;
        position.at[1] = tile.at[1] * TILE + along1;
        return position;
    };
    const auto exists = [&](const Position& position) {
        return position.at[0] < Index(a.tiled_extent[0]) && position.at[1] < Index(a.tiled_extent[1]);
    };
    await_earlier_kernels();
    UNROLL (round, TILE * TILE / ACROSS / THREADS) {
        const int first = (round * THREADS + threadIdx.x) * ACROSS;
        const Position position = within(first / TILE, first % TILE);
        load<ACROSS>(&square[first / TILE][first % TILE], Operand<kSource, SOURCE>::at(a, position),
                     exists(position));
    }
    __syncthreads();
    UNROLL (round, TILE * TILE / LANES / THREADS) {
        const int first = (round * THREADS + threadIdx.x) * LANES;
        const Position position = within(first % TILE, first / TILE);
        MATH values[LANES];
        UNROLL (i, LANES) values[i] = square[first % TILE + i][first / TILE];
        if (exists(position)) apply_epilogue_and_store(a, position, values);
    }
}

#else

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const Arguments a) {
    const Unsigned number = (Unsigned)blockIdx.x * THREADS + threadIdx.x;
    await_earlier_kernels();
    if (number >= (Unsigned)a.count) return;
    const Position position(a, number);
    if (CLIPS && !position.is_inside(a, 0)) return;
    MATH values[LANES] = {};
#ifdef SOURCE
    Operand<kSource, SOURCE>::read(values, a, position);
#endif
    apply_epilogue_and_store(a, position, values);
}

#endif
