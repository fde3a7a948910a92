// Enough of CUDA to run our kernels on the host. Clusters of blocks run one after another, and their threads
// are coroutines that switch at barriers and at a warp's collective operations.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __CUDA_ARCH__ 900
#define __CUDA_ARCH_FEAT_SM90_ALL
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)

static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim;

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline void atomicAdd(int* sum, int term) { *sum += term; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned word = 0;
    for (int i = 0; i < 4; ++i)
        word |= ((low | (unsigned long)high << 32) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return word;
}

namespace emulator {

constexpr int kMaxThreads = 8192, kMaxCluster = 8, kStackBytes = 1 << 16, kGuardBytes = 1024;

// A reusable barrier for the coroutines of a cluster, a block or a warp.
struct Barrier {
    unsigned arrived, generation;
};

static ucontext_t scheduler, threads[kMaxThreads];
static bool finished[kMaxThreads];
static Barrier cluster_barrier, block_barriers[kMaxCluster], warp_barriers[kMaxThreads / 32];
static unsigned long progress;
static unsigned cluster, current;  // The blocks in a cluster, and the number of the running thread in that.
alignas(1024) static unsigned char shared[kMaxCluster][256 << 10];
static void (*body)();

inline unsigned rank() { return current / blockDim.x; }

// Counts this thread as one of `count`, and returns the generation to wait out.
inline unsigned arrive(Barrier& barrier, unsigned count) {
    const unsigned generation = barrier.generation;
    ++progress;
    if (++barrier.arrived == count) barrier = {0, generation + 1};
    return generation;
}

// Yields to other threads until all of that generation have arrived.
inline void wait(const Barrier& barrier, unsigned generation) {
    while (barrier.generation == generation) swapcontext(&threads[current], &scheduler);
}

// Returns every lane's `mine`. The array stays valid through the warp's next exchange, but not the one after.
template <typename T>
const T* exchange(const T& mine) {
    static T posted[kMaxThreads / 32][2][32];
    Barrier& barrier = warp_barriers[current / 32];
    T* all = posted[current / 32][barrier.generation % 2];
    all[current % 32] = mine;
    wait(barrier, arrive(barrier, 32));
    return all;
}

// The body of one thread's coroutine.
inline void run_thread() {
    body();
    finished[current] = true;
    ++progress;
}

// Runs one cluster to its end. Returns false after a deadlock, or a write past the dynamic shared memory,
// which starts as NaNs.
inline bool run_cluster(unsigned first_block, unsigned shared_bytes) {
    for (unsigned i = 0; i < cluster; ++i) memset(shared[i], 0xff, shared_bytes + kGuardBytes);
    static char* stacks[kMaxThreads];
    for (unsigned i = 0; i < cluster * blockDim.x; ++i) {
        if (!stacks[i]) stacks[i] = static_cast<char*>(malloc(kStackBytes));
        getcontext(&threads[i]);
        threads[i].uc_stack = {stacks[i], 0, kStackBytes};
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], run_thread, 0);
        finished[i] = false;
    }
    for (bool running = true; running;) {
        const unsigned long before = progress;
        running = false;
        for (current = 0; current < cluster * blockDim.x; ++current) {
            threadIdx.x = current % blockDim.x, blockIdx.x = first_block + rank();
            if (!finished[current]) swapcontext(&scheduler, &threads[current]);
            running |= !finished[current];
        }
        if (running && progress == before) return false;
    }
    for (unsigned i = 0; i < cluster * kGuardBytes; ++i)
        if (shared[i / kGuardBytes][shared_bytes + i % kGuardBytes] != 0xff) return false;
    return true;
}

}  // namespace emulator

inline void __syncthreads() {
    emulator::Barrier& barrier = emulator::block_barriers[emulator::rank()];
    emulator::wait(barrier, emulator::arrive(barrier, blockDim.x));
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int mask) {
    return emulator::exchange(value)[threadIdx.x % 32 ^ mask];
}

// After a kernel's source, this defines the function that launches its kernels.
#define DEFINE_LAUNCH                                                                                    \
    extern "C" bool launch(void (*kernel)(Arguments), unsigned blocks, unsigned threads,                 \
                           unsigned shared_bytes, unsigned cluster, const char* bytes, unsigned count) { \
        static Arguments arguments;                                                                      \
        static void (*chosen)(Arguments);                                                                \
        if (count != sizeof arguments) return false;                                                     \
        memcpy(&arguments, bytes, count);                                                                \
        chosen = kernel;                                                                                 \
        emulator::body = [] { chosen(arguments); };                                                      \
        blockDim.x = threads, emulator::cluster = cluster;                                               \
        for (unsigned first = 0; first < blocks; first += cluster)                                       \
            if (!emulator::run_cluster(first, shared_bytes)) return false;                               \
        return true;                                                                                     \
    }
