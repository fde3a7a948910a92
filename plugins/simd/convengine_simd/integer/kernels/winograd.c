// Winograd's F(2x2, 3x3), for the builds whose terms have 16 bits. It has 16 products in place of 36.
//
// It is exact. Doubling the filter's transform on each axis makes that whole, and both transforms fit in 16
// bits. The sums are then four times the true ones, so it takes only layers whose sums have two bits to
// spare.

#include "parts.h"

#if !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)

enum { POINTS = 16, SHORTS = VECTOR_BYTES / 2 };

typedef int16_t Shorts __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));

typedef struct {
    Partition part;
    long pitch;    // Of a tile's channels at one point.
    Input* tiles;  // [point, slot, channel]
    Sums (*products)[SLOTS + SPARE_SLOTS], *sums;
} Buffers;

static long depth_of(const Layer* l) { return POINTS * ceil_div(l->inputs, TERMS); }

static Buffers buffers_of(const Layer* l, Arena* scratch) {
    Buffers b = {partition_of(l, scratch), ceil_div(l->inputs, SHORTS) * SHORTS | SHORTS};
    b.tiles = TAKE(scratch, Input, POINTS * (SLOTS + 1) * b.pitch);
    b.products = take(scratch, POINTS, sizeof *b.products);
    b.sums = TAKE(scratch, Sums, 4 * SLOTS);
    return b;
}

static void reserve(const Layer* l, Arena* scratch) { buffers_of(l, scratch); }

// A strip's weights lie as [point, panel, word, vector].
static void pack(const Call* call, long block, long vector) {
    static const int transform[4][3] = {{2, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 2}};
    const Layer* l = call->layer;
    const long vectors = ceil_div(l->outputs, LANES), words = depth_of(l) / POINTS, *steps = l->w_steps;
    const long strip = vector / STRIP_VECTORS * STRIP_VECTORS, panel = vector / PANEL_VECTORS * PANEL_VECTORS;
    const long width = min(vectors - panel, PANEL_VECTORS),
               point_step = min(vectors - strip, STRIP_VECTORS) * words;
    ivec* start =
        call->weights + ((block * vectors + strip) * POINTS + panel - strip) * words + vector - panel;
    ivec totals = {0};
    for (long input = 0; input < words * TERMS; ++input) {
        ivec filter[3][3] = {0};
        for (long lane = 0; lane < min(l->outputs - vector * LANES, LANES) && input < l->inputs; ++lane) {
            const int8_t* from = (const int8_t*)call->operands->w + input * steps[1] +
                                 (block * l->outputs + vector * LANES + lane) * steps[0];
            UNROLL (tap, 9) filter[tap / 3][tap % 3][lane] = from[tap / 3 * steps[3] + tap % 3 * steps[4]];
        }
        UNROLL (tap, 9) totals += filter[tap / 3][tap % 3];
        UNROLL (point, POINTS) {
            ivec value = {0}, *to = start + point * point_step + input / TERMS * width;
            UNROLL (tap, 9)
                value +=
                    transform[point / 4][tap / 3] * transform[point % 4][tap % 3] * filter[tap / 3][tap % 3];
            if (input % TERMS) *to |= (ivec)((uvec)value << TERM_BITS);
            else *to = value & 0xffff;
        }
    }
    ((ivec*)call->totals)[block * vectors + vector] = totals;
}

