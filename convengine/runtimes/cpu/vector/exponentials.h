// Exponentials on vectors. In float32 they are approximations, and in float64 libm computes each lane.
#pragma once

#include <math.h>

#include "vector.h"

INLINE vec each_lane(double function(double), vec x) {
    UNROLL (i, LANES) x[i] = function(x[i]);
    return x;
}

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

INLINE vec exp_of_negative(vec x) { return each_lane(exp, x); }
INLINE vec expm1_of_negative(vec x) { return each_lane(expm1, x); }
INLINE vec erfc_of_positive(vec x) { return each_lane(erfc, x); }

#endif

INLINE vec magnitude(vec x) { return (vec)((ivec)x & ~(ivec)splat(-0.0)); }
