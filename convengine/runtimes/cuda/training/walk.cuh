// How the kernels of a norm divide a dense [sample, row, channel] among their threads.
//
// A thread keeps to one vector of LANES channels, so that their parameters stay in registers. A block has a
// tile of `across` such vectors. The `spans` blocks of a tile take its chunks of rows in turn, so all blocks
// move through the tensor together, and a pass in the other direction starts on what is still in the cache.
#pragma once

#include <columns.cuh>

// The planes of the statistics, each of [sample, channel].
enum Plane { kCentres, kFactors, kOffsets, kRemainders, kVariances };

// The start of a kernel's constants, as norms.py packs it.
struct Cut {
    long long rows;
    int samples, channels, group_channels, spans, tiles, across;
    double alpha, beta, epsilon;

    __device__ long long at(int plane, long long sample, int channel) const {
        return (plane * (long long)samples + sample) * channels + channel;
    }
};

template <typename T>
using Vector = Packet<T, LANES>;

// A load that leaves the elements as they are, so that many in flight take few registers.
template <typename T>
__device__ inline Vector<T> fetch(const T* from) {
    using Words = Packet<unsigned, (sizeof(Vector<T>) + 3) / 4>;
    if constexpr (sizeof(Vector<T>) < 4) return *reinterpret_cast<const Vector<T>*>(from);
    else {
        const Words words = *reinterpret_cast<const Words*>(from);
        Vector<T> vector;
        memcpy(&vector, &words, sizeof vector);
        return vector;
    }
}

// One thread's part of the tensor.
struct Walk {
    const Cut& cut;
    const int tile = blockIdx.x % cut.tiles, span = blockIdx.x / cut.tiles % cut.spans;
    const long long sample = blockIdx.x / cut.tiles / cut.spans;
    const int down = THREADS / cut.across, own_row = threadIdx.x / cut.across,
              vector = threadIdx.x % cut.across;
    const int left = tile * cut.across * LANES, channel = left + vector * LANES;
    const bool exists = own_row < down && channel < cut.channels;

    // Rows count from the tensor's first.
    __device__ long long at(long long row) const { return row * cut.channels + channel; }

    // A mask has a byte for each vector, and keeps those of a tile together.
    __device__ long long in_mask(long long row) const {
        return ((long long)tile * cut.samples * cut.rows + row) * cut.across + vector;
    }

    __device__ void load_plane(MATH (&values)[LANES], const MATH* planes, int plane) const {
        load<LANES>(values, planes + cut.at(plane, sample, channel), exists);
    }

    // Calls `use(read(row), row)` for each of its rows, with the reads of a chunk all in flight at once.
    template <bool Descends, int Batch, typename Read, typename Use>
    __device__ void each(Read read, Use use) const {
        const long long first = sample * cut.rows, end = first + cut.rows;
        const int chunk = Batch * down;
        if (!exists) return;
#pragma unroll 1
        for (long long done = span * chunk + own_row; done < cut.rows; done += cut.spans * chunk) {
            const auto row = [&](int i) {
                return Descends ? end - 1 - done - i * down : first + done + i * down;
            };
            if (done + chunk - down < cut.rows) {
                decltype(read(0)) held[Batch];
                UNROLL (i, Batch) held[i] = read(row(i));
                UNROLL (i, Batch) use(held[i], row(i));
            } else {
#pragma unroll 1
                for (int i = 0; done + i * down < cut.rows; ++i) use(read(row(i)), row(i));
            }
        }
    }

    // Adds up the block's totals for each channel, and writes them to a [sample, channel, span].
    template <typename T>
    __device__ void write_partials(T* partials, const T (&totals)[LANES]) const {
        __shared__ T all[kBlockTotals];
        const T total = fold_block(totals, all, cut.across, [](T x, T y) { return x + y; });
        if (threadIdx.x < cut.across * LANES && left + threadIdx.x < cut.channels)
            partials[cut.at(0, sample, left + threadIdx.x) * cut.spans + span] = total;
    }
};

// The statistics of a thread's channels. Both passes compute the same bits with them, and so agree on which
// side of a corner each element lies.
struct Normaliser {
    MATH centres[LANES], factors[LANES], offsets[LANES];

    __device__ void load_from(const Walk& walk, const MATH* statistics) {
        walk.load_plane(centres, statistics, kCentres), walk.load_plane(factors, statistics, kFactors);
        walk.load_plane(offsets, statistics, kOffsets);
    }
    __device__ MATH operator()(MATH x, int i) const { return fma(x - centres[i], factors[i], offsets[i]); }
};

// The group of one sample whose partial sums a warp adds up, in an order that never varies.
struct Group {
    const Cut& cut;
    const int groups = cut.channels / cut.group_channels, lane = threadIdx.x % 32;
    const unsigned number = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    const long long sample = number / groups;
    const int first = number % groups * cut.group_channels, end = first + cut.group_channels;
    const double count = double(cut.rows) * cut.group_channels;
};

// Sums every `gap`-th of the partial sums from `first` up to `count`, with many loads in flight.
template <typename T>
__device__ inline Moments sum_of(const T* partials, int first, int count, int gap) {
    constexpr int kBatch = 8;
    Moments total = {};
    for (int i = first; i < count; i += kBatch * gap) {
        T held[kBatch];
        UNROLL (j, kBatch) held[j] = i + j * gap < count ? partials[i + j * gap] : T{};
        UNROLL (j, kBatch) total = total + Moments{held[j].first, held[j].second};
    }
    return total;
}
