// Runs a job's steps on the threads of the process's OpenMP runtime.
#pragma once

#include "convengine.h"
#include "descriptor.h"

typedef struct {
    long workspace_bytes, packed_bytes, thread_bytes, tasks;
} Needs;

Needs needs_of(const ConvDescriptor* conv);
void pack_filter(const ConvDescriptor* conv, char* w, char* packed);
void run_convolution(const ConvDescriptor* conv, const convengine_operands* operands, char* workspace);
