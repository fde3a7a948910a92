// The parts of a sample that tasks take, and copies of them with their padding.
#pragma once

#include "tensors.h"

// Some rows and columns of the target, at one depth.
typedef struct {
    long sample, at[AXES], counts[AXES];
} OutputTile;

INLINE long tile_extent(const ConvDescriptor* conv, int axis) {
    return axis == DEPTH ? 1 : axis == HEIGHT ? conv->tiling.rows : conv->tiling.columns;
}

INLINE long count_output_tiles(const ConvDescriptor* conv) {
    long count = conv->batch;
    UNROLL (axis, AXES) count *= ceil_div(target_extent(conv, axis), tile_extent(conv, axis));
    return count;
}

INLINE OutputTile output_tile_of(const ConvDescriptor* conv, long number) {
    OutputTile tile;
    for (int axis = WIDTH; axis >= DEPTH; --axis) {
        const long extent = target_extent(conv, axis), size = tile_extent(conv, axis);
        tile.at[axis] = pop_digit(&number, ceil_div(extent, size)) * size;
        tile.counts[axis] = min(extent - tile.at[axis], size);
    }
    tile.sample = number;
    return tile;
}

INLINE Position position_of(const OutputTile* tile, long channel, long row) {
    return (Position){tile->sample, channel, {tile->at[DEPTH], tile->at[HEIGHT] + row, tile->at[WIDTH]}, 1};
}

// One axis of a copy: `pieces` runs, `piece_gap` apart in the tensor, of `count` places that are `gap` apart.
typedef struct {
    long pieces, piece_gap, count, gap;
} PatchAxis;

// A copy whose elements are only ever broadcast, so that it can keep its tensor's order of axes.
typedef struct {
    real* values;
    PatchAxis spans[AXES];
    bool is_planar;
    long channel_pitch, pitches[AXES];
} Patch;

Patch take_patch(Arena* arena, const Strides* strides, long channels, const PatchAxis spans[AXES]);
INLINE void prefetch_output_tile(PrefetchQueue* prefetches, const Tensor* tensor, const OutputTile* tile,
                                 long channel, long channels) {
    prefetch_rows(prefetches, tensor, position_of(tile, channel, 0), channels, tile->counts[WIDTH],
                  tile->counts[HEIGHT], 1);
}

// A patch's place in its tensor. `counts` may be less than the spans' own.
typedef struct {
    Position origin;
    long channels, counts[AXES];
} PatchRegion;

void fill_patch(const Patch* patch, const Tensor* tensor, const PatchRegion* region);
void prefetch_patch(PrefetchQueue* prefetches, const Patch* patch, const Tensor* tensor,
                    const PatchRegion* region);
