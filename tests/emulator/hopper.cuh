// The runtime's hopper.cuh in plain C++, by the PTX manual's description of each instruction.
#pragma once

#include <ptx.cuh>

static unsigned cluster_generations[emulator::kMaxThreads];

inline char* aligned_shared() { return dynamic_shared<char>(); }

struct Mailbox {
    long long missing_bytes;

    void open(unsigned expected_bytes) {
        using namespace emulator;
        if (threadIdx.x == 0) missing_bytes = expected_bytes;
        cluster_generations[current] = arrive(cluster_barrier, cluster * blockDim.x);
    }

    void await_others() const {
        emulator::wait(emulator::cluster_barrier, cluster_generations[emulator::current]);
    }

    void send(void* place, int rank, const void* values) {
        const auto there = [&](void* here) {
            return emulator::shared[rank] + (static_cast<char*>(here) - aligned_shared());
        };
        if (rank >= emulator::cluster) __builtin_trap();
        memcpy(there(place), values, 16);
        reinterpret_cast<Mailbox*>(there(this))->missing_bytes -= 16;
        ++emulator::progress;
    }

    void receive() const {
        while (missing_bytes) swapcontext(&emulator::threads[emulator::current], &emulator::scheduler);
    }
};

struct TilePlace {
    size_t address;

    static TilePlace of(const void* tile) { return {size_t(tile)}; }
    TilePlace operator+(int pieces) const { return {address + 16 * pieces}; }
};

inline int warpgroup() { return threadIdx.x / 128; }
inline void publish_tiles() {}
inline void open_products() {}
inline void close_products() {}
inline void finish_products(void*) {}

// One thread's sums of a warpgroup's product. The swizzle works on the bits of each address.
template <typename Sum>
void emulate_product(int columns, Sum* sums, TilePlace a, TilePlace b, Sum dot(unsigned, unsigned)) {
    const auto word = [](TilePlace tile, int row, int k) {
        const size_t address = tile.address + 128 * row + 4 * k;
        return *reinterpret_cast<const unsigned*>(address ^ (address >> 3 & 0x70));
    };
    for (int i = 0; i < columns / 2; ++i) {
        const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i % 4 / 2 * 8;
        for (int k = 0; k < 8; ++k)
            sums[i] += dot(word(a, row, k), word(b, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, k));
    }
}

#define DEFINE_PRODUCT(type)                                            \
    template <int Columns, typename Sum>                                \
    void start_product_of_##type(Sum* sums, TilePlace a, TilePlace b) { \
        emulate_product(Columns, sums, a, b, dot_of_##type);            \
    }
DEFINE_PRODUCT(halves)
DEFINE_PRODUCT(bfloats)
DEFINE_PRODUCT(tf32)
DEFINE_PRODUCT(int8)
DEFINE_PRODUCT(uint8)
