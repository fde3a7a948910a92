// How pipeline.cu fills a stage of shared memory: with the tiles of one round, and its prologue's factors.
#pragma once

#include "any_size.cuh"
#include "products.cuh"

constexpr int kThreads = 2 * ROWS, kRoundTerms = 8 * kPieceTerms;
constexpr int kSamples = 4;  // The most that a tile meets, if the prologue differs between them.
constexpr bool kHasFactors = SCALES || SHIFTS;
constexpr bool kHasPrologue = kHasFactors || Activation::X_ACTIVATION != Activation::none;
constexpr bool kRounds = sizeof(Element) == 4 && UNIT != kCores;  // The tensor cores would truncate.

#ifdef QUANTIZED
using Slope = float;
#else
using Slope = Element;
#endif

// The one parameter of the kernels, as pipeline.py packs it. The pass's `inputs` count the terms of one
// filter step, which are whole pieces.
struct Arguments {
    Piece* packed;
    const Element *x_scale, *x_shift;
    const Slope* slope;
    Pass pass;
    Divisor phases;
    int inputs, rounds, packed_columns, split_bits;
    int scale_stride, shift_stride;  // From one sample to the next.
    float x_alpha, x_beta;
    int pieces;  // Of the packed weights. For integers, the total of each column's weights follows them.

    __device__ int* totals() const { return reinterpret_cast<int*>(packed + pieces); }
};

struct Stage {
    Piece inputs[ROWS * 8], weights[COLUMNS * 8];
#if SCALES || SHIFTS
    Piece factors[2][kSamples][8];
#endif
};

// Starts to copy the first `count` channels of a piece, which lie `step` apart, and zeroes the others.
__device__ inline void copy_piece(Piece* to, const Element* from, long long step, int count) {
    if constexpr (SOURCE_RUN > 1) {
        UNROLL (i, kPieceTerms / SOURCE_RUN)
            start_copy<SOURCE_RUN * sizeof(Element), CACHED>(reinterpret_cast<Element*>(to) + i * SOURCE_RUN,
                                                             from + i * SOURCE_RUN, i * SOURCE_RUN < count);
    } else {
        constexpr int kPerWord = kPieceTerms / 4;
        Piece piece = {};
        UNROLL (i, kPieceTerms) piece.lane[i / kPerWord] |= bits_of(from + i * step, i < count, i);
        *to = piece;
    }
}

// Transforms one piece. The commonest prologues take one instruction for two elements of 16 bits.
template <typename T>
__device__ inline void apply_prologue(const Arguments& a, Piece& piece, const Piece& scale,
                                      const Piece& shift) {
    constexpr Activation kind = Activation::X_ACTIVATION;
#if UNIT != kCores
    if constexpr (sizeof(T) == 2 && SCALES && (kind == Activation::none || kind == Activation::relu)) {
        UNROLL (i, 4)
            piece.lane[i] = affine<kind == Activation::relu>(static_cast<T*>(nullptr), piece.lane[i],
                                                             scale.lane[i], shift.lane[i]);
        return;
    }
#endif
    float values[kPieceTerms], scales[kPieceTerms], shifts[kPieceTerms];
    load<kPieceTerms>(values, reinterpret_cast<const T*>(&piece));
    load<kPieceTerms>(scales, reinterpret_cast<const T*>(&scale));
    load<kPieceTerms>(shifts, reinterpret_cast<const T*>(&shift));
    UNROLL (e, kPieceTerms) {
        if (SCALES) values[e] *= scales[e];
        if (SHIFTS) values[e] += shifts[e];
        values[e] = activate_for<T>(kind, values[e], a.x_alpha, a.x_beta);
#if UNIT != kCores
        values[e] = __uint_as_float(rounded<T>(__float_as_uint(values[e])));
#endif
    }
    store<kPieceTerms>(reinterpret_cast<T*>(&piece), values);
}

// One thread's share of the inputs, which is the same piece of four rows.
struct InputLoader {
    static constexpr int kOwn = 4, kGap = ROWS / kOwn;
    const Arguments& a;
    const Phase& phase;
    const int piece = threadIdx.x % 8, first_row = threadIdx.x / 8, first_channel, first_sample;
    Window windows[kOwn];
    int samples[kOwn];       // From the tile's first.
    const Element* factors;  // The row of scales or shifts that it copies a piece of, if it does.

    __device__ InputLoader(const Arguments& a, const Phase& phase, int group, int top)
        : a(a), phase(phase), first_channel(group * a.inputs), first_sample(Position(a.pass, top).sample) {
        UNROLL (i, kOwn) {
            const Position position(a.pass, top + first_row + i * kGap);
            windows[i] = Window(a.pass, phase, position, 0);
            windows[i].corner += (long long)first_channel * a.pass.source_strides.channel;
            samples[i] = smaller(position.sample - first_sample, kSamples - 1);
            keep(windows[i].corner);
            UNROLL (axis, FLAT ? 0 : AXES) keep(windows[i].at[axis]);
            if (kHasFactors) keep(samples[i]);
        }
        const long long sample =
            smaller(first_sample + first_row % kSamples, Position(a.pass, a.pass.positions).sample);
        factors =
            first_row < kSamples ? a.x_scale + sample * a.scale_stride : a.x_shift + sample * a.shift_stride;
        factors += first_channel;
        if (kHasFactors) keep(factors);
    }

