// Backward-filter passes as an implicit GEMM on the tensor cores, for groups with few channels. Tensors may
// have any strides. It needs sm_80, and OWN_TAP_ROWS must divide the filter's height.
//
// A thread block takes kMergedGroups merged groups (see staging.cuh), and strides over the ROWS x COLUMNS
// tiles of the narrow tensor that belong to its split. It stages each tile, and its patch of the wide tensor,
// in shared memory. Each warp keeps one warp tile of dw in registers throughout: 16 * WARP_PAIRS narrow
// channels by a band of OWN_TAP_ROWS filter rows. If there are more warps than warp tiles, the warps of one
// tile divide the staged rows among them (sliced-K), and each stores a partial sum of its own.
//
// The wide channels of a filter row are cut into octets (8 channels, the N of one MMA) as they lie in shared
// memory. With fewer than eight channels in a pixel, an octet spans several taps.

#include "split_k.cuh"
#include "staging.cuh"

constexpr int kInputs = MERGED * INPUTS, kOutputs = MERGED * OUTPUTS;  // Of a merged group.
constexpr int kChunk = 16 * WARP_PAIRS, kChunks = ceil_div(kOutputs, kChunk);
constexpr int kBands = Height::taps / OWN_TAP_ROWS;
constexpr int kWarpTiles = kMergedGroups * kChunks * kBands * Depth::taps, kKSlices = WARPS / kWarpTiles;
constexpr int kPixel = WORDS * kPerWord;  // The wide channels of a staged pixel, with padding.
constexpr int kOctets = ceil_div(Width::taps * kPixel, 8), kOctetWords = 8 / kPerWord;

using Wide = SharedTile<Tensor<INPUT>, Depth::taps,
                        (ROWS - 1) * Height::stride + (Height::taps - 1) * Height::dilation + 1, WIDE_COLUMNS,
                        kMergedGroups, kInputs, WORDS, PITCH>;
using Narrow = SharedTile<Tensor<OUTPUT>, 1, ROWS, COLUMNS, kMergedGroups, kOutputs,
                          kChunks * kChunk / kPerWord, NARROW_PITCH>;

// Loads the fragment of N / 2 octets at the positions of one MMA, which are 8 columns of as many rows as a
// word has channels. `Across` and `Down` are the strides of columns and rows, in words.
template <int Across, int Down, int N>
__device__ void load_fragment(unsigned (&fragment)[N], const unsigned* corner) {
    const int lane = threadIdx.x % 32;
    if constexpr (kPerWord == 2) {
        const int matrix = lane / 8 % N;
        load_transposed(fragment,
                        corner + lane % 8 * Across + matrix / (N / 2) * Down + matrix % (N / 2) * 4);
    } else {
        UNROLL (i, N)
            fragment[i] = corner[(lane % 4 + i / (N / 2) * 4) * Across + i % (N / 2) * 8 + lane / 4];
    }
}

using Sums = float[OWN_TAP_ROWS][kOctets][WARP_PAIRS][4];

// Adds the products at the positions of one MMA to a warp tile.
__device__ void accumulate(Sums& sums, const unsigned* narrow, const unsigned* wide) {
    unsigned gradients[WARP_PAIRS][4];
    UNROLL (pair, WARP_PAIRS)
        load_fragment<Narrow::pitch, Narrow::row>(gradients[pair], narrow + 2 * pair * kOctetWords);
    UNROLL (row, OWN_TAP_ROWS)
        UNROLL (octet, kOctets) {
            const int word = octet * kOctetWords;
            unsigned values[2];
            load_fragment<Width::stride * PITCH, Height::stride * Wide::row>(
                values, wide + row * Height::dilation * Wide::row + word / WORDS * Width::dilation * PITCH +
                            word % WORDS);
            UNROLL (pair, WARP_PAIRS) multiply(sums[row][octet][pair], gradients[pair], values);
        }
}

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT) convolve(const Arguments a) {
    unsigned* const wide = dynamic_shared<unsigned>();
    unsigned* const narrow = wide + Wide::words;
    Digits block{blockIdx.x}, warp{threadIdx.x / 32};
    const int first_merged_group = block.take(GROUPS / MERGED / kMergedGroups) * kMergedGroups,
              split = block.rest;
    const int merged_group = warp.take(kMergedGroups), chunk = warp.take(kChunks),
              tap_row = warp.take(kBands) * OWN_TAP_ROWS;
    const int tap_plane = warp.take(Depth::taps), k_slice = warp.rest;
    const unsigned* own_narrow = narrow + (merged_group * kChunks + chunk) * kChunk / kPerWord;
    const unsigned* own_wide =
        wide + tap_plane * Wide::plane + tap_row * Height::dilation * Wide::row + merged_group * WORDS;
    await_earlier_kernels();

    Sums sums = {};
    constexpr int kAcross = ceil_div(Width::narrow, COLUMNS), kDown = ceil_div(Height::narrow, ROWS);
    for (unsigned tile = split; tile < a.batch * Depth::narrow * kDown * kAcross; tile += a.splits) {
        Digits digits{tile};
        const int left = digits.take(kAcross) * COLUMNS, top = digits.take(kDown) * ROWS;
        const int plane = digits.take(Depth::narrow), sample = digits.rest;
        Narrow::fill<Depth::narrow, Height::narrow, Width::narrow>(
            narrow, Tensor<OUTPUT>::at(a, sample, first_merged_group * kOutputs), plane, top, left, 1);
        Wide::fill<Depth::wide, Height::wide, Width::wide>(
            wide, Tensor<INPUT>::at(a, sample, first_merged_group * kInputs),
            plane * Depth::stride - Depth::before, top * Height::stride - Height::before,
            left * Width::stride - Width::before, Depth::dilation);
        await_shared_tiles();
#pragma unroll 1
        for (int y = k_slice * kPerWord; y < ROWS && top + y < Height::narrow; y += kKSlices * kPerWord) {
#pragma unroll
            for (int x = 0; x < COLUMNS; x += 8)
                accumulate(sums, own_narrow + y * Narrow::row + x * Narrow::pitch,
                           own_wide + y * Height::stride * Wide::row + x * Width::stride * PITCH);
        }
        __syncthreads();
    }

    const int lane = threadIdx.x % 32;
    UNROLL (row, OWN_TAP_ROWS)
        UNROLL (octet, kOctets)
            UNROLL (pair, WARP_PAIRS)
                UNROLL (i, 4) {
                    const int output = chunk * kChunk + 16 * pair + i / 2 * 8 + lane / 4,
                              element = 8 * octet + lane % 4 * 2 + i % 2;
                    const int input = element % kPixel - output / OUTPUTS * INPUTS, x = element / kPixel;
                    if (output < kOutputs && within(input, INPUTS) && x < Width::taps)
                        store_partial(a, split * kKSlices + k_slice,
                                      (first_merged_group + merged_group) * kOutputs + output, input,
                                      tap_plane, tap_row + row, x, sums[row][octet][pair][i]);
                }
}

// The second kernel of the pass, which adds the split-K partial sums.
extern "C" __global__ void __launch_bounds__(32 * REDUCE_WARPS) reduce_partials(const Arguments a) {
    sum_partials<kKSlices>(a);
}
