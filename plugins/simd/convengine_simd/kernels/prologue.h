// Applies a prologue to the rows of x as they enter a buffer. The blocks hold no padding.
#pragma once

#include "blocks.h"
#include "descriptor.h"

// `gather`, through the prologue, for a block whose lanes are one sample's channels from `channel` on.
void gather_through(const Prologue* prologue, long sample, long channel, const Block* to, long filled,
                    const StridedView* from);
// Applies the prologue in place, to a block whose columns are one sample's channels from `channel` on.
void apply_planar_prologue(const Prologue* prologue, long sample, long channel, const Block* block);
