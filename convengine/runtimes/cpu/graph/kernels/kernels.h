// The kernels of a graph's steps. native_steps.py lays out their contexts.
#pragma once

#include <omp.h>

#include "convengine.h"
#include "vector.h"

enum { MIN_THREADED_ELEMENTS = 1 << 14 };  // With fewer, waking the other threads costs more than it saves.

// A run of consecutive tasks.
typedef struct {
    long start, stop;
} Share;

// This thread's even share of the tasks. Convolutions divide their positions alike, so a thread mostly reads
// what it has just written.
INLINE Share share_of(long tasks) {
    const long thread = omp_get_thread_num(), threads = omp_get_num_threads();
    return (Share){tasks * thread / threads, tasks * (thread + 1) / threads};
}

// The larger of each pair of lanes, or a NaN if either is one.
INLINE vec larger(vec a, vec b) { return choose((a > b) | (a != a), a, b); }
INLINE vec smaller(vec a, vec b) { return choose((a < b) | (a != a), a, b); }

int run_pointwise(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_lookup(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_reduce(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_group_statistics(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_row_norm(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_resample(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_norm_result(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_norm_sums(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_norm_gradient(void* context, const convengine_operands* operands, void* workspace, void* stream);
int run_windows(void* context, const convengine_operands* operands, void* workspace, void* stream);
