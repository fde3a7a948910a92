// Most layers clamp their sums and give bytes, which `finish_bytes` does in a few instructions a vector.

#include "requantize.h"

#include <math.h>

#include "activations.h"

enum { BATCH = 8 };  // The places that share a call of `activate`.

typedef enum { PLAIN, WITH_SIDE, ROUNDED_WITH_SIDE } Form;

// No sum times a factor of at most the first, plus terms of at most the second, overflows an int32.
static const real MAX_FACTOR = 0.5, MAX_TERM = 1 << 20;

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
    const Bytes low = s->low + (Bytes){0}, high = s->high + (Bytes){0};
    const bool is_bounded = s->low || s->high < 255 || y.flip;
    for (const Place* place = places; place < places + count; ++place) {
        ivec integers[STRIP_VECTORS];
        UNROLL (v, vectors) {
            vec values = scaled_sums(s, sums[place->slot], v);
            if (form != PLAIN) {
                const uint8_t* from = (const uint8_t*)s->side + place->side + v * LANES;
                const vec side = to_reals(load_widened(from, v < vectors - 1 ? LANES : lanes - v * LANES));
                const vec added = side * s->side_ratio + s->side_offset;
                values =
                    form == WITH_SIDE ? values + added : rounded(values, &rounding) * s->sums_ratio + added;
            }
            integers[v] = to_integers(values);
        }
        Bytes bytes = to_bytes(integers, vectors, y.zero_point);
        if (__builtin_expect(is_bounded, false))
            bytes = smaller_bytes(larger_bytes(bytes, low), high) ^ (uint8_t)y.flip;
        store_strip((uint8_t*)s->y + place->y, bytes, lanes);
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
    s->low = bounds[0] + l->y.zero_point, s->high = bounds[1] + l->y.zero_point;
    if (!s->side) return finish_plain;
    s->side_ratio = l->side_scale * l->side.scale / l->y.scale;
    s->side_offset = -l->side.zero_point * s->side_ratio;
    s->sums_ratio = l->sums.scale / l->y.scale;
    if (!(fabsf(s->side_ratio) + s->sums_ratio <= MAX_TERM)) return finish_any;
    return l->sums.is_used ? finish_rounded : finish_with_side;
}

// Sets the factors and biases that give sums in that unit, and says whether they are all moderate.
static bool set_factors(Strip* s, const convengine_operands* operands, long channel, float unit) {
    const real factor = s->layer->conv_scale * s->layer->x.scale / unit;
    ivec are_moderate = ~(ivec){0};
    for (long v = 0; v * LANES < s->lanes; ++v) {
        const long first = channel + v * LANES, lanes = s->lanes - v * LANES;
        s->factors[v] = load_first((const real*)operands->w_scale + first, lanes) * factor;
        s->biases[v] = splat(0);
        if (operands->bias)
            s->biases[v] = load_first((const real*)operands->bias + first, lanes) * (1 / unit);
        if (operands->slope) s->slopes[v] = load_first((const real*)operands->slope + first, lanes);
        are_moderate &= (s->factors[v] * s->factors[v] <= MAX_FACTOR * MAX_FACTOR) &
                        (s->biases[v] * s->biases[v] <= MAX_TERM * MAX_TERM);
    }
    return !memcmp(&are_moderate, &(ivec[]){~(ivec){0}}, sizeof are_moderate);
}

void prepare_strip(Strip* s, const Call* call, const Task* task, long number) {
    const Layer* l = call->layer;
    const convengine_operands* operands = call->operands;
    const long outputs = block_outputs(l), channel = task->block * outputs + number * STRIP, *at = task->at;
    const long y = channel + offset_of(&l->y_steps, task->sample, at[DEPTH], at[HEIGHT], at[WIDTH]);
    const long side = channel + offset_of(&l->side_steps, task->sample, at[DEPTH], at[HEIGHT], at[WIDTH]);
    s->layer = l, s->lanes = min(outputs - number * STRIP, STRIP);
    s->y = (char*)operands->y + y * itemsize_of(&l->y);
    s->side = operands->side_input ? (char*)operands->side_input + side * itemsize_of(&l->side) : NULL;
    s->finish = choose_finish(s, l);
    const int32_t* totals = call->totals + task->block * whole_vectors(outputs) + number * STRIP;
    for (long v = 0; v * LANES < s->lanes; ++v) s->offsets[v] = ((const ivec*)totals)[v] * -l->x.zero_point;
    if (l->sums.is_used) {
        set_factors(s, operands, channel, l->sums.scale);
    } else if (s->finish == finish_any || !set_factors(s, operands, channel, l->y.scale)) {
        s->finish = finish_any;
        set_factors(s, operands, channel, 1);
    }
}
