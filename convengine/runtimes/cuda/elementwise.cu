// result = FORMULA(sources), of TERMS terms in the type MATH, between any strides and types (see grid.cuh).
//
// A source may be the result itself, as each element is read and then written by one thread. Each that is
// present is defined as SOURCE0 to SOURCE3, with `type, Reading`, and the others count as zero.
//
// The grid's coordinates are limits on the first source. Outside any of them it counts as zero or, with
// CLIPS, nothing is written. With CLIPS or a source that is not gathered, a thread's lanes are all inside or
// all outside.
//
// ACROSS = 0: the axes count threads. With REPEATS > 1, each takes up to so many places on axis 1, and reads
//             only once the sources that STEADY has a bit for, which do not vary there.
// ACROSS > 0: they count elements. Axis 0 is the result's innermost and axis 1 the first source's, which is
//             read ACROSS at a time. A block transposes one TILE x TILE square of the two in shared memory,
//             so that both its reads and its writes are coalesced. There are no limits.

#include <formula.cuh>
#include <grid.cuh>

// The kernel's parameter, as elementwise.py packs it.
struct Arguments {
    Grid grid;
    long long extent[2];  // Of the first two axes, where they are cut into tiles or repeats.
    long long limit[COORDINATES + 1];
    MATH scalars[TERMS][2];
};

using Values = MATH[kSources][LANES];

__device__ bool is_inside(const Arguments& a, const Position& position, int lane) {
    bool inside = true;
    UNROLL (i, COORDINATES) {
        const Index at =
            position.sum(a.grid, kFirstCoordinate + i) + Index(a.grid.lane[kFirstCoordinate + i][lane]);
        inside &= Unsigned(at) < Unsigned(a.limit[i]);
    }
    return inside;
}

// Reads the source with that number, if `wanted` has its bit.
template <int number, typename T, Reading reading>
__device__ void read(Values& values, const Arguments& a, const Position& position, int wanted, bool exists) {
    using Source = Operand<kFirstSource + number, T, reading>;
    if (wanted >> number & 1)
        Source::read(values[number], a.grid, Source::at(a.grid, position),
                     [&](int lane) { return exists && (number || is_inside(a, position, lane)); });
}

__device__ void read_sources(Values& values, const Arguments& a, const Position& position, int wanted,
                             bool exists = true) {
#ifdef SOURCE0
    read<0, SOURCE0>(values, a, position, wanted, exists);
#endif
#ifdef SOURCE1
    read<1, SOURCE1>(values, a, position, wanted, exists);
#endif
#ifdef SOURCE2
    read<2, SOURCE2>(values, a, position, wanted, exists);
#endif
#ifdef SOURCE3
    read<3, SOURCE3>(values, a, position, wanted, exists);
#endif
}

// Computes a thread's lanes and writes them. The STEADY sources are in `steady`.
__device__ void write(const Arguments& a, const Position& position, const Values& values,
                      const Values& steady) {
    MATH results[LANES];
    UNROLL (i, LANES) {
        MATH all[kSources + TERMS];
        UNROLL (source, kSources) all[source] = (STEADY >> source & 1 ? steady : values)[source][i];
        results[i] = evaluate<Result::Element, FORMULA>(all, kSources, a.scalars);
    }
    store<LANES>(Result::at(a.grid, position), results);
}

#if ACROSS

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const Arguments a) {
    __shared__ MATH square[TILE][TILE + 1];  // The odd row length spreads a column over all banks.
    const Position tile(a.grid, blockIdx.x);
    const auto within = [&](int along0, int along1) {
        Position position = tile;
        position.at[0] = tile.at[0] * TILE + along0;
        position.at[1] = tile.at[1] * TILE + along1;
        return position;
    };
    const auto exists = [&](const Position& position) {
        return position.at[0] < Index(a.extent[0]) && position.at[1] < Index(a.extent[1]);
    };
    await_earlier_kernels();
    UNROLL (round, TILE * TILE / ACROSS / THREADS) {
        const int first = (round * THREADS + threadIdx.x) * ACROSS;
        const Position position = within(first / TILE, first % TILE);
        load<ACROSS>(&square[first / TILE][first % TILE],
                     Operand<kFirstSource, SOURCE0>::at(a.grid, position), exists(position));
    }
    __syncthreads();
    UNROLL (round, TILE * TILE / LANES / THREADS) {
        const int first = (round * THREADS + threadIdx.x) * LANES;
        const Position position = within(first % TILE, first / TILE);
        if (!exists(position)) continue;
        Values values = {};
        UNROLL (i, LANES) values[0][i] = square[first % TILE + i][first / TILE];
        read_sources(values, a, position, ~1);
        write(a, position, values, values);
    }
}

#else

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const Arguments a) {
    const Unsigned number = (Unsigned)blockIdx.x * THREADS + threadIdx.x;
    const Position first(a.grid, number);
    const auto repeat = [&](int i) {
        Position position = first;
        if constexpr (REPEATS > 1) position.at[RANK > 1] += i * Index(a.grid.counts[RANK > 1]);
        return position;
    };
    const auto exists = [&](int i) { return !i || repeat(i).at[RANK > 1] < Index(a.extent[1]); };
    await_earlier_kernels();
    if (number >= (Unsigned)a.grid.count || (CLIPS && !is_inside(a, first, 0))) return;
    Values steady = {}, values[REPEATS] = {};
    read_sources(steady, a, first, STEADY);
    UNROLL (i, REPEATS) read_sources(values[i], a, repeat(i), ~STEADY, exists(i));
    UNROLL (i, REPEATS)
        if (exists(i)) write(a, repeat(i), values[i], steady);
}

#endif
