// Walks a tensor of [samples, rows, dense lanes] in the order of its memory, for the norms.
//
// A task is a span of one sample's rows. Its sums are in float64 and are its own, in the workspace, so the
// bits do not depend on the number of threads.
#pragma once

#include "folds.h"
#include "halves.h"

enum { SUMS_ALIGNMENT = 16 };  // In lanes, as in graph_steps.py.

// One register of float64. A vector's lanes fill PARTS of them.
typedef double wide_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(double)), may_alias));
enum { WIDE_LANES = VECTOR_BYTES / sizeof(double), PARTS = LANES / WIDE_LANES };

INLINE wide_vec widened(vec x, int part) {
#if defined(__AVX512F__) && PRECISION == 32
    return _mm512_cvtps_pd(part ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x));
#elif defined(__AVX2__) && PRECISION == 32
    return _mm256_cvtps_pd(part ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
#else
    wide_vec wide;
    UNROLL (i, WIDE_LANES) wide[i] = x[part * WIDE_LANES + i];
    return wide;
#endif
}

// The planes of a norm's statistics, each of [samples, lanes]. The mean is a centre plus a remainder.
enum { CENTRES, FACTORS, OFFSETS, REMAINDERS, VARIANCES };

typedef struct {
    long sample, start, rows;  // It starts at that element of the tensor.
    Type type;
} Span;

INLINE long spans_of(const Columns* c) { return c->outer * chunks_of(c); }
INLINE bool is_worth_threads(const Columns* c) {
    return c->outer * c->rows * c->lanes >= MIN_THREADED_ELEMENTS;
}

INLINE Span span_of(const Columns* c, long task, Type type) {
    const long row = pop_digit(&task, chunks_of(c)) * c->chunk_rows;
    return (Span){task, task * c->outer_step + row * c->row_step, min(c->rows - row, c->chunk_rows), type};
}

enum { ROWS = 4, PREFETCH_BYTES = 4096 };

// Up to ROWS rows of one vector of lanes, which share their statistics.
typedef struct {
    long start, step, rows, lanes;
    long sample, lane;
    long ahead;  // How many elements further on a later tile is prefetched.
    Type type;
} Tile;

// Only the builds that matter for speed are worth compiling each kernel twice.
enum { IS_TUNED = PRECISION == 32 && LANES > 4 };

// Calls an INLINE function with each tile of a span, and with constant extents for those that are whole.
#define FOR_TILES(c, span, function, ...)                                                                   \
    for (long row = 0, ahead = ROWS * (c).row_step *                                                        \
                               ceil_div(PREFETCH_BYTES, ROWS * (c).lanes * size_of((span).type));           \
         row < (span).rows; row += ROWS) {                                                                  \
        for (long lane = 0, rows = (span).rows - row; lane < (c).lanes; lane += LANES) {                    \
            const long start = (span).start + row * (c).row_step + lane, lanes = (c).lanes - lane;          \
            if (IS_TUNED && rows >= ROWS && lanes >= LANES)                                                 \
                function((Tile){start, (c).row_step, ROWS, LANES, (span).sample, lane, ahead, (span).type}, \
                         __VA_ARGS__);                                                                      \
            else                                                                                            \
                function((Tile){start, (c).row_step, rows, lanes, (span).sample, lane, ahead, (span).type}, \
                         __VA_ARGS__);                                                                      \
        }                                                                                                   \
    }

INLINE void prefetch_row(Type type, const void* tensor, Tile t, int row) {
    __builtin_prefetch((const char*)tensor + (t.start + row * t.step + t.ahead) * size_of(type), 0, 2);
}

INLINE void load_rows(Type type, vec to[ROWS], const void* from, Tile t, vec blank) {
    UNROLL (r, ROWS) {
        prefetch_row(type, from, t, r);
        to[r] = r < t.rows ? load_elements(type, from, t.start + r * t.step, t.lanes) : blank;
    }
}

INLINE void store_rows(Type type, void* to, const vec from[ROWS], Tile t) {
    UNROLL (r, ROWS) {
        prefetch_row(type, to, t, r);
        if (r < t.rows) store_elements(type, to, t.start + r * t.step, t.lanes, from[r]);
    }
}

// Rows past the tile's last get `blank`.
INLINE void load_tile(vec to[ROWS], const void* from, Tile t, vec blank) {
    FOR_TYPE(t.type, load_rows, to, from, t, blank);
}
INLINE void store_tile(void* to, const vec from[ROWS], Tile t) { FOR_TYPE(t.type, store_rows, to, from, t); }

// A task's two sums for each lane.
typedef struct {
    double *firsts, *seconds;
} Sums;

INLINE Sums sums_of(const Columns* c, void* workspace, long task) {
    const long pitch = ceil_div(c->lanes, SUMS_ALIGNMENT) * SUMS_ALIGNMENT;
    return (Sums){(double*)workspace + 2 * task * pitch, (double*)workspace + (2 * task + 1) * pitch};
}

INLINE Sums cleared_sums_of(const Columns* c, void* workspace, long task) {
    const Sums sums = sums_of(c, workspace, task);
    memset(sums.firsts, 0, 2 * (sums.seconds - sums.firsts) * sizeof(double));
    return sums;
}

INLINE void add_to(Sums sums, Tile t, int part, wide_vec first, wide_vec second) {
    *(wide_vec*)(sums.firsts + t.lane + part * WIDE_LANES) += first;
    *(wide_vec*)(sums.seconds + t.lane + part * WIDE_LANES) += second;
}

// Adds up the two sums of one lane, over a sample's spans.
INLINE void total_of(const Columns* c, void* workspace, long sample, long lane, double* first,
                     double* second) {
    *first = *second = 0;
    for (long spans = chunks_of(c), task = sample * spans; task < (sample + 1) * spans; ++task) {
        const Sums sums = sums_of(c, workspace, task);
        *first += sums.firsts[lane];
        *second += sums.seconds[lane];
    }
}
