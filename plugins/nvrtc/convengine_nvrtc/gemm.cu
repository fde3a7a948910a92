// A pass of any size (see any_size.cuh) as an implicit GEMM: on the tensor cores with TENSOR_CORES, which
// needs sm_80, and otherwise on the CUDA cores.
//
// A thread block of 2 x 2 warps computes ROWS positions by COLUMNS output channels of one group. It walks the
// terms DEPTH words (see words.cuh) at a time. While it multiplies one pair of tiles in shared memory, the
// next pair is on its way into registers. SOURCE_VECTORS and WEIGHT_VECTORS say that each run of four words
// is an aligned vector in that tensor, and is all inside it or all outside.
//
// The sums leave through shared memory, so that a warp writes neighbours: channels if TARGET_CHANNELS, and
// otherwise positions.

#include "any_size.cuh"
#include "words.cuh"

using Arguments = Pass;

constexpr int kThreads = 128, kPerWord = 4 / sizeof(Element);
constexpr int kPitch = DEPTH + 4;  // So that eight rows fall on different banks.
constexpr int kStage = (ROWS + COLUMNS) * kPitch;
constexpr int kDown = ROWS / 32, kAcross = COLUMNS / 16;  // The MMAs of a warp tile.

using Piece = Packet<unsigned, 4>;
using Quad = Packet<float, 4>;
using Sums = float[kDown][kAcross][4];

// One thread's share of copying a tile of `Count` rows, each a Window or a Filter. It takes the same piece of
// several rows, and so locates each term once.
template <typename Row, int Count, bool Vectors, bool RowsInnermost>
struct Loader {
    static constexpr int kPieces = DEPTH / 4, kGap = kThreads / kPieces, kOwn = Count / kGap;
    const int piece = RowsInnermost ? threadIdx.x / kGap : threadIdx.x % kPieces;
    const int first = RowsInnermost ? threadIdx.x % kGap : threadIdx.x / kPieces;
    Row rows[kOwn];
    Piece held[kOwn];

    template <typename MakeRow>
    __device__ explicit Loader(MakeRow row_at) {
        UNROLL (i, kOwn) rows[i] = row_at(first + i * kGap);
    }

    // Reads its pieces of the tile that starts at that term.
    __device__ void fetch(const Arguments& a, const Phase& phase, int first_term) {
        UNROLL (i, kOwn) held[i] = {};
        UNROLL (e, Vectors ? 1 : 4 * kPerWord) {
            const Term term(a, phase, first_term + piece * 4 * kPerWord + e);
            UNROLL (i, kOwn) {
                const Element* const from = rows[i].address(term);
                const bool inside = rows[i].holds(a, term);
                if (!Vectors) held[i].lane[e / kPerWord] |= bits_of(from, inside, e);
                else if (inside) held[i] = *reinterpret_cast<const Piece*>(from);
            }
        }
    }

    // Writes them to the tile in shared memory.
    __device__ void put(unsigned* tile) {
        UNROLL (i, kOwn) {
#if TENSOR_CORES
            UNROLL (word, 4) held[i].lane[word] = rounded<Element>(held[i].lane[word]);
#endif
            *reinterpret_cast<Piece*>(tile + (first + i * kGap) * kPitch + 4 * piece) = held[i];
        }
    }
};

#if TENSOR_CORES

// Adds the product of a warp's rows of the two tiles to its sums.
__device__ void accumulate(Sums& sums, const unsigned* inputs, const unsigned* weights) {
    const int lane = threadIdx.x % 32;
    UNROLL (k, DEPTH / 8) {
        unsigned fragments[kDown][4];
        UNROLL (i, kDown)
            load_matrices(fragments[i], inputs + (16 * i + lane % 16) * kPitch + 8 * k + lane / 16 * 4);
        UNROLL (j, kAcross / 2) {
            unsigned pair[4];
            load_matrices(pair,
                          weights + (16 * j + lane / 16 * 8 + lane % 8) * kPitch + 8 * k + lane / 8 % 2 * 4);
            UNROLL (i, kDown)
                UNROLL (half, 2)
                    multiply(static_cast<Element*>(nullptr), sums[i][2 * j + half], fragments[i],
                             {pair[2 * half], pair[2 * half + 1]});
        }
    }
}

#else

