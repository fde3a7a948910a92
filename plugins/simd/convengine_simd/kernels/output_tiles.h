// The parts of a sample that tasks take, and copies of them with their padding.
#pragma once

#include "tensors.h"

// Some rows and columns of the target, at one depth.
typedef struct {
    long sample, at[AXES], counts[AXES];
} Box;

INLINE long box_extent(const Job* job, int axis) {
    return axis == DEPTH ? 1 : axis == HEIGHT ? job->tiling.rows : job->tiling.columns;
}

INLINE long count_boxes(const Job* job) {
    long count = job->batch;
    UNROLL (axis, AXES) count *= ceil_div(target_extent(job, axis), box_extent(job, axis));
    return count;
}

INLINE Box box_of(const Job* job, long number) {
    Box box;
    for (int axis = WIDTH; axis >= DEPTH; --axis) {
        const long extent = target_extent(job, axis), size = box_extent(job, axis);
        box.at[axis] = pop_digit(&number, ceil_div(extent, size)) * size;
        box.counts[axis] = least(extent - box.at[axis], size);
    }
    box.sample = number;
    return box;
}

INLINE Spot spot_of(const Box* box, long channel, long row) {
    return (Spot){box->sample, channel, {box->at[DEPTH], box->at[HEIGHT] + row, box->at[WIDTH]}, 1};
}

// One axis of a copy: `pieces` runs, `piece_gap` apart in the tensor, of `count` places that are `gap` apart.
typedef struct {
    long pieces, piece_gap, count, gap;
} Span;

// A copy whose elements are only ever broadcast, so that it can keep its tensor's order of axes.
typedef struct {
    real* values;
    Span spans[AXES];
    bool is_planar;
    long channel_pitch, pitches[AXES];
} Patch;

Patch take_patch(Arena* arena, const Strides* strides, long channels, const Span spans[AXES]);
INLINE void expect_box(Errands* errands, const Tensor* tensor, const Box* box, long channel, long channels) {
    expect_rows(errands, tensor, spot_of(box, channel, 0), channels, box->counts[WIDTH], box->counts[HEIGHT],
                1);
}

// A patch's place in its tensor. `counts` may be less than the spans' own.
typedef struct {
    Spot origin;
    long channels, counts[AXES];
} Cover;

void fill_patch(const Patch* patch, const Tensor* tensor, const Cover* cover);
void expect_patch(Errands* errands, const Patch* patch, const Tensor* tensor, const Cover* cover);
