// Pools, resizes and pads: each element of the result combines the taps of up to three axes.
//
// A pixel is the dense lanes at one position, which are channels where those are innermost. Threads share
// runs of pixels along the innermost of the three axes.

#include <math.h>

#include "bytes.h"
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
    Encoding result, source;  // Of uint8.
    Tap taps[];
} Resample;

// One pixel: where its result starts, and where its taps are counted from.
typedef struct {
    const Resample* p;
    const Tap* taps[AXES];
    const void* x;
    void* y;
    long source, result;
} Pixel;

// Stores values that are in units of `unit`. Between equal scales that is exact, so ties stay ties.
INLINE void put(const Pixel* pixel, long lane, vec values, real unit, long lanes) {
    const Encoding* e = &pixel->p->result;
    if (!e->is_used) store_first((real*)pixel->y + pixel->result + lane, values * unit, lanes);
    else
        store_narrowed((uint8_t*)pixel->y + pixel->result + lane, from_units(values * (unit / e->scale), e),
                       lanes);
}

INLINE void combine(bool is_max, bool is_encoded, int vectors, const Pixel* pixel, long lane, long lanes) {
    const Tap* const* taps = pixel->taps;
    const Encoding e = pixel->p->source;
    vec totals[VECTORS];
    UNROLL (v, vectors) totals[v] = splat(is_max ? -INFINITY : 0);
    for (const Tap* a = taps[2]; a < taps[2] + taps[2]->count; ++a) {
        for (const Tap* b = taps[1]; b < taps[1] + taps[1]->count; ++b) {
            for (const Tap* c = taps[0]; c < taps[0] + taps[0]->count; ++c) {
                const long at = pixel->source + lane + a->offset + b->offset + c->offset;
                const real weight = a->weight * b->weight * c->weight;
                UNROLL (v, vectors) {
                    const vec value =
                        is_encoded ? to_reals(load_widened((const uint8_t*)pixel->x + at + v * LANES, lanes) -
                                              e.zero_point)
                                   : load_first((const real*)pixel->x + at + v * LANES, lanes);
                    if (is_max) totals[v] = larger(value, totals[v]);
                    else totals[v] += weight * value;
                }
            }
        }
    }
    UNROLL (v, vectors) put(pixel, lane + v * LANES, totals[v], is_encoded ? e.scale : 1, lanes);
}

// The maximum of bytes that keep their encoding, a whole register of them at a time.
INLINE void pick_largest_bytes(const Pixel* pixel, long lane) {
    const Tap* const* taps = pixel->taps;
    const uint8_t* x = (const uint8_t*)pixel->x + pixel->source + lane;
    Bytes largest = {0};
    for (const Tap* a = taps[2]; a < taps[2] + taps[2]->count; ++a) {
        for (const Tap* b = taps[1]; b < taps[1] + taps[1]->count; ++b) {
            for (const Tap* c = taps[0]; c < taps[0] + taps[0]->count; ++c) {
                largest = larger_bytes(largest, *(const Bytes*)(x + a->offset + b->offset + c->offset));
            }
        }
    }
    *(Bytes*)((uint8_t*)pixel->y + pixel->result + lane) = largest;
}

INLINE void compute_pixel(bool is_max, bool is_encoded, const Pixel* pixel) {
    const Resample* p = pixel->p;
    const Tap* const* taps = pixel->taps;
    long lane = 0;
    if (!taps[0]->count || !taps[1]->count || !taps[2]->count)
        for (; lane < p->lanes; lane += LANES) put(pixel, lane, splat(p->blank), 1, p->lanes - lane);
    if (is_max && is_encoded && !memcmp(&p->result, &p->source, sizeof(Encoding)))
        for (; lane + VECTOR_BYTES <= p->lanes; lane += VECTOR_BYTES) pick_largest_bytes(pixel, lane);
    for (; lane + VECTORS * LANES <= p->lanes; lane += VECTORS * LANES)
        combine(is_max, is_encoded, VECTORS, pixel, lane, LANES);
    for (; lane + 2 * LANES <= p->lanes; lane += 2 * LANES)
        combine(is_max, is_encoded, 2, pixel, lane, LANES);
    for (; lane < p->lanes; lane += LANES) combine(is_max, is_encoded, 1, pixel, lane, p->lanes - lane);
}

static void compute_run(const Resample* p, const void* x, void* y, long task) {
    Pixel pixel = {p, .x = x, .y = y};
    long first = 0;
    UNROLL (i, AXES) {
        const Axis* axis = &p->axes[i];
        const long index = i ? pop_digit(&task, axis->extent)
                             : (first = pop_digit(&task, ceil_div(axis->extent, RUN)) * RUN);
        pixel.taps[i] = p->taps + axis->first_tap + index * axis->taps;
        pixel.result += index * axis->result_step;
    }
    for (long i = 0; i < p->loop_count; ++i) {
        const long index = pop_digit(&task, p->loops[i].extent);
        pixel.source += index * p->loops[i].source_step;
        pixel.result += index * p->loops[i].result_step;
    }
    const Axis inner = p->axes[0];
    for (long left = min(inner.extent - first, RUN); left;
         --left, pixel.taps[0] += inner.taps, pixel.result += inner.result_step) {
        if (p->source.is_used && p->is_max) compute_pixel(true, true, &pixel);
        else if (p->source.is_used) compute_pixel(false, true, &pixel);
        else if (p->is_max) compute_pixel(true, false, &pixel);
        else compute_pixel(false, false, &pixel);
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
