// A quantized convolution as the kernels see it, and what its methods share. layer.py lays it out.
//
// Channels are contiguous in x, y and the side input. Sums are taken of x as uint8, padded with its zero
// point, and that point's share is taken away in the epilogue. Integers have no NaN, so a kernel may multiply
// any readable byte by a weight of zero.
#pragma once

#include "arena.h"
#include "bytes.h"
#include "convengine.h"

enum { DEPTH, HEIGHT, WIDTH, AXES };
enum { PRODUCT, DEPTHWISE, WINOGRAD };

typedef struct {
    long wide, narrow, taps, stride, dilation, before;
} Axis;

typedef struct {
    long sample, axes[AXES];
} Steps;

// A task has so many rows and columns of the result, and so many strips.
typedef struct {
    long threads, rows, columns, strips;
    long merges;  // So many groups are computed as one, with zeros between their weights.
} Tiling;

typedef struct {
    long method;
    Tiling tiling;
    long is_prepacked, batch, groups, inputs, outputs;  // The channels are those of one group.
    Axis axes[AXES];
    Steps x_steps, y_steps, side_steps;
    long x_bytes, w_steps[2 + AXES], activation;
    double conv_scale, side_scale, alpha, beta;
    Encoding x, y, side, sums;
} Layer;

// One run. The packed weights follow each channel's sum of weights.
typedef struct {
    const Layer* layer;
    const convengine_operands* operands;
    int32_t* totals;
    ivec* weights;
} Call;

// The part of the result that one task writes.
typedef struct {
    long sample, block, at[AXES], rows, columns, first_strip, strips;
    bool is_like_last;        // The thread's last task had as many rows and columns, and left its tables.
    bool is_first_of_strips;  // The thread's last task had other weights, so these are not in its cache.
} Task;

// A block is the groups that are computed as one. Its channels are padded to whole vectors.
INLINE long blocks_of(const Layer* l) { return l->groups / l->tiling.merges; }
INLINE long block_outputs(const Layer* l) { return l->outputs * l->tiling.merges; }
INLINE long window_of(const Axis* axis) { return (axis->taps - 1) * axis->dilation + 1; }

INLINE long offset_of(const Steps* steps, long sample, long depth, long row, long column) {
    return sample * steps->sample + depth * steps->axes[DEPTH] + row * steps->axes[HEIGHT] +
           column * steps->axes[WIDTH];
}

static inline long gcd(long a, long b) { return b ? gcd(b, a % b) : a; }

typedef struct {
    long (*depth)(const Layer* layer);                    // The packed words of one output channel.
    void (*reserve)(const Layer* layer, Arena* scratch);  // Takes one thread's buffers.
    void (*pack)(const Call* call, long block, long vector);
    void (*compute)(const Call* call, const Task* task, Arena scratch);
    void (*enter)(const Layer* layer), (*leave)(void);  // Round a thread's tasks, if it has them.
} Method;

extern const Method product, depthwise, winograd;