// Likewise, with each thread holding the sums that it would on the tensor cores.
__device__ void accumulate(Sums& sums, const unsigned* inputs, const unsigned* weights) {
    const int lane = threadIdx.x % 32;
    const auto read = [](float (&values)[4], const unsigned* row, int k) {
        load<4>(values, reinterpret_cast<const Element*>(row) + k);
    };
#pragma unroll 1
    for (int k = 0; k < DEPTH * kPerWord; k += 4) {
        float rows[2 * kDown][4];
        UNROLL (i, 2 * kDown) read(rows[i], inputs + (8 * i + lane / 4) * kPitch, k);
        UNROLL (j, 2 * kAcross) {
            float column[4];
            read(column, weights + (j / 2 * 8 + lane % 4 * 2 + j % 2) * kPitch, k);
            UNROLL (i, 2 * kDown)
                UNROLL (e, 4) sums[i / 2][j / 2][i % 2 * 2 + j % 2] += rows[i][e] * column[e];
        }
    }
}

#endif

extern "C" __global__ void __launch_bounds__(kThreads) convolve(const Arguments a) {
    __shared__ Destination destinations[ROWS];
    __shared__ Quad biases[COLUMNS / 4];
    unsigned* const stages = dynamic_shared<unsigned>();
    Digits block{blockIdx.x};
    const int left = block.take(a.cuts[0]) * COLUMNS, top = block.take(a.cuts[1]) * ROWS;
    const int group = block.take(a.groups), outputs = a.outputs.value;
    const Phase phase(a, block);
    if (threadIdx.x < ROWS) destinations[threadIdx.x] = Destination(a, phase, Position(a, top + threadIdx.x));
    Loader<Window, ROWS, SOURCE_VECTORS, !CHANNELS_INNERMOST> inputs(
        [&](int row) { return Window(a, phase, Position(a, top + row), group); });
    Loader<Filter, COLUMNS, WEIGHT_VECTORS, TRANSPOSED && !WEIGHT_VECTORS> weights(
        [&](int column) { return Filter(a, group, smaller(left + column, outputs - 1)); });
    const int warp_top = threadIdx.x / 64 * ROWS / 2, warp_left = threadIdx.x / 32 % 2 * COLUMNS / 2;
    await_earlier_kernels();

    const int own_channel = group * outputs + smaller(left + threadIdx.x, outputs - 1);
    const float bias = threadIdx.x < COLUMNS ? bias_of(a, own_channel) : 0;
    Sums sums = {};
    const int rounds = ceil_div(a.terms, DEPTH * kPerWord);
#pragma unroll 1
    for (int round = 0; round <= rounds; ++round) {
        unsigned *const filling = stages + round % 2 * kStage, *const full =
                                                                   stages + (round + 1) % 2 * kStage;
        if (round < rounds) {
            inputs.fetch(a, phase, round * DEPTH * kPerWord);
            weights.fetch(a, phase, round * DEPTH * kPerWord);
        }
        if (round) accumulate(sums, full + warp_top * kPitch, full + (ROWS + warp_left) * kPitch);
        if (round < rounds) inputs.put(filling), weights.put(filling + ROWS * kPitch);
        __syncthreads();
    }

    const auto staged = reinterpret_cast<Quad(*)[COLUMNS / 4 + 1]>(stages);
    const int lane = threadIdx.x % 32;
    if (threadIdx.x < COLUMNS) biases[threadIdx.x / 4].lane[threadIdx.x % 4] = bias;
    UNROLL (i, kDown)
        UNROLL (j, kAcross)
            UNROLL (part, 4) {
                const int row = warp_top + 16 * i + part / 2 * 8 + lane / 4;
                staged[row][warp_left / 4 + 2 * j + lane % 4 / 2].lane[lane % 2 * 2 + part % 2] =
                    sums[i][j][part];
            }
    __syncthreads();
#pragma unroll 2
    for (unsigned index = threadIdx.x; index < ROWS * COLUMNS / 4; index += kThreads) {
        const int row = TARGET_CHANNELS ? index / (COLUMNS / 4) : index % ROWS;
        const int quad = TARGET_CHANNELS ? index % (COLUMNS / 4) : index / ROWS, column = left + 4 * quad;
        Quad own = staged[row][quad];
        const Quad its_biases = biases[quad];
        UNROLL (i, 4) own.lane[i] = a.encodings.unit * own.lane[i] + its_biases.lane[i];
        if (column < outputs)
            destinations[row].write<4>(a, group * outputs + column, outputs - column,
                                       TARGET_CHANNELS && a.has_result_vectors, own.lane);
    }
}
