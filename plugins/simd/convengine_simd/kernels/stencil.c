// The forward pass of a depthwise layer with a square filter of 3, 5 or 7 taps and a stride of 1 or 2, on
// channels that are contiguous `real`.
//
// The microkernel is unrolled for each filter. It keeps a block of two rows by seven columns in registers,
// and loads each element of x once for all of them. It then takes the next vector of channels, which lies
// next in memory. A task computes one output tile for one set of vectors. The packed filter is that of
// depthwise.c.

#include "epilogue.h"
#include "output_tiles.h"

enum { ROWS = REGISTERS / 16, COLUMNS = 7 };

// One block, for all of a task's channels. Its x may start in the padding, and its result may be a buffer.
typedef struct {
    const real *x, *weights;
    real* y;
    long x_row, x_column, y_row, y_column;
    unsigned long x_rows, x_columns;  // A bit for each that lies inside the tensor.
    long rows, columns, lanes;
    PostOps post_ops;
    const real *next_x, *next_y;  // What the block below is the first to touch, if that is to be prefetched.
    long result_row, result_column;
} Stencil;

INLINE bool is_tap(int index, int taps) { return 0 <= index && index < taps; }

INLINE void prefetch_below(int stride, const Stencil* s, long lane) {
    UNROLL (i, ROWS * stride) {
        const real* x = s->next_x + i * s->x_row + lane;
        UNROLL (j, COLUMNS * stride) {
            prefetch_to_l2((const char*)x);
            ADVANCE(x, s->x_column);
        }
    }
    UNROLL (i, ROWS) {
        const real* y = s->next_y + i * s->result_row + lane;
        UNROLL (j, COLUMNS) {
            prefetch_to_l2((const char*)y);
            ADVANCE(y, s->result_column);
        }
    }
}

INLINE void compute_vector(int taps, int stride, const Stencil* s, long lane, long lanes) {
    const long step = s->x_column;
    const unsigned long x_columns = s->x_columns;
    const real* weights = s->weights + lane * taps * taps;
    if (s->next_x && lane * sizeof(real) % CACHE_LINE == 0) prefetch_below(stride, s, lane);
    vec sums[ROWS][COLUMNS], factors[ROWS][taps];
    UNROLL (i, ROWS)
        UNROLL (j, COLUMNS) sums[i][j] = splat(0);
    UNROLL (row, (ROWS - 1) * stride + taps) {
        if (!(s->x_rows >> row & 1)) continue;
        UNROLL (i, ROWS)
            UNROLL (t, taps)
                if (is_tap(row - i * stride, taps))
                    factors[i][t] = load(weights + ((row - i * stride) * taps + t) * LANES);
        const real* x = s->x + row * s->x_row + lane;
        UNROLL (column, (COLUMNS - 1) * stride + taps) {
            unsigned long inside = x_columns;
            __asm__("" : "+r"(inside) : "r"(x));  // Or the compiler would keep each bit in a register.
            if (__builtin_expect(inside >> column & 1, true)) {
                vec value = load_first(x, lanes);
                KEEP(value);
                UNROLL (i, ROWS)
                    UNROLL (j, COLUMNS)
                        if (is_tap(row - i * stride, taps) && is_tap(column - j * stride, taps))
                            sums[i][j] += factors[i][column - j * stride] * value;
            }
            ADVANCE(x, step);
        }
    }
    if (s->post_ops.bias)
        UNROLL (i, ROWS)
            UNROLL (j, COLUMNS) sums[i][j] = apply_post_ops(sums[i][j], lane, &s->post_ops);
    const long rows = s->rows, columns = s->columns, y_row = s->y_row, y_column = s->y_column;
    real* start = s->y + lane;
    UNROLL (i, ROWS) {
        if (i == rows) break;
        real* y = start + i * y_row;
        UNROLL (j, COLUMNS) {
            if (j == columns) break;
            store_first(y, sums[i][j], lanes);
            ADVANCE(y, y_column);
        }
    }
}

INLINE void compute_block(int taps, int stride, const Stencil* s) {
    long lane = 0;
    for (; lane + LANES <= s->lanes; lane += LANES) compute_vector(taps, stride, s, lane, LANES);
    if (lane < s->lanes) compute_vector(taps, stride, s, lane, (s->lanes - lane) & (LANES - 1));
}

