// Inline PTX for clusters of thread blocks, from sm_90 on, and for the warpgroup products of sm_90a. The
// tests' emulator replaces this file with one in plain C++.
#pragma once

// The start of the block's dynamic shared memory, on a multiple of 1024 bytes.
__device__ inline char* aligned_shared() {
    extern __shared__ __align__(1024) char aligned_memory[];
    return aligned_memory;
}

#if __CUDA_ARCH__ >= 900

// Counts the bytes that the blocks of a cluster send to this one, at the same place in each.
struct Mailbox {
    unsigned long long barrier;

    __device__ unsigned address() const { return __cvta_generic_to_shared(this); }

    // Every thread calls this first, and `await_others` before it sends.
    __device__ void open(unsigned expected_bytes) {
        if (threadIdx.x == 0)
            asm volatile(
                "mbarrier.init.shared::cta.b64 [%0], 1;"
                " mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                " fence.mbarrier_init.release.cluster;" ::"r"(address()),
                "r"(expected_bytes)
                : "memory");
        __syncwarp();
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    __device__ void await_others() const { asm volatile("barrier.cluster.wait;" ::: "memory"); }

    // Writes 16 bytes to the shared memory of the block `rank`, where this block has `place`.
    __device__ void send(void* place, int rank, const void* bytes) const {
        unsigned words[4];
        memcpy(words, bytes, sizeof words);
        asm volatile(
            "{.reg .u32 to, box; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 box, %1, %2;"
            " st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [box];}" ::
                "r"(unsigned(__cvta_generic_to_shared(place))),
            "r"(address()), "r"(rank), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
            : "memory");
    }

    // Waits for all the expected bytes.
    __device__ void receive() const {
        for (unsigned is_done = 0; !is_done;)
            asm volatile(
                "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                : "=r"(is_done)
                : "r"(address())
                : "memory");
    }
};

#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Lets warpgroup products see what this thread has written to shared memory. A barrier must follow.
__device__ inline void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products start between the first two of these, and their sums are ready after the third.
__device__ inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ inline void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
template <typename Sum, int Count>
__device__ inline void finish_products(Sum (&sums)[Count]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < Count; ++i) pin(sums[i]);
}

// A place in a tile whose rows have 128 bytes, and where row r holds piece p of 16 bytes at place p ^ r % 8.
struct TilePlace {
    unsigned word;

    __device__ static TilePlace of(const void* tile) {
        return {(unsigned(__cvta_generic_to_shared(tile)) >> 4 & 0x3fff) | 1 << 16};
    }
    __device__ TilePlace operator+(int pieces) const { return {word + pieces}; }
    __device__ unsigned long long descriptor() const { return word | 64ull << 32 | 1ull << 62; }
};

// The thread's warpgroup, in a way that tells the compiler that a whole warp has the same.
__device__ inline int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

#define PLACES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define PLACES_64 PLACES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define PLACES_128                                                                     \
    PLACES_64                                                                          \
    ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
    ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define SUMS_8(place, i) place(sums[i]), place(sums[i + 1]), place(sums[i + 2]), place(sums[i + 3])
#define SUMS_32(place, i) SUMS_8(place, i), SUMS_8(place, i + 4), SUMS_8(place, i + 8), SUMS_8(place, i + 12)
#define SUMS_64(place, i) SUMS_32(place, i), SUMS_32(place, i + 16)
#define SUMS_128(place, i) SUMS_64(place, i), SUMS_64(place, i + 32)
#define PRODUCT(n, place, form, flags)                                                               \
    if constexpr (Columns == n)                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n form " {" PLACES_##n "}, %0, %1, " flags ";" \
                 : "+l"(a), "+l"(b), SUMS_##n(place, 0))

// Defines the start of one warpgroup's `sums += a * b`, for 64 rows of the tile `a` and 32, 64 or 128 of `b`,
// over 32 bytes of each row. A warp holds 16 rows of sums, as it would from one MMA for each 8 columns.
#define DEFINE_PRODUCT(name, Sum, place, form, flags)                         \
    template <int Columns>                                                    \
    __device__ inline void name(Sum* sums, TilePlace left, TilePlace right) { \
        unsigned long long a = left.descriptor(), b = right.descriptor();     \
        PRODUCT(32, place, form, flags);                                      \
        PRODUCT(64, place, form, flags);                                      \
        PRODUCT(128, place, form, flags);                                     \
    }
DEFINE_PRODUCT(start_product_of_halves, float, "+f", "k16.f32.f16.f16", "1, 1, 1, 0, 0")
DEFINE_PRODUCT(start_product_of_bfloats, float, "+f", "k16.f32.bf16.bf16", "1, 1, 1, 0, 0")
DEFINE_PRODUCT(start_product_of_tf32, float, "+f", "k8.f32.tf32.tf32", "1, 1, 1")
DEFINE_PRODUCT(start_product_of_int8, int, "+r", "k32.s32.s8.s8", "1")
DEFINE_PRODUCT(start_product_of_uint8, int, "+r", "k32.s32.u8.s8", "1")

#endif
