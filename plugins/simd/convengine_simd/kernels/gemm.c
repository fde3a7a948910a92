// The indirect GEMM of gemm.h, on the calling thread.
//
// b and c hold whole vectors, from 1 to MAX_VECTORS in a row. K is cut into even K-blocks, and M into
// register tiles of up to ROWS rows. For each term, the microkernel loads one row of b, and broadcasts one
// element of a for each row of the tile.

#include "gemm.h"

enum { ROWS = 6 };

// Computes one register tile over one K-block. With each term it prefetches one line of the queue, and the
// line at `ahead`, which then advances by `ahead_step` bytes.
INLINE void microkernel(int rows, int vectors, const Gemm* p, long row, const char* ahead, long ahead_step) {
    vec sums[ROWS][MAX_VECTORS];
    const real *a[ROWS], *b = p->b;
    UNROLL (i, rows) {
        a[i] = p->a;
        ADVANCE(a[i], p->a_rows[row + i]);
        UNROLL (j, vectors) {
            sums[i][j] = splat(0);
            __builtin_prefetch(p->c + p->c_rows[row + i] + j * LANES, 1);
        }
    }
    // The loop needs one more general register than there are. Unless this stays in memory, the compiler
    // keeps it in a vector register, and moving it back costs as much as a multiplication.
    const volatile long b_pitch = p->b_pitch;
    for (const int* term = p->a_terms; term < p->a_terms + p->terms;) {
        PrefetchRequest request = pop_prefetch(p->prefetches, p->a_terms + p->terms - term);
        const int* end = term + request.lines;
        do {
            const long offset = *term;
            vec factors[MAX_VECTORS];
            UNROLL (j, vectors) {
                factors[j] = load(b + j * LANES);
                KEEP(factors[j]);
            }
            prefetch_to_l2(ahead);
            prefetch_to_l2(request.address);
            UNROLL (i, rows) {
                const vec value = splat(a[i][offset]);
                if (vectors == 1) sums[i][0] += value * factors[0];
                else
                    UNROLL (j, vectors) ADD_PRODUCT(sums[i][j], value, factors[j]);
            }
            b += b_pitch;
            ahead += ahead_step;
            request.address += request.step;
        } while (++term < end);
    }

    const bool adds = p->adds;
    UNROLL (i, rows) {
        real* c = p->c + p->c_rows[row + i];
        if (adds)
            UNROLL (j, vectors) sums[i][j] += load(c + j * LANES);
        UNROLL (j, vectors) store(c + j * LANES, sums[i][j]);
    }
}

// Each shape of register tile is a separate function, so that its registers are allocated for it alone.
#define BLOCK(rows, vectors)                                                                            \
    static void block_##rows##_##vectors(const Gemm* p, long row, const char* ahead, long ahead_step) { \
        microkernel(rows, vectors, p, row, ahead, ahead_step);                                          \
    }
#define NAME(rows, vectors) block_##rows##_##vectors,
#define EACH_HEIGHT(of, vectors) \
    of(1, vectors) of(2, vectors) of(3, vectors) of(4, vectors) of(5, vectors) of(6, vectors)
#if REGISTERS == 32
#define EACH_SHAPE(of) EACH_HEIGHT(of, 1) EACH_HEIGHT(of, 2) EACH_HEIGHT(of, 3) EACH_HEIGHT(of, 4)
#else
#define EACH_SHAPE(of) EACH_HEIGHT(of, 1) EACH_HEIGHT(of, 2)
#endif

EACH_SHAPE(BLOCK)

static void (*const BLOCKS[])(const Gemm*, long, const char*, long) = {EACH_SHAPE(NAME)};

// Computes all rows over one K-block. The part of b that follows is needed next, so each register tile
// prefetches a slice of it.
static void gemm_k_block(const Gemm* p) {
    const long blocks = ceil_div(p->rows, ROWS);
    const long ahead_step = min(ceil_div(p->b_pitch * sizeof(real), blocks), CACHE_LINE);
    const char* ahead = (const char*)(p->b + p->terms * p->b_pitch);
    for (long row = 0; row < p->rows; ahead += p->terms * ahead_step) {
        // A tile of one or two rows has too few independent sums to hide the latency of a multiply-add.
        const long left = p->rows - row, rows = left > ROWS + 2 ? ROWS : left > ROWS ? 4 : left;
        BLOCKS[(p->vectors - 1) * ROWS + rows - 1](p, row, ahead, ahead_step);
        row += rows;
    }
}

void gemm(const Gemm* product) {
    if (!product->rows) return;
    const long step = ceil_div(product->terms, ceil_div(product->terms, product->k_block));
    Gemm part = *product;
    for (long done = 0; done < product->terms; done += step) {
        part.terms = min(product->terms - done, step);
        gemm_k_block(&part);
        part.a_terms += step;
        part.b += step * part.b_pitch;
        part.adds = true;
    }
}