#define DEFINE(taps, stride) \
    static void block_##taps##_##stride(const Stencil* s) { compute_block(taps, stride, s); }
#define ENTRY(taps, stride) [taps / 2 - 1][stride - 1] = block_##taps##_##stride,
#define EACH_FILTER(of) of(3, 1) of(3, 2) of(5, 1) of(5, 2) of(7, 1) of(7, 2)

EACH_FILTER(DEFINE)

static void (*const BLOCKS[3][2])(const Stencil*) = {EACH_FILTER(ENTRY)};

INLINE long width_of(const ConvDescriptor* conv) { return conv->tiling.vectors * LANES; }

static real* take_buffer(const ConvDescriptor* conv, Arena* arena) {
    return TAKE(arena, real, ROWS * COLUMNS * width_of(conv));
}

static Counts count(const ConvDescriptor* conv, Arena* arena) {
    take_buffer(conv, arena);
    const long vectors = ceil_div(conv->groups, LANES);
    return (Counts){count_output_tiles(conv) * ceil_div(conv->groups, width_of(conv)), vectors,
                    vectors * taps_of(conv) * LANES};
}

// A bit for each index of x, from `first` on, that exists and that `count` results read.
INLINE unsigned long bits_inside(const Axis* axis, long first, long count) {
    const long stop = min(axis->wide - first, (count - 1) * axis->stride + axis->taps),
               start = max(-first, 0);
    return start < stop ? (1ul << stop) - (1ul << start) : 0;
}

static void compute(const Call* call, long task, Arena arena) {
    const ConvDescriptor* conv = call->conv;
    const Axis *h = &conv->axes[HEIGHT], *w = &conv->axes[WIDTH];
    const long width = width_of(conv), channel = pop_digit(&task, ceil_div(conv->groups, width)) * width;
    const OutputTile tile = output_tile_of(conv, task);
    const bool is_plain = has_plain_epilogue(call);
    Stencil s = {.weights = call->packed + channel * taps_of(conv),
                 .y = take_buffer(conv, &arena),
                 .x_row = conv->wide.axes[HEIGHT],
                 .x_column = conv->wide.axes[WIDTH],
                 .y_row = is_plain ? conv->narrow.axes[HEIGHT] : COLUMNS * width,
                 .y_column = is_plain ? conv->narrow.axes[WIDTH] : width,
                 .result_row = conv->narrow.axes[HEIGHT],
                 .result_column = conv->narrow.axes[WIDTH],
                 .lanes = min(conv->groups - channel, width),
                 .post_ops = post_ops_of(call, call->bias + channel)};
    for (long row = 0; row < tile.counts[HEIGHT]; row += ROWS) {
        Position target = position_of(&tile, channel, row), source = target;
        source.at[HEIGHT] = target.at[HEIGHT] * h->stride - h->before;
        source.at[WIDTH] = target.at[WIDTH] * w->stride - w->before;
        s.rows = min(tile.counts[HEIGHT] - row, ROWS);
        s.x_rows = bits_inside(h, source.at[HEIGHT], s.rows);
        for (long column = 0; column < tile.counts[WIDTH]; column += COLUMNS) {
            s.columns = min(tile.counts[WIDTH] - column, COLUMNS);
            s.x_columns = bits_inside(w, source.at[WIDTH] + column * w->stride, s.columns);
            s.x = (const real*)view_of(&call->wide, &source, column * w->stride).data;
            StridedView y = view_of(&call->narrow, &target, column),
                        side = view_of(&call->side_input, &target, column);
            if (is_plain) s.y = (real*)y.data;
            s.next_x = conv->tiling.fits_cache ? NULL : s.x + ((ROWS - 1) * h->stride + h->taps) * s.x_row;
            s.next_y = (const real*)y.data + ROWS * s.result_row;
            BLOCKS[w->taps / 2 - 1][w->stride - 1](&s);
            for (long i = 0; !is_plain && i < s.rows; ++i) {
                store_through_epilogue(call, &(Block){s.y + i * s.y_row, width, s.lanes, s.columns}, channel,
                                       &side, &y);
                y.data += conv->narrow.axes[HEIGHT] * sizeof(real);
                side.data += conv->side_input.axes[HEIGHT] * sizeof(real);
            }
        }
    }
}

const Method stencil = {count, compute, move_depthwise_filter};
