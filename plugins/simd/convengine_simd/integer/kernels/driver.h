// The entry points of the integer kernels. The context of each is a Layer.
#pragma once

#include "layer.h"

// The memory that a layer needs, in bytes.
typedef struct {
    long workspace, packed, thread;
} Needs;

Needs needs_of(const Layer* layer);
int run_layer(void* layer, const convengine_operands* operands, void* workspace, void* stream);
int pack_weights(void* layer, const convengine_operands* operands, void* workspace, void* stream);
