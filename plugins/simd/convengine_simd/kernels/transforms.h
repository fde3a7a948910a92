// Winograd's transforms along one axis, on 4, 6 or 8 points: zero, pairs of opposite numbers, and infinity.
//
// With `points` = outputs + taps - 1, the sum of y[i] * w[t] * x[i + t] is the sum over the points of
// evaluate(y) * evaluate(w) * expand(x), scaled once. So y = project(evaluate(w) * expand(x)) and
// dw = project(evaluate(dy) * expand(x)), for any split of the points. On one point, each is a copy.
#pragma once

#include "vector.h"

enum { MAX_POINTS = 8 };

// Vector i of line l is at `values + l * next + i * step`.
typedef struct {
    real* values;
    long step, next;
} Lines;

// Each may work in place. `size` is the length of the side that is not points.
void expand(long points, long lines, const Lines* to, const Lines* from);
void evaluate(long points, long size, long lines, const Lines* to, const Lines* from);
void project(long points, long size, long lines, const Lines* to, const Lines* from);
