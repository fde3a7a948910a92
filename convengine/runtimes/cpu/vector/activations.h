#pragma once

#include "vector.h"

typedef enum { IDENTITY, RELU, RELU6, LEAKY_RELU, ELU, SIGMOID, TANH, GELU, SILU } Activation;

// In place. A NaN stays a NaN.
void activate(vec* values, long count, Activation activation, real alpha);
