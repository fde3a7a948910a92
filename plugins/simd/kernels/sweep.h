// The depthwise method's inner loops: the filter slides along one row of the target.
#pragma once

#include "blocks.h"

enum { MAX_RUN = REGISTERS == 32 ? 7 : 5 };

// Taps along the width, each of which reads what the one before reads for the next column.
typedef struct {
    int column, tap, count;
} Run;

// A row of the source, the offset of the first weights that meet it, and which channel of a group they meet.
typedef struct {
    const real* row;
    int weights, input;
} Meeting;

// In a backward-filter pass it reads the target and adds to the filter.
typedef struct {
    ivec firsts;  // For each lane, where its group starts in a vector of the source.
    bool to_filter, permutes;
    const Meeting *meetings, *meetings_end;
    const Run *runs, *runs_end;
    long pitch, step, limit;  // In a row: to its next column, for the target's next column, and to its end.
    real *filter, *target;
    long tap_step, target_step;
    long vectors, source_lanes, target_lanes, vector_size;  // The last three are from one vector to the next.
    Finish finish;
    Errands* errands;
    long lines;  // To fetch for each vector of the target.
} Sweep;

// Where a vector has idle lanes, the next one's results overwrite them.
void sweep(const Sweep* sweep, long columns);
