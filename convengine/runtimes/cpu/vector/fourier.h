// Stockham's fast Fourier transform of a line of vectors. Each lane is an independent signal, so no stage
// needs a shuffle.
#pragma once

#include "vector.h"

// One complex number in each lane.
typedef struct {
    vec re, im;
} Complex;

// The twiddle factors (roots of unity) of a transform: exp(-2 pi i k / length) for each k below length.
typedef struct {
    long length;  // It has no prime factors but 2, 3 and 5.
    real *cosines, *sines;
} Twiddles;

// Computes the twiddle factors for that length, in `room`, which holds twice as many numbers.
Twiddles compute_twiddles(real* room, long length);
// Computes the forward transform of `line`. It overwrites both buffers, and returns the one that holds the
// spectrum.
Complex* fft(const Twiddles* twiddles, Complex* line, Complex* spare);

// Complex arithmetic, lane by lane.
INLINE Complex times(Complex a, Complex b) {
    return (Complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
INLINE Complex plus(Complex a, Complex b) { return (Complex){a.re + b.re, a.im + b.im}; }
INLINE Complex minus(Complex a, Complex b) { return (Complex){a.re - b.re, a.im - b.im}; }
INLINE Complex scaled(Complex a, real factor) { return (Complex){factor * a.re, factor * a.im}; }
INLINE Complex conjugate(Complex a) { return (Complex){a.re, -a.im}; }
INLINE Complex times_i(Complex a) { return (Complex){-a.im, a.re}; }
