// What Python asks for, and what a method gives. descriptor.py mirrors Job and its enums.
#pragma once

#include "activations.h"
#include "prefetch.h"
#include "halves.h"

typedef enum { TO_NARROW, TO_WIDE, TO_FILTER } Pass;
enum { DEPTH, HEIGHT, WIDTH, AXES };

// Narrow index i and tap t meet wide index i * stride + t * dilation - before.
typedef struct {
    long wide, narrow, taps, stride, dilation, before;
} Axis;

// Strides count elements.
typedef struct {
    long sample, channel, axes[AXES];
} Strides;

// How the work is divided. Each method reads the fields that it has a use for.
typedef struct {
    long threads;
    long vectors;        // Of channels, that are computed together: a panel.
    long panels;         // That one task takes.
    long channels;       // Of the source, that one task takes, where it does not take all.
    long rows, columns;  // Of a box, or points of a transform.
    long tiles;          // That are transformed before they are multiplied.
    long splits;         // Of a backward-filter pass's terms, each with sums of its own.
    long copies;         // Whether the source is copied even if it could be read where it lies.
    long fits_cache;  // Whether the tensors fit in the cores' own caches, so that fetching ahead is a waste.
    long merges;      // Whether a row of the filter counts as more channels.
} Tiling;

typedef struct {
    long method, pass, type, is_deconv, is_prepacked;
    long batch, groups, wide_channels, narrow_channels;  // The channels are one group's.
    Axis axes[AXES];
    Strides wide, narrow, side_input;
    long filter_narrow, filter_wide, filter_tap;  // The filter's strides. Its taps count as one axis.
    long bias_type, bias_stride, activation;
    double conv_scale, side_input_scale, alpha;
    Tiling tiling;
} ConvDescriptor;

typedef struct {
    char* data;
    Type type;
    const Strides* strides;
    long extents[AXES];
} Tensor;

typedef struct {
    const ConvDescriptor* conv;
    Tensor wide, narrow, side_input;
    char* filter;
    real* packed;  // The filter in the method's own form: its weights, or each share's sums for them.
    PrefetchQueue* prefetches;  // The thread's own.
    const real* bias;           // For every channel of the result, and a vector more.
} Call;

// A thread's scratch. One that starts at 0 only counts.
typedef struct {
    uintptr_t next;
} Arena;

INLINE void* take(Arena* arena, long count, long itemsize) {
    void* start = (void*)arena->next;
    arena->next += (count * itemsize + CACHE_LINE - 1) & -CACHE_LINE;
    return start;
}

#define TAKE(arena, type, count) ((type*)take(arena, count, sizeof(type)))

typedef struct {
    long tasks, filter_tasks;
    long packed;  // Elements.
} Counts;

// Tasks are independent, and so the result's bits do not depend on which thread takes which.
typedef struct {
    Counts (*count)(const ConvDescriptor*, Arena*);  // It takes from the arena what `compute` will.
    void (*compute)(const Call*, long task, Arena);
    void (*move_filter)(const Call*, long task);  // Into `packed` beforehand, or out of it afterwards.
} Method;

extern const Method direct_to_narrow, direct_to_wide, direct_to_filter;
extern const Method winograd_to_data, winograd_to_filter;
extern const Method depthwise_to_data, depthwise_to_filter;
extern const Method spectral, planar;

INLINE long window_of(const Axis* axis) { return (axis->taps - 1) * axis->dilation + 1; }

INLINE long taps_of(const ConvDescriptor* conv) {
    return conv->axes[DEPTH].taps * conv->axes[HEIGHT].taps * conv->axes[WIDTH].taps;
}

// The source is the tensor that padding is read from, and the target the other one.
INLINE const Tensor* source_of(const Call* call) {
    return call->conv->pass == TO_WIDE ? &call->narrow : &call->wide;
}

INLINE const Tensor* target_of(const Call* call) {
    return call->conv->pass == TO_WIDE ? &call->wide : &call->narrow;
}

INLINE long inputs_of(const ConvDescriptor* conv) {
    return conv->pass == TO_WIDE ? conv->narrow_channels : conv->wide_channels;
}

INLINE long outputs_of(const ConvDescriptor* conv) {
    return conv->pass == TO_WIDE ? conv->wide_channels : conv->narrow_channels;
}

INLINE long target_extent(const ConvDescriptor* conv, int axis) {
    return conv->pass == TO_WIDE ? conv->axes[axis].wide : conv->axes[axis].narrow;
}
