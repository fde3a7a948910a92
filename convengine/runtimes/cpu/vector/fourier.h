// Stockham's fast Fourier transform of a line of vectors. Each lane is a signal of its own, so no step
// shuffles.
#pragma once

#include "vector.h"

typedef struct {
    vec re, im;
} Complex;

// The roots of unity of a transform: exp(-2 pi i k / length) for each k below length.
typedef struct {
    long length;  // A product of twos, threes and fives.
    real *cosines, *sines;
} Twiddles;

// Works them out in `room`, which takes twice `length` numbers.
Twiddles compute_twiddles(real* room, long length);
// It overwrites both lines, and returns the one that has the spectrum.
Complex* fft(const Twiddles* twiddles, Complex* line, Complex* spare);

INLINE Complex times(Complex a, Complex b) {
    return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
INLINE Complex plus(Complex a, Complex b) { return (Complex){a.re + b.re, a.im + b.im}; }
INLINE Complex minus(Complex a, Complex b) { return (Complex){a.re - b.re, a.im - b.im}; }
INLINE Complex scaled(Complex a, real factor) { return (Complex){factor * a.re, factor * a.im}; }
INLINE Complex conjugate(Complex a) { return (Complex){a.re, -a.im}; }
INLINE Complex times_i(Complex a) { return (Complex){-a.im, a.re}; }
