// Moves data between a call's tensors and its buffers: rows with their padding and epilogue, and parts of the
// filter.
#pragma once

#include <math.h>

#include "blocks.h"
#include "descriptor.h"

// The coordinates in a tensor at which a Block starts. The block's lanes are channels, and its columns are
// `gap` apart along the width. The coordinates may lie outside the tensor, in its padding.
typedef struct {
    long sample, channel, at[AXES], gap;
} Position;

// The view of a tensor that starts `column` columns after a position.
INLINE StridedView view_of(const Tensor* tensor, const Position* position, long column) {
    const Strides* s = tensor->strides;
    const long offset = position->sample * s->sample + position->channel * s->channel +
                        position->at[DEPTH] * s->axes[DEPTH] + position->at[HEIGHT] * s->axes[HEIGHT] +
                        (position->at[WIDTH] + column * position->gap) * s->axes[WIDTH];
    return (StridedView){tensor->data + offset * size_of(tensor->type), tensor->type, s->channel,
                         position->gap * s->axes[WIDTH]};
}

// A run of consecutive columns.
typedef struct {
    long first, count;
} Range;

// Whether an index of a spatial axis is no padding.
INLINE bool is_inside(const Tensor* tensor, int axis, long index) {
    return 0 <= index && index < tensor->extents[axis];
}

// The columns of a row that lie within the tensor's width.
INLINE Range columns_inside(const Tensor* tensor, const Position* position, long columns) {
    const long first = min(max(ceil_div(-position->at[WIDTH], position->gap), 0), columns);
    const long stop = min(ceil_div(tensor->extents[WIDTH] - position->at[WIDTH], position->gap), columns);
    return (Range){first, max(stop - first, 0)};
}

// Whether an activation only bounds its values, if it does anything.
INLINE bool is_clamp(Activation activation) { return activation <= RELU6 || activation == CLIP; }

// The scale and the bounds of an epilogue whose activation is a clamp.
INLINE PostOps clamp_of(const ConvDescriptor* conv) {
    if (conv->activation == CLIP) return (PostOps){NULL, conv->conv_scale, conv->alpha, conv->beta};
    return (PostOps){NULL, conv->conv_scale, conv->activation ? 0 : -INFINITY,
                     conv->activation == RELU6 ? 6 : INFINITY};
}

// Whether PostOps can express the call's epilogue.
INLINE bool has_plain_epilogue(const Call* call) {
    return !call->side_input.data && is_clamp(call->conv->activation);
}

// The call's epilogue as PostOps. They do nothing if there is no epilogue, or if it is not plain.
INLINE PostOps post_ops_of(const Call* call, const real* bias) {
    if (!call->bias || !has_plain_epilogue(call)) return (PostOps){0};
    PostOps post_ops = clamp_of(call->conv);
    post_ops.bias = bias;
    return post_ops;
}

// Prefetches a few columns of a view of contiguous `real`, from column `first` on.
INLINE void prefetch_columns(const StridedView* view, long lanes, long first, long count) {
    for (long lane = 0; lane < lanes; lane += CACHE_LINE / sizeof(real))
        for (long column = first; column < first + count; ++column)
            __builtin_prefetch((const real*)view->data + column * view->column_stride + lane, 1);
}

// Copies a row of a tensor into a block, and writes `filled` lanes of each column. What lies outside the
// tensor reads as zeros, and the rest goes through the tensor's prologue.
void read_row(const Block* to, long filled, const Tensor* from, const Position* position);
// Copies a row of a tensor into a transposed block, whose lanes are columns and whose columns are channels.
void read_planar_row(const Block* to, const Tensor* from, const Position* position);
// Writes the part of a block that lies inside the result, after the epilogue, which may overwrite the block.
void write_row(const Call* call, const Block* from, const Position* position);

// Copies part of one channel's plane into a block, whose lanes are the plane's columns and whose columns are
// its rows. Lanes that are padding are left unchanged. It takes no prologue.
void read_plane(const Block* to, const Tensor* from, const Position* position);
// Writes such a block to the result, after the epilogue. `bias` holds the channel's bias in every lane.
void write_plane(const Call* call, const Block* from, const Position* position, const real* bias);

// Queues prefetches for `rows` rows that are `row_gap` apart.
void prefetch_rows(PrefetchQueue* prefetches, const Tensor* tensor, Position position, long channels,
                   long columns, long rows, long row_gap);

// One axis of a part of the filter: its length, its stride in the filter, and its pitch in a buffer.
typedef struct {
    long count, stride, pitch;
} Extent;

// Copies weights from the filter, starting at element `start`, to `values`. A backward-filter pass copies the
// other way. The part has the axes `lanes`, `a` and `b`, and the pitch of `lanes` is always 1.
void move_weights(const Call* call, real* values, long start, Extent lanes, long filled, Extent a, Extent b);

// Whether a tensor's columns are closer together in memory than its channels, as in NCHW.
INLINE bool is_planar(const Strides* strides, long channels) {
    return channels == 1 || __builtin_labs(strides->axes[WIDTH]) < __builtin_labs(strides->channel);
}
