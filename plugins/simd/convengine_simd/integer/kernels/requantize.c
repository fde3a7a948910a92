// Most layers clamp their sums and give bytes, which `finish_bytes` does in a few instructions a vector.

#include "requantize.h"

#include <math.h>

#include "activations.h"

enum { BATCH = 8 };  // The places that share a call of `activate`.

typedef enum { PLAIN, WITH_SIDE, ROUNDED_WITH_SIDE } Form;

#if defined(__AVX512F__)
#define X86(operation) _mm512_##operation
typedef __m512i Register;
#elif defined(__AVX2__)
#define X86(operation) _mm256_##operation
typedef __m256i Register;
#endif

// Stores the first `lanes` of a strip's values as bytes. They are in units of the result.
INLINE void store_strip(uint8_t* to, const vec values[STRIP_VECTORS], int vectors, long lanes, float high,
                        int low_byte, Encoding e) {
#ifdef __AVX2__
    Register words[2], whole[STRIP_VECTORS];
    UNROLL (v, STRIP_VECTORS)
        whole[v] = v < vectors ? (Register)to_integers(X86(min_ps)(splat(high), values[v])) : whole[0];
    UNROLL (i, 2)
        words[i] = 2 * i < vectors ? X86(adds_epi16)(X86(packs_epi32)(whole[2 * i], whole[2 * i + 1]),
                                                     X86(set1_epi16)(e.zero_point))
                                   : words[0];
    const Register bytes = X86(max_epu8)(X86(packus_epi16)(words[0], words[1]), X86(set1_epi8)(low_byte)) ^
                           X86(set1_epi8)(e.flip);
    // Packing works within each 128 bits, so it has interleaved the four vectors.
    const ivec lane = lane_numbers();
    const vec ordered = (vec)__builtin_shuffle((ivec)bytes, lane % (LANES / 4) * 4 + lane / (LANES / 4));
    if (lanes == STRIP) return store((real*)to, ordered);
#ifdef __AVX512F__
    _mm512_mask_storeu_epi8(to, (1ull << lanes) - 1, (Register)ordered);
#else
    store_bytes(to, ordered, lanes & -2);
    if (lanes & 1) to[lanes - 1] = ((const uint8_t*)&ordered)[lanes - 1];
#endif
#else
    UNROLL (v, vectors) {
        const vec bounded = saturate(values[v], splat(low_byte - e.zero_point), splat(high));
        store_narrowed(to + v * LANES, from_units(bounded, &e), lanes - v * LANES);
    }
#endif
}

INLINE vec scaled_sums(const Strip* s, const Sums sums, int v) {
    typedef uint32_t Wrapping __attribute__((vector_size(VECTOR_BYTES)));
    return to_reals((ivec)((Wrapping)sums[v] + (Wrapping)s->offsets[v])) * s->factors[v] + s->biases[v];
}

// The nearest whole numbers that an encoding holds, in its units.
INLINE vec rounded(vec values, const Encoding* e) {
    return saturate(values, splat(-e->zero_point), splat(255 - e->zero_point)) + WHOLE - WHOLE;
}

INLINE void finish_bytes(Form form, int vectors, long lanes, const Strip* restrict s, const Sums* sums,
                         const Place* places, long count) {
    const Encoding y = s->layer->y, rounding = s->layer->sums;
    for (const Place* place = places; place < places + count; ++place) {
        vec values[STRIP_VECTORS];
        UNROLL (v, vectors) {
            values[v] = scaled_sums(s, sums[place->slot], v);
            if (form == PLAIN) continue;
            const uint8_t* from = (const uint8_t*)s->side + place->side + v * LANES;
            const vec side = to_reals(load_widened(from, v < vectors - 1 ? LANES : lanes - v * LANES));
            const vec added = side * s->side_ratio + s->side_offset;
            values[v] =
                form == WITH_SIDE ? values[v] + added : rounded(values[v], &rounding) * s->sums_ratio + added;
        }
        store_strip((uint8_t*)s->y + place->y, values, vectors, lanes, s->high, s->low_byte, y);
    }
}

#define DEFINE_FINISH(name, form)                                                               \
    static void name(const Strip* s, const Sums* sums, const Place* places, long count) {       \
        if (s->lanes == STRIP) finish_bytes(form, 4, STRIP, s, sums, places, count);            \
        else if (s->lanes > 3 * LANES) finish_bytes(form, 4, s->lanes, s, sums, places, count); \
        else if (s->lanes > 2 * LANES) finish_bytes(form, 3, s->lanes, s, sums, places, count); \
        else if (s->lanes > LANES) finish_bytes(form, 2, s->lanes, s, sums, places, count);     \
        else finish_bytes(form, 1, s->lanes, s, sums, places, count);                           \
    }

