// The prologue of prologue.h, on the calling thread.
//
// Channels that are contiguous `real` go from the tensor to the buffer in one loop, which exists once for
// each activation. Any others are gathered first, and then changed while they are in the L1 cache.

#include "prologue.h"

#include "activation_math.h"

// The prologue whose scale and shift start at one sample's `channel`.
INLINE Prologue starting_at(const Prologue* prologue, long sample, long channel) {
    Prologue p = *prologue;
    if (p.scale) p.scale += sample * p.scale_pitch + channel;
    if (p.shift) p.shift += sample * p.shift_pitch + channel;
    return p;
}

INLINE vec transformed(Activation activation, const Prologue* p, const real* source, long lane, long count) {
    vec value = load_first(source + lane, count);
    if (p->scale) value *= load_first(p->scale + lane, count);
    if (p->shift) value += load_first(p->shift + lane, count);
    return activated(activation, value, splat(p->alpha), splat(p->beta));
}

INLINE void transform_as(Activation activation, Prologue p, Block to, long filled, const real* source,
                         long pitch) {
    const long whole = to.lanes & -(long)LANES, rest = to.lanes - whole;
    const ivec exists = lane_numbers() < (lane_int)rest;
    for (long column = 0; column < to.columns; ++column, source += pitch, to.values += to.pitch) {
        for (long lane = 0; lane < whole; lane += LANES)
            store(to.values + lane, transformed(activation, &p, source, lane, LANES));
        if (rest)
            store_first(to.values + whole,
                        choose(exists, transformed(activation, &p, source, whole, rest), splat(0)),
                        filled - whole);
    }
}

// Fills a block from columns that are `pitch` apart, and may be its own. A last, partial vector gets zeros up
// to `filled`.
static void transform(const Prologue* prologue, const Block* to, long filled, const real* source,
                      long pitch) {
    FOR_ACTIVATION(prologue->activation, transform_as, *prologue, *to, filled, source, pitch);
}

void gather_through(const Prologue* prologue, long sample, long channel, const Block* to, long filled,
                    const StridedView* from) {
    const Prologue p = starting_at(prologue, sample, channel);
    if (from->type != REAL || from->lane_stride != 1) {
        gather(to, filled, from);
        return transform(&p, to, filled, to->values, to->pitch);
    }
    transform(&p, to, filled, (const real*)from->data, from->column_stride);
    const long written = whole_vectors(to->lanes);
    if (filled > written) clear(to->values + written, to->pitch, filled - written, to->columns);
}

void apply_planar_prologue(const Prologue* prologue, long sample, long channel, const Block* block) {
    const Prologue p = starting_at(prologue, sample, channel);
    for (long column = 0; (p.scale || p.shift) && column < block->columns; ++column) {
        const real scale = p.scale ? p.scale[column] : 1, shift = p.shift ? p.shift[column] : 0;
        real* values = block->values + column * block->pitch;
        for (long lane = 0, left = block->lanes; left > 0; lane += LANES, left -= LANES)
            store_first(values + lane, load_first(values + lane, left) * scale + shift, left);
    }
    const Prologue rest = {.activation = p.activation, .alpha = p.alpha, .beta = p.beta};
    if (p.activation) transform(&rest, block, block->lanes, block->values, block->pitch);
}
