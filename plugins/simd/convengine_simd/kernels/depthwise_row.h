// The depthwise method's inner loops: the filter slides along one row of the target.
#pragma once

#include "blocks.h"
#include "descriptor.h"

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

// The source's index that a tap joins to the target's `index`. Returns false if a stride skips it.
INLINE bool meets(const Job* job, int i, long index, long tap, long* source) {
    const Axis* axis = &job->axes[i];
    const long shift = tap * axis->dilation - axis->before;
    *source = job->pass == TO_WIDE ? floor_div(index - shift, axis->stride) : index * axis->stride + shift;
    return job->pass != TO_WIDE || *source * axis->stride == index - shift;
}

// The source's first index that the target's `index`, or any later one, can meet.
INLINE long first_met(const Job* job, int i, long index) {
    const Axis* axis = &job->axes[i];
    if (job->pass == TO_WIDE) return ceil_div(index + axis->before - window_of(axis) + 1, axis->stride);
    return index * axis->stride - axis->before;
}

// From one tap of a run to the next. A dilation leaves one in each.
INLINE long tap_step_of(const Job* job, int i) {
    const Axis* axis = &job->axes[i];
    return axis->dilation > 1 ? 0 : job->pass == TO_WIDE ? -axis->stride : axis->stride;
}

// For each phase of the target from index `first` on, with the source's columns counted from `origin`.
void find_runs(const Job* job, int i, long first, long origin, Run* runs, int* phase_ends);
// Where a vector has idle lanes, the next one's results overwrite them.
void sweep(const Sweep* sweep, long columns);
