// result = table[source], on bytes with any strides (see grid.cuh). The source may be the result itself.

#include <grid.cuh>

using Source = Operand<kFirstSource, SOURCE0>;

// The kernel's parameter, as lookup.py packs it.
struct Arguments {
    Grid grid;
    unsigned table[64];
};

extern "C" __global__ void __launch_bounds__(THREADS) look_up(const Arguments a) {
    __shared__ unsigned table[64];
    if (threadIdx.x < 64) table[threadIdx.x] = a.table[threadIdx.x];
    __syncthreads();
    const Unsigned number = (Unsigned)blockIdx.x * THREADS + threadIdx.x;
    const Position position(a.grid, number);
    await_earlier_kernels();
    if (number >= (Unsigned)a.grid.count) return;
    const auto picks = *reinterpret_cast<const Bytes<LANES>*>(Source::at(a.grid, position));
    Bytes<LANES> entries = {};
    UNROLL (i, LANES) {
        const unsigned entry = reinterpret_cast<const uint8*>(table)[picks.lane[i / 4] >> i % 4 * 8 & 255];
        entries.lane[i / 4] |= entry << i % 4 * 8;
    }
    *reinterpret_cast<Bytes<LANES>*>(Result::at(a.grid, position)) = entries;
}
