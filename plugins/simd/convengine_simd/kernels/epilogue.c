// The epilogues of epilogue.h, on the calling thread. The loop for contiguous channels exists once for each
// activation.

#include "epilogue.h"

#include "activation_math.h"

// An epilogue's values, held apart from the Call so that they stay in registers across stores.
typedef struct {
    vec scale, side_scale, alpha, beta;
    const real *bias, *slope;
} Epilogue;

INLINE vec finished(Activation activation, const Epilogue* e, const real* sums, const real* side, long lane,
                    long count) {
    vec value = e->scale * load(sums + lane) + load(e->bias + lane);
    if (side) value += e->side_scale * load_first(side + lane, count);
    return activated(activation, value, activation == PRELU ? load(e->slope + lane) : e->alpha, e->beta);
}

INLINE void store_as(Activation activation, Epilogue e, Block from, const real* side, long side_pitch,
                     real* target, long pitch) {
    const long whole = from.lanes & -(long)LANES, rest = from.lanes - whole;
    for (long column = 0; column < from.columns; ++column, from.values += from.pitch, target += pitch) {
        for (long lane = 0; lane < whole; lane += LANES)
            store(target + lane, finished(activation, &e, from.values, side, lane, LANES));
        if (rest) store_first(target + whole, finished(activation, &e, from.values, side, whole, rest), rest);
        if (side) side += side_pitch;
    }
}

void store_through_epilogue(const Call* call, const Block* from, long channel, const StridedView* side,
                            const StridedView* to) {
    const ConvDescriptor* conv = call->conv;
    const Epilogue epilogue = {splat(conv->conv_scale), splat(conv->side_input_scale),
                               splat(conv->alpha),      splat(conv->beta),
                               call->bias + channel,    call->slope ? call->slope + channel : NULL};
    const real* added = call->side_input.data ? (const real*)side->data : NULL;
    FOR_ACTIVATION(conv->activation, store_as, epilogue, *from, added, side->column_stride, (real*)to->data,
                   to->column_stride);
}

void apply_epilogue(const Call* call, const Block* block, const real* biases, long channel, bool is_plane,
                    StridedView side) {
    enum { COLUMNS = 2 * LANES };
    const ConvDescriptor* conv = call->conv;
    const real scale = conv->conv_scale, side_scale = conv->side_input_scale;
    vec values[COLUMNS];
    for (long lane = 0; lane < block->lanes; lane += LANES) {
        const long lanes = min(block->lanes - lane, LANES);
        const vec bias = load(biases + lane);
        for (long column = 0; column < block->columns; column += COLUMNS) {
            const long count = min(block->columns - column, COLUMNS);
            real* sums = block->values + column * block->pitch + lane;
            if (call->side_input.data) {
                StridedView view = side;
                view.data += (lane * side.lane_stride + column * side.column_stride) * size_of(side.type);
                gather(&(Block){(real*)values, LANES, lanes, count}, LANES, &view);
                for (long i = 0; i < count; ++i)
                    values[i] = scale * load(sums + i * block->pitch) + side_scale * values[i] + bias;
            } else {
                for (long i = 0; i < count; ++i) values[i] = scale * load(sums + i * block->pitch) + bias;
            }
            if (call->slope) {
                const vec slope = is_plane ? splat(call->slope[channel]) : load(call->slope + channel + lane);
                for (long i = 0; i < count; ++i) values[i] = activated(PRELU, values[i], slope, slope);
            } else {
                activate(values, count, conv->activation, conv->alpha, conv->beta);
            }
            for (long i = 0; i < count; ++i) store_first(sums + i * block->pitch, values[i], lanes);
        }
    }
}
