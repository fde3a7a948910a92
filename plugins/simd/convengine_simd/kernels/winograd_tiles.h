// A pass as stride-1 correlations on tiles, which is what fast algorithms need.
//
// A stride becomes phases of the wide tensor, which count as more channels. A dilation becomes lattices,
// which count as more samples. A pass that writes the wide tensor reverses the filter. An axis on one point
// is not transformed, and its taps are phases of the source.
#pragma once

#include "tensors.h"

typedef struct {
    long points, size, taps;  // Of a tile's source, its target, and one phase's filter.
    long lattices, tiles;     // The tiles are one lattice's.
    // Place q and phase p of lattice l are at index l + start + q * step + p * gap.
    long source_start, source_step, source_phases, source_gap;
    long target_start, target_step, target_phases;  // Its gap is 1.
    // The filter's index is tap_start + t * tap_step + the source's phase * phase_step + the target's phase.
    long tap_start, tap_step, phase_step;
} Cut;

// The stride or the dilation must be 1.
INLINE Cut cut_of(const Job* job, int i, long points) {
    const Axis* a = &job->axes[i];
    const long taps = ceil_div(a->taps, a->stride), lattices = points == 1 ? 1 : a->dilation;
    Cut c = {points, points == 1 ? 1 : points - taps + 1, points == 1 ? 1 : taps, lattices};
    c.source_gap = points == 1 ? a->dilation : 1;
    if (job->pass == TO_WIDE) {
        c.source_start = a->before / a->stride - (taps - 1) * a->dilation;
        c.source_step = lattices;
        c.source_phases = points == 1 ? taps : 1;
        c.target_start = -(a->before % a->stride);
        c.target_step = lattices * a->stride;
        c.target_phases = a->stride;
        c.tap_start = (taps - 1) * a->stride;
        c.tap_step = c.phase_step = -a->stride;
    } else {
        c.source_start = -a->before;
        c.source_step = lattices * a->stride;
        c.source_phases = points == 1 ? a->taps : a->stride;
        c.target_step = lattices;
        c.target_phases = c.phase_step = 1;
        c.tap_step = a->stride;
    }
    c.tiles = ceil_div(target_extent(job, i) - c.target_start, c.target_step * c.size);
    return c;
}

INLINE long count_tiles(const Job* job, const Cut cuts[AXES]) {
    long count = job->batch;
    UNROLL (i, AXES) count *= cuts[i].lattices * cuts[i].tiles;
    return count;
}

// Neighbouring tiles along the width, and where the first starts in both tensors.
typedef struct {
    long tiles;
    Spot source, target;
} Strip;

INLINE Strip strip_of(const Cut cuts[AXES], long number, long most_tiles) {
    Strip strip = {.source.gap = cuts[WIDTH].lattices, .target.gap = cuts[WIDTH].lattices};
    for (int i = WIDTH; i >= DEPTH; --i) {
        const Cut* c = &cuts[i];
        const long tile = pop_digit(&number, c->tiles), lattice = pop_digit(&number, c->lattices);
        if (i == WIDTH) strip.tiles = least(c->tiles - tile, most_tiles);
        strip.source.at[i] = lattice + c->source_start + tile * c->size * c->source_step;
        strip.target.at[i] = lattice + c->target_start + tile * c->size * c->target_step;
    }
    strip.source.sample = strip.target.sample = number;
    return strip;
}

// The filter's index on one axis, or -1 where a phase has a tap too few.
INLINE long tap_of(const Axis* axis, const Cut* c, long tap, long source_phase, long target_phase) {
    const long index = c->tap_start + tap * c->tap_step + source_phase * c->phase_step + target_phase;
    return index < axis->taps ? index : -1;
}
