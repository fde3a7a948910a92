// Lays out, fills and prefetches input patches, on the calling thread.
//
// A patch is [channel][depth][row][column] if its tensor is planar, and otherwise
// [depth][row][column][channel].

#include "output_tiles.h"

Patch take_patch(Arena* arena, const Strides* strides, long channels, const PatchAxis spans[AXES]) {
    Patch patch = {.is_planar = is_planar(strides, channels), .channel_pitch = 1};
    long size = patch.is_planar ? 1 : channels < 4 * LANES ? channels : odd_vectors(channels);
    for (int axis = WIDTH; axis >= DEPTH; --axis) {
        patch.spans[axis] = spans[axis];
        patch.pitches[axis] = size;
        size *= spans[axis].pieces * spans[axis].count;
    }
    if (patch.is_planar) {
        patch.channel_pitch = odd_vectors(size);
        size = channels * patch.channel_pitch;
    }
    patch.values = TAKE(arena, real, size);
    return patch;
}

static void fill_axis(const Patch* patch, const Tensor* tensor, Position position, long channels,
                      const long counts[AXES], int axis, real* values) {
    const PatchAxis* span = &patch->spans[axis];
    const long origin = position.at[axis], pitch = patch->pitches[axis];
    for (long piece = 0; piece < span->pieces; ++piece, values += span->count * pitch) {
        position.at[axis] = origin + piece * span->piece_gap;
        if (axis < WIDTH) {
            for (long i = 0; i < counts[axis]; ++i, position.at[axis] += span->gap)
                fill_axis(patch, tensor, position, channels, counts, axis + 1, values + i * pitch);
        } else if (patch->is_planar) {
            read_planar_row(&(Block){values, patch->channel_pitch, counts[axis], channels}, tensor,
                            &position);
        } else {
            read_row(&(Block){values, pitch, channels, counts[axis]}, channels, tensor, &position);
        }
    }
}

void fill_patch(const Patch* patch, const Tensor* tensor, const PatchRegion* region) {
    fill_axis(patch, tensor, region->origin, region->channels, region->counts, DEPTH, patch->values);
}

// It takes only the last plane, since the tile at the previous depth has read most of the others.
void prefetch_patch(PrefetchQueue* prefetches, const Patch* patch, const Tensor* tensor,
                    const PatchRegion* region) {
    Position position = region->origin;
    const PatchAxis* d = &patch->spans[DEPTH];
    position.at[DEPTH] += (d->pieces - 1) * d->piece_gap + (region->counts[DEPTH] - 1) * d->gap;
    prefetch_rows(prefetches, tensor, position, region->channels, region->counts[WIDTH],
                  region->counts[HEIGHT], patch->spans[HEIGHT].gap);
}
