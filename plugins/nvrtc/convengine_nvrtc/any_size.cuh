// A forward or backward-data pass whose extents, channels, filter and epilogue are all arguments, so that one
// compiled kernel serves many layers at every size. any_pass.py packs them.
//
// The pass reads the tensor `source` and writes `target`. Each output is a sum of terms, one for each input
// channel and filter step. A transposed pass is computed for one phase of the stride at a time, since each
// phase meets other taps.
//
// Defined: ELEMENT, AXES, TRANSPOSED, and CHANNELS_INNERMOST, which orders the terms as the source has them.
#pragma once

#include "indices.cuh"

using Element = ELEMENT;
using Weight = OperandsOf<Element>::Weight;
using Result = OperandsOf<Element>::Result;
using Side = OperandsOf<Element>::Side;

// A tensor's strides. For the weights, `outer` is that of the channel that the pass writes.
struct Strides {
    long long outer;
    int channel, axis[3];
};

// One spatial axis.
struct Axis {
    Divisor positions, steps;  // The outputs of one phase, and the taps that one phase meets.
    int inputs, outputs, taps, stride, dilation, before;
    int tap_step, input_step;  // From one step to the next.
};

enum BiasKind { kNoBias, kElementBias, kFloatBias };

// A kernel's parameter, or the most of it.
struct Pass {
    const Element* source;
    const Weight* weights;
    Result* target;
    const void* bias;
    const Side* side;
    const float* w_scale;
    Strides source_strides, weight_strides, target_strides, side_strides;
    long long group_stride, bias_stride;
    Axis axes[AXES];
    Divisor inputs, outputs, groups;  // The channels are those of one group.
    Divisor cuts[2];                  // Into how many parts the kernel cuts the channels and the positions.
    int positions, terms;             // The positions are those of one phase, in all samples.
    int bias_kind, has_side, activation;
    int has_result_vectors;  // Whether each four channels of a group are an aligned vector in `target` and
                             // `side`.
    float alpha, beta;
    Encodings encodings;
};

// One phase of the stride. A forward pass has only one.
struct Phase {
    int output[AXES], tap[AXES], input[AXES];  // Those of its first position and step.

    __device__ Phase(const Pass& a, Digits number) {
        UNROLL (i, AXES) {
            const Axis& axis = a.axes[i];
            output[i] = tap[i] = 0, input[i] = -axis.before;
            if (!TRANSPOSED) continue;
            output[i] = number.take(axis.stride);
            const auto distance = [&] { return output[i] + axis.before - tap[i] * axis.dilation; };
            while (tap[i] < axis.taps && distance() % axis.stride) ++tap[i];
            input[i] = distance() / axis.stride;
        }
    }
};

// One term of a sum: where its input lies from the window's corner, and its weight from the filter's start.
struct Term {
    long long source_offset;
    int channel, weight_offset, shift[AXES];
    bool exists;

    // That of a filter with one tap.
    __device__ Term(const Pass& a, int channel)
        : source_offset((long long)channel * a.source_strides.channel),
          channel(channel),
          exists(channel < a.terms) {}

    __device__ Term(const Pass& a, const Phase& phase, unsigned number) : exists(number < a.terms) {
        Digits digits{exists ? number : 0};
        channel = CHANNELS_INNERMOST ? digits.take(a.inputs) : 0;
        source_offset = weight_offset = 0;
#pragma unroll
        for (int i = AXES - 1; i >= 0; --i) {
            const Axis& axis = a.axes[i];
            const int step = digits.take(axis.steps);
            const int tap = TRANSPOSED ? phase.tap[i] + step * axis.tap_step : step;
            if (TRANSPOSED) exists &= tap < axis.taps;
            shift[i] = step * axis.input_step;
            source_offset += (long long)shift[i] * a.source_strides.axis[i];
            weight_offset += (exists ? tap : 0) * a.weight_strides.axis[i];
        }
        if (!CHANNELS_INNERMOST) channel = digits.rest;
        source_offset += (long long)channel * a.source_strides.channel;
        weight_offset += channel * a.weight_strides.channel;
    }
};

// One position of a phase. A number past the last gives the last, which then does not exist.
struct Position {
    int sample, at[AXES];
    bool exists;

    __device__ Position(const Pass& a, unsigned number) : exists(number < a.positions) {
        Digits digits{exists ? number : a.positions - 1};
#pragma unroll
        for (int i = AXES - 1; i >= 0; --i) at[i] = digits.take(a.axes[i].positions);
        sample = digits.rest;
    }
};

