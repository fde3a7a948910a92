// A pass of any size (see any_size.cuh) with constant weights, as an implicit GEMM with all that a network
// fuses into it.
//
// A thread block computes ROWS positions by COLUMNS output channels of one group and phase. It walks the
// terms in rounds of 128 bytes, which asynchronous copies bring into a ring of STAGES stages (see
// stages.cuh). The first weights are on their way while the kernel before this one still runs.
//
// With SPLITS, a cluster of 2 ** split_bits blocks shares a tile, so that a small layer fills the card. Each
// takes some of the rounds, and then sends its sums to the block that stores them, which adds them in order.
//
// FLAT says that the filter has one tap and no padding, and CACHED that taps are to share the L1 cache.
// One access takes SOURCE_RUN channels of the source, and RESULT_RUN of the result. Runs of 1 may have any
// stride. SCALES, SHIFTS and X_ACTIVATION are the prologue. ACTIVATION takes a slope for each channel if
// SLOPES.
//
// Integers are multiplied as they are, in int32. The epilogue takes the zero point's share out of each sum.

#include "stages.cuh"

constexpr int kParts = COLUMNS / 32;  // A thread holds eight channels of each, in two rows.
constexpr int kRuns = 8 / RESULT_RUN;
// The parts of the side input that a thread reads at once. If they are few, it does so before the sums.
constexpr bool kReadsEarly = kParts * sizeof(Side) <= 4 && RESULT_RUN > 1;
constexpr int kBatch = kReadsEarly ? kParts : RESULT_RUN == 1 ? 1 : kParts % 2 ? kParts : 2;

using Quad = Packet<Sum, 4>;
using Run = Bytes<RESULT_RUN * sizeof(Side)>;

// The start of shared memory. The stages follow it, as many as there are rounds to fill them.
struct alignas(1024) Header {
    float biases[COLUMNS], slopes[SLOPES ? COLUMNS : 4];
#ifdef QUANTIZED
    float factors[COLUMNS];
    int offsets[COLUMNS];
#endif
    Table table;
#if SPLITS
    Mailbox mailbox;
    Quad inbox[8 * kParts][2][32];
#endif
};

// One thread's share of the tile's epilogue.
struct Writer {
    const Pass& a;
    const int lane = threadIdx.x % 32, first_channel, count, rank, split_bits;
    Destination rows[2];
    Run sides[2][kBatch][kRuns];

    __device__ Writer(const Arguments& all, const Phase& phase, int group, int top, int left, int rank)
        : a(all.pass),
          first_channel(group * a.outputs.value + left + lane % 4 * 8),
          count(a.outputs.value - left - lane % 4 * 8),
          rank(rank),
          split_bits(SPLITS ? all.split_bits : 0) {
        UNROLL (half, 2) {
            rows[half] =
                Destination(a, phase, Position(a, top + threadIdx.x / 32 * 16 + half * 8 + lane / 4));
            if (kReadsEarly) keep(rows[half].target_offset), keep(rows[half].side_offset);
        }
    }

    // Numbers the warps' eight rows of each part, which the blocks of a cluster take in turn.
    __device__ static int share(int half, int part) { return (2 * part + half) * 4 + threadIdx.x / 32; }
    __device__ int owner(int half, int part) const { return share(half, part) & ((1 << split_bits) - 1); }
    __device__ bool owns(int half, int part) const { return !SPLITS || owner(half, part) == rank; }
    __device__ bool holds(int half, int part, int run) const {
        return rows[half].exists && 32 * part + run * RESULT_RUN < count && owns(half, part);
    }
    __device__ long long offset(const Strides& strides, int part, int run) const {
        return (long long)(first_channel + 32 * part + run * RESULT_RUN) *
               (RESULT_RUN > 1 ? 1 : strides.channel);
    }
    __device__ const Side* side(int half, int part, int run) const {
        return a.side + rows[half].side_offset + offset(a.side_strides, part, run);
    }

