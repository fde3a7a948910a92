// The derivatives of the activations. At a corner, each takes the side that PyTorch does.
#pragma once

#include <numbers.cuh>

// The gradient of the activation's argument x, given that of its result, which has the type `Result`.
template <typename Result, typename Math>
__device__ __forceinline__ Math differentiate(Activation kind, Math x, Math gradient, Math alpha, Math beta) {
    const auto sigmoid = [](Math z) { return activate_for<Result, Math>(Activation::sigmoid, z, 0, 0); };
    const auto sigmoid_slope = [&](Math z) {
        const Math small = sigmoid(-fabs(z));
        return small * (1 - small);
    };
    // The derivative of `x * sigmoid(z)`, where z has the derivative `slope`.
    const auto gated_slope = [&](Math z, Math slope) {
        const Math gate = sigmoid(z);
        return gate + x * gate * (1 - gate) * slope;
    };
    switch (kind) {
        case Activation::relu: return x <= 0 ? 0 : gradient;
        case Activation::relu6: return x <= 0 || x >= 6 ? 0 : gradient;
        case Activation::leaky_relu: return x > 0 ? gradient : alpha * gradient;
        case Activation::elu: return x <= 0 ? alpha * exp(x) * gradient : gradient;
        case Activation::sigmoid: return sigmoid_slope(x) * gradient;
        case Activation::tanh: return 4 * sigmoid_slope(2 * x) * gradient;
        case Activation::gelu: {
            const Math density = exp(x * x / -2) * Math(0.39894228040143267794);
            return (erfc(x * Math(-0.70710678118654752440)) / 2 + x * density) * gradient;
        }
        case Activation::silu: return gated_slope(x, 1) * gradient;
        case Activation::hardswish:
            return x <= -3 ? 0 : x >= 3 ? gradient : (x * Math(1 / 3.) + Math(0.5)) * gradient;
        case Activation::hardsigmoid:
            return x <= -beta / alpha || x >= (1 - beta) / alpha ? 0 : alpha * gradient;
        case Activation::mish: {
            const Math power = exp(x > 20 ? Math(20) : x), n = power * (power + 2), t = n / (n + 2);
            return (t + x * sigmoid(x) * (1 - t * t)) * gradient;
        }
        case Activation::clip: return x <= alpha || x >= beta ? 0 : gradient;
        case Activation::gelu_tanh: {
            const Math linear = 1.59576912160573071176, cubic = linear * Math(0.044715) * x * x;
            return gated_slope(x * (linear + cubic), linear + 3 * cubic) * gradient;
        }
        default: return gradient;
    }
}
