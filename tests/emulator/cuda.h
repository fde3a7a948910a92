// Enough of CUDA to run our kernels on the host. Blocks run one after another, and a block's threads are
// coroutines that switch at barriers and at a warp's collective operations.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __CUDA_ARCH__ 900
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim;

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

namespace emulator {

constexpr int kMaxThreads = 1024, kStackBytes = 1 << 16, kGuardBytes = 1024;

// A reusable barrier for the coroutines of a block or a warp.
struct Barrier {
    unsigned arrived, generation;
};

static ucontext_t scheduler, threads[kMaxThreads];
static char stacks[kMaxThreads][kStackBytes];
static bool finished[kMaxThreads];
static Barrier block_barrier, warp_barriers[kMaxThreads / 32];
static unsigned long progress;
alignas(16) static unsigned char shared[256 << 10];
static void (*body)();

// Yields to other threads until `count` of them have arrived.
inline void wait(Barrier& barrier, unsigned count) {
    const unsigned generation = barrier.generation;
    ++progress;
    if (++barrier.arrived == count) barrier = {0, generation + 1};
    while (barrier.generation == generation) swapcontext(&threads[threadIdx.x], &scheduler);
}

// Returns every lane's `mine`. The array stays valid through the warp's next exchange, but not the one after.
template <typename T>
const T* exchange(const T& mine) {
    static T posted[kMaxThreads / 32][2][32];
    Barrier& barrier = warp_barriers[threadIdx.x / 32];
    T* all = posted[threadIdx.x / 32][barrier.generation % 2];
    all[threadIdx.x % 32] = mine;
    wait(barrier, 32);
    return all;
}

// The body of one thread's coroutine.
inline void run_thread() {
    body();
    finished[threadIdx.x] = true;
    ++progress;
}

// Runs one block to its end. Returns false after a deadlock, or a write past the dynamic shared memory, which
// starts as NaNs.
inline bool run_block(unsigned shared_bytes) {
    memset(shared, 0xff, shared_bytes + kGuardBytes);
    for (unsigned i = 0; i < blockDim.x; ++i) {
        getcontext(&threads[i]);
        threads[i].uc_stack = {stacks[i], 0, kStackBytes};
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], run_thread, 0);
        finished[i] = false;
    }
    for (bool running = true; running;) {
        const unsigned long before = progress;
        running = false;
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
            if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
            running |= !finished[threadIdx.x];
        }
        if (running && progress == before) return false;
    }
    for (int i = 0; i < kGuardBytes; ++i)
        if (shared[shared_bytes + i] != 0xff) return false;
    return true;
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier, blockDim.x); }
inline float __shfl_xor_sync(unsigned, float value, int mask) {
    return emulator::exchange(value)[threadIdx.x % 32 ^ mask];
}

// After a kernel's source, this defines the function that launches its kernels.
#define DEFINE_LAUNCH                                                                    \
    extern "C" bool launch(void (*kernel)(Arguments), unsigned blocks, unsigned threads, \
                           unsigned shared_bytes, const char* bytes, unsigned count) {   \
        static Arguments arguments;                                                      \
        static void (*chosen)(Arguments);                                                \
        if (count != sizeof arguments) return false;                                     \
        memcpy(&arguments, bytes, count);                                                \
        chosen = kernel;                                                                 \
        emulator::body = [] { chosen(arguments); };                                      \
        blockDim.x = threads;                                                            \
        for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)                          \
            if (!emulator::run_block(shared_bytes)) return false;                        \
        return true;                                                                     \
    }
