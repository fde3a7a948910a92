// The epilogue, which turns exact sums into the result.
#pragma once

#include "layer.h"

// One position of the result, counted in elements from those of the task.
typedef struct {
    int32_t source;  // Where a product finds its x.
    int32_t slot;    // The row of the buffer that has its sums.
    long y, side;
} Place;

typedef struct Strip Strip;
typedef ivec Sums[STRIP_VECTORS];

// Writes the strip's results at some places.
typedef void Finish(const Strip* strip, const Sums* sums, const Place* places, long count);

// What the epilogue needs for one strip of channels.
struct Strip {
    ivec offsets[STRIP_VECTORS];  // These take the zero point's share out of the sums.
    vec factors[STRIP_VECTORS], biases[STRIP_VECTORS], slopes[STRIP_VECTORS];
    Finish* finish;
    const Layer* layer;
    long lanes;
    char* y;
    const char* side;
    float sums_ratio, side_ratio, side_offset;  // What those count for, in units of the result.
    uint8_t low, high;                          // The activation's bounds.
};

// Prepares a block's strip with that number, for places that are counted from the task's first.
void prepare_strip(Strip* strip, const Call* call, const Task* task, long number);
