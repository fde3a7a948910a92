// Writes, checks and samples the buffers that candidates are tried on, without a trip through the host.
//
// Elements are unsigned integers of `itemsize` bytes. The grid strides over `count` of them.

#include <ptx.cuh>

using Count = unsigned long long;

// The parameter of all the kernels.
struct Arguments {
    void* memory;
    const void* table;  // The repeating pattern, or the offsets to gather.
    void* result;
    Count count, period, itemsize;
};

__device__ Count read(const void* memory, long long i, Count itemsize) {
    if (itemsize == 1) return static_cast<const unsigned char*>(memory)[i];
    if (itemsize == 2) return static_cast<const unsigned short*>(memory)[i];
    return itemsize == 4 ? static_cast<const unsigned*>(memory)[i] : static_cast<const Count*>(memory)[i];
}

__device__ void write(void* memory, Count i, Count itemsize, Count value) {
    if (itemsize == 1) static_cast<unsigned char*>(memory)[i] = value;
    else if (itemsize == 2) static_cast<unsigned short*>(memory)[i] = value;
    else if (itemsize == 4) static_cast<unsigned*>(memory)[i] = value;
    else static_cast<Count*>(memory)[i] = value;
}

#define FOR_EACH(i)          \
    await_earlier_kernels(); \
    for (Count i = blockIdx.x * THREADS + threadIdx.x; i < a.count; i += gridDim.x * THREADS)

// Fills the memory with the repeating pattern.
extern "C" __global__ void fill(const Arguments a) {
    FOR_EACH (i) write(a.memory, i, a.itemsize, read(a.table, i % a.period, a.itemsize));
}

// Adds to `*result` the number of elements that equal the pattern.
extern "C" __global__ void count_matches(const Arguments a) {
    Count matches = 0;
    FOR_EACH (i) matches += read(a.memory, i, a.itemsize) == read(a.table, i % a.period, a.itemsize);
    for (int lanes = 16; lanes; lanes /= 2) matches += __shfl_down_sync(~0u, matches, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(static_cast<Count*>(a.result), matches);
}

// Copies the elements at the table's offsets to `result`.
extern "C" __global__ void gather(const Arguments a) {
    const auto offsets = static_cast<const long long*>(a.table);
    FOR_EACH (i) write(a.result, i, a.itemsize, read(a.memory, offsets[i], a.itemsize));
}

// Keeps the stream busy for `count` nanoseconds.
extern "C" __global__ void pause(const Arguments a) {
    await_earlier_kernels();
    for (const Count start = nanoseconds(); nanoseconds() - start < a.count;) {
    }
}
