// Copies two-dimensional blocks between tensors of any strides and type, and buffers of vectors. Kernels see
// only the buffers, so these copies are the whole cost of a layout or of a 16-bit type.
#pragma once

#include "halves.h"

// A two-dimensional buffer of `real`. Lane l of column c is `values[c * pitch + l]`.
typedef struct {
    real* values;
    long pitch, lanes, columns;
} Block;

// The elements of a tensor that correspond to a Block. Its strides count elements.
typedef struct {
    char* data;
    Type type;
    long lane_stride, column_stride;
} StridedView;

// The simple epilogue that is fused into stores: clamp(scale * value + bias[lane], low, high). If `bias` is
// NULL, values are left unchanged.
typedef struct {
    const real* bias;
    real scale, low, high;
} PostOps;

// Applies the post-ops to the vector that starts at `lane`.
INLINE vec apply_post_ops(vec value, long lane, const PostOps* post_ops) {
    if (!post_ops->bias) return value;
    return clamp(post_ops->scale * value + load(post_ops->bias + lane), splat(post_ops->low),
                 splat(post_ops->high));
}

// Copies a view into a block. It writes `filled` lanes of each column, with zeros past the block's own lanes.
void gather(const Block* to, long filled, const StridedView* from);
// Copies a block to a view, through the post-ops. It may read the rest of each column's last vector.
void scatter(const StridedView* to, const Block* from, const PostOps* post_ops);
// Zeroes `lanes` lanes of each of `columns` columns.
void clear(real* values, long pitch, long lanes, long columns);