// The inputs that one position sums.
struct Window {
    const Element* corner;
    int at[AXES];

    Window() = default;
    __device__ Window(const Pass& a, const Phase& phase, const Position& position, int group) {
        const Strides& strides = a.source_strides;
        corner = a.source + position.sample * strides.outer +
                 (long long)(group * int(a.inputs.value)) * strides.channel;
        UNROLL (i, AXES) {
            at[i] = phase.input[i] + position.at[i] * (TRANSPOSED ? 1 : a.axes[i].stride);
            corner += (long long)at[i] * strides.axis[i];
        }
    }

    __device__ const Element* address(const Term& term) const { return corner + term.source_offset; }

    // Whether the term reads an input here, rather than padding.
    __device__ bool holds(const Pass& a, const Term& term) const {
        bool inside = term.exists;
        UNROLL (i, AXES) inside &= within(at[i] + term.shift[i], a.axes[i].inputs);
        return inside;
    }
};

// The weights that one output channel sums.
struct Filter {
    const Weight* start;

    Filter() = default;
    __device__ Filter(const Pass& a, int group, int output)
        : start(a.weights + group * a.group_stride + output * a.weight_strides.outer) {}

    __device__ const Weight* address(const Term& term) const { return start + term.weight_offset; }
    __device__ bool holds(const Pass&, const Term& term) const { return term.exists; }
};

// A channel's bias, or 0 if there is none.
__device__ inline float bias_of(const Pass& a, int channel) {
    const long long offset = channel * a.bias_stride;
    if (a.bias_kind == kElementBias) return value_of(static_cast<const Element*>(a.bias) + offset);
    return a.bias_kind == kFloatBias ? static_cast<const float*>(a.bias)[offset] : 0;
}

// What a channel's sums are multiplied by.
__device__ inline float factor_of(const Pass& a, int channel) {
    return kQuantized ? a.encodings.unit * a.w_scale[channel] : a.encodings.unit;
}

// Out of line, since a copy for each output would double the time to compile.
__device__ __noinline__ float activate_any(Activation kind, float x, float alpha, float beta) {
    return activate_for<Result>(kind, x, alpha, beta);
}

// Where one position's outputs go.
struct Destination {
    long long target_offset, side_offset;
    bool exists;

    Destination() = default;
    __device__ Destination(const Pass& a, const Phase& phase, const Position& position)
        : target_offset(position.sample * a.target_strides.outer),
          side_offset(position.sample * a.side_strides.outer),
          exists(position.exists) {
        UNROLL (i, AXES) {
            const int at = TRANSPOSED ? position.at[i] * a.axes[i].stride + phase.output[i] : position.at[i];
            if (TRANSPOSED) exists &= at < a.axes[i].outputs;
            target_offset += (long long)at * a.target_strides.axis[i];
            side_offset += (long long)at * a.side_strides.axis[i];
        }
    }

    // Stores activation(value + side_scale * side) for `count` channels from `first` on, of at most N. The
    // values are sums with their factors and biases. With `vectors`, both tensors hold them as one aligned
    // vector.
    template <int N>
    __device__ void write(const Pass& a, int first, int count, bool vectors, const float* biased) const {
        if (!exists) return;
        float values[N] = {};
        if (a.has_side) {
            const long long step = a.side_strides.channel;
            const Side* const side = a.side + side_offset + first * step;
            if (vectors) load<N>(values, side, true, a.encodings.side_zero_point);
            else
                UNROLL (i, N) values[i] = value_of(side + i * step, i < count, a.encodings.side_zero_point);
        }
        const Activation kind = Activation(a.activation);
        UNROLL (i, N) values[i] = a.has_side ? biased[i] + a.encodings.side_scale * values[i] : biased[i];
        if (kind == Activation::relu)
            UNROLL (i, N) values[i] = activate(Activation::relu, values[i], 0.f, 0.f);
        else if (a.activation)
            UNROLL (i, N) values[i] = activate_any(kind, values[i], a.alpha, a.beta);
        const long long step = a.target_strides.channel;
        Result* const target = a.target + target_offset + first * step;
        if (vectors) return store_results<N>(a.encodings, target, values);
        UNROLL (i, N)
            if (i < count) store_results<1>(a.encodings, target + i * step, values + i);
    }
};