    // Reads a batch of parts of the side input.
    __device__ void read_sides(int first) {
        UNROLL (half, 2)
            UNROLL (i, kBatch)
                UNROLL (run, kRuns)
                    if (holds(half, first + i, run))
                        sides[half][i][run] = *reinterpret_cast<const Run*>(side(half, first + i, run));
    }

    // Gets the side input under way.
    __device__ void start() {
        if (!a.has_side) return;
        if constexpr (kReadsEarly) read_sides(0);
        else
            UNROLL (part, kParts)
                UNROLL (half, 2)
                    if (lane % 4 == 0 && holds(half, part, 0)) prefetch(side(half, part, 0));
    }

    // The sum for one of its eight channels.
    __device__ static Sum& sum(Sums& sums, int half, int part, int channel) {
        return sums[16 * part + channel / 2 * 4 + 2 * half + channel % 2];
    }

#if SPLITS
    // Leaves each block with the cluster's totals for the shares that it owns.
    __device__ void exchange(Sums& sums, Header& header) const {
        const auto slot = [&](int half, int part, int from) {
            return share(half, part) - owner(half, part) + from;
        };
        UNROLL (part, kParts)
            UNROLL (half, 2)
                UNROLL (quad, 2) {
                    Sum values[4];
                    UNROLL (c, 4) values[c] = sum(sums, half, part, 4 * quad + c);
                    header.mailbox.send(&header.inbox[slot(half, part, rank)][quad][lane], owner(half, part),
                                        values);
                }
        header.mailbox.receive();
        UNROLL (part, kParts)
            UNROLL (half, 2) {
                if (!owns(half, part)) continue;
                UNROLL (c, 8) sum(sums, half, part, c) = 0;
#pragma unroll 2
                for (int from = 0; from < 1 << split_bits; ++from)
                    UNROLL (quad, 2) {
                        const Quad values = header.inbox[slot(half, part, from)][quad][lane];
                        UNROLL (c, 4) sum(sums, half, part, 4 * quad + c) += values.lane[c];
                    }
            }
    }
#endif

