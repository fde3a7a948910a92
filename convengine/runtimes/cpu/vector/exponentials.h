// Exponentials on vectors. In float32 they are approximations, and in float64 libm computes each lane.
#pragma once

#include <math.h>

#include "vector.h"

INLINE vec each_lane(double function(double), vec x) {
    UNROLL (i, LANES) x[i] = function(x[i]);
    return x;
}

#if PRECISION == 32

// Adding this rounds to a whole number, and leaves that in the low bits as the exponent field of its power.
static const float ROUNDER = 0x1.8p23f + 127;
static const float LN2_HIGH = 0x1.63p-1f, LN2_LOW = M_LN2 - 0x1.63p-1;  // Products with the first are exact.

// Splits e^x, for x <= 0, into power * (1 + rest), and returns the power of two. `rest` keeps its relative
// accuracy near 0.
INLINE vec split_exp(vec x, vec* rest) {
    x = clamp(x, splat(-88), splat(0));  // At -88 the power is already 0.
    const vec shifted = x * (float)M_LOG2E + ROUNDER, n = shifted - ROUNDER;
    const vec r = x - n * LN2_HIGH - n * LN2_LOW;
    static const float taylor[] = {1 / 5040., 1 / 720., 1 / 120., 1 / 24., 1 / 6., 1 / 2., 1};
    vec sum = splat(taylor[0]);
    UNROLL (i, 6) sum = sum * r + taylor[i + 1];
    *rest = sum * r;
    return (vec)((ivec)shifted << 23);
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

// 2^x for x from -1/2 to 1/2, by a minimax fit whose error is below 1e-7 of it. `unit` scales x.
INLINE vec two_to_a_fraction(vec x, double unit) {
    static const double terms[] = {1, 0.693146978, 0.24022242, 0.0555073375, 0.00967151667, 0.00132647387};
    vec pairs[3];  // Estrin's scheme, whose chain is half as long as Horner's.
    UNROLL (i, 3)
        pairs[i] = x * (float)(terms[2 * i + 1] * __builtin_powi(unit, 2 * i + 1)) +
                   (float)(terms[2 * i] * __builtin_powi(unit, 2 * i));
    const vec square = x * x;
    return (pairs[2] * square + pairs[1]) * square + pairs[0];
}

// e^-x for any x. It is 0 from 88 on, and infinite from -88.4 down.
INLINE vec decay(vec x) {
    x = clamp(x, splat(-88.7f), splat(88));
    const vec shifted = ROUNDER - x * (float)M_LOG2E, n = shifted - ROUNDER;
    return two_to_a_fraction(x + n * LN2_HIGH + n * LN2_LOW, -M_LOG2E) * (vec)((ivec)shifted << 23);
}

INLINE vec two_to_a_negative(vec x) {
    x = clamp(x, splat(-127), splat(INFINITY));
    const vec shifted = x + ROUNDER;
    return two_to_a_fraction(x - (shifted - ROUNDER), 1) * (vec)((ivec)shifted << 23);
}

// The chance that a standard normal value is over x, for x >= 0, with an error below 1e-7. The polynomial is
// a minimax fit of its logarithm.
INLINE vec normal_tail(vec x) {
    static const float terms[] = {-1,
                                  -1.15110604,
                                  -0.459198281,
                                  -0.0525336152,
                                  0.00712686861,
                                  -0.000191706503,
                                  -0.00016129249,
                                  3.37375088e-05,
                                  -2.3349213e-06};
    x = clamp(x, splat(0), splat(16));
    const vec square = x * x;
    vec sum = splat(terms[8]);
    UNROLL (i, 4) sum = sum * square + (x * terms[7 - 2 * i] + terms[6 - 2 * i]);
    return two_to_a_negative(sum);
}

#else

INLINE vec exp_of_negative(vec x) { return each_lane(exp, x); }
INLINE vec expm1_of_negative(vec x) { return each_lane(expm1, x); }
INLINE vec decay(vec x) { return each_lane(exp, -x); }
INLINE vec normal_tail(vec x) { return each_lane(erfc, x * M_SQRT1_2) / 2; }

#endif

INLINE vec magnitude(vec x) { return (vec)((ivec)x & ~(ivec)splat(-0.0)); }
