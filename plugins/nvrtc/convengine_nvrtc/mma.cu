// Forward and backward-data passes as an implicit GEMM on the tensor cores, for groups with few channels.
// Tensors may have any strides. It needs sm_80, and a transposed pass must not have both a stride and a
// dilation on one axis.
//
// A thread block takes kMergedGroups merged groups (see staging.cuh) and CHUNKS chunks of their output
// channels, and keeps those weights in shared memory as MMA fragments. A chunk is WARP_OCTETS octets, and an
// octet is 8 channels: the N of one MMA. The block strides over threadblock tiles of ROWS x COLUMNS output
// positions, and stages the input patch of each in shared memory. A warp tile is one chunk at 2 * WARP_ROWS x
// 8 positions.
//
// K runs over the words of each filter row in the staged patch, in K-blocks of 8 words. With fewer than four
// WORDS in a pixel, pixels follow each other without a gap, so the three channels of a first layer waste
// little. Rows of positions reuse each other's input fragments.
//
// A transposed pass is computed as a forward one whose outputs are the channels of all phases of the stride.

#include "epilogue.cuh"
#include "staging.cuh"

using Input = Tensor<INPUT>;

// Maps the GEMM's positions and filter steps on one axis to indices of the tensors. Position `q` and step `u`
// read input `q * stride + u * gap - Lead`. Phase `p` of that position is output `q * phases + p - Shift`.
template <typename A, int Positions, int Steps, int Lead, int Shift>
struct AxisMap {
    static constexpr int positions = Positions, steps = Steps, gap = A::dilation;
    static constexpr int stride = TRANSPOSED ? 1 : A::stride, phases = TRANSPOSED ? A::stride : 1;
    static constexpr int inputs = TRANSPOSED ? A::narrow : A::wide,
                         outputs = TRANSPOSED ? A::wide : A::narrow;

    __device__ static int input(int position) { return position * stride - Lead; }
    __device__ static int output(int position, int phase) { return position * phases + phase - Shift; }
    __device__ static constexpr int span(int positions, int steps) {
        return (positions - 1) * stride + (steps - 1) * gap + 1;
    }

    // The filter's tap for a step and a phase, or -1 if there is none.
    __device__ static int tap(int step, int phase) {
        const int tap = TRANSPOSED ? ((Lead - step * gap) * phases + phase - Shift + A::before) / gap : step;
        return step < Steps && within(tap, A::taps) ? tap : -1;
    }
};

// The _WALK macros hold an AxisMap's arguments. Their names are part of the packing key.
using Z = AxisMap<Depth, DEPTH_WALK>;
using Y = AxisMap<Height, HEIGHT_WALK>;
using X = AxisMap<Width, WIDTH_WALK>;

constexpr int kInputs = MERGED * INPUTS, kOutputs = MERGED * OUTPUTS;  // Of a merged group.
constexpr int kChunk = 8 * WARP_OCTETS;
constexpr int kChunks = ceil_div(Z::phases * Y::phases * X::phases * kOutputs, kChunk);
constexpr int kFilterChunks = kMergedGroups * CHUNKS;
constexpr int kKBlocks = ceil_div(X::steps * WORDS, 8);       // The MMAs along one filter row.
constexpr int kRun = smaller(2 * WARP_OCTETS, 4 * kPerWord);  // Neighbouring outputs that one thread holds.
constexpr int kVector = smaller(kRun, Output::along);

using Staged =
    SharedTile<Input, Z::steps, Y::span(ROWS, Y::steps), X::span(COLUMNS, ceil_div(8 * kKBlocks, WORDS)),
               kMergedGroups, kInputs, WORDS, PITCH>;
using Fragment = Packet<unsigned, 2>;
using Filter = Fragment[Z::steps][kKBlocks][Y::steps][WARP_OCTETS][32];
constexpr int kFragments = kFilterChunks * sizeof(Filter) / sizeof(Fragment);

// The merged groups and chunks of output channels that one thread block takes.
struct ChannelBlock {
    static constexpr int count = GROUPS / MERGED / kMergedGroups * (kChunks / CHUNKS);
    int first_merged_group, first_chunk;

    __device__ explicit ChannelBlock(int number)
        : first_merged_group(number / (kChunks / CHUNKS) * kMergedGroups),
          first_chunk(number % (kChunks / CHUNKS) * CHUNKS) {}
};

// The channel and stride phases that one accumulator of a chunk belongs to. The MMA's columns are permuted so
// that each thread holds neighbouring channels, and can store vectors.
struct OutputChannel {
    int channel, x, y, z;  // The channel is within the merged group. Past the last output, z >= Z::phases.

