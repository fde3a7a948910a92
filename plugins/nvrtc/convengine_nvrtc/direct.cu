// Forward and backward-data passes as direct float32 sums on the CUDA cores, for groups with few channels.
// Tensors may have any strides. Integers must have few enough terms for those sums to be exact.
//
// A thread computes a ROWS x COLUMNS register tile of one output plane, for one unit. A unit is a set of
// output channels: OWN_OUTPUTS of each of OWN_GROUPS groups. The thread walks down the tile's input patch and
// reads each row once, OWN_INPUTS channels of each group at a time, straight from global memory: the L1 cache
// serves the overlaps. A thread block has UNITS units by LANES tiles, and keeps their weights in shared
// memory as float32.
//
// Each OWN_ count must divide its total, and a unit of several groups must take all their channels.

#include "epilogue.cuh"
#include "tiles.cuh"

using Input = Tensor<INPUT>;
using Rows = TiledAxis<Height, ROWS, TRANSPOSED>;
using Columns = TiledAxis<Width, COLUMNS, TRANSPOSED>;

constexpr int kThreads = UNITS * LANES;
constexpr int kPlanes = TRANSPOSED ? Depth::wide : Depth::narrow;
constexpr int kParts = OUTPUTS / OWN_OUTPUTS;  // Units in one set of groups.
constexpr int kUnits = GROUPS / OWN_GROUPS * kParts;
constexpr int kRounds = INPUTS / OWN_INPUTS;
constexpr int kReads = OWN_GROUPS * OWN_INPUTS, kWrites = OWN_GROUPS * OWN_OUTPUTS;
constexpr int kPerTap = kReads * OWN_OUTPUTS;
constexpr int kQuads = ceil_div(Width::taps * kPerTap, 4);  // The float4 vectors in one unit's filter row.
constexpr int kRowUnroll = UNROLLED ? Rows::Patch::count : 1;

using Quad = Packet<float, 4>;
// A thread block's weights for one depth tap. Units are innermost, so that a warp reads neighbours, and an
// odd pitch spreads the writes over the banks.
using Filter = Quad[Height::taps][kQuads][UNITS | 1];

// The coordinates of one of a thread block's weights. They are numbered in their usual order in memory.
struct Weight {
    int x, y, z, input, output, group, unit;

    __device__ explicit Weight(unsigned index) {
        Digits digits{index};
        x = digits.take(Width::taps), y = digits.take(Height::taps), z = digits.take(Depth::taps);
        input = digits.take(INPUTS), output = digits.take(OWN_OUTPUTS), group = digits.take(OWN_GROUPS);
        unit = digits.rest;
    }
};

// Copies the thread block's weights to shared memory.
__device__ void stage_weights(Filter (&filters)[kRounds][Depth::taps], const Arguments& a, int first_unit) {
    constexpr int kPerUnit = kWrites * INPUTS * Depth::taps * Height::taps * Width::taps;
    const auto fetch = [&](int index) {
        const Weight w(index);
        const unsigned unit = first_unit + w.unit;
        const int group = unit / kParts * OWN_GROUPS + w.group,
                  output = unit % kParts * OWN_OUTPUTS + w.output;
        return value_of(Weights<WEIGHTS>::at(a, group, output, w.input, w.z, w.y, w.x));
    };
    const auto put = [&](int index, float value) {
        const Weight w(index);
        const int slot =
            w.x * kPerTap + (w.group * OWN_INPUTS + w.input % OWN_INPUTS) * OWN_OUTPUTS + w.output;
        filters[w.input / OWN_INPUTS][w.z][w.y][slot / 4][w.unit].lane[slot % 4] = value;
    };
    const int units = kUnits % UNITS ? smaller(UNITS, kUnits - first_unit) : UNITS;
    move_in_batches<kThreads, batch_for(UNITS * kPerUnit, kThreads, 12)>(units * kPerUnit, fetch, put);
}

