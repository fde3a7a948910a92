// Winograd's transforms along one axis, on 4, 6 or 8 points: zero, pairs of opposite numbers, and infinity.
//
// With `points` = outputs + taps - 1, the sum of y[i] * w[t] * x[i + t] is the sum over the points of
// evaluate(y) * evaluate(w) * expand(x), scaled once. So y = project(evaluate(w) * expand(x)) and
// dw = project(evaluate(dy) * expand(x)), for any split of the points. On one point, each is a copy.
//
// In the usual notation, y = A^T [(G w) * (B^T x)], `expand` is B^T, `evaluate` is G and `project` is A^T.
#pragma once

#include "vector.h"

enum { MAX_POINTS = 8 };

// A batch of lines of vectors to transform. Vector i of line l is at `values + l * next + i * step`.
typedef struct {
    real* values;
    long step, next;
} Lines;

// The input transform, from `points` values to `points` values. Like the next two, it may work in place.
void expand(long points, long lines, const Lines* to, const Lines* from);
// The same on 4 points or more, for lines of a tensor. It reads only the points whose bit is set in
// `present`, and the first `lanes` of each. The rest count as zeros.
void expand_padded(long points, long lines, const Lines* to, const Lines* from, unsigned present, long lanes);
// The filter transform, from `size` values to `points` values.
void evaluate(long points, long size, long lines, const Lines* to, const Lines* from);
// The output transform, from `points` values to `size` values.
void project(long points, long size, long lines, const Lines* to, const Lines* from);
