// Dense, grouped, stem and pointwise layers, as a matrix product over a padded copy of a task's part of x.
//
// The copy has a plane for each depth tap and for each phase of the row stride. So every tap finds the task's
// positions at one pitch, if some are counted in the margins between rows. The taps of an undilated filter
// row are adjacent there, and make one segment of terms.

#include "product.h"

enum { MAX_STRIPS = 16, SPARE_SOURCES = 16 };

// The sizes that follow from the tiling, and a thread's buffers.
typedef struct {
    long inputs;          // Of a block.
    long gap, step;       // In columns: from one that is copied to the next, and from position to position.
    long span, segments;  // The taps of a segment, and their number.
    long pieces, words;   // Of a segment, and of a piece.
    long phases, rows, width;  // The planes of a depth tap, and a plane's rows and positions.
    Input* copy;
    int32_t* offsets;
    Place* places;
} Partition;

static Partition partition_of(const Layer* l, uintptr_t* scratch) {
    const Axis *h = &l->axes[HEIGHT], *w = &l->axes[WIDTH];
    const Tiling* t = &l->tiling;
    Partition p = {.inputs = l->inputs * t->merges, .span = w->dilation == 1 ? w->taps : 1};
    p.gap = w->taps == 1 ? w->stride : 1, p.step = w->stride / p.gap;
    p.segments = l->axes[DEPTH].taps * h->taps * w->taps / p.span;
    const long words = ceil_div(p.span * p.inputs, TERMS);
    p.pieces = ceil_div(words, MAX_PIECE), p.words = ceil_div(words, p.pieces);
    p.phases = min(h->taps, h->stride / gcd(h->stride, h->dilation));
    p.rows = t->rows + (window_of(h) - 1) / h->stride;
    p.width = t->columns + (window_of(w) - 1) / p.step;
    const long sources = l->axes[DEPTH].taps * p.phases * p.rows * p.width + SPARE_SOURCES;
    p.copy = take(scratch, sources * p.step * p.inputs * sizeof(Input) + 4 * p.pieces + CACHE_LINE);
    p.offsets = take(scratch, p.segments * p.pieces * sizeof(int32_t));
    p.places = take(scratch, t->rows * t->columns * sizeof(Place));
    return p;
}

static long depth_of(const Layer* l) {
    const Partition p = partition_of(l, &(uintptr_t){0});
    return p.segments * p.pieces * p.words;
}

static long scratch_bytes(const Layer* l) {
    uintptr_t end = 0;
    partition_of(l, &end);
    return end;
}

static void pack(const Call* call, long block, long vector) {
    const Layer* l = call->layer;
    const Partition p = partition_of(l, &(uintptr_t){0});
    const long vectors = ceil_div(block_outputs(l), LANES), first = vector / PANEL_VECTORS * PANEL_VECTORS;
    const long width = min(vectors - first, PANEL_VECTORS), length = p.pieces * p.words,
               depth = p.segments * length;
    ivec* panel = call->weights + (block * vectors + first) * depth + vector - first;
    int32_t* totals = call->totals + (block * vectors + vector) * LANES;
    *(ivec*)totals = (ivec){0};
    for (long word = 0; word < depth; ++word) panel[word * width] = (ivec){0};
    const long* steps = l->w_steps;
    for (long lane = 0; lane < min(block_outputs(l) - vector * LANES, LANES); ++lane) {
        const long channel = vector * LANES + lane;
        long total = 0;
        for (long tap = 0; tap < p.segments * p.span; ++tap) {
            const int8_t* from =
                (const int8_t*)call->operands->w + (block * block_outputs(l) + channel) * steps[0];
            long rest = tap;
            for (int axis = WIDTH; axis >= 0; --axis)
                from += pop_digit(&rest, l->axes[axis].taps) * steps[2 + axis];
            Weight* to = (Weight*)(panel + tap / p.span * length * width) + lane * TERMS;
            const unsigned long start = tap % p.span * p.inputs + channel / l->outputs * l->inputs;
            for (unsigned long term = start; term < start + l->inputs; ++term, from += steps[1])
                total += to[term / TERMS * width * LANES * TERMS + term % TERMS] = *from;
        }
        totals[lane] = total;
    }
}