    __device__ OutputChannel(int chunk, int quarter, int held) {
        Digits digits{unsigned(chunk * kChunk + held / kRun * 4 * kRun + quarter * kRun + held % kRun)};
        channel = digits.take(kOutputs), x = digits.take(X::phases), y = digits.take(Y::phases),
        z = digits.rest;
    }
};

// Gathers one lane's weights for one MMA, with zeros outside the filter and between merged groups.
__device__ Fragment fragment_of(const Arguments& a, const ChannelBlock& channels, unsigned index) {
    Digits digits{index};
    const int quarter = digits.take(4), column = digits.take(8), octet = digits.take(WARP_OCTETS);
    const int row = digits.take(Y::steps), k_block = digits.take(kKBlocks), plane = digits.take(Z::steps);
    const OutputChannel to(channels.first_chunk + digits.take(CHUNKS), column / 2, 2 * octet + column % 2);
    const int group = (channels.first_merged_group + digits.rest) * MERGED + to.channel / OUTPUTS;
    const int z = to.z < Z::phases ? Z::tap(plane, to.z) : -1, y = Y::tap(row, to.y);
    Fragment fragment = {};
    UNROLL (half, 2)
        UNROLL (part, kPerWord) {
            const int word = 8 * k_block + 4 * half + quarter, x = X::tap(word / WORDS, to.x);
            const int input = word % WORDS * kPerWord + part - to.channel / OUTPUTS * INPUTS;
            const auto* weight = Weights<WEIGHTS>::at(a, group, to.channel % OUTPUTS, input, z, y, x);
            fragment.lane[half] |= bits_of(weight, (z | y | x) >= 0 && within(input, INPUTS), part);
        }
    return {rounded<Element>(fragment.lane[0]), rounded<Element>(fragment.lane[1])};
}

// Writes the fragments of every channel block to the packed weights, so that later calls only copy them.
extern "C" __global__ void pack(const Arguments a) {
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    await_earlier_kernels();
    if (index < ChannelBlock::count * kFragments)
        static_cast<Fragment*>(a.operand[5])[index] =
            fragment_of(a, ChannelBlock(index / kFragments), index % kFragments);
}

using Sums = Sum[WARP_ROWS][WARP_OCTETS][4];

// Starts each sum at minus what an input that is all zero point would give.
__device__ void subtract_zero_point(Sums& sums, const Filter& filter, int zero_point) {
    const unsigned word = repeated(zero_point);
    Sum totals[WARP_OCTETS][4] = {};
    const Fragment* const own = reinterpret_cast<const Fragment*>(&filter) + threadIdx.x % 32;
#pragma unroll 4
    for (int step = 0; step < Z::steps * kKBlocks * Y::steps; ++step)
        UNROLL (octet, WARP_OCTETS)
            multiply(totals[octet], {word, word, word, word}, own[(step * WARP_OCTETS + octet) * 32].lane);
    UNROLL (row, WARP_ROWS)
        UNROLL (octet, WARP_OCTETS)
            UNROLL (i, 4) sums[row][octet][i] = -totals[octet][i % 2];
}

// Computes one warp tile. An MMA's 16 positions are 8 columns of two rows that are WARP_ROWS apart. So the
// input fragment that one row of positions uses with a filter row is, register for register, the one that the
// next row uses with an earlier filter row.
__device__ void accumulate(Sums& sums, const unsigned* corner, const Filter& filter) {
    constexpr int kSpan = Y::span(WARP_ROWS, Y::steps),
                  kKBlockUnroll = kKBlocks * Y::steps <= 24 ? kKBlocks : 1;
    const int lane = threadIdx.x % 32;
    corner += lane / 4 * X::stride * PITCH + lane % 4;
#pragma unroll 1
    for (int plane = 0; plane < Z::steps; ++plane)
#pragma unroll kKBlockUnroll
        for (int k_block = 0; k_block < kKBlocks; ++k_block) {
            unsigned inputs[kSpan][4];
            UNROLL (i, kSpan)
                UNROLL (part, 4) {
                    const int word = 8 * k_block + part / 2 * 4, row = i + part % 2 * WARP_ROWS * Y::stride;
                    inputs[i][part] = corner[plane * Staged::plane + row * Staged::row +
                                             word / WORDS * X::gap * PITCH + word % WORDS];
                }
            UNROLL (step, Y::steps)
                UNROLL (octet, WARP_OCTETS) {
                    const Fragment weights = filter[plane][k_block][step][octet][lane];
                    UNROLL (row, WARP_ROWS)
                        multiply(sums[row][octet], inputs[row * Y::stride + step * Y::gap], weights.lane);
                }
        }
}

