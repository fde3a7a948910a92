// Moves a tile between a buffer of `real` and a tensor of bytes, of any strides.
#pragma once

#include "blocks.h"
#include "bytes.h"

enum { TILE = 1024 };  // The most elements of one.

void decode_tile(const Block* to, const StridedView* from, Encoding e);
// ONNX divides by the scale, and if it `divides`, so does this. After arithmetic, whose own rounding errors
// are as large, the reciprocal will do.
void encode_tile(const StridedView* to, const Block* from, Encoding e, bool divides);
