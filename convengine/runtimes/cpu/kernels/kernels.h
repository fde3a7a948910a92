// The CPU runtime's kernels. native_steps.py and fourier.py lay out their contexts.
#pragma once

#include "convengine.h"

enum { MIN_THREADED_ELEMENTS = 1 << 15 };  // With fewer, one thread is done before a team has started.

int run_elementwise(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_spectral_product(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_line_transforms(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_real_butterflies(void* context, const convengine_operands* operands, void* workspace, void* stream);