// Adds one row of the patch, times one row of the filter, to one row of the tile.
__device__ void accumulate(float (&sums)[COLUMNS][kWrites],
                           const float (&values)[Columns::Patch::count][kReads],
                           const Quad (&row)[kQuads][UNITS | 1], int unit) {
    Quad quads[kQuads];
    UNROLL (q, kQuads) quads[q] = row[q][unit];
    UNROLL (i, Columns::Patch::count)
        UNROLL (x, COLUMNS) {
            const int tap = Columns::tap(i, x);
            if (tap < 0) continue;
            UNROLL (read, kReads)
                UNROLL (o, OWN_OUTPUTS) {
                    const int slot = tap * kPerTap + read * OWN_OUTPUTS + o;
                    sums[x][read / OWN_INPUTS * OWN_OUTPUTS + o] +=
                        values[i][read] * quads[slot / 4].lane[slot % 4];
                }
        }
}

// The input plane that `tap` pairs with an output plane, or -1 if there is none.
__device__ int input_plane_of(int plane, int tap) {
    const int shift = tap * Depth::dilation - Depth::before;
    if (TRANSPOSED && (plane - shift) % Depth::stride) return -1;
    const int input_plane = TRANSPOSED ? (plane - shift) / Depth::stride : plane * Depth::stride + shift;
    return within(input_plane, TRANSPOSED ? Depth::narrow : Depth::wide) ? input_plane : -1;
}

extern "C" __global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ Arguments a) {
    __shared__ Filter filters[kRounds][Depth::taps];
    __shared__ Table table;
    const Table::Part entries = a.encodings.fetch();
    Digits block{blockIdx.x};
    const int first_unit = block.take(ceil_div(kUnits, UNITS)) * UNITS;
    if (!PREPACKED) await_earlier_kernels();
    stage_weights(filters, a, first_unit);
    a.encodings.share(table, entries);
    if (PREPACKED) await_earlier_kernels();
    __syncthreads();

    const unsigned unit = first_unit + unit_in_block();
    Digits tile{block.rest * LANES + lane_in_block()};
    const int left = Columns::tile_origin(tile.take(Columns::tiles)),
              top = Rows::tile_origin(tile.take(Rows::tiles));
    const int plane = tile.take(kPlanes), sample = tile.rest;
    if (unit >= kUnits || sample >= a.batch) return;
    const int patch_left = Columns::patch_origin(left), patch_top = Rows::patch_origin(top);

    float sums[ROWS][COLUMNS][kWrites] = {};
    Affine::prefetch(a, unit * kWrites);
#pragma unroll 1
    for (int step = 0; step < kRounds * Depth::taps; ++step) {
        const int round = step / Depth::taps, z = step % Depth::taps, input_plane = input_plane_of(plane, z);
        if (input_plane < 0) continue;
        const int channel = unit / kParts * OWN_GROUPS * INPUTS + round * OWN_INPUTS;
        const auto* patch = Input::at(a, sample, channel, input_plane, patch_top, patch_left);
#pragma unroll kRowUnroll
        for (int i = 0; i < Rows::Patch::count; ++i) {
            // The unrolled loop has no branch, so that the loads of many rows are in flight at once.
            const bool inside = Rows::Patch::holds(patch_top, Rows::Patch::at(i));
            if (!UNROLLED && !inside) continue;
            float values[Columns::Patch::count][kReads];
            read_row<Input, Columns::Patch>(values, patch + Rows::Patch::at(i) * Input::row, patch_left,
                                            inside, a.encodings.x_zero_point);
            UNROLL (y, ROWS)
                if (const int tap = Rows::tap(i, y); tap >= 0)
                    accumulate(sums[y], values, filters[round][z][tap], unit_in_block());
        }
    }

    const int channel = unit * kWrites;
    Affine affines[kWrites];
    UNROLL (c, kWrites) affines[c] = Affine(a, channel + c);
    UNROLL (y, ROWS) {
        if (!Rows::Tile::holds(top, Rows::Tile::at(y))) break;
        const int row = top + Rows::Tile::at(y);
        float side[COLUMNS][kWrites] = {};
#ifdef SIDE
        read_row<Tensor<SIDE>, Columns::Tile>(side, Tensor<SIDE>::at(a, sample, channel, plane, row, left),
                                              left, true, a.encodings.side_zero_point);
#endif
        UNROLL (x, COLUMNS)
            UNROLL (c, kWrites)
                sums[y][x][c] = apply_epilogue(a, sums[y][x][c], affines[c], side[x][c], table);
        write_row<Output, Columns::Tile>(Output::at(a, sample, channel, plane, row, left), sums[y], left,
                                         a.encodings);
    }
}
