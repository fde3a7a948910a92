// A mixed-radix Stockham FFT with stages of radix 4, 2, 3 and 5, on the calling thread. Each stage reads one
// buffer and writes the other, so the result is in natural order without a bit reversal.

#include "fourier.h"

#include <math.h>

enum { MAX_RADIX = 5 };

Twiddles compute_twiddles(real* room, long length) {
    const Twiddles twiddles = {length, room, room + length};
    const double cosine = cos(2 * M_PI / length), sine = -sin(2 * M_PI / length);
    double re = 1, im = 0;
    for (long i = 0; i < length; ++i) {
        twiddles.cosines[i] = re;
        twiddles.sines[i] = im;
        const double next = re * cosine - im * sine;
        im = re * sine + im * cosine;
        re = next;
    }
    return twiddles;
}

// Computes a DFT of `radix` points in place.
INLINE void butterfly(int radix, Complex* x) {
    const Complex first = x[0];
    if (radix == 2) {
        x[0] = plus(first, x[1]);
        x[1] = minus(first, x[1]);
    } else if (radix == 4) {
        const Complex sum = plus(first, x[2]), gap = minus(first, x[2]);
        const Complex odd_sum = plus(x[1], x[3]), odd_gap = times_i(minus(x[1], x[3]));
        x[0] = plus(sum, odd_sum), x[1] = minus(gap, odd_gap), x[2] = minus(sum, odd_sum),
        x[3] = plus(gap, odd_gap);
    } else {  // Opposite roots share a cosine and a sine.
        Complex sums[MAX_RADIX / 2], gaps[MAX_RADIX / 2];
        UNROLL (j, radix / 2) {
            sums[j] = plus(x[j + 1], x[radix - 1 - j]);
            gaps[j] = times_i(minus(x[j + 1], x[radix - 1 - j]));
            x[0] = plus(x[0], sums[j]);
        }
        UNROLL (k, radix / 2) {
            const double angle = 2 * M_PI * (k + 1) / radix;
            Complex even = first, odd = scaled(gaps[0], sin(angle));
            UNROLL (j, radix / 2) even = plus(even, scaled(sums[j], cos((j + 1) * angle)));
            if (radix == 5) odd = plus(odd, scaled(gaps[1], sin(2 * angle)));
            x[k + 1] = minus(even, odd);
            x[radix - 1 - k] = plus(even, odd);
        }
    }
}

// Runs one stage, which splits each of `done` interleaved signals into `radix` shorter ones. Returns the new
// number of signals.
INLINE long fft_stage(int radix, const Twiddles* twiddles, long done, Complex* to, const Complex* from) {
    const long gap = twiddles->length / radix;
    for (long start = 0; start < gap; start += done) {
        Complex factors[MAX_RADIX];
        UNROLL (k, radix)
            factors[k] = (Complex){splat(twiddles->cosines[k * start]), splat(twiddles->sines[k * start])};
        for (long signal = 0; signal < done; ++signal) {
            Complex x[MAX_RADIX];
            UNROLL (k, radix) x[k] = from[start + signal + k * gap];
            butterfly(radix, x);
            if (start)
                UNROLL (k, radix - 1) x[k + 1] = times(x[k + 1], factors[k + 1]);
            UNROLL (k, radix) to[radix * start + signal + k * done] = x[k];
        }
    }
    return done * radix;
}

Complex* fft(const Twiddles* twiddles, Complex* line, Complex* spare) {
    for (long done = 1; done < twiddles->length;) {
        const long left = twiddles->length / done;
        if (left % 4 == 0) done = fft_stage(4, twiddles, done, spare, line);
        else if (left % 2 == 0) done = fft_stage(2, twiddles, done, spare, line);
        else if (left % 3 == 0) done = fft_stage(3, twiddles, done, spare, line);
        else done = fft_stage(5, twiddles, done, spare, line);
        Complex* result = spare;
        spare = line;
        line = result;
    }
    return line;
}
