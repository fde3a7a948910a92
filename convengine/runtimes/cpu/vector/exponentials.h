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

// 2^x for any x, with an error below 2e-7 of it.
INLINE vec two_to_the(vec x) {
    static const float terms[] = {0.00132647387, 0.00967151667, 0.0555073375, 0.24022242, 0.693146978, 1};
#ifdef __AVX512F__
    const vec rest = _mm512_reduce_ps(x, _MM_FROUND_NO_EXC);
#else
    const float rounder = 0x1.8p23f + 127;
    x = clamp(x, splat(-127), splat(128));  // Those give 0 and infinity.
    const vec shifted = x + rounder, rest = x - (shifted - rounder);
#endif
    vec sum = splat(terms[0]);
    UNROLL (i, 5) sum = sum * rest + terms[i + 1];
#ifdef __AVX512F__
    return _mm512_scalef_ps(sum, x - rest);
#else
    return sum * (vec)((ivec)shifted << 23);
#endif
}

// The chance that a standard normal value is over x, for x >= 0, with an error below 1e-7. The polynomial is
// a minimax fit of its logarithm, and falls without end.
INLINE vec normal_tail(vec x) {
    static const float terms[] = {-2.3349213e-06,  3.37375088e-05, -0.00016129249,
                                  -0.000191706503, 0.00712686861,  -0.0525336152,
                                  -0.459198281,    -1.15110604,    -1};
    vec sum = splat(terms[0]);
    UNROLL (i, 8) sum = sum * x + terms[i + 1];
    return two_to_the(sum);
}

#else

INLINE vec exp_of_negative(vec x) { return each_lane(exp, x); }
INLINE vec expm1_of_negative(vec x) { return each_lane(expm1, x); }
INLINE vec two_to_the(vec x) { return each_lane(exp2, x); }
INLINE vec normal_tail(vec x) { return each_lane(erfc, x * M_SQRT1_2) / 2; }

#endif

INLINE vec magnitude(vec x) { return (vec)((ivec)x & ~(ivec)splat(-0.0)); }
