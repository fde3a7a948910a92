// The two kinds of pass that fourier.py builds real transforms from. A complex number is its real part
// followed by its imaginary part, and all strides count reals.

#include <stdlib.h>

#include "blocks.h"
#include "fourier.h"
#include "kernels.h"

enum { PAIRS = LANES / 2, BUTTERFLIES_PER_TASK = 2048 };

// Where the lines lie. Either a line's elements are neighbours, or the lines are.
typedef struct {
    long batch, line, element;
} Strides;

// y = the complex transform of each line of x, which may be y. A task takes a line in each lane.
typedef struct {
    Twiddles roots;
    const real* twiddles;  // Factors for the results, as [element][line], or NULL.
    long batches, lines, is_inverse;
    Strides from, to;
} LineTransforms;

// One complex number in each of the first `count` lanes, from neighbouring ones in memory.
INLINE Complex load_complex(const real* from, long count) {
    const vec low = load_first(from, 2 * count);
    const vec high = count > PAIRS ? load_first(from + LANES, 2 * count - LANES) : splat(0);
    return (Complex){pick(low, high, 2 * lane_numbers()), pick(low, high, 2 * lane_numbers() + 1)};
}

INLINE void store_complex(real* to, Complex value, long count) {
    const ivec zipped = lane_numbers() / 2 + lane_numbers() % 2 * LANES;
    store_first(to, pick(value.re, value.im, zipped), 2 * count);
    if (count > PAIRS) store_first(to + LANES, pick(value.re, value.im, zipped + PAIRS), 2 * count - LANES);
}

// The inverse transform is the conjugate of the transform of the conjugate.
static void conjugate_all(Complex* line, long length) {
    for (long i = 0; i < length; ++i) line[i].im = -line[i].im;
}

// Transforms `count` lines, from number `first` on. `line` has room for two lines of vectors.
INLINE void transform_lines(const LineTransforms* pass, real* to, real* from, long first, long count,
                            Complex* line) {
    const long length = pass->roots.length;
    from += first * pass->from.line, to += first * pass->to.line;
    if (pass->from.element == 2)
        gather(&(Block){(real*)line, LANES, count, 2 * length}, LANES,
               &(StridedView){(char*)from, REAL, pass->from.line, 1});
    else
        for (long i = 0; i < length; ++i) line[i] = load_complex(from + i * pass->from.element, count);
    if (pass->is_inverse) conjugate_all(line, length);
    line = fft(&pass->roots, line, line + length);
    if (pass->twiddles)
        for (long i = 1; i < length; ++i)
            line[i] = times(line[i], load_complex(pass->twiddles + 2 * (i * pass->lines + first), count));
    if (pass->is_inverse) conjugate_all(line, length);
    if (pass->to.element == 2)
        scatter(&(StridedView){(char*)to, REAL, pass->to.line, 1},
                &(Block){(real*)line, LANES, count, 2 * length}, &(PostOps){0});
    else
        for (long i = 0; i < length; ++i) store_complex(to + i * pass->to.element, line[i], count);
}

int run_line_transforms(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const LineTransforms* pass = context;
    const long length = pass->roots.length, groups = ceil_div(pass->lines, LANES);
    int status = CONVENGINE_OK;
#pragma omp parallel reduction(max : status) if (8 * pass -> batches * pass->lines * length >= \
                                                     MIN_THREADED_ELEMENTS)
    {
        Complex* line = aligned_alloc(CACHE_LINE, 2 * length * sizeof(Complex));
        if (!line) status = CONVENGINE_OUT_OF_MEMORY;
#pragma omp for schedule(static) nowait
        for (long task = 0; task < pass->batches * groups; ++task) {
            const long batch = task / groups, first = task % groups * LANES;
            real *to = (real*)operands->y + batch * pass->to.batch,
                 *from = (real*)operands->x + batch * pass->from.batch;
            if (!line) continue;
            if (pass->lines - first >= LANES) transform_lines(pass, to, from, first, LANES, line);
            else transform_lines(pass, to, from, first, pass->lines - first, line);
        }
        free(line);
    }
    return status;
}

// In each row of y, turns the transform of `half` complex numbers into that of the 2 * half reals that they
// are made of, or the reverse. A row has room for half + 1, and a butterfly joins elements k and half - k.
typedef struct {
    const real* twiddles;  // For each k up to half / 2.
    long rows, half, is_inverse;
} RealButterflies;

INLINE Complex reversed(Complex value, long count) {
    const ivec picks = ((lane_int)count - 1 - lane_numbers()) & (LANES - 1);
    return (Complex){permute(value.re, picks), permute(value.im, picks)};
}

INLINE void join(const RealButterflies* pass, real* row, long k, long count) {
    real *front = row + 2 * k, *back = row + 2 * (pass->half - k - count + 1);
    const Complex a = load_complex(front, count), b = conjugate(reversed(load_complex(back, count), count));
    const Complex even = scaled(plus(a, b), pass->is_inverse ? 1 : 0.5);
    const Complex odd = times(minus(a, b), load_complex(pass->twiddles + 2 * k, count));
    store_complex(back, conjugate(reversed(minus(even, odd), count)), count);
    store_complex(front, plus(even, odd), count);
}

int run_real_butterflies(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const RealButterflies* pass = context;
    const long count = pass->half / 2 + 1, parts = ceil_div(count, BUTTERFLIES_PER_TASK);
#pragma omp parallel for schedule(static) if (2 * pass->rows * pass->half >= MIN_THREADED_ELEMENTS)
    for (long task = 0; task < pass->rows * parts; ++task) {
        real* row = (real*)operands->y + task / parts * 2 * (pass->half + 1);
        long k = task % parts * BUTTERFLIES_PER_TASK;
        const long stop = min(k + BUTTERFLIES_PER_TASK, count);
        if (!k && !pass->is_inverse) memcpy(row + 2 * pass->half, row, 2 * sizeof(real));
        for (; k + LANES <= stop; k += LANES) join(pass, row, k, LANES);
        if (k < stop) join(pass, row, k, stop - k);
    }
    return CONVENGINE_OK;
}
