// The derivatives of the activations. At a corner, each takes the side that PyTorch does.
#pragma once

#include "activation_math.h"

INLINE vec sigmoid_slope(vec x) {
    const vec small = decay(magnitude(x));
    return small / ((1 + small) * (1 + small));
}

// The derivative of `x * sigmoid(z)`, where z has the derivative `slope`.
INLINE vec gated_slope(vec x, vec z, vec slope) {
    const vec gate = gated(splat(1), z);
    return gate + (x * gate * (1 - gate)) * slope;
}

INLINE vec gelu_slope(vec x) {
    const vec tail = normal_tail(magnitude(x));
    return choose(x < 0, tail, 1 - tail) + x * decay(x * x / 2) * (real)(M_2_SQRTPI * M_SQRT1_2 / 2);
}

INLINE vec mish_slope(vec x) {
    const vec t = tanh_of_softplus(x);
    return t + gated(x, x) * (1 - t * t);
}

INLINE vec unless(ivec is_flat, vec gradient) { return choose(is_flat, splat(0), gradient); }

// The gradient of the activation's argument x, given that of its result. `activation` is meant as a constant.
INLINE vec differentiated(Activation activation, vec x, vec gradient, vec alpha, vec beta) {
    switch (activation) {
        case IDENTITY: break;
        case RELU: return unless(x <= 0, gradient);
        case RELU6: return unless((x <= 0) | (x >= 6), gradient);
        case LEAKY_RELU:
        case PRELU: return choose(x > 0, gradient, alpha * gradient);
        case ELU: return choose(x <= 0, alpha * decay(-x) * gradient, gradient);
        case SIGMOID: return sigmoid_slope(x) * gradient;
        case TANH: return 4 * sigmoid_slope(2 * x) * gradient;
        case GELU: return gelu_slope(x) * gradient;
        case SILU: return gated_slope(x, x, splat(1)) * gradient;
        case HARDSWISH:
            return unless(x <= -3, choose(x >= 3, gradient, (x * (real)(1 / 3.) + (real)0.5) * gradient));
        case HARDSIGMOID: return unless((x <= -beta / alpha) | (x >= (1 - beta) / alpha), alpha * gradient);
        case MISH: return mish_slope(x) * gradient;
        case CLIP: return unless((x <= alpha) | (x >= beta), gradient);
        case GELU_TANH:
            return gated_slope(x, x * (GELU_LINEAR + GELU_CUBIC * x * x),
                               GELU_LINEAR + 3 * GELU_CUBIC * x * x) *
                   gradient;
    }
    return gradient;
}
