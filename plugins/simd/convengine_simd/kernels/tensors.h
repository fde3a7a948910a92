// Reads and writes a call's tensors: rows with their padding and epilogue, and parts of the filter.
#pragma once

#include <math.h>

#include "blocks.h"
#include "descriptor.h"

// Where a block starts, whose lanes are channels and whose columns are `gap` apart. It may overhang.
typedef struct {
    long sample, channel, at[AXES], gap;
} Position;

INLINE StridedView view_of(const Tensor* tensor, const Position* position, long column) {
    const Strides* s = tensor->strides;
    const long offset = position->sample * s->sample + position->channel * s->channel +
                        position->at[DEPTH] * s->axes[DEPTH] + position->at[HEIGHT] * s->axes[HEIGHT] +
                        (position->at[WIDTH] + column * position->gap) * s->axes[WIDTH];
    return (StridedView){tensor->data + offset * size_of(tensor->type), tensor->type, s->channel,
                         position->gap * s->axes[WIDTH]};
}

// Whether a Finish can say it.
INLINE bool has_plain_epilogue(const Call* call) {
    return !call->side_input.data && call->conv->activation <= RELU6;
}

INLINE PostOps post_ops_of(const Call* call, const real* bias) {
    const ConvDescriptor* conv = call->conv;
    if (!call->bias || !has_plain_epilogue(call)) return (PostOps){0};
    return (PostOps){bias, conv->conv_scale, conv->activation ? 0 : -INFINITY,
                     conv->activation == RELU6 ? 6 : INFINITY};
}

// Fills `filled` lanes of each column. What lies outside the tensor reads as zeros.
void read_row(const Block* to, long filled, const Tensor* from, const Position* position);
// The same with the block transposed: its lanes are columns, and its columns are channels.
void read_planar_row(const Block* to, const Tensor* from, const Position* position);
// Applies the epilogue, which may overwrite the block, and writes what lies inside the result.
void write_row(const Call* call, const Block* from, const Position* position);

// These two take one channel, with a lane for each column and the block's columns for rows. Reading leaves
// the lanes that are padding as they are. `bias` has the channel's for every lane.
void read_plane(const Block* to, const Tensor* from, const Position* position);
void write_plane(const Call* call, const Block* from, const Position* position, const real* bias);

// Adds the errands for `rows` rows that are `row_gap` apart.
void prefetch_rows(PrefetchQueue* prefetches, const Tensor* tensor, Position position, long channels,
                   long columns, long rows, long row_gap);

// One axis of a part of the filter, with its strides there and in a buffer.
typedef struct {
    long count, stride, pitch;
} Extent;

// Between the filter from element `start` on and `values`, in the pass's direction. The lanes' pitch is 1.
void move_weights(const Call* call, real* values, long start, Extent lanes, long filled, Extent a, Extent b);

// Says that a tensor's rows are nearer to contiguous than its channels are.
INLINE bool is_planar(const Strides* strides, long channels) {
    return channels == 1 || __builtin_labs(strides->axes[WIDTH]) < __builtin_labs(strides->channel);
}
