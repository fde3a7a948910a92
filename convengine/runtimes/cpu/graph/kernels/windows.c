// Pooling of dense [image, row, column, channel] tensors, and its gradient. training_steps.py defines the
// step.

#include "bytes.h"
#include "halves.h"
#include "kernels.h"

typedef struct {
    long rows, columns;
} Pair;

typedef struct {
    long type, spreads, is_max, images, channels;
    Pair source, result, taps, stride, padding;
    double factor;
} Windows;

// One pixel of the result, whose channels start at `own`.
typedef struct {
    long image, row, column, own;
} Pixel;

INLINE long in_source(const Windows* p, Pixel at, long row, long column) {
    return ((at.image * p->source.rows + row) * p->source.columns + column) * p->channels;
}

// The window's sum or maximum. As in PyTorch, the first of equal values wins, and the last NaN.
INLINE void gather(Type type, const Windows* p, const void* source, void* result, uint8_t* choices,
                   Pixel at) {
    const long top = at.row * p->stride.rows - p->padding.rows,
               left = at.column * p->stride.columns - p->padding.columns;
    const long bottom = min(top + p->taps.rows, p->source.rows),
               right = min(left + p->taps.columns, p->source.columns);
    for (long channel = 0, count = p->channels; count > 0; channel += LANES, count -= LANES) {
        vec total = splat(p->is_max ? -__builtin_inf() : 0);
        ivec taken = (lane_int)(max(-top, 0) * p->taps.columns + max(-left, 0)) + (ivec){0};
        for (long row = max(top, 0); row < bottom; ++row) {
            for (long column = max(left, 0); column < right; ++column) {
                const vec value = load_elements(type, source, in_source(p, at, row, column) + channel, count);
                const ivec wins = (value > total) | (value != value);
                const lane_int tap = (row - top) * p->taps.columns + column - left;
                taken = (wins & tap) | (~wins & taken);
                if (p->is_max) total = choose(wins, value, total);
                else total += value;
            }
        }
        store_elements(type, result, at.own + channel, count, total * (real)p->factor);
        if (p->is_max) store_narrowed(choices + at.own + channel, taken, count);
    }
}

// The sum over the windows that hold the pixel, or that took it.
INLINE void spread(Type type, const Windows* p, const void* source, void* result, uint8_t* choices,
                   Pixel at) {
    const long y = at.row + p->padding.rows, x = at.column + p->padding.columns;
    const long top = max(ceil_div(y + 1 - p->taps.rows, p->stride.rows), 0),
               bottom = min(y / p->stride.rows + 1, p->source.rows);
    const long left = max(ceil_div(x + 1 - p->taps.columns, p->stride.columns), 0),
               right = min(x / p->stride.columns + 1, p->source.columns);
    for (long channel = 0, count = p->channels; count > 0; channel += LANES, count -= LANES) {
        vec total = {0};
        for (long row = top; row < bottom; ++row) {
            for (long column = left; column < right; ++column) {
                const long index = in_source(p, at, row, column) + channel;
                const lane_int tap =
                    (y - row * p->stride.rows) * p->taps.columns + x - column * p->stride.columns;
                const vec value = load_elements(type, source, index, count);
                if (p->is_max) total += choose(load_widened(choices + index, count) == tap, value, splat(0));
                else total += value;
            }
        }
        store_elements(type, result, at.own + channel, count, total * (real)p->factor);
    }
}

int run_windows(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Windows p = *(const Windows*)context;
    void *source = operands->x, *result = operands->w, *choices = operands->y;  // The first three places.
    const long lines = p.images * p.result.rows;
#pragma omp parallel firstprivate(p) if (lines * p.result.columns * p.channels >= MIN_THREADED_ELEMENTS)
    for (Share share = share_of(lines); share.start < share.stop; ++share.start) {
        Pixel at = {share.start / p.result.rows, share.start % p.result.rows, 0,
                    share.start * p.result.columns * p.channels};
        for (; at.column < p.result.columns; ++at.column, at.own += p.channels) {
            if (p.spreads) FOR_TYPE(p.type, spread, &p, source, result, choices, at);
            else FOR_TYPE(p.type, gather, &p, source, result, choices, at);
        }
    }
    return CONVENGINE_OK;
}
