// The entry points of the kernels, which run on the threads of the process's OpenMP runtime.
#pragma once

#include "convengine.h"
#include "descriptor.h"

// The memory that a convolution needs, and its number of compute tasks.
typedef struct {
    long workspace_bytes, packed_bytes, thread_bytes, tasks;
} Needs;

// Measures a convolution without running it.
Needs needs_of(const ConvDescriptor* conv);
// Converts the weights to the method's layout, for later calls with `is_prepacked`.
void pack_filter(const ConvDescriptor* conv, char* w, char* packed);
// Runs one pass. The workspace must have the size that `needs_of` gives.
void run_convolution(const ConvDescriptor* conv, const convengine_operands* operands, char* workspace);
