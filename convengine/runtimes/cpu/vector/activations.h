// The activation functions, on vectors.
#pragma once

#include "vector.h"

// The activation of an epilogue, in the order of Python's Activation.
typedef enum {
    IDENTITY,
    RELU,
    RELU6,
    LEAKY_RELU,
    ELU,
    SIGMOID,
    TANH,
    GELU,
    SILU,
    HARDSWISH,
    HARDSIGMOID,
    MISH,
    CLIP,
    GELU_TANH,
    PRELU
} Activation;

// Applies an activation to `count` vectors in place. A NaN stays a NaN. PRELU takes `alpha` as the slope of
// every lane.
void activate(vec* values, long count, Activation activation, real alpha, real beta);
