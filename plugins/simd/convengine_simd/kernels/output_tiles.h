// Output tiles, which are the parts of a sample that tasks compute, and padded copies of the input patch that
// a tile reads. winograd_tiles.h has Winograd's tiles.
#pragma once

#include "tensors.h"

// A rectangle of the target's rows and columns, at one depth of one sample. It starts at `at`, and `counts`
// is less than the full extent only at the tensor's edge.
typedef struct {
    long sample, at[AXES], counts[AXES];
} OutputTile;

// The extent of a full tile on one axis.
INLINE long tile_extent(const ConvDescriptor* conv, int axis) {
    return axis == DEPTH ? 1 : axis == HEIGHT ? conv->tiling.rows : conv->tiling.columns;
}

// The number of tiles in the whole batch.
INLINE long count_output_tiles(const ConvDescriptor* conv) {
    long count = conv->batch;
    UNROLL (axis, AXES) count *= ceil_div(target_extent(conv, axis), tile_extent(conv, axis));
    return count;
}

// The tile with that number. Tiles are numbered in row-major order.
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

// The position at which one row of a tile starts.
INLINE Position position_of(const OutputTile* tile, long channel, long row) {
    return (Position){tile->sample, channel, {tile->at[DEPTH], tile->at[HEIGHT] + row, tile->at[WIDTH]}, 1};
}

// The indices that a patch copies along one axis. They form `pieces` runs that start `piece_gap` apart in the
// tensor, each of `count` indices that are `gap` apart.
typedef struct {
    long pieces, piece_gap, count, gap;
} PatchAxis;

// A zero-padded copy of the input that one output tile reads. The GEMM broadcasts its elements one at a time,
// so it keeps its tensor's order of axes, and copying needs no transposition.
typedef struct {
    real* values;
    PatchAxis spans[AXES];
    bool is_planar;
    long channel_pitch, pitches[AXES];
} Patch;

// Lays out a patch for a tensor with those strides, and allocates its buffer from the arena.
Patch take_patch(Arena* arena, const Strides* strides, long channels, const PatchAxis spans[AXES]);

// Queues prefetches for some channels of a tile.
INLINE void prefetch_output_tile(PrefetchQueue* prefetches, const Tensor* tensor, const OutputTile* tile,
                                 long channel, long channels) {
    prefetch_rows(prefetches, tensor, position_of(tile, channel, 0), channels, tile->counts[WIDTH],
                  tile->counts[HEIGHT], 1);
}

// The region of a tensor that a patch holds. At the tensor's edge, `counts` may be less than the patch has
// room for.
typedef struct {
    Position origin;
    long channels, counts[AXES];
} PatchRegion;

// Copies a region into the patch, with zeros for what lies outside the tensor.
void fill_patch(const Patch* patch, const Tensor* tensor, const PatchRegion* region);
// Queues prefetches for the region that `fill_patch` will read.
void prefetch_patch(PrefetchQueue* prefetches, const Patch* patch, const Tensor* tensor,
                    const PatchRegion* region);
