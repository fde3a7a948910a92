// The epilogue of a pass that writes x or y. SCALED and ACTIVATION are always defined, and BIAS and SIDE if
// the problem has those operands.
#pragma once

#include "problem.cuh"

// A channel's bias, or 0 if there is none.
__device__ inline float bias_of(const Arguments& a, int channel) {
#ifdef BIAS
    return value_of(Tensor<BIAS>::at(a, 0, channel));
#else
    return 0;
#endif
}

// Asks for a channel's bias, which would otherwise be waited for after the sums.
__device__ inline void prefetch_bias(const Arguments& a, int channel) {
#ifdef BIAS
    prefetch_constant(Tensor<BIAS>::at(a, 0, channel));
#endif
}

// Computes activation(conv_scale * sum + side_scale * side + bias).
__device__ inline float apply_epilogue(const Arguments& a, float sum, float bias, float side) {
    if (SCALED) sum *= a.conv_scale;
#ifdef SIDE
    sum += a.side_scale * side;
#endif
#ifdef BIAS
    sum += bias;
#endif
    return activate_for<Weights<WEIGHTS>::Element>(Activation::ACTIVATION, sum, a.alpha, a.beta);
}
