// The one-dimensional Winograd transforms of transforms.h, on the calling thread. `points` is 1, 4, 6 or 8,
// and each lane is independent. The compiler derives the matrices from the interpolation points. Opposite
// points share their even and odd partial sums.

#include "transforms.h"

enum { MAX_PAIRS = MAX_POINTS / 2 - 1, NONE = -1 };

// The interpolation point 2 * pair + 1, whose negative is the next point. On six points, 0.625 and 1.5 give a
// third of the error that 1 and 2 give.
INLINE double point(int pairs, int pair) {
    static const double points[][MAX_PAIRS] = {{1}, {0.625, 1.5}, {1, 2, 0.5}};
    return points[pairs - 1][pair];
}

INLINE double power(double base, int exponent) {
    double value = 1;
    UNROLL (i, exponent) value *= base;
    return value;
}

// The coefficient of u^degree in the product of (u - point^2) over all pairs but `skipped`. It is folded at
// compile time.
INLINE double coefficient(int pairs, int skipped, int degree) {
    double terms[MAX_PAIRS + 1] = {1};
    UNROLL (pair, pairs) {
        if (pair == skipped) continue;
        const double square = power(point(pairs, pair), 2);
        UNROLL (i, MAX_PAIRS) terms[MAX_PAIRS - i] = terms[MAX_PAIRS - i - 1] - square * terms[MAX_PAIRS - i];
        terms[0] *= -square;
    }
    return terms[degree];
}

// The reciprocal of the product of a point's distances from the other finite points.
INLINE double scale(int pairs, int pair) {
    const double square = pair == NONE ? 0 : power(point(pairs, pair), 2);
    double product = pair == NONE ? 1 : 2 * square;
    UNROLL (other, pairs)
        if (other != pair) product *= square - power(point(pairs, other), 2);
    return 1 / product;
}

// Evaluates the polynomial of `coefficient`, with x[2 * k] in place of u^k.
INLINE vec combine(int pairs, int skipped, const vec* x) {
    const int degree = pairs - (skipped != NONE);
    vec sum = x[2 * degree];
    UNROLL (k, degree) sum += (real)coefficient(pairs, skipped, k) * x[2 * k];
    return sum;
}

INLINE void store_expanded(int pairs, real* to, long to_step, const vec* x) {
    store(to, combine(pairs, NONE, x));
    UNROLL (pair, pairs) {
        const vec even = combine(pairs, pair, x + 2), odd = combine(pairs, pair, x + 1);
        store(to + (2 * pair + 1) * to_step, even + (real)point(pairs, pair) * odd);
        store(to + (2 * pair + 2) * to_step, even - (real)point(pairs, pair) * odd);
    }
    store(to + (2 * pairs + 1) * to_step, combine(pairs, NONE, x + 1));
}

INLINE void expand_line(int pairs, long size, real* to, long to_step, const real* from, long from_step) {
    vec x[MAX_POINTS];
    UNROLL (i, 2 * pairs + 2) x[i] = load(from + i * from_step);
    store_expanded(pairs, to, to_step, x);
}

INLINE void expand_padded_lines(int pairs, long lines, Lines to, Lines from, unsigned present, long lanes) {
    for (long l = 0; l < lines; ++l, to.values += to.next, from.values += from.next) {
        vec x[MAX_POINTS];
        UNROLL (i, 2 * pairs + 2)
            x[i] = present >> i & 1 ? load_first(from.values + i * from.step, lanes) : splat(0);
        store_expanded(pairs, to.values, to.step, x);
    }
}

INLINE void evaluate_line(int pairs, long size, real* to, long to_step, const real* from, long from_step) {
    const vec first = load(from), last = load(from + (size - 1) * from_step);
    vec halves[MAX_PAIRS][2];  // The sums of the even and of the odd powers.
    UNROLL (i, 2 * pairs + 1) {
        if (i >= 2 && i >= size) break;
        const vec x = load(from + i * from_step);
        UNROLL (pair, pairs) {
            const vec term = (real)(scale(pairs, pair) * power(point(pairs, pair), i)) * x;
            if (i < 2) halves[pair][i] = term;
            else halves[pair][i % 2] += term;
        }
    }
    store(to, (real)scale(pairs, NONE) * first);
    UNROLL (pair, pairs) {
        store(to + (2 * pair + 1) * to_step, halves[pair][0] + halves[pair][1]);
        store(to + (2 * pair + 2) * to_step, halves[pair][0] - halves[pair][1]);
    }
    store(to + (2 * pairs + 1) * to_step, last);
}

INLINE void project_line(int pairs, long size, real* to, long to_step, const real* from, long from_step) {
    const vec zero = load(from), infinity = load(from + (2 * pairs + 1) * from_step);
    vec halves[MAX_PAIRS][2];  // The factors of the even and of the odd powers.
    UNROLL (pair, pairs) {
        const vec plus = load(from + (2 * pair + 1) * from_step),
                  minus = load(from + (2 * pair + 2) * from_step);
        halves[pair][0] = plus + minus;
        halves[pair][1] = plus - minus;
    }
    UNROLL (i, 2 * pairs + 1) {
        vec sum = (real)power(point(pairs, 0), i) * halves[0][i % 2];
        UNROLL (pair, pairs)
            if (pair) sum += (real)power(point(pairs, pair), i) * halves[pair][i % 2];
        if (i == size - 1) return store(to + i * to_step, sum + infinity);
        if (i == 0) sum += zero;
        store(to + i * to_step, sum);
    }
}

INLINE void copy_line(int pairs, long size, real* to, long to_step, const real* from, long from_step) {
    store(to, load(from));
}

#define EACH_LINE(function, pairs)                                                                       \
    for (long l = 0; l < lines; ++l)                                                                     \
    function(pairs, size, target.values + l * target.next, target.step, source.values + l * source.next, \
             source.step)

#define TRANSFORM(function)                       \
    const Lines target = *to, source = *from;     \
    if (points == 8) EACH_LINE(function, 3);      \
    else if (points == 6) EACH_LINE(function, 2); \
    else if (points == 4) EACH_LINE(function, 1); \
    else if (target.values != source.values) EACH_LINE(copy_line, 0)

void expand(long points, long lines, const Lines* to, const Lines* from) {
    const long size = points;
    TRANSFORM(expand_line);
}

void expand_padded(long points, long lines, const Lines* to, const Lines* from, unsigned present,
                   long lanes) {
#define CASE(pairs)                                                    \
    if (points == 2 * pairs + 2 && lanes == LANES)                     \
        expand_padded_lines(pairs, lines, *to, *from, present, LANES); \
    else if (points == 2 * pairs + 2) expand_padded_lines(pairs, lines, *to, *from, present, lanes % LANES)
    CASE(1);
    CASE(2);
    CASE(3);
}

void evaluate(long points, long size, long lines, const Lines* to, const Lines* from) {
    TRANSFORM(evaluate_line);
}

void project(long points, long size, long lines, const Lines* to, const Lines* from) {
    TRANSFORM(project_line);
}
