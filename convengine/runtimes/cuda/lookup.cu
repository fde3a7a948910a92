// result = table[source], on bytes with any strides (see grid.cuh). The source may be the result itself.

#include <grid.cuh>

using Source = Operand<kFirstSource, SOURCE0>;

// The kernel's parameter, as lookup.py packs it.
struct Arguments {
    Grid grid;
    unsigned table[64];
};

extern "C" __global__ void __launch_bounds__(THREADS) look_up(const __grid_constant__ Arguments a) {
    __shared__ unsigned table[64];
    const unsigned* given = a.table;
    keep(given);  // So it is read as global memory is. The constant cache would serve one thread at a time.
    const unsigned word = given[threadIdx.x % 64];
    const Unsigned number = (Unsigned)blockIdx.x * THREADS + threadIdx.x;
    const Position position(a.grid, number);
    await_earlier_kernels();
    const bool exists = number < (Unsigned)a.grid.count;
    Bytes<LANES> picks = {};
    if (exists) picks = *reinterpret_cast<const Bytes<LANES>*>(Source::at(a.grid, position));
    if (threadIdx.x < 64) table[threadIdx.x] = word;
    __syncthreads();
    if (!exists) return;
    Bytes<LANES> entries = {};
    UNROLL (i, LANES) {
        const unsigned entry = reinterpret_cast<const uint8*>(table)[picks.lane[i / 4] >> i % 4 * 8 & 255];
        entries.lane[i / 4] |= entry << i % 4 * 8;
    }
    *reinterpret_cast<Bytes<LANES>*>(Result::at(a.grid, position)) = entries;
}
