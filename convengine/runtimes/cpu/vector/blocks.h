// Moves two-dimensional blocks between tensors of any strides and type, and buffers of vectors. Kernels see
// only the buffers, so this is all that a layout or a 16-bit type costs.
#pragma once

#include "halves.h"

// Lane l of column c is `values[c * pitch + l]`.
typedef struct {
    real* values;
    long pitch, lanes, columns;
} Block;

// A block's place in a tensor.
typedef struct {
    char* data;
    Type type;
    long lane_stride, column_stride;
} StridedView;

// clamp(scale * value + bias[lane], low, high). Without a bias, values are left as they are.
typedef struct {
    const real* bias;
    real scale, low, high;
} PostOps;

INLINE vec apply_post_ops(vec value, long lane, const PostOps* post_ops) {
    if (!post_ops->bias) return value;
    return clamp(post_ops->scale * value + load(post_ops->bias + lane), splat(post_ops->low),
                 splat(post_ops->high));
}

INLINE long size_of(Type type) { return type == REAL ? sizeof(real) : 2; }

// It writes `filled` lanes of each column, with zeros for those past the block's own.
void gather(const Block* to, long filled, const StridedView* from);
// It may read the rest of each column's last vector.
void scatter(const StridedView* to, const Block* from, const PostOps* post_ops);
void clear(real* values, long pitch, long lanes, long columns);
