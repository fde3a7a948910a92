// Layers with one channel a group.
//
// A dot product needs its terms in one word, so each row of x is first turned into words: for each channel,
// the pixels that end at one column. A ring holds the rows that the filter covers. One instruction then sums
// a whole row of a 3x3 filter.

#include "dot.h"
#include "requantize.h"

#ifndef __AMX_INT8__

enum { COLUMNS = REGISTERS / 8 };  // That are summed at once.

// The sizes that follow from the tiling, and a thread's buffers.
typedef struct {
    long words;        // Of a filter row. Its taps are the last terms of these.
    long first, gap;   // The column at which the first word ends, and the columns from word to word.
    long width, ring;  // The words in a row, and the rows that one depth tap keeps.
    Sums *rows, *sums;
    const Sums** taps;  // For each word of the filter, the one that it meets at the first position.
    Place* places;
} Partition;

static long depth_of(const Layer* l) {
    return l->axes[DEPTH].taps * l->axes[HEIGHT].taps * ceil_div(l->axes[WIDTH].taps, TERMS);
}

static Partition partition_of(const Layer* l, Arena* scratch) {
    const Axis* w = &l->axes[WIDTH];
    const long columns = ceil_div(l->tiling.columns, COLUMNS) * COLUMNS;
    Partition p = {.words = ceil_div(w->taps, TERMS), .ring = window_of(&l->axes[HEIGHT])};
    p.first = (w->taps - 1) % TERMS * w->dilation;
    p.gap = p.words > 1 ? gcd(w->stride, TERMS * w->dilation) : w->stride;
    p.width = ((columns - 1) * w->stride + window_of(w) - 1 - p.first) / p.gap + 1;
    p.rows = TAKE(scratch, Sums, l->axes[DEPTH].taps * p.ring * p.width);
    p.sums = TAKE(scratch, Sums, columns);
    p.taps = TAKE(scratch, const Sums*, depth_of(l));
    p.places = TAKE(scratch, Place, columns);
    return p;
}

static void reserve(const Layer* l, Arena* scratch) { partition_of(l, scratch); }

// A strip's weights lie as [word, vector].
static void pack(const Call* call, long block, long vector) {
    const Layer* l = call->layer;
    const long depth = depth_of(l), taps = l->axes[WIDTH].taps, words = ceil_div(taps, TERMS),
               *steps = l->w_steps;
    const long first = vector / STRIP_VECTORS * STRIP_VECTORS;
    const long width = min(ceil_div(l->groups, LANES) - first, STRIP_VECTORS);
    ivec *strip = call->weights + first * depth + vector - first, totals = {0};
    for (long word = 0; word < depth; ++word) strip[word * width] = (ivec){0};
    for (long lane = 0; lane < min(l->groups - vector * LANES, LANES); ++lane) {
        for (long row = 0; row < depth / words; ++row) {
            const int8_t* from = (const int8_t*)call->operands->w + (vector * LANES + lane) * steps[0] +
                                 row / l->axes[HEIGHT].taps * steps[2] +
                                 row % l->axes[HEIGHT].taps * steps[3];
            for (long term = words * TERMS - taps; term < words * TERMS; ++term, from += steps[4]) {
                ivec* to = &strip[(row * words + term / TERMS) * width];
                (*to)[lane] |= (uint32_t)(*from & ((1 << TERM_BITS) - 1)) << term % TERMS * TERM_BITS;
                totals[lane] += *from;
            }
        }
    }
    ((ivec*)call->totals)[vector] = totals;
}

// Drops each word's first term, and appends another.
INLINE ivec appended(ivec words, ivec terms) {
    return (ivec)((uvec)words >> TERM_BITS | (uvec)terms << (32 - TERM_BITS));
}

// The same for a whole vector of bytes in memory.
INLINE ivec appended_from(ivec words, const uint8_t* from) {
#if defined(__AVX512VNNI__)
    const __m512i bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((const void*)from));
    return (ivec)_mm512_mask_shuffle_epi8((__m512i)((uvec)words >> 8), 0x8888888888888888, bytes,
                                          (__m512i)(lane_numbers() << 24));
#else
    return appended(words, load_widened(from, LANES));
#endif
}

// One row of x for one strip. Its `count` columns are counted from the task's first, and those from `start`
// to `stop` exist.
typedef struct {
    const uint8_t* x;
    long step, start, stop, count, lanes;
} Row;

// For an undilated filter on whole vectors of uint8.
INLINE void slide(int vectors, const Layer* l, const Partition* p, const Row row, Sums* to) {
    const ivec zero = l->x.zero_point + (ivec){0};
    const long gap = p->gap;
    ivec words[STRIP_VECTORS] = {0};
    long column = 0, due = p->first;
#define SLIDE_TO(end, next)                      \
    for (; column < (end); ++column) {           \
        UNROLL (v, vectors) words[v] = next;     \
        if (column != due) continue;             \
        UNROLL (v, vectors) (*to)[v] = words[v]; \
        ++to, due += gap;                        \
    }
    SLIDE_TO(row.start, appended(words[v], zero));
    SLIDE_TO(row.stop, appended_from(words[v], row.x + column * row.step + v * LANES));
    SLIDE_TO(row.count, appended(words[v], zero));
}

