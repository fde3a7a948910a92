// The product in vector registers, of a few positions by one panel at a time.

#include "product.h"

#ifndef __AMX_INT8__

enum { MOST_ROWS = 6, FEWEST_ROWS = SPARE_SLOTS + 1 };

// It computes `rows` places, of which the last is repeated if there are only `count`.
INLINE void multiply_rows(int rows, int vectors, const Product* p, const Place* places, long count,
                          const ivec* w, Sums* sums, long first_vector) {
    ivec totals[MOST_ROWS][PANEL_VECTORS];
    const char* starts[MOST_ROWS];
    UNROLL (r, rows) {
        starts[r] = p->x + places[min(r, count - 1)].source * p->pitch;
        UNROLL (v, vectors) totals[r][v] = (ivec){0};
    }
    for (long piece = 0; piece < p->pieces; ++piece) {
        long at = p->offsets[piece];
        const long end = at + 4 * p->words;
        do {
            ivec weights[PANEL_VECTORS];
            UNROLL (v, vectors) weights[v] = w[v];
            UNROLL (r, rows) {
                const ivec x = broadcast_word(starts[r] + at);
                UNROLL (v, vectors) totals[r][v] = add_dot(totals[r][v], x, weights[v]);
            }
            w += vectors;
            ADVANCE(at, 4);
        } while (at < end);
    }
    UNROLL (r, rows)
        UNROLL (v, vectors) sums[r][first_vector + v] = totals[r][v];
}

INLINE void multiply_panel(int vectors, const Product* p, const Place* places, long count, const ivec* w,
                           Sums* sums, long first_vector) {
    if (count == 6) multiply_rows(6, vectors, p, places, 6, w, sums, first_vector);
    else if (count == 5) multiply_rows(5, vectors, p, places, 5, w, sums, first_vector);
    else multiply_rows(FEWEST_ROWS, vectors, p, places, count, w, sums, first_vector);
}

static void multiply_block(const Product* p, long vectors, const Place* places, long count, const ivec* w,
                           Sums* sums, long first_vector) {
    UNROLL (v, PANEL_VECTORS)
        if (vectors == v + 1) multiply_panel(v + 1, p, places, count, w, sums, first_vector);
}

const ivec* multiply_strip(const Product* p, long lanes, const Place* places, long count, const ivec* w,
                           Sums* sums, Ahead* ahead) {
    const long blocks = ceil_div(count, MOST_ROWS);
    for (long v = 0, vectors; (vectors = min(ceil_div(lanes, LANES) - v, PANEL_VECTORS)) > 0;) {
        for (long left = blocks, row = 0, rows; left; --left, row += rows) {
            prefetch_some(ahead);
            rows = count == SLOTS ? MOST_ROWS : ceil_div(count - row, left);
            multiply_block(p, vectors, places + row, rows, w, sums + row, v);
        }
        v += vectors, w += vectors * p->pieces * p->words;
    }
    return w;
}

void multiply(const Product* p) {
    _Alignas(CACHE_LINE) Sums sums[SLOTS + SPARE_SLOTS];
    const long steps = ceil_div(p->count, MOST_ROWS) * p->strip_count * (STRIP_VECTORS / PANEL_VECTORS);
    Ahead ahead = in_steps(p->ahead, steps);
    for (long first = 0; first < p->count; first += SLOTS) {
        const long count = min(p->count - first, SLOTS);
        const ivec* w = p->weights;
        for (const Strip* strip = p->strips; strip < p->strips + p->strip_count; ++strip) {
            w = multiply_strip(p, strip->lanes, p->places + first, count, w, sums, &ahead);
            strip->finish(strip, sums, p->places + first, count);
        }
    }
}

void enter_products(long words) {}
void leave_products(void) {}

#endif
