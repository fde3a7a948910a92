// The activation functions, on the calling thread.

#include "activations.h"

#include "exponentials.h"

INLINE vec sigmoid(vec x) {
    const vec small = exp_of_negative(-magnitude(x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

INLINE vec hyperbolic_tangent(vec x) {
    const vec below = expm1_of_negative(-2 * magnitude(x)), negative = below / (below + 2);
    return choose(x < 0, negative, -negative);
}

INLINE vec gelu(vec x) {
    const vec tail = erfc_of_positive(magnitude(x) * (real)M_SQRT1_2) / 2;
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE vec gelu_tanh(vec x) {
    const real linear = 2 * M_2_SQRTPI * M_SQRT1_2, cubic = 0.044715 * linear;
    return x * sigmoid(x * (linear + cubic * x * x));
}

// tanh(softplus(x)) is n / (n + 2) with n = e^x (e^x + 2). For x > 0, both are divided by e^2x.
INLINE vec mish(vec x) {
    const vec small = exp_of_negative(-magnitude(x));
    const vec above = choose(x < 0, small * (small + 2), 1 + 2 * small);
    return x * (above / (above + choose(x < 0, splat(2), 2 * small * small)));
}

#define EACH(formula)                  \
    for (long i = 0; i < count; ++i) { \
        const vec x = values[i];       \
        values[i] = formula;           \
    }                                  \
    return

void activate(vec* values, long count, Activation activation, real alpha, real beta) {
    switch (activation) {
        case IDENTITY: return;
        case RELU: EACH(clamp(x, splat(0), splat(INFINITY)));
        case RELU6: EACH(clamp(x, splat(0), splat(6)));
        case LEAKY_RELU: EACH(choose(x < 0, alpha * x, x));
        case ELU: EACH(choose(x < 0, alpha * expm1_of_negative(-magnitude(x)), x));
        case SIGMOID: EACH(sigmoid(x));
        case TANH: EACH(hyperbolic_tangent(x));
        case GELU: EACH(gelu(x));
        case SILU: EACH(x * sigmoid(x));
        case HARDSWISH: EACH(x * (clamp(x + 3, splat(0), splat(6)) * (real)(1 / 6.)));
        case HARDSIGMOID: EACH(clamp(alpha * x + beta, splat(0), splat(1)));
        case MISH: EACH(mish(x));
        case CLIP: EACH(clamp(x, splat(alpha), splat(beta)));
        case GELU_TANH: EACH(gelu_tanh(x));
    }
}
