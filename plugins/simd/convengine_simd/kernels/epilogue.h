// Applies the epilogues that PostOps cannot express: those with a side input, or an activation that is no
// clamp.
#pragma once

#include "blocks.h"
#include "descriptor.h"

// Stores a block of sums through the epilogue, in one pass. Its lanes are the channels from `channel` on,
// which both views must hold as contiguous `real`. The side input may be the result.
void store_through_epilogue(const Call* call, const Block* from, long channel, const StridedView* side,
                            const StridedView* to);

// Applies the epilogue in place, for a side input of any strides and type. `biases` has a value for each
// lane. A PReLU's slopes are those from `channel` on or, if the block `is_plane`, that channel's in every
// lane. Lanes past the block's own are left unchanged.
void apply_epilogue(const Call* call, const Block* block, const real* biases, long channel, bool is_plane,
                    StridedView side);
