// The descriptor of a convolution, which Python passes in, and the interface that each method implements.
// descriptor.py mirrors ConvDescriptor and its enums.
//
// The wide tensor is the one that the filter slides over, and the narrow tensor has one element for each
// position of the filter. For a conv they are x and y, and for a deconv y and x.
#pragma once

#include "arena.h"
#include "activations.h"
#include "halves.h"
#include "prefetch.h"

// The tensor that a pass writes. For a conv, these are the forward, backward-data and backward-filter passes.
typedef enum { TO_NARROW, TO_WIDE, TO_FILTER } Pass;
enum { DEPTH, HEIGHT, WIDTH, AXES };

// The geometry of one spatial axis.
// Narrow index i and tap t pair with wide index i * stride + t * dilation - before.
typedef struct {
    long wide, narrow, taps, stride, dilation, before;
} Axis;

// A tensor's strides, in elements.
typedef struct {
    long sample, channel, axes[AXES];
} Strides;

// The blocking parameters of a candidate, which say how the work is divided. Each method reads only the
// fields that it needs. A panel is a block of the target's channels that the microkernel computes together.
typedef struct {
    long threads;
    long vectors;        // The vectors of channels in a panel.
    long panels;         // The panels in a task.
    long channels;       // The channels in a task: the target's for im2col, and otherwise the source's.
    long rows, columns;  // The extents of an output tile, or the points of a Winograd or Fourier transform.
    long tiles;          // The Winograd tiles that are transformed and then multiplied as one block.
    long splits;         // The split-K factor of a backward-filter pass. Each split has its own partial sums.
    long copies;         // Whether the source is copied even if it could be read in place.
    long fits_cache;     // Whether the tensors fit in the cores' own caches, so that prefetching is a waste.
    long merges;         // Whether the taps of a filter row are merged into the channel axis.
    long pieces;         // The shorter filters that Winograd's method cuts a filter row into.
} Tiling;

// What replaces x before it is padded: activation(scale * x + shift).
typedef struct {
    long scale_rows, shift_rows;  // Of one value a channel: 0 for none, 1 for all samples, or one for each.
    long activation;
    double alpha, beta;
} PrologueDescriptor;

// Everything that a kernel knows before it is called: the problem, the method and the tiling.
typedef struct {
    long method, pass, type, is_deconv, is_prepacked;
    long batch, groups, wide_channels, narrow_channels;  // The channel counts are those of one group.
    Axis axes[AXES];
    Strides wide, narrow, side_input;
    long filter_narrow, filter_wide, filter_tap;  // The filter's strides. Its taps count as one axis.
    long bias_type, bias_stride, activation;
    double conv_scale, side_input_scale, alpha, beta;
    PrologueDescriptor prologue;
    Tiling tiling;
} ConvDescriptor;

// The prologue of one call. Its scale and its shift may each be NULL.
typedef struct {
    const real *scale, *shift;
    long scale_pitch, shift_pitch;  // From one sample to the next.
    Activation activation;
    real alpha, beta;
} Prologue;

// An activation tensor: its address, element type, strides and spatial extents.
typedef struct {
    char* data;
    Type type;
    const Strides* strides;
    long extents[AXES];
    const Prologue* prologue;  // If not NULL, `read_row` and `read_planar_row` apply it.
} Tensor;

// The operands of one call. Each thread has a copy.
typedef struct {
    const ConvDescriptor* conv;
    Tensor wide, narrow, side_input;
    char* filter;
    real* packed;  // The filter in the method's layout: its weights, or each split's partial sums.
    PrefetchQueue* prefetches;  // This thread's queue.
    const real* bias;           // One value for each channel of the result, and one vector of padding.
    const real* slope;          // Likewise for a PReLU, and otherwise NULL.
} Call;

// How many tasks a method has for `compute` and for `move_filter`, and the size of its packed filter.
typedef struct {
    long tasks, filter_tasks;
    long packed;  // In elements.
} Counts;

// One convolution algorithm, as the functions that driver.c calls. Tasks are independent, so the result's
// bits do not depend on which thread runs which.
typedef struct {
    Counts (*count)(const ConvDescriptor*, Arena*);  // Also allocates all that `compute` will.
    void (*compute)(const Call*, long task, Arena);
    void (*move_filter)(const Call*, long task);  // Packs weights, or unpacks their gradient.
} Method;

extern const Method direct_to_narrow, direct_to_wide, direct_to_filter;
extern const Method winograd_to_data, winograd_to_filter;
extern const Method depthwise_to_data, depthwise_to_filter;
extern const Method spectral, planar, pointwise, stencil, im2col;

// Two methods' `move_filter`, which the pointwise and the stencil method share.
void move_direct_filter(const Call* call, long task);
void move_depthwise_filter(const Call* call, long task);

// The extent of the dilated filter.
INLINE long window_of(const Axis* axis) { return (axis->taps - 1) * axis->dilation + 1; }

// The number of taps over all axes.
INLINE long taps_of(const ConvDescriptor* conv) {
    return conv->axes[DEPTH].taps * conv->axes[HEIGHT].taps * conv->axes[WIDTH].taps;
}

// The source is the tensor that a pass reads through the filter's window, with padding.
INLINE const Tensor* source_of(const Call* call) {
    return call->conv->pass == TO_WIDE ? &call->narrow : &call->wide;
}

// The target is the other activation tensor. A backward-filter pass reads it, and the other passes write it.
INLINE const Tensor* target_of(const Call* call) {
    return call->conv->pass == TO_WIDE ? &call->wide : &call->narrow;
}

// The source's channels in one group.
INLINE long inputs_of(const ConvDescriptor* conv) {
    return conv->pass == TO_WIDE ? conv->narrow_channels : conv->wide_channels;
}

// The target's channels in one group.
INLINE long outputs_of(const ConvDescriptor* conv) {
    return conv->pass == TO_WIDE ? conv->wide_channels : conv->narrow_channels;
}

// The target's extent on one spatial axis.
INLINE long target_extent(const ConvDescriptor* conv, int axis) {
    return conv->pass == TO_WIDE ? conv->axes[axis].wide : conv->axes[axis].narrow;
}