// Copies `count` bytes as terms. It may write a vector's worth past them.
INLINE void copy_terms(Input* to, const uint8_t* from, long count, uint8_t flip) {
    enum { STEP = VECTOR_BYTES / sizeof(Input) };
    typedef uint8_t Part __attribute__((vector_size(STEP), aligned(1), may_alias));
    typedef Input Terms __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
    long i = 0;
    for (; i + STEP <= count; i += STEP)
        *(Terms*)(to + i) = __builtin_convertvector(*(const Part*)(from + i) ^ flip, Terms);
#ifdef __AVX512F__
    if (i == count) return;
    const __m512i rest = _mm512_maskz_loadu_epi8((1ull << (count - i)) - 1, from + i);
    *(Terms*)(to + i) = __builtin_convertvector(*(const Part*)&rest ^ flip, Terms);
#else
    typedef uint8_t Few __attribute__((vector_size(8), aligned(1), may_alias));
    typedef Input FewTerms __attribute__((vector_size(8 * sizeof(Input)), aligned(1), may_alias));
    for (; i + 8 <= count; i += 8)
        *(FewTerms*)(to + i) = __builtin_convertvector(*(const Few*)(from + i) ^ flip, FewTerms);
    for (; i < count; ++i) to[i] = from[i] ^ flip;
#endif
}

// It too may write a vector's worth past the terms.
INLINE void fill_terms(Input* to, long count, Input value) {
    typedef Input Terms __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
    for (long i = 0; i < count; i += VECTOR_BYTES / sizeof(Input)) *(Terms*)(to + i) = value + (Terms){0};
}

// Rows are written in order, so what one writes past its end does no harm.
static void copy_part(const Call* call, const Partition* p, const Task* task) {
    const Layer* l = call->layer;
    const Axis *d = &l->axes[DEPTH], *h = &l->axes[HEIGHT], *w = &l->axes[WIDTH];
    const long inputs = p->inputs, x_step = p->gap * l->x_steps.axes[WIDTH];
    const long first = task->at[WIDTH] * w->stride - w->before,
               count = (task->columns - 1) * p->step + window_of(w);
    const long start = min(max(ceil_div(-first, p->gap), 0), count);
    const long stop = max(min(ceil_div(w->wide - first, p->gap), count), start);
    const uint8_t flip = l->x.flip, zero = l->x.zero_point;
    for (long plane = 0; plane < d->taps * p->phases; ++plane) {
        const long depth = task->at[DEPTH] * d->stride - d->before + plane / p->phases * d->dilation;
        const long top =
            task->at[HEIGHT] * h->stride - h->before + plane % p->phases * h->dilation % h->stride;
        for (long i = 0; i < task->rows + p->rows - l->tiling.rows; ++i) {
            Input* to = p->copy + (plane * p->rows + i) * p->width * p->step * inputs;
            const long row = top + i * h->stride;
            if (depth < 0 || depth >= d->wide || row < 0 || row >= h->wide) {
                fill_terms(to, count * inputs, zero);
                continue;
            }
            const uint8_t* from = (const uint8_t*)call->operands->x + task->block * inputs +
                                  offset_of(&l->x_steps, task->sample, depth, row, first + start * p->gap);
            fill_terms(to, start * inputs, zero);
            if (x_step == inputs) copy_terms(to + start * inputs, from, (stop - start) * inputs, flip);
            else
                for (long column = start; column < stop; ++column, from += x_step)
                    copy_terms(to + column * inputs, from, inputs, flip);
            fill_terms(to + stop * inputs, (count - stop) * inputs, zero);
        }
    }
}

