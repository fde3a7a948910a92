// The depthwise method's inner loops: the filter slides along one row of the target.
#pragma once

#include "blocks.h"
#include "descriptor.h"

enum { MAX_RUN = REGISTERS == 32 ? 7 : 5 };

// Taps along the width, each of which reads what the one before reads for the next column.
typedef struct {
    int column, tap, count;
} TapRun;

// A row of the source, the offset of the first weights that meet it, and which channel of a group they meet.
typedef struct {
    const real* row;
    int weights, input;
} SourceRow;

// In a backward-filter pass it reads the target and adds to the filter.
typedef struct {
    ivec firsts;  // For each lane, where its group starts in a vector of the source.
    bool to_filter, permutes;
    const SourceRow *source_rows, *source_rows_end;
    const TapRun *runs, *runs_end;
    long pitch, step, limit;  // In a row: to its next column, for the target's next column, and to its end.
    real *filter, *target;
    long tap_step, target_step;
    long vectors, source_lanes, target_lanes, vector_size;  // The last three are from one vector to the next.
    PostOps post_ops;
    PrefetchQueue* prefetches;
    long lines;  // To fetch for each vector of the target.
} RowArguments;

// The source's index that a tap joins to the target's `index`. Returns false if a stride skips it.
INLINE bool find_source_index(const ConvDescriptor* conv, int i, long index, long tap, long* source) {
    const Axis* axis = &conv->axes[i];
    const long shift = tap * axis->dilation - axis->before;
    *source = conv->pass == TO_WIDE ? floor_div(index - shift, axis->stride) : index * axis->stride + shift;
    return conv->pass != TO_WIDE || *source * axis->stride == index - shift;
}

// The source's first index that the target's `index`, or any later one, can meet.
INLINE long first_source_index(const ConvDescriptor* conv, int i, long index) {
    const Axis* axis = &conv->axes[i];
    if (conv->pass == TO_WIDE) return ceil_div(index + axis->before - window_of(axis) + 1, axis->stride);
    return index * axis->stride - axis->before;
}

// From one tap of a run to the next. A dilation leaves one in each.
INLINE long tap_step_of(const ConvDescriptor* conv, int i) {
    const Axis* axis = &conv->axes[i];
    return axis->dilation > 1 ? 0 : conv->pass == TO_WIDE ? -axis->stride : axis->stride;
}

// For each phase of the target from index `first` on, with the source's columns counted from `origin`.
void find_runs(const ConvDescriptor* conv, int i, long first, long origin, TapRun* runs, int* phase_ends);
// Where a vector has idle lanes, the next one's results overwrite them.
void convolve_row(const RowArguments* args, long columns);
