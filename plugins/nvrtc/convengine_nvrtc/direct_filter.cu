// Backward-filter passes as direct float32 sums on the CUDA cores, for groups with few channels. Tensors may
// have any strides.
//
// A unit is the part of dw that one thread accumulates in registers: a band of OWN_TAP_ROWS whole rows of one
// plane of the filter, for OWN_OUTPUTS narrow and OWN_INPUTS wide channels of each of OWN_GROUPS groups. A
// thread block has UNITS units with LANES threads each. Those threads stride over the ROWS x COLUMNS tiles of
// the narrow tensor, and the block then reduces their sums to one split-K partial sum.
//
// Each OWN_ count of channels must divide its total, and a unit of several groups must take all their
// channels.

#include "split_k.cuh"
#include "tiles.cuh"

using Wide = Tensor<INPUT>;
using Narrow = Tensor<OUTPUT>;
using Rows = TiledAxis<Height, ROWS, false, OWN_TAP_ROWS>;
using Columns = TiledAxis<Width, COLUMNS, false>;

constexpr int kThreads = UNITS * LANES;
constexpr int kOutputParts = OUTPUTS / OWN_OUTPUTS, kInputParts = INPUTS / OWN_INPUTS;
constexpr int kBands = ceil_div(Height::taps, OWN_TAP_ROWS);
constexpr int kUnits = GROUPS / OWN_GROUPS * kOutputParts * kInputParts;  // For each band of each plane.
constexpr int kReads = OWN_GROUPS * OWN_INPUTS, kWrites = OWN_GROUPS * OWN_OUTPUTS;
constexpr int kSums = OWN_TAP_ROWS * Width::taps * kWrites * OWN_INPUTS;

// The first input channel, output channel and group of a unit.
struct Channels {
    int input, output, group;

    __device__ explicit Channels(unsigned unit) {
        Digits digits{unit};
        input = digits.take(kInputParts) * OWN_INPUTS;
        output = digits.rest * kWrites;
        group = output / OUTPUTS;
    }
};

// Adds the products of one tile to a unit's sums.
__device__ void accumulate(float (&sums)[kSums], const Arguments& a, const Channels& own, int tap_plane,
                           int tap_row, Digits tile) {
    const int left = Columns::tile_origin(tile.take(Columns::tiles)),
              top = Rows::tile_origin(tile.take(Rows::tiles));
    const int plane = tile.take(Depth::narrow), sample = tile.rest;
    const int input_plane = plane * Depth::stride + tap_plane * Depth::dilation - Depth::before;
    const int patch_left = Columns::patch_origin(left), patch_top = Rows::patch_origin(top);
    const int shift = tap_row * Height::dilation;
    const int highest = patch_top + shift + Rows::first, lowest = patch_top + shift + Rows::last;
    if (!within(input_plane, Depth::wide) || (kBands > 1 && (lowest < 0 || highest >= Height::wide))) return;

    float gradients[ROWS][COLUMNS][kWrites];
    const auto* narrow = Narrow::at(a, sample, own.output, plane, top, left);
    UNROLL (y, ROWS)
        read_row<Narrow, Columns::Tile>(gradients[y], narrow + Rows::Tile::at(y) * Narrow::row, left,
                                        Rows::Tile::holds(top, Rows::Tile::at(y)));
    const auto* patch =
        Wide::at(a, sample, own.group * INPUTS + own.input, input_plane, patch_top + shift, patch_left);
    UNROLL (i, Rows::Patch::count) {
        float values[Columns::Patch::count][kReads];
        read_row<Wide, Columns::Patch>(values, patch + Rows::Patch::at(i) * Wide::row, patch_left,
                                       Rows::Patch::holds(patch_top, Rows::Patch::at(i) + shift));
        UNROLL (y, ROWS)
            UNROLL (j, Columns::Patch::count)
                UNROLL (x, COLUMNS) {
                    const int row = Rows::tap(i, y), column = Columns::tap(j, x);
                    if (row < 0 || column < 0) continue;
                    // Zeros past the narrow tensor's end must not be multiplied by NaNs of the wide one.
                    if (!Rows::Tile::holds(top, Rows::Tile::at(y)) ||
                        !Columns::Tile::holds(left, Columns::Tile::at(x)))
                        continue;
                    UNROLL (o, kWrites)
                        UNROLL (c, OWN_INPUTS)
                            sums[((row * Width::taps + column) * kWrites + o) * OWN_INPUTS + c] +=
                                gradients[y][x][o] * values[j][o / OWN_OUTPUTS * OWN_INPUTS + c];
                }
    }
}

extern "C" __global__ void __launch_bounds__(kThreads) convolve(const Arguments a) {
    Digits block{blockIdx.x};
    const int tap_row = block.take(kBands) * OWN_TAP_ROWS, tap_plane = block.take(Depth::taps);
    const int first_unit = block.take(ceil_div(kUnits, UNITS)) * UNITS, split = block.rest;
    await_earlier_kernels();

    float sums[kSums] = {};
    if (first_unit + unit_in_block() < kUnits) {
        const Channels own(first_unit + unit_in_block());
        const unsigned tiles = a.batch * Depth::narrow * Rows::tiles * Columns::tiles;
        for (unsigned tile = split * LANES + lane_in_block(); tile < tiles; tile += a.splits * LANES)
            accumulate(sums, a, own, tap_plane, tap_row, {tile});
    }

    // If a whole warp has one unit, it first reduces with shuffles. The rest is reduced in shared memory.
    constexpr int kShuffleLanes = !CHANNELS_INNERMOST && LANES % 32 == 0 ? 32 : 1;
    constexpr int kBatch = smaller(kSums, 16 * kShuffleLanes);
    __shared__ float staged[LANES / kShuffleLanes][kBatch][UNITS];
#pragma unroll
    for (int first = 0; first < kSums; first += kBatch) {
        UNROLL (k, smaller(kBatch, kSums - first)) {
            float sum = sums[first + k];
#pragma unroll
            for (int distance = kShuffleLanes / 2; distance; distance /= 2)
                sum += __shfl_xor_sync(~0u, sum, distance);
            if (lane_in_block() % kShuffleLanes == 0)
                staged[lane_in_block() / kShuffleLanes][k][unit_in_block()] = sum;
        }
        __syncthreads();
        for (int index = threadIdx.x; index < smaller(kBatch, kSums - first) * UNITS; index += kThreads) {
            const int k = index / UNITS, unit = index % UNITS;
            float sum = 0;
#pragma unroll 8
            for (int lane = 0; lane < LANES / kShuffleLanes; ++lane) sum += staged[lane][k][unit];
            Digits digits{unsigned(first + k)};
            const int c = digits.take(OWN_INPUTS), o = digits.take(kWrites), x = digits.take(Width::taps);
            const int y = tap_row + digits.rest;
            const Channels its(first_unit + unit);
            if (first_unit + unit < kUnits && y < Height::taps)
                store_partial(a, split, its.output + o, its.input + c, tap_plane, y, x, sum);
        }
        __syncthreads();
    }
}

// The second kernel of the pass, which adds the split-K partial sums.
extern "C" __global__ void __launch_bounds__(32 * REDUCE_WARPS) reduce_partials(const Arguments a) {
    sum_partials<1>(a);
}