// Points the product at x itself, if it has one tap and reads nothing past the end of x.
static bool aim_at_x(const Call* call, const Partition* p, const Task* task, Product* product) {
    const Layer* l = call->layer;
    if (TERMS != 4 || l->x.flip || l->tiling.copies || task->rows > 1) return false;
    long at[AXES];
    UNROLL (i, AXES) {
        const Axis* axis = &l->axes[i];
        if (axis->taps > 1 || axis->before || (axis->narrow - 1) * axis->stride >= axis->wide) return false;
        at[i] = task->at[i] * axis->stride;
    }
    const long start = task->block * p->inputs + offset_of(&l->x_steps, task->sample, at[0], at[1], at[2]);
    const long pitch = p->gap * l->x_steps.axes[WIDTH], last = (task->columns - 1) | (SPARE_SOURCES - 1);
    if (start + last * pitch + 4 * p->pieces * p->words > l->x_bytes) return false;
    product->x = (const char*)call->operands->x + start, product->pitch = pitch;
    return true;
}

static void list_pieces(const Layer* l, const Partition* p) {
    const Axis *h = &l->axes[HEIGHT], *w = &l->axes[WIDTH];
    int32_t* offset = p->offsets;
    for (long depth = 0; depth < l->axes[DEPTH].taps; ++depth) {
        for (long row = 0; row < h->taps; ++row) {
            const long plane = depth * p->phases + row % p->phases;
            const long start = (plane * p->rows + row * h->dilation / h->stride) * p->width * p->step;
            for (long tap = 0; tap < w->taps; tap += p->span)
                for (long piece = 0; piece < p->pieces; ++piece)
                    *offset++ =
                        (start + tap * w->dilation) * p->inputs * sizeof(Input) + 4 * piece * p->words;
        }
    }
}

static void list_places(const Layer* l, const Partition* p, const Task* task) {
    const Steps y = l->y_steps, side = l->side_steps;
    for (long row = 0, index = 0; row < task->rows; ++row) {
        for (long column = 0, source = row * p->width; column < task->columns; ++column, ++index, ++source)
            p->places[index] = (Place){source, slot_of(index, source), offset_of(&y, 0, 0, row, column),
                                       offset_of(&side, 0, 0, row, column)};
    }
}

static void compute(const Call* call, const Task* task, uintptr_t scratch) {
    const Layer* l = call->layer;
    const Partition p = partition_of(l, &scratch);
    if (!task->is_like_last) list_pieces(l, &p), list_places(l, &p, task);
    _Alignas(CACHE_LINE) Strip strips[MAX_STRIPS];
    Product product = {(const char*)p.copy,
                       p.step * p.inputs * sizeof(Input),
                       p.segments * p.pieces,
                       p.words,
                       p.offsets,
                       p.places,
                       task->rows * task->columns,
                       .strips = strips};
    if (!aim_at_x(call, &p, task, &product)) copy_part(call, &p, task);

    const long depth = product.pieces * p.words, vectors = ceil_div(block_outputs(l), LANES);
    const long most = min(max(RESIDENT_BYTES / (depth * sizeof(Sums)), 1), MAX_STRIPS);
    const ivec* weights = call->weights + task->block * vectors * depth;
    for (long strip = task->first_strip, stop = strip + task->strips; strip < stop;) {
        product.strip_count = min(stop - strip, most);
        product.weights = weights + strip * STRIP_VECTORS * depth;
        for (long i = 0; i < product.strip_count; ++i) prepare_strip(&strips[i], call, task, strip++);
        const long next = task->is_first_of_strips ? min(strip + most, stop) : strip;
        product.ahead = (const char*)(weights + min(strip * STRIP_VECTORS, vectors) * depth);
        product.ahead_end = (const char*)(weights + min(next * STRIP_VECTORS, vectors) * depth);
        multiply(&product);
    }
}

static void enter(const Layer* l) { enter_products(partition_of(l, &(uintptr_t){0}).words); }

const Method product = {depth_of, scratch_bytes, pack, compute, enter, leave_products};