// Past an odd edge the copy holds anything, which reaches only the results that are not stored.
static void transform_tile(const Buffers* b, const Input* from, Input* to) {
    static const int rows[4][2] = {{0, 2}, {1, 2}, {2, 1}, {1, 3}};  // Those that each point combines.
    const long pixel = b->part.inputs, row = b->part.width * pixel, point = (SLOTS + 1) * b->pitch;
    for (long i = 0; i < pixel; i += SHORTS) {
        UNROLL (r, 4) {
            const Input *one = from + i + rows[r][0] * row, *other = from + i + rows[r][1] * row;
            Shorts d[4];
            UNROLL (c, 4) {
                const Shorts a = *(const Shorts*)(one + c * pixel), z = *(const Shorts*)(other + c * pixel);
                d[c] = r == 1 ? a + z : a - z;
            }
            const Shorts points[] = {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
            UNROLL (c, 4) *(Shorts*)(to + i + (4 * r + c) * point) = points[c];
        }
    }
}

static void transform_back(const Buffers* b, long slot, long vectors) {
    for (long v = 0; v < vectors; ++v) {
        uvec rows[2][4];
        UNROLL (c, 4) {
            uvec m[4];
            UNROLL (r, 4) m[r] = (uvec)b->products[4 * r + c][slot][v];
            rows[0][c] = m[0] + m[1] + m[2], rows[1][c] = m[1] - m[2] - m[3];
        }
        UNROLL (r, 2) {
            b->sums[4 * slot + 2 * r][v] = (ivec)(rows[r][0] + rows[r][1] + rows[r][2]) >> 2;
            b->sums[4 * slot + 2 * r + 1][v] = (ivec)(rows[r][1] - rows[r][2] - rows[r][3]) >> 2;
        }
    }
}

// Computes `count` of the task's tiles, from `first` on.
static void compute_tiles(const Call* call, const Buffers* b, const Task* task, long first, long count) {
    const Layer* l = call->layer;
    Place slots[SLOTS], places[4 * SLOTS], *end = places;
    for (long slot = 0; slot < count; ++slot) {
        long top = first + slot;
        const long left = 2 * pop_digit(&top, ceil_div(task->columns, 2));
        top *= 2;
        transform_tile(b, b->part.copy + (top * b->part.width + left) * l->inputs,
                       b->tiles + slot * b->pitch);
        slots[slot].source = slot;
        UNROLL (i, 4) {
            const long row = top + i / 2, column = left + i % 2;
            if (row < task->rows && column < task->columns)
                *end++ = (Place){0, 4 * slot + i, offset_of(&l->y_steps, 0, 0, row, column),
                                 offset_of(&l->side_steps, 0, 0, row, column)};
        }
    }
    const long words = depth_of(l) / POINTS, vectors = ceil_div(l->outputs, LANES);
    Product product = {
        .pitch = b->pitch * sizeof(Input), .pieces = 1, .words = words, .offsets = (int32_t[]){0}};
    const ivec* w =
        call->weights + (task->block * vectors + task->first_strip * STRIP_VECTORS) * POINTS * words;
    const ivec* const last = call->weights + (task->block + 1) * vectors * POINTS * words;
    for (long number = task->first_strip; number < task->first_strip + task->strips; ++number) {
        _Alignas(CACHE_LINE) Strip strip;
        prepare_strip(&strip, call, task, number);
        for (long point = 0; point < POINTS; ++point) {
            const long size = STRIP_VECTORS * words;
            const Ahead next = {(const char*)(w + min(size, last - w)),
                                (const char*)(w + min(2 * size, last - w))};
            Ahead ahead = in_steps(next, ceil_div(count, 6) * (STRIP_VECTORS / PANEL_VECTORS));
            product.x = (const char*)(b->tiles + point * (SLOTS + 1) * b->pitch);
            w = multiply_strip(&product, strip.lanes, slots, count, w, b->products[point], &ahead);
        }
        for (long slot = 0; slot < count; ++slot) transform_back(b, slot, ceil_div(strip.lanes, LANES));
        strip.finish(&strip, b->sums, places, end - places);
    }
}

static void compute(const Call* call, const Task* task, Arena scratch) {
    const Buffers b = buffers_of(call->layer, &scratch);
    copy_part(call, &b.part, task);
    const long tiles = ceil_div(task->rows, 2) * ceil_div(task->columns, 2);
    for (long left = ceil_div(tiles, SLOTS), first = 0, count; left; --left, first += count)
        compute_tiles(call, &b, task, first, count = ceil_div(tiles - first, left));
}

const Method winograd = {depth_of, reserve, pack, compute};

#else

const Method winograd = {0};  // Dot products of bytes save as much.

#endif
