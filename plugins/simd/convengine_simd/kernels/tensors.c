#include "tensors.h"

#include <stdlib.h>

#include "activations.h"

typedef struct {
    long first, count;
} Range;

// The columns of a row that lie inside the tensor.
INLINE Range inside(const Tensor* tensor, const Spot* spot, long columns) {
    for (int axis = DEPTH; axis < WIDTH; ++axis)
        if (spot->at[axis] < 0 || spot->at[axis] >= tensor->extents[axis]) return (Range){0, 0};
    const long first = least(most(ceil_div(-spot->at[WIDTH], spot->gap), 0), columns);
    const long stop = least(ceil_div(tensor->extents[WIDTH] - spot->at[WIDTH], spot->gap), columns);
    return (Range){first, most(stop - first, 0)};
}

void read_row(const Block* to, long filled, const Tensor* from, const Spot* spot) {
    const Range range = inside(from, spot, to->columns);
    const long stop = range.first + range.count;
    if (range.first) clear(to->values, to->pitch, filled, range.first);
    if (range.count) {
        const Place place = place_of(from, spot, range.first);
        gather(&(Block){to->values + range.first * to->pitch, to->pitch, to->lanes, range.count}, filled,
               &place);
    }
    if (stop < to->columns) clear(to->values + stop * to->pitch, to->pitch, filled, to->columns - stop);
}

void read_planar_row(const Block* to, const Tensor* from, const Spot* spot) {
    const Range range = inside(from, spot, to->lanes);
    if (range.first) clear(to->values, to->pitch, range.first, to->columns);
    if (!range.count) return clear(to->values, to->pitch, to->lanes, to->columns);
    const Place place = place_of(from, spot, range.first);
    gather(&(Block){to->values + range.first, to->pitch, range.count, to->columns}, to->lanes - range.first,
           &(Place){place.data, place.type, place.column_stride, place.lane_stride});
}

void expect_rows(Errands* errands, const Tensor* tensor, Spot spot, long channels, long columns, long rows,
                 long row_gap) {
    const long size = size_of(tensor->type);
    const bool planar = is_planar(tensor->strides, channels);
    for (long row = 0; row < rows; ++row, spot.at[HEIGHT] += row_gap) {
        Range range = inside(tensor, &spot, columns);
        if (!range.count) continue;
        const Place place = place_of(tensor, &spot, range.first);
        if (range.count * place.column_stride ==
            row_gap * tensor->strides->axes[HEIGHT]) {  // The rest follow.
            range.count *= least(rows - row, ceil_div(tensor->extents[HEIGHT] - spot.at[HEIGHT], row_gap));
            row = rows;
        }
        // As `count` stretches of `bytes`, `step` apart.
        const long bytes = (planar ? range.count * place.column_stride : channels * place.lane_stride) * size;
        const long count = planar ? channels : range.count,
                   step = (planar ? place.lane_stride : place.column_stride) * size;
        const long lines = ceil_div(bytes + (uintptr_t)place.data % CACHE_LINE, CACHE_LINE);
        if (bytes <= 0 || step <= 0) return;
        if (step <= bytes + CACHE_LINE) {
            add_errand(errands, (Errand){place.data, CACHE_LINE, ceil_div(count * step, CACHE_LINE)});
        } else if (lines >= least(count, 16)) {
            for (long i = 0; i < count; ++i)
                add_errand(errands, (Errand){place.data + i * step, CACHE_LINE, lines});
        } else {
            for (long i = 0; i < lines; ++i)
                add_errand(errands, (Errand){place.data + i * CACHE_LINE, step, count});
        }
    }
}

// For what a Finish cannot say. It leaves the lanes past the block's own as they are.
static void apply_epilogue(const Call* call, const Block* block, const real* biases, Place side) {
    enum { COLUMNS = 2 * LANES };
    const Job* job = call->job;
    const real scale = job->conv_scale, side_scale = job->side_input_scale;
    vec values[COLUMNS];
    for (long lane = 0; lane < block->lanes; lane += LANES) {
        const long lanes = least(block->lanes - lane, LANES);
        const vec bias = load(biases + lane);
        for (long column = 0; column < block->columns; column += COLUMNS) {
            const long count = least(block->columns - column, COLUMNS);
            real* sums = block->values + column * block->pitch + lane;
            if (call->side_input.data) {
                Place place = side;
                place.data += (lane * side.lane_stride + column * side.column_stride) * size_of(side.type);
                gather(&(Block){(real*)values, LANES, lanes, count}, LANES, &place);
                for (long i = 0; i < count; ++i)
                    values[i] = scale * load(sums + i * block->pitch) + side_scale * values[i] + bias;
            } else {
                for (long i = 0; i < count; ++i) values[i] = scale * load(sums + i * block->pitch) + bias;
            }
            activate(values, count, job->activation, job->alpha);
            for (long i = 0; i < count; ++i) store_first(sums + i * block->pitch, values[i], lanes);
        }
    }
}

void write_row(const Call* call, const Block* from, const Spot* spot) {
    const Tensor* result = target_of(call);
    const Range range = inside(result, spot, from->columns);
    if (!range.count) return;
    const Block block = {from->values + range.first * from->pitch, from->pitch, from->lanes, range.count};
    const real* bias = call->bias + spot->channel;
    if (!has_plain_epilogue(call))
        apply_epilogue(call, &block, bias, place_of(&call->side_input, spot, range.first));
    const Finish finish = finish_of(call, bias);
    const Place place = place_of(result, spot, range.first);
    scatter(&place, &block, &finish);
}

INLINE Place plane_of(const Tensor* tensor, const Spot* spot, long column) {
    const Place row = place_of(tensor, spot, column);
    return (Place){row.data, row.type, row.column_stride, tensor->strides->axes[HEIGHT]};
}

void read_plane(const Block* to, const Tensor* from, const Spot* spot) {
    const Range range = inside(from, spot, to->lanes);
    const Place place = plane_of(from, spot, range.first);
    if (range.count)
        gather(&(Block){to->values + range.first, to->pitch, range.count, to->columns}, range.count, &place);
}

void write_plane(const Call* call, const Block* from, const Spot* spot, const real* bias) {
    if (!has_plain_epilogue(call)) apply_epilogue(call, from, bias, plane_of(&call->side_input, spot, 0));
    const Finish finish = finish_of(call, bias);
    const Place place = plane_of(target_of(call), spot, 0);
    scatter(&place, from, &finish);
}

void move_weights(const Call* call, real* values, long start, Extent lanes, long filled, Extent a, Extent b) {
    const bool a_is_inner = b.count == 1 || (a.count > 1 && labs(a.stride) < labs(b.stride));
    const Extent inner = a_is_inner ? a : b, outer = a_is_inner ? b : a;
    const Type type = call->job->type;
    for (long i = 0; i < outer.count; ++i) {
        const Block block = {values + i * outer.pitch, inner.pitch, lanes.count, inner.count};
        const Place place = {call->filter + (start + i * outer.stride) * size_of(type), type, lanes.stride,
                             inner.stride};
        if (call->job->pass == TO_FILTER) scatter(&place, &block, &(Finish){0});
        else gather(&block, filled, &place);
    }
}
