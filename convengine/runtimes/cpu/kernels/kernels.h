// The CPU runtime's kernels. native_steps.py and fourier.py lay out their contexts.
#pragma once

#include "convengine.h"

enum { MIN_THREADED_ELEMENTS = 1 << 15 };  // With fewer, starting threads costs more than it saves.

// Computes y = epilogue(x) between any strides and types.
int run_elementwise(void* context, const convengine_operands* operands, void* workspace, void* stream);
// Multiplies two sets of spectra, and sums over their channels.
int run_spectral_product(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_line_transforms(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_real_butterflies(void* context, const convengine_operands* operands, void* workspace, void* stream);
