// A padded copy of a task's part of x, in the terms that a dot product takes.
//
// The copy has a plane for each depth tap and for each phase of the row stride. So every tap finds the task's
// positions at one pitch, if some are counted in the margins between rows. The taps of an undilated filter
// row are adjacent there, and make one segment of terms.
#pragma once

#include "product.h"

enum { SPARE_SOURCES = 16 };

// The sizes that follow from the tiling, and a thread's buffers.
typedef struct {
    long inputs;          // Of a block.
    long gap, step;       // In columns: from one that is copied to the next, and from position to position.
    long span, segments;  // The taps of a segment, and their number.
    long pieces, words;   // Of a segment, and of a piece.
    long phases, rows, width;  // The planes of a depth tap, and a plane's rows and positions.
    Input* copy;
    int32_t* offsets;
    Place* places;
} Partition;

Partition partition_of(const Layer* layer, Arena* scratch);
void copy_part(const Call* call, const Partition* p, const Task* task);