// Applies the epilogue to a warp tile, and stores what lies inside the output.
__device__ void write(const Sums& sums, const Arguments& a, const Table& table, int merged_group, int chunk,
                      int sample, int plane, int top, int left) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int held = 0; held < 2 * WARP_OCTETS; held += kVector) {
        const OutputChannel to(chunk, lane % 4, held);
        const int channel = merged_group * kOutputs + to.channel;
        const int z = Z::output(plane, to.z), x = X::output(left + lane / 4, to.x);
        if (to.z >= Z::phases || !within(z, Z::outputs) || !within(x, X::outputs)) continue;
        Affine affines[kVector];
        UNROLL (c, kVector) affines[c] = Affine(a, channel + c);
        UNROLL (row, 2 * WARP_ROWS) {
            const int y = Y::output(top + row, to.y);
            if (!within(y, Y::outputs)) continue;
            float values[kVector] = {};
#ifdef SIDE
            constexpr int kSide = smaller(kVector, Tensor<SIDE>::along);
#pragma unroll
            for (int c = 0; c < kVector; c += kSide)
                load<kSide>(values + c, Tensor<SIDE>::at(a, sample, channel + c, z, y, x), true,
                            a.encodings.side_zero_point);
#endif
            UNROLL (c, kVector) {
                const float sum = sums[row % WARP_ROWS][(held + c) / 2][row / WARP_ROWS * 2 + (held + c) % 2];
                values[c] = apply_epilogue(a, sum, affines[c], values[c], table);
            }
            store_results<kVector>(a.encodings, Output::at(a, sample, channel, z, y, x), values);
        }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT)
    convolve(const __grid_constant__ Arguments a) {
    unsigned* const shared_tile = dynamic_shared<unsigned>();
    Fragment* const fragments = reinterpret_cast<Fragment*>(shared_tile + Staged::words);
    const int number = blockIdx.x % ChannelBlock::count, split = blockIdx.x / ChannelBlock::count;
    const ChannelBlock channels(number);
    __shared__ Table table;
    const Table::Part entries = a.encodings.fetch();
    const int zero_point = a.encodings.x_zero_point;
    if constexpr (PREPACKED) {
        const Fragment* packed = static_cast<const Fragment*>(a.operand[5]) + number * kFragments;
        for (int i = 2 * threadIdx.x; i < kFragments; i += 2 * kThreads)
            start_copy(fragments + i, packed + i, true);
        Affine::prefetch(a, channels.first_merged_group * kOutputs);
        await_earlier_kernels();
    } else {
        await_earlier_kernels();
        move_in_batches<kThreads, batch_for(kFragments, kThreads, 6)>(
            kFragments, [&](int i) { return fragment_of(a, channels, i); },
            [&](int i, Fragment f) { fragments[i] = f; });
    }

    constexpr int kAcross = ceil_div(X::positions, COLUMNS), kDown = ceil_div(Y::positions, ROWS);
    for (unsigned tile = split; tile < a.batch * Z::positions * kDown * kAcross; tile += a.splits) {
        Digits digits{tile};
        const int left = digits.take(kAcross) * COLUMNS, top = digits.take(kDown) * ROWS;
        const int plane = digits.take(Z::positions), sample = digits.rest;
        Staged::fill<Z::inputs, Y::inputs, X::inputs>(
            shared_tile, Input::at(a, sample, channels.first_merged_group * kInputs), Z::input(plane),
            Y::input(top), X::input(left), Z::gap, zero_point);
        if (tile == split) a.encodings.share(table, entries);
        await_shared_tiles();
#pragma unroll 1
        for (int warp_tile = threadIdx.x / 32;
             warp_tile < kFilterChunks * (ROWS / 2 / WARP_ROWS) * (COLUMNS / 8); warp_tile += WARPS) {
            Digits parts{unsigned(warp_tile)};
            const int filter_chunk = parts.take(kFilterChunks), x = parts.take(COLUMNS / 8) * 8,
                      y = parts.rest * 2 * WARP_ROWS;
            if (left + x >= X::positions || top + y >= Y::positions) continue;
            const Filter& filter = reinterpret_cast<const Filter*>(fragments)[filter_chunk];
            Sums sums = {};
            if (zero_point) subtract_zero_point(sums, filter, zero_point);
            accumulate(sums,
                       shared_tile + y * Y::stride * Staged::row + x * X::stride * PITCH +
                           filter_chunk / CHUNKS * WORDS,
                       filter);
            write(sums, a, table, channels.first_merged_group + filter_chunk / CHUNKS,
                  channels.first_chunk + filter_chunk % CHUNKS, sample, plane, top + y, left + x);
        }
        __syncthreads();
    }
}