    __device__ Term term_of(int round) const {
        const int number = round * kRoundTerms + piece * kPieceTerms;
        return FLAT ? Term(a.pass, number) : Term(a.pass, phase, number);
    }
    __device__ bool holds(int i, const Term& term) const {
        return FLAT ? term.exists : windows[i].holds(a.pass, term);
    }
    __device__ int place(int i) const { return place_of(first_row, piece) + i * kGap * 8; }

    // Starts the copies of one round.
    __device__ void fill(Stage& stage, int round) const {
        const Term term = term_of(round);
        const int count = SOURCE_RUN == kPieceTerms ? kPieceTerms : a.inputs - term.channel;
        UNROLL (i, kOwn)
            copy_piece(stage.inputs + place(i), windows[i].address(term), a.pass.source_strides.channel,
                       holds(i, term) ? count : 0);
#if SCALES || SHIFTS
        const bool is_shift = threadIdx.x >= 8 * kSamples;
        if (threadIdx.x < 16 * kSamples && (is_shift ? SHIFTS : SCALES)) {
            const int slot = first_row % kSamples;
            copy_piece(&stage.factors[is_shift][slot][piece], factors + term.channel, 1,
                       term.exists ? count : 0);
        }
#endif
    }

    // Whether padding holds a zero point that is not the 0 which the copies leave.
    __device__ bool pads() const { return !FLAT && a.pass.encodings.x_zero_point; }

    // Puts that in the padding of the pieces that it has copied.
    __device__ void pad(Stage& stage, int round) const {
        const Term term = term_of(round);
        const unsigned word = repeated(a.pass.encodings.x_zero_point);
        UNROLL (i, kOwn)
            if (!holds(i, term)) stage.inputs[place(i)] = {{word, word, word, word}};
    }

    // Applies the prologue to the pieces that it has copied, but not to the padding, and rounds them to TF32.
    __device__ void transform(Stage& stage, int round) const {
        if constexpr (kHasPrologue || kRounds) {
            if (kHasFactors) __syncthreads();
            const Term term = term_of(round);
            Piece pieces[kOwn], scales[kOwn] = {}, shifts[kOwn] = {};
            UNROLL (i, kOwn) {
                pieces[i] = stage.inputs[place(i)];
#if SCALES
                scales[i] = stage.factors[0][samples[i]][piece];
#endif
#if SHIFTS
                shifts[i] = stage.factors[1][samples[i]][piece];
#endif
            }
            UNROLL (i, kOwn) {
                apply_prologue<Element>(a, pieces[i], scales[i], shifts[i]);
                if (FLAT || holds(i, term)) stage.inputs[place(i)] = pieces[i];
            }
        }
    }
};

// One thread's share of the packed weights, which lie in memory as they do in a stage.
struct WeightLoader {
    const Piece* first;
    int round_pieces, count;

    __device__ WeightLoader(const Arguments& a, int filter, int left)
        : first(a.packed + ((long long)filter * a.rounds * a.packed_columns + left) * 8 + threadIdx.x),
          round_pieces(a.packed_columns * 8),
          count((a.packed_columns - left) * 8 - threadIdx.x) {
        keep(first), keep(count);
    }

    // Starts the copies of one round.
    __device__ void fill(Stage& stage, int round) const {
        UNROLL (i, COLUMNS * 8 / kThreads)
            start_copy(stage.weights + threadIdx.x + i * kThreads,
                       first + round * round_pieces + i * kThreads, i * kThreads < count);
    }
};

// Each 32 columns of the packed weights are in the order that leaves a thread with eight neighbouring
// channels, which it can store as one vector.
__device__ inline int channel_of(int column) {
    return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}

// Writes the packed weights: [group, phase, round, column, piece].
extern "C" __global__ void pack(const Arguments a) {
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    Digits digits{index};
    const int place = digits.take(8), column = digits.take(a.packed_columns), round = digits.take(a.rounds);
    const Phase phase(a.pass, Digits{unsigned(digits.take(a.phases))});
    await_earlier_kernels();
    if (digits.rest >= a.pass.groups.value) return;
    const int output = channel_of(column);
    const bool exists = output < a.pass.outputs.value;
    const Filter filter(a.pass, digits.rest, exists ? output : 0);
    const Term term(a.pass, phase, round * kRoundTerms + (place ^ column % 8) * kPieceTerms);
    constexpr int kPerWord = kPieceTerms / 4;
    Piece piece = {};
    UNROLL (i, kPieceTerms)
        piece.lane[i / kPerWord] |=
            bits_of(filter.address(term) + (long long)i * a.pass.weight_strides.channel,
                    exists && term.exists && term.channel + i < a.inputs, i);
#if UNIT != kCores
    UNROLL (i, 4) piece.lane[i] = rounded<Element>(piece.lane[i]);
#endif
    a.packed[index] = piece;
}

#ifdef QUANTIZED
// Then adds up the packed weights of each [group, phase, column]. The inputs' zero point times that is in
// each of its sums, padding included.
extern "C" __global__ void total(const Arguments a) {
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x, filter = index / a.packed_columns;
    await_earlier_kernels();
    if (filter >= a.pass.groups.value * a.phases.value) return;
    int sum = 0;
    for (int round = 0; round < a.rounds; ++round)
        UNROLL (place, 8) {
            const Piece piece =
                a.packed[((filter * a.rounds + round) * a.packed_columns + index % a.packed_columns) * 8 +
                         place];
            UNROLL (i, 4) sum = add_byte_products<false>(sum, kEachByte, piece.lane[i]);
        }
    a.totals()[index / 32 * 32 + channel_of(index % 32)] = sum;
}
#endif
