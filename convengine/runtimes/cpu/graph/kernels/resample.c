// Pools, resizes and pads: each element of the result combines the taps of up to three axes.
//
// A pixel is the dense lanes at one position, which are channels where those are innermost. Threads share
// runs of pixels along the innermost of the three axes.

#include <math.h>

#include "kernels.h"

enum { AXES = 3, MAX_LOOPS = 8, VECTORS = 4, RUN = 32 };

// The taps of one index come first in its row of the table. `count` is set in the first of them.
typedef struct {
    long offset;
    double weight;
    long count;
} Tap;

typedef struct {
    long extent, result_step, first_tap, taps;
} Axis;

typedef struct {
    long is_max, elements, lanes, loop_count;
    struct {
        long extent, result_step, source_step;
    } loops[MAX_LOOPS];
    Axis axes[AXES];  // From the innermost outward.
    double blank;
    Tap taps[];
} Resample;

INLINE void combine(bool is_max, int vectors, const Tap* const taps[AXES], const real* x, real* y,
                    long lanes) {
    vec totals[VECTORS];
    UNROLL (v, vectors) totals[v] = splat(is_max ? -INFINITY : 0);
    for (const Tap* a = taps[2]; a < taps[2] + taps[2]->count; ++a) {
        for (const Tap* b = taps[1]; b < taps[1] + taps[1]->count; ++b) {
            for (const Tap* c = taps[0]; c < taps[0] + taps[0]->count; ++c) {
                const real *from = x + a->offset + b->offset + c->offset,
                           weight = a->weight * b->weight * c->weight;
                UNROLL (v, vectors) {
                    const vec value = load_first(from + v * LANES, lanes);
                    if (is_max) totals[v] = larger(value, totals[v]);
                    else totals[v] += weight * value;
                }
            }
        }
    }
    UNROLL (v, vectors) store_first(y + v * LANES, totals[v], lanes);
}

INLINE void compute_pixel(bool is_max, const Resample* p, const Tap* const taps[AXES], const real* x,
                          real* y) {
    long lane = 0;
    if (!taps[0]->count || !taps[1]->count || !taps[2]->count)
        for (; lane < p->lanes; lane += LANES) store_first(y + lane, splat(p->blank), p->lanes - lane);
    for (; lane + VECTORS * LANES <= p->lanes; lane += VECTORS * LANES)
        combine(is_max, VECTORS, taps, x + lane, y + lane, LANES);
    for (; lane + 2 * LANES <= p->lanes; lane += 2 * LANES)
        combine(is_max, 2, taps, x + lane, y + lane, LANES);
    for (; lane < p->lanes; lane += LANES) combine(is_max, 1, taps, x + lane, y + lane, p->lanes - lane);
}

static void compute_run(const Resample* p, const real* x, real* y, long task) {
    const Tap* taps[AXES];
    long first = 0;
    UNROLL (i, AXES) {
        const Axis* axis = &p->axes[i];
        const long index = i ? pop_digit(&task, axis->extent)
                             : (first = pop_digit(&task, ceil_div(axis->extent, RUN)) * RUN);
        taps[i] = p->taps + axis->first_tap + index * axis->taps;
        y += index * axis->result_step;
    }
    for (long i = 0; i < p->loop_count; ++i) {
        const long index = pop_digit(&task, p->loops[i].extent);
        x += index * p->loops[i].source_step;
        y += index * p->loops[i].result_step;
    }
    const Axis inner = p->axes[0];
    for (long left = min(inner.extent - first, RUN); left;
         --left, taps[0] += inner.taps, y += inner.result_step) {
        if (p->is_max) compute_pixel(true, p, taps, x, y);
        else compute_pixel(false, p, taps, x, y);
    }
}

int run_resample(void* context, const convengine_operands* operands, void* workspace, void* stream) {
    const Resample* p = context;
    const long tasks = p->elements / p->lanes / p->axes[0].extent * ceil_div(p->axes[0].extent, RUN);
#pragma omp parallel if (p->elements * p->axes[0].taps * p->axes[1].taps >= MIN_THREADED_ELEMENTS)
    for (Share share = share_of(tasks); share.start < share.stop; ++share.start)
        compute_run(p, operands->x, operands->y, share.start);
    return CONVENGINE_OK;
}
