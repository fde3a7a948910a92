// The epilogue of a pass that writes x or y. SCALED and ACTIVATION are always defined, and BIAS and SIDE if
// the problem has those operands.
#pragma once

#include "problem.cuh"

using Output = Tensor<OUTPUT>;

// What one output channel's sums are multiplied by, and its bias.
struct Affine {
    float factor, bias = 0;

    Affine() = default;
    __device__ Affine(const Arguments& a, int channel) : factor(a.encodings.unit) {
        if (kQuantized) factor *= a.w_scale[channel];
#ifdef BIAS
        bias = value_of(Tensor<BIAS>::at(a, 0, channel));
#endif
    }

    // Asks for those of a channel, which would otherwise be waited for after the sums.
    __device__ static void prefetch(const Arguments& a, int channel) {
        if (kQuantized) prefetch_constant(a.w_scale + channel);
#ifdef BIAS
        prefetch_constant(Tensor<BIAS>::at(a, 0, channel));
#endif
    }
};

// Computes activation(factor * sum + bias + side_scale * side).
__device__ inline float apply_epilogue(const Arguments& a, float sum, Affine affine, float side,
                                       const Table& table) {
    if (SCALED || kQuantized) sum *= affine.factor;
#ifdef BIAS
    sum += affine.bias;
#endif
    sum = a.encodings.rounded(sum, table);
#ifdef SIDE
    sum += a.encodings.side_scale * side;
#endif
    return activate_for<Output::Element>(Activation::ACTIVATION, sum, a.alpha, a.beta);
}
