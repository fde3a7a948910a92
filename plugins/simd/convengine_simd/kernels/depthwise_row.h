// The microkernel of the depthwise and planar methods, which slides the filter along one row of the target.
#pragma once

#include "blocks.h"
#include "descriptor.h"

enum { MAX_RUN = REGISTERS == 32 ? 7 : 5 };

// A run of taps that reuse each other's loads: each tap reads what the previous tap reads for the next column
// of the target. `column` is the source's column for the first tap.
typedef struct {
    int column, tap, count;
} TapRun;

// A row of the source that contributes to the target's row. `weights` is the offset of the filter row that
// multiplies it, and `input` is the channel within a group.
typedef struct {
    const real* row;
    int weights, input;
} SourceRow;

// The arguments of `convolve_row`. A backward-filter pass reads the target and adds to the filter.
typedef struct {
    ivec firsts;  // For each lane, where its group starts in a vector of the source.
    bool to_filter, permutes;
    const SourceRow *source_rows, *source_rows_end;
    const TapRun *runs, *runs_end;
    // Offsets in a source row: to the next column, to the next output's window, and to the row's end.
    long pitch, step, limit;
    real *filter, *target;
    long tap_step, target_step;
    long vectors, source_lanes, target_lanes, vector_size;  // The last three are strides between vectors.
    PostOps post_ops;
    PrefetchQueue* prefetches;
    long lines;  // The cache lines to prefetch for each vector of the target.
} RowArguments;

// Finds the source's index on axis `i` that a tap pairs with the target's `index`. Returns false if the
// stride leaves none.
INLINE bool find_source_index(const ConvDescriptor* conv, int i, long index, long tap, long* source) {
    const Axis* axis = &conv->axes[i];
    const long shift = tap * axis->dilation - axis->before;
    *source = conv->pass == TO_WIDE ? floor_div(index - shift, axis->stride) : index * axis->stride + shift;
    return conv->pass != TO_WIDE || *source * axis->stride == index - shift;
}

// The lowest index of the source that the target's `index`, or any later one, reads.
INLINE long first_source_index(const ConvDescriptor* conv, int i, long index) {
    const Axis* axis = &conv->axes[i];
    if (conv->pass == TO_WIDE) return ceil_div(index + axis->before - window_of(axis) + 1, axis->stride);
    return index * axis->stride - axis->before;
}

// The distance in the filter between successive taps of a run. With a dilation it is 0: each run has one tap.
INLINE long tap_step_of(const ConvDescriptor* conv, int i) {
    const Axis* axis = &conv->axes[i];
    return axis->dilation > 1 ? 0 : conv->pass == TO_WIDE ? -axis->stride : axis->stride;
}

// Splits the taps of axis `i` into runs, for each stride phase of the target from index `first` on. The
// source's columns are counted from `origin`. `phase_ends` receives the index at which each phase's runs end.
void find_runs(const ConvDescriptor* conv, int i, long first, long origin, TapRun* runs, int* phase_ends);
// Computes `columns` columns of one row of the target. It stores whole vectors: where one has unused lanes,
// the next vector's results overwrite them.
void convolve_row(const RowArguments* args, long columns);
