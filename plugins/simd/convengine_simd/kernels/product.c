// The microkernel of product.h, on the calling thread.

#include "product.h"

#include <math.h>

enum { MAX_ROWS = 12, AT_ONCE = 4 };

typedef vec Sums[MAX_ROWS][MAX_VECTORS];

// One pointer serves three rows, since an address may add the pitch once or twice.
INLINE void add_term(int rows, int vectors, Sums sums, const real* const* a, long* pitch_bytes, int k,
                     const real* b) {
    vec factors[MAX_VECTORS];
    UNROLL (j, vectors) {
        factors[j] = load(b + j * LANES);
        KEEP(factors[j]);
    }
    UNROLL (i, rows) {
        // Hidden from the optimiser, which would otherwise keep each row's offset for each term on the stack.
        if (i % 3) __asm__ volatile("" : "+r"(*pitch_bytes));
        const vec value = splat(*(const real*)((const char*)(a[i / 3] + k) + i % 3 * *pitch_bytes));
        if (vectors == 1) sums[i][0] += value * factors[0];
        else
            UNROLL (j, vectors) ADD_PRODUCT(sums[i][j], value, factors[j]);
    }
}

INLINE void finish(int rows, int vectors, Sums sums, const Product* p, long last_lanes) {
    const real *start = p->start, *side = p->side;
    if (start) {
        UNROLL (i, rows) {
            UNROLL (j, vectors) sums[i][j] += load(start + j * LANES);
            ADVANCE(start, p->start_pitch);
        }
    }
    if (side) {
        UNROLL (i, rows) {
            UNROLL (j, vectors)
                sums[i][j] +=
                    p->side_scale * load_first(side + j * LANES, j < vectors - 1 ? LANES : last_lanes);
            ADVANCE(side, p->side_pitch);
        }
    }
    const vec low = splat(p->low), high = splat(p->high);
    if (p->low > -INFINITY || p->high < INFINITY)
        UNROLL (i, rows)
            UNROLL (j, vectors) sums[i][j] = clamp(sums[i][j], low, high);
    real* c = p->c;
    const long pitch = p->c_pitch;
    UNROLL (i, rows) {
        UNROLL (j, vectors) store_first(c + j * LANES, sums[i][j], j < vectors - 1 ? LANES : last_lanes);
        ADVANCE(c, pitch);
    }
}

INLINE void microkernel(int rows, int vectors, const Product* p) {
    const long pitch = p->a_pitch, b_pitch = p->b_pitch;
    const real *a[MAX_ROWS / 3], *b = p->b, *c = p->c, *side = p->side;
    const char *ahead = p->ahead.address, *other = p->other.address;
    Sums sums;
    UNROLL (i, rows) {
        UNROLL (j, vectors) sums[i][j] = splat(0);
        UNROLL (j, vectors)
            if (j * VECTOR_BYTES % CACHE_LINE == 0) __builtin_prefetch(c + j * LANES, 1);
        ADVANCE(c, p->c_pitch);
    }
    if (side) {
        UNROLL (i, rows) {
            UNROLL (j, vectors)
                if (j * VECTOR_BYTES % CACHE_LINE == 0) __builtin_prefetch(side + j * LANES);
            ADVANCE(side, p->side_pitch);
        }
    }
    UNROLL (i, (rows + 2) / 3) a[i] = p->a + 3 * i * pitch;
    long left = p->terms, pitch_bytes = pitch * sizeof(real);
    for (; left >= AT_ONCE; left -= AT_ONCE) {
        if (p->fetches_a && left % 16 < AT_ONCE) {
            const real* next = a[0] + rows * pitch;
            UNROLL (i, rows) {
                __builtin_prefetch(next);
                ADVANCE(next, pitch);
            }
        }
        if (other) {
            UNROLL (k, AT_ONCE) {
                prefetch_to_l2(other);
                ADVANCE(other, p->other.step);
            }
        }
        UNROLL (k, AT_ONCE) {
            add_term(rows, vectors, sums, a, &pitch_bytes, k, b);
            prefetch_to_l2(ahead + k % 2 * p->ahead.step);
            if (k % 2) ADVANCE(ahead, 2 * p->ahead.step);
            ADVANCE(b, b_pitch);
        }
        UNROLL (i, (rows + 2) / 3) ADVANCE(a[i], AT_ONCE);
    }
    for (; left; --left, b += b_pitch) {
        add_term(rows, vectors, sums, a, &pitch_bytes, 0, b);
        UNROLL (i, (rows + 2) / 3) ADVANCE(a[i], 1);
    }
    const long last_lanes = p->lanes - (vectors - 1) * LANES;
    if (last_lanes >= LANES) finish(rows, vectors, sums, p, LANES);
    else finish(rows, vectors, sums, p, last_lanes);
}

// Each shape is a separate function, so that its registers are allocated for it alone.
#define DEFINE(rows, vectors) \
    static void block_##rows##_##vectors(const Product* p) { microkernel(rows, vectors, p); }
#define ENTRY(rows, vectors) [vectors - 1][rows - 1] = block_##rows##_##vectors,
#define UP_TO_6(of, v) of(1, v) of(2, v) of(3, v) of(4, v) of(5, v) of(6, v)
#define UP_TO_8(of, v) UP_TO_6(of, v) of(7, v) of(8, v)
#define UP_TO_12(of, v) UP_TO_8(of, v) of(9, v) of(10, v) of(11, v) of(12, v)
#if REGISTERS == 32
#define EACH_SHAPE(of) UP_TO_12(of, 1) UP_TO_12(of, 2) UP_TO_8(of, 3) UP_TO_6(of, 4)
#else
#define EACH_SHAPE(of) UP_TO_12(of, 1) UP_TO_6(of, 2)
#endif

EACH_SHAPE(DEFINE)

static void (*const BLOCKS[MAX_VECTORS][MAX_ROWS])(const Product*) = {EACH_SHAPE(ENTRY)};

void multiply_rows(Product* p, long rows) {
    BLOCKS[(p->lanes - 1) / LANES][rows - 1](p);
    p->a += rows * p->a_pitch;
    p->c += rows * p->c_pitch;
    if (p->start) p->start += rows * p->start_pitch;
    if (p->side) p->side += rows * p->side_pitch;
    p->ahead.address += p->terms * p->ahead.step;
}
