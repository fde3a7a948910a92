// The activation functions on one vector, for loops that inline them.
#pragma once

#include "activations.h"
#include "exponentials.h"

// `factor` times the sigmoid of x.
INLINE vec gated(vec factor, vec x) { return factor / (1 + decay(x)); }

INLINE vec hyperbolic_tangent(vec x) {
    const vec below = expm1_of_negative(-2 * magnitude(x)), negative = below / (below + 2);
    return choose(x < 0, negative, -negative);
}

INLINE vec gelu(vec x) {
    const vec tail = normal_tail(magnitude(x));
    return x * choose(x < 0, tail, 1 - tail);
}

static const real GELU_LINEAR = 2 * M_2_SQRTPI * M_SQRT1_2,
                  GELU_CUBIC = 0.044715 * 2 * M_2_SQRTPI * M_SQRT1_2;

INLINE vec gelu_tanh(vec x) { return gated(x, x * (GELU_LINEAR + GELU_CUBIC * x * x)); }

// tanh(softplus(x)) is n / (n + 2) with n = e^x (e^x + 2). For x > 0, both are divided by e^2x.
INLINE vec tanh_of_softplus(vec x) {
    const vec small = exp_of_negative(-magnitude(x));
    const vec above = choose(x < 0, small * (small + 2), 1 + 2 * small);
    return above / (above + choose(x < 0, splat(2), 2 * small * small));
}

// One vector's activation. It is meant for a constant `activation`, which FOR_ACTIVATION provides.
INLINE vec activated(Activation activation, vec x, vec alpha, vec beta) {
    switch (activation) {
        case IDENTITY: break;
        case RELU: return clamp(x, splat(0), splat(INFINITY));
        case RELU6: return clamp(x, splat(0), splat(6));
        case LEAKY_RELU:
        case PRELU: return choose(x < 0, alpha * x, x);
        case ELU: return choose(x < 0, alpha * expm1_of_negative(-magnitude(x)), x);
        case SIGMOID: return gated(splat(1), x);
        case TANH: return hyperbolic_tangent(x);
        case GELU: return gelu(x);
        case SILU: return gated(x, x);
        case HARDSWISH: return x * (clamp(x + 3, splat(0), splat(6)) * (real)(1 / 6.));
        case HARDSIGMOID: return clamp(alpha * x + beta, splat(0), splat(1));
        case MISH: return x * tanh_of_softplus(x);
        case CLIP: return clamp(x, alpha, beta);
        case GELU_TANH: return gelu_tanh(x);
    }
    return x;
}

// Calls an INLINE function with the activation as a constant first argument.
#define FOR_ACTIVATION(activation, function, ...)                    \
    switch ((Activation)(activation)) {                              \
        case IDENTITY: function(IDENTITY, __VA_ARGS__); break;       \
        case RELU: function(RELU, __VA_ARGS__); break;               \
        case RELU6: function(RELU6, __VA_ARGS__); break;             \
        case LEAKY_RELU: function(LEAKY_RELU, __VA_ARGS__); break;   \
        case ELU: function(ELU, __VA_ARGS__); break;                 \
        case SIGMOID: function(SIGMOID, __VA_ARGS__); break;         \
        case TANH: function(TANH, __VA_ARGS__); break;               \
        case GELU: function(GELU, __VA_ARGS__); break;               \
        case SILU: function(SILU, __VA_ARGS__); break;               \
        case HARDSWISH: function(HARDSWISH, __VA_ARGS__); break;     \
        case HARDSIGMOID: function(HARDSIGMOID, __VA_ARGS__); break; \
        case MISH: function(MISH, __VA_ARGS__); break;               \
        case CLIP: function(CLIP, __VA_ARGS__); break;               \
        case GELU_TANH: function(GELU_TANH, __VA_ARGS__); break;     \
        case PRELU: function(PRELU, __VA_ARGS__); break;             \
    }