    // Applies the epilogue to the sums, and stores them.
    __device__ void finish(Sums& sums, const Header& header) {
        UNROLL (part, kParts) {
            if (!kReadsEarly && part % kBatch == 0 && a.has_side) read_sides(part);
            const int column = 32 * part + lane % 4 * 8;
            float biases[8], slopes[8], factors[8];
            load<8>(biases, header.biases + column);
            if (SLOPES) load<8>(slopes, header.slopes + column);
#ifdef QUANTIZED
            load<8>(factors, header.factors + column);
            if (a.encodings.x_zero_point) {
                int offsets[8];
                load<8>(offsets, header.offsets + column);
                UNROLL (half, 2)
                    UNROLL (c, 8) sum(sums, half, part, c) -= offsets[c];
            }
#else
            UNROLL (c, 8) factors[c] = a.encodings.unit;
#endif
            UNROLL (half, 2)
                UNROLL (run, kRuns) {
                    if (!holds(half, part, run)) continue;
                    const int first = run * RESULT_RUN;
                    float values[RESULT_RUN], side[RESULT_RUN];
                    UNROLL (c, RESULT_RUN)
                        values[c] = a.encodings.rounded(
                            factors[first + c] * sum(sums, half, part, first + c) + biases[first + c],
                            header.table);
                    if (a.has_side) {
                        load<RESULT_RUN>(side,
                                         reinterpret_cast<const Side*>(&sides[half][part % kBatch][run]),
                                         true, a.encodings.side_zero_point);
                        UNROLL (c, RESULT_RUN) values[c] += a.encodings.side_scale * side[c];
                    }
                    UNROLL (c, RESULT_RUN)
                        values[c] = activate_for<Result>(Activation::ACTIVATION, values[c],
                                                         SLOPES ? slopes[first + c] : a.alpha, a.beta);
                    store_results<RESULT_RUN>(
                        a.encodings,
                        a.target + rows[half].target_offset + offset(a.target_strides, part, run), values);
                }
        }
    }
};

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT)
    convolve(const __grid_constant__ Arguments a) {
    Header& header = *reinterpret_cast<Header*>(aligned_shared());
    Stage* const stages = reinterpret_cast<Stage*>(&header + 1);
    const int split_bits = SPLITS ? a.split_bits : 0, rank = blockIdx.x & ((1 << split_bits) - 1);
    Digits block{blockIdx.x >> split_bits};
    const int left = block.take(a.pass.cuts[0]) * COLUMNS, group = block.take(a.pass.groups);
    const int phase_number = TRANSPOSED ? block.take(a.phases) : 0, top = block.rest * ROWS;
    const int first = a.rounds * rank >> split_bits, rounds = (a.rounds * (rank + 1) >> split_bits) - first;
#if SPLITS
    header.mailbox.open(sizeof header.inbox);
#endif

    const WeightLoader weights(a, group * a.phases.value + phase_number, left);
    for (int round = 0; round < smaller(rounds, STAGES - 1); ++round)
        weights.fill(stages[round], first + round);
    const Phase phase(a.pass, Digits{unsigned(phase_number)});
    const InputLoader inputs(a, phase, group, top);
    Writer writer(a, phase, group, top, left, rank);
    const int outputs = a.pass.outputs.value,
              channel = group * outputs + smaller(left + threadIdx.x, outputs - 1);
    const bool has_channel = threadIdx.x < COLUMNS;
    if (has_channel && a.pass.bias_kind)
        prefetch_constant(static_cast<const char*>(a.pass.bias) +
                          channel * a.pass.bias_stride *
                              (a.pass.bias_kind == kFloatBias ? 4 : sizeof(Element)));
#ifdef QUANTIZED
    const int packed_column = smaller(left + threadIdx.x, a.packed_columns - 1);
    const int total =
        has_channel ? a.totals()[(group * a.phases.value + phase_number) * a.packed_columns + packed_column]
                    : 0;
    if (has_channel) prefetch_constant(a.pass.w_scale + channel);
#endif
    const Table::Part entries = a.pass.encodings.fetch();
#if SPLITS
    header.mailbox.await_others();
#endif
    await_earlier_kernels();

    constexpr int kUnrolled = FLAT && SOURCE_RUN > 1 ? STAGES : 1;
#pragma unroll kUnrolled
    for (int round = 0; round < STAGES - 1; ++round) {
        if (round < rounds) inputs.fill(stages[round], first + round);
        group_copies();
    }
    writer.start();
    a.pass.encodings.share(header.table, entries);
    if (has_channel) {
        header.biases[threadIdx.x] = bias_of(a.pass, channel);
        if (SLOPES) header.slopes[threadIdx.x] = value_of(a.slope + channel);
#ifdef QUANTIZED
        header.factors[threadIdx.x] = factor_of(a.pass, channel);
        header.offsets[threadIdx.x] = total * a.pass.encodings.x_zero_point;
#endif
    }

    Sums sums = {};
#pragma unroll 1
    for (int round = 0, full = 0, spent = STAGES - 1; round < rounds; ++round) {
        finish_groups<STAGES - 2>();
        inputs.transform(stages[full], first + round);
        if (inputs.pads()) inputs.pad(stages[full], first + round);
#if UNIT == kWarpgroups
        // These write with plain stores.
        if (kHasPrologue || kRounds || SOURCE_RUN == 1 || inputs.pads()) publish_tiles();
#endif
        __syncthreads();
        accumulate(sums, stages[full].inputs, stages[full].weights, [&] {
            if (const int next = round + STAGES - 1; next < rounds) {
                inputs.fill(stages[spent], first + next);
                weights.fill(stages[spent], first + next);
            }
            group_copies();
        });
        spent = full;
        full = full + 1 < STAGES ? full + 1 : 0;
    }
#if SPLITS
    writer.exchange(sums, header);
#endif
    writer.finish(sums, header);
}
