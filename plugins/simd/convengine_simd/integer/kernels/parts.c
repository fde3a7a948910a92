#include "parts.h"

Partition partition_of(const Layer* l, Arena* scratch) {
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
    p.copy =
        TAKE(scratch, Input, sources * p.step * p.inputs + TERMS * p.pieces + CACHE_LINE / sizeof(Input));
    p.offsets = TAKE(scratch, int32_t, p.segments* p.pieces);
    p.places = TAKE(scratch, Place, t->rows * t->columns);
    return p;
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
void copy_part(const Call* call, const Partition* p, const Task* task) {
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
