// The activation functions, on the calling thread. In float32, exp and erfc are vectorised approximations. In
// float64, libm computes each lane.

#include "activations.h"

#include <math.h>

#if PRECISION == 32

// Splits e^x, for x <= 0, into power * (1 + rest), and returns the power of two. `rest` keeps its relative
// accuracy near 0.
INLINE vec split_exp(vec x, vec* rest) {
    const float rounder = 0x1.8p23f, ln2_high = 0x1.63p-1f, ln2_low = M_LN2 - 0x1.63p-1;
    x = clamp(x, splat(-88), splat(0));  // At -88 the power is already 0.
    const vec shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    const vec r = x - n * ln2_high - n * ln2_low;
    static const float taylor[] = {1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 1 / 2., 1};
    vec sum = splat(taylor[0]);
    UNROLL (i, 6) sum = sum * r + taylor[i + 1];
    *rest = sum * r;
    return (vec)((((ivec)shifted + 127) & 0xff) << 23);
}

INLINE vec exp_of_negative(vec x) {
    vec rest;
    const vec power = split_exp(x, &rest);
    return power * rest + power;
}

INLINE vec expm1_of_negative(vec x) {
    vec rest;
    const vec power = split_exp(x, &rest);
    return power * rest + (power - 1);
}

// Computes erfc by Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7.
INLINE vec erfc_of_positive(vec x) {
    static const float terms[] = {1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592};
    const vec t = 1 / (1 + 0.3275911f * x);
    vec sum = splat(terms[0]);
    UNROLL (i, 4) sum = sum * t + terms[i + 1];
    return sum * t * exp_of_negative(-x * x);
}

#else

INLINE vec each_lane(double function(double), vec x) {
    UNROLL (i, LANES) x[i] = function(x[i]);
    return x;
}

INLINE vec exp_of_negative(vec x) { return each_lane(exp, x); }
INLINE vec expm1_of_negative(vec x) { return each_lane(expm1, x); }
INLINE vec erfc_of_positive(vec x) { return each_lane(erfc, x); }

#endif

INLINE vec magnitude(vec x) { return (vec)((ivec)x & ~(ivec)splat(-0.0)); }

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
