// Expresses any pass as stride-1 correlations on small tiles, which Winograd's algorithm needs.
//
// A stride splits the wide tensor into phases, which count as more channels (space-to-depth). A dilation
// splits the tensors into interleaved subgrids, which count as more samples (space-to-batch). A pass that
// writes the wide tensor reverses the filter. An axis with one point is not transformed, and its taps count
// as phases of the source. So do the pieces of a long filter row, each of which reads the source further on.
#pragma once

#include "tensors.h"

// How one spatial axis is divided into tiles, phases and subgrids.
typedef struct {
    long points, size, taps;  // The extents of a source tile, a target tile, and one phase of the filter.
    long subgrids, tiles;     // `tiles` counts those of one subgrid.
    // Position q of phase p of subgrid s is at index s + start + q * step + p * gap.
    long source_start, source_step, source_phases, source_gap;
    long interleaved;                               // The source's phases, or 1 if those are pieces.
    long target_start, target_step, target_phases;  // The target's gap is 1.
    // The filter's index is tap_start + t * tap_step + the source's phase * phase_step + the target's phase.
    long tap_start, tap_step, phase_step;
} AxisTiling;

// The tiling of axis `i` for a transform on that many points. The stride or the dilation must be 1.
INLINE AxisTiling axis_tiling_of(const ConvDescriptor* conv, int i, long points) {
    const Axis* a = &conv->axes[i];
    const long pieces = i == WIDTH ? conv->tiling.pieces : 1;  // There is one unless the stride is 1.
    const long taps = ceil_div(a->taps, a->stride * pieces), subgrids = points == 1 ? 1 : a->dilation;
    AxisTiling c = {points, points == 1 ? 1 : points - taps + 1, points == 1 ? 1 : taps, subgrids};
    c.source_gap = points == 1 ? a->dilation : 1;
    if (conv->pass == TO_WIDE) {
        c.source_start = a->before / a->stride - (taps - 1) * a->dilation;
        c.source_step = subgrids;
        c.source_phases = points == 1 ? taps : 1;
        c.target_start = -(a->before % a->stride);
        c.target_step = subgrids * a->stride;
        c.target_phases = a->stride;
        c.tap_start = (taps - 1) * a->stride;
        c.tap_step = c.phase_step = -a->stride;
    } else {
        c.source_start = -a->before;
        c.source_step = subgrids * a->stride;
        c.source_phases = points == 1 ? a->taps : a->stride;
        c.target_step = subgrids;
        c.target_phases = c.phase_step = 1;
        c.tap_step = a->stride;
    }
    c.interleaved = c.source_phases;
    if (pieces > 1) {
        c.source_phases = pieces;
        c.source_gap = taps * subgrids;
        c.phase_step = taps;
    }
    c.tiles = ceil_div(target_extent(conv, i) - c.target_start, c.target_step * c.size);
    return c;
}

// How many columns of a strip lie between the first ones of two phases.
INLINE long phase_columns(const AxisTiling* c) { return c->source_phases > c->interleaved ? c->taps : 1; }

// The columns of the source that a strip of that many tiles reads.
INLINE long source_columns(const AxisTiling* c, long tiles) {
    return (tiles * c->size + c->taps - 2) * c->interleaved + (c->source_phases - 1) * phase_columns(c) + 1;
}

// The number of tiles in the whole batch.
INLINE long count_tiles(const ConvDescriptor* conv, const AxisTiling tilings[AXES]) {
    long count = conv->batch;
    UNROLL (i, AXES) count *= tilings[i].subgrids * tilings[i].tiles;
    return count;
}

// A run of neighbouring tiles along the width, with the position of the first in both tensors.
typedef struct {
    long tiles;
    Position source, target;
} Strip;

// The strip that starts at tile `number`. It ends with its row, or after `max_tiles`.
INLINE Strip strip_of(const AxisTiling tilings[AXES], long number, long max_tiles) {
    Strip strip = {.source.gap = tilings[WIDTH].subgrids, .target.gap = tilings[WIDTH].subgrids};
    for (int i = WIDTH; i >= DEPTH; --i) {
        const AxisTiling* c = &tilings[i];
        const long tile = pop_digit(&number, c->tiles), subgrid = pop_digit(&number, c->subgrids);
        if (i == WIDTH) strip.tiles = min(c->tiles - tile, max_tiles);
        strip.source.at[i] = subgrid + c->source_start + tile * c->size * c->source_step;
        strip.target.at[i] = subgrid + c->target_start + tile * c->size * c->target_step;
    }
    strip.source.sample = strip.target.sample = number;
    return strip;
}

// The filter's index on one axis for a tap of a pair of phases, or -1 if that lies past the filter's end.
INLINE long tap_of(const Axis* axis, const AxisTiling* c, long tap, long source_phase, long target_phase) {
    const long index = c->tap_start + tap * c->tap_step + source_phase * c->phase_step + target_phase;
    return index < axis->taps ? index : -1;
}
