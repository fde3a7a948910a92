// Dense, grouped, stem and pointwise layers, as a matrix product over a task's part of x.

#include "parts.h"

enum { MAX_STRIPS = 16 };

static long depth_of(const Layer* l) {
    const Partition p = partition_of(l, &(Arena){0});
    return p.segments * p.pieces * p.words;
}

static void reserve(const Layer* l, Arena* scratch) { partition_of(l, scratch); }

static void pack(const Call* call, long block, long vector) {
    const Layer* l = call->layer;
    const Partition p = partition_of(l, &(Arena){0});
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

// Points the product at x itself, if it has one tap and reads nothing past the end of x.
static bool aim_at_x(const Call* call, const Partition* p, const Task* task, Product* product) {
    const Layer* l = call->layer;
    if (TERMS != 4 || l->x.flip || task->rows > 1) return false;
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

static void compute(const Call* call, const Task* task, Arena scratch) {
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
        product.ahead.next = (const char*)(weights + min(strip * STRIP_VECTORS, vectors) * depth);
        product.ahead.end = (const char*)(weights + min(next * STRIP_VECTORS, vectors) * depth);
        multiply(&product);
    }
}

static void enter(const Layer* l) { enter_products(partition_of(l, &(Arena){0}).words); }

const Method product = {depth_of, reserve, pack, compute, enter, leave_products};
