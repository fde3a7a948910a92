// Stockham's fast Fourier transform of a line of vectors. Each lane is a signal of its own, so no step
// shuffles.
#pragma once

#include "vector.h"

enum { MAX_LENGTH = 256 };

typedef struct {
    vec re, im;
} Complex;

typedef struct {
    long length;  // A product of twos, threes and fives.
    real cosines[MAX_LENGTH], sines[MAX_LENGTH];
} Roots;

void find_roots(Roots* roots, long length);
// It overwrites both lines, and returns the one that has the spectrum.
Complex* fourier(const Roots* roots, Complex* line, Complex* spare);

INLINE Complex times(Complex a, Complex b) {
    return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
INLINE Complex plus(Complex a, Complex b) { return (Complex){a.re + b.re, a.im + b.im}; }
INLINE Complex minus(Complex a, Complex b) { return (Complex){a.re - b.re, a.im - b.im}; }
INLINE Complex scaled(Complex a, real factor) { return (Complex){factor * a.re, factor * a.im}; }
INLINE Complex conjugate(Complex a) { return (Complex){a.re, -a.im}; }
INLINE Complex times_i(Complex a) { return (Complex){-a.im, a.re}; }