DEFINE_FINISH(finish_plain, PLAIN)
DEFINE_FINISH(finish_with_side, WITH_SIDE)
DEFINE_FINISH(finish_rounded, ROUNDED_WITH_SIDE)

INLINE vec real_side(const Strip* s, long at, long lanes) {
    const Encoding* e = &s->layer->side;
    if (!e->is_used) return load_first((const real*)s->side + at, lanes);
    return to_units(load_widened((const uint8_t*)s->side + at, lanes), e) * e->scale;
}

// Any epilogue, on real numbers.
static void finish_any(const Strip* s, const Sums* sums, const Place* places, long count) {
    const Layer* l = s->layer;
    const long vectors = ceil_div(s->lanes, LANES);
    for (; count > 0; count -= BATCH, places += BATCH) {
        vec values[BATCH * STRIP_VECTORS], *value = values;
        for (long i = 0; i < min(count, BATCH); ++i) {
            for (long v = 0; v < vectors; ++v, ++value) {
                *value = scaled_sums(s, sums[places[i].slot], v);
                if (l->sums.is_used) *value = rounded(*value, &l->sums) * l->sums.scale;
                if (s->side)
                    *value +=
                        (real)l->side_scale * real_side(s, places[i].side + v * LANES, s->lanes - v * LANES);
                if (l->activation == PRELU) *value = choose(*value < 0, *value * s->slopes[v], *value);
            }
        }
        if (l->activation != PRELU) activate(values, value - values, l->activation, l->alpha, l->beta);
        value = values;
        for (long i = 0; i < min(count, BATCH); ++i) {
            for (long v = 0; v < vectors; ++v, ++value) {
                const long at = places[i].y + v * LANES, lanes = s->lanes - v * LANES;
                if (!l->y.is_used) store_first((real*)s->y + at, *value, lanes);
                else store_narrowed((uint8_t*)s->y + at, from_units(*value * (1 / l->y.scale), &l->y), lanes);
            }
        }
    }
}

// Sets the strip's bounds and ratios, if `finish_bytes` can do its epilogue.
static Finish* choose_finish(Strip* s, const Layer* l) {
    const Activation kind = l->activation;
    const bool clamps = kind == IDENTITY || kind == RELU || kind == RELU6 || kind == CLIP;
    const bool has_plain_side = s->side && l->side.is_used && !l->side.flip;
    if (!l->y.is_used || !clamps || ((s->side || l->sums.is_used) && !has_plain_side)) return finish_any;
    const float high = kind == RELU6 ? 6 : kind == CLIP ? l->beta : INFINITY;
    const float low = kind == CLIP ? l->alpha : kind == IDENTITY ? -INFINITY : 0;
    const vec bounds = rounded((vec){low < high ? low : high, high} / l->y.scale, &l->y);
    s->low_byte = bounds[0] + l->y.zero_point, s->high = bounds[1];
    if (!s->side) return finish_plain;
    s->side_ratio = l->side_scale * l->side.scale / l->y.scale;
    s->side_offset = -l->side.zero_point * s->side_ratio;
    s->sums_ratio = l->sums.scale / l->y.scale;
    return l->sums.is_used ? finish_rounded : finish_with_side;
}

void prepare_strip(Strip* s, const Call* call, const Task* task, long number) {
    const Layer* l = call->layer;
    const convengine_operands* operands = call->operands;
    const long outputs = block_outputs(l), channel = task->block * outputs + number * STRIP, *at = task->at;
    const long y = channel + offset_of(&l->y_steps, task->sample, at[DEPTH], at[HEIGHT], at[WIDTH]);
    const long side = channel + offset_of(&l->side_steps, task->sample, at[DEPTH], at[HEIGHT], at[WIDTH]);
    s->layer = l, s->lanes = min(outputs - number * STRIP, STRIP);
    s->y = (char*)operands->y + y * (l->y.is_used ? 1 : sizeof(real));
    s->side = operands->side_input ? (char*)operands->side_input + side * (l->side.is_used ? 1 : sizeof(real))
                                   : NULL;
    s->finish = choose_finish(s, l);
    const float unit = l->sums.is_used ? l->sums.scale : s->finish == finish_any ? 1 : l->y.scale;
    const real factor = l->conv_scale * l->x.scale / unit;
    const int32_t* totals = call->totals + task->block * whole_vectors(outputs) + number * STRIP;
    for (long v = 0; v * LANES < s->lanes; ++v) {
        const long first = channel + v * LANES, lanes = s->lanes - v * LANES;
        s->offsets[v] = ((const ivec*)totals)[v] * -l->x.zero_point;
        s->factors[v] = load_first((const real*)operands->w_scale + first, lanes) * factor;
        s->biases[v] = splat(0);
        if (operands->bias)
            s->biases[v] = load_first((const real*)operands->bias + first, lanes) * (1 / unit);
        if (operands->slope) s->slopes[v] = load_first((const real*)operands->slope + first, lanes);
    }
}