static void slide_any(const Layer* l, const Partition* p, const Row row, Sums* to) {
    const long dilation = l->axes[WIDTH].dilation;
    for (long lane = 0; lane < row.lanes; lane += LANES) {
        for (long phase = 0; phase < min(dilation, row.count); ++phase) {
            ivec words = {0};
            for (long column = phase; column < row.count; column += dilation) {
                ivec terms = l->x.zero_point + (ivec){0};
                if (row.start <= column && column < row.stop)
                    terms = load_widened(row.x + column * row.step + lane, row.lanes - lane) ^ l->x.flip;
                words = appended(words, terms);
                long place = column - p->first;
                if (place >= 0 && !pop_digit(&place, p->gap)) to[place][lane / LANES] = words;
            }
        }
    }
}

INLINE void sum_row(int vectors, const Partition* p, const ivec* weights, long depth, long step, long count) {
    for (long column = 0; column < count; column += COLUMNS) {
        ivec totals[COLUMNS][STRIP_VECTORS] = {0};
        for (long word = 0; word < depth; ++word) {
            const Sums* x = p->taps[word] + column * step;
            UNROLL (v, vectors) {
                const ivec w = weights[word * vectors + v];
                UNROLL (c, COLUMNS) totals[c][v] = add_dot(totals[c][v], x[c * step][v], w);
            }
        }
        UNROLL (c, COLUMNS)
            UNROLL (v, vectors) p->sums[column + c][v] = totals[c][v];
    }
}

INLINE void compute_strip(int vectors, const Call* call, const Partition* p, const Task* task, Strip* strip,
                          long number) {
    const Layer* l = call->layer;
    const Axis *d = &l->axes[DEPTH], *h = &l->axes[HEIGHT], *w = &l->axes[WIDTH];
    const long left = task->at[WIDTH] * w->stride - w->before, top = task->at[HEIGHT] * h->stride - h->before;
    const long count = (task->columns - 1) * w->stride + window_of(w), start = min(max(-left, 0), count);
    const long stop = max(min(w->wide - left, count), start), depth = depth_of(l);
    const long step = w->stride / p->gap, word_step = TERMS * w->dilation / p->gap;
    // Past a strip's last channel, a whole vector has the next pixel's, which meet zeros.
    const long end = l->x_bytes - (stop - 1) * l->x_steps.axes[WIDTH] - vectors * LANES;
    // `slot` is that of the next row to be read, which is the oldest in the ring.
    for (long i = 0, next = 0, slot = 0; i < task->rows; ++i) {
        for (next = max(next, i * h->stride); next < i * h->stride + p->ring; ++next) {
            for (long tap = 0; tap < d->taps; ++tap) {
                const long plane = task->at[DEPTH] * d->stride - d->before + tap * d->dilation,
                           y = top + next;
                const bool exists = 0 <= plane && plane < d->wide && 0 <= y && y < h->wide;
                const long at = number * STRIP + offset_of(&l->x_steps, task->sample, plane, y, left);
                const Row row = {(const uint8_t*)call->operands->x + at,
                                 l->x_steps.axes[WIDTH],
                                 start,
                                 exists ? stop : start,
                                 count,
                                 strip->lanes};
                Sums* to = p->rows + (tap * p->ring + slot) * p->width;
                if (w->dilation == 1 && !l->x.flip && (!exists || at <= end)) slide(vectors, l, p, row, to);
                else slide_any(l, p, row, to);
            }
            slot = slot + 1 < p->ring ? slot + 1 : 0;
        }
        const Sums** taps = p->taps;
        for (long tap = 0; tap < d->taps; ++tap) {
            for (long row = slot; row < slot + p->ring; row += h->dilation) {
                const Sums* words =
                    p->rows + (tap * p->ring + row - (row < p->ring ? 0 : p->ring)) * p->width;
                for (long word = 0; word < p->words; ++word) *taps++ = words + word * word_step;
            }
        }
        sum_row(vectors, p, call->weights + number * STRIP_VECTORS * depth, depth, step, task->columns);
        strip->finish(strip, p->sums, p->places, task->columns);
        strip->y += l->y_steps.axes[HEIGHT] * itemsize_of(&l->y);
        if (strip->side) strip->side += l->side_steps.axes[HEIGHT] * itemsize_of(&l->side);
    }
}

static void compute(const Call* call, const Task* task, Arena scratch) {
    const Layer* l = call->layer;
    const Partition p = partition_of(l, &scratch);
    for (long i = 0; i < task->columns && !task->is_like_last; ++i)
        p.places[i] = (Place){0, i, i * l->y_steps.axes[WIDTH], i * l->side_steps.axes[WIDTH]};
    for (long number = task->first_strip; number < task->first_strip + task->strips; ++number) {
        _Alignas(CACHE_LINE) Strip strip;
        prepare_strip(&strip, call, task, number);
        UNROLL (v, STRIP_VECTORS)
            if (ceil_div(strip.lanes, LANES) == v + 1) compute_strip(v + 1, call, &p, task, &strip, number);
    }
}

const Method depthwise = {depth_of, reserve, pack, compute};

#else

const Method depthwise = {0};  // The build for VNNI has it.

#endif
