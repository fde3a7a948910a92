// Applies an activation to a buffer of vectors, on the calling thread.

#include "activation_math.h"

INLINE void activate_as(Activation activation, vec* values, long count, vec alpha, vec beta) {
    if (activation == IDENTITY) return;
    for (long i = 0; i < count; ++i) values[i] = activated(activation, values[i], alpha, beta);
}

void activate(vec* values, long count, Activation activation, real alpha, real beta) {
    FOR_ACTIVATION(activation, activate_as, values, count, splat(alpha), splat(beta));
}
