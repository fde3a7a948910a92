// Inline PTX. The tests' emulator replaces this file with one in plain C++.
#pragma once

// Converts the bits of a float16.
__device__ inline float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds two numbers to float16, and packs them into one word.
__device__ inline unsigned round_to_halves(float low, float high) {
    unsigned word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
}

// Rounds two numbers to bfloat16, and packs them into one word.
__device__ inline unsigned round_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    const auto round = [](float value) {
        const unsigned bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
#endif
}

// Rounds four numbers to the nearest uint8, and packs them into one word. A NaN gives 0.
__device__ inline unsigned round_to_bytes(const float (&values)[4]) {
    unsigned word;
    asm("{.reg .s32 a, b, c, d, high;"
        " cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
        " cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high;}"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
    return word;
}

// Adds the products of four bytes, which are int8 if `Signed`, with four int8 weights.
template <bool Signed>
__device__ inline int add_byte_products(int sum, unsigned bytes, unsigned weights) {
    if constexpr (Signed) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
    else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
    return sum;
}

// The start of the block's dynamic shared memory.
template <typename T>
__device__ inline T* dynamic_shared() {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<T*>(memory);
}

// Waits for the earlier kernels of the stream, and lets the next one start. With programmatic dependent
// launch, a kernel starts while the previous one still runs. So until it has called this, it may write no
// global memory, and read only prepacked weights.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Asks for a line in the L2 cache. It reads no value, so it need not wait for earlier kernels.
__device__ inline void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Has a value computed here and kept in registers. The compiler would compute it again wherever it is used.
template <typename T>
__device__ inline void keep(T& value) {
    if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
    else asm volatile("" : "+r"(value));
}

// 2 ** x and 1 / x, each in one instruction and within two units in the last place.
__device__ inline float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
__device__ inline float quick_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The GPU's clock.
__device__ inline unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

#if __CUDA_ARCH__ >= 800

// Rounds a float32 to the nearest TF32.
__device__ inline unsigned round_to_tf32(float value) {
    unsigned word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(value));
    return word;
}

// Defines x * scale + shift for pairs of 16-bit numbers, rounded once, and then a ReLU if `Clamps`.
#define DEFINE_AFFINE(name, type)                                                           \
    template <bool Clamps>                                                                  \
    __device__ inline unsigned name(unsigned x, unsigned scale, unsigned shift) {           \
        if constexpr (Clamps)                                                               \
            asm("fma.rn.relu." type " %0, %0, %1, %2;" : "+r"(x) : "r"(scale), "r"(shift)); \
        else asm("fma.rn." type " %0, %0, %1, %2;" : "+r"(x) : "r"(scale), "r"(shift));     \
        return x;                                                                           \
    }
DEFINE_AFFINE(affine_of_halves, "f16x2")
DEFINE_AFFINE(affine_of_bfloats, "bf16x2")

// Starts to copy 4, 8 or 16 bytes from global to shared memory, or to zero them if not `inside`.
// Copies of 16 bypass the L1 cache, unless `Cached`.
template <int Bytes = 16, bool Cached = false>
__device__ inline void start_copy(void* to, const void* from, bool inside) {
    const unsigned target = __cvta_generic_to_shared(to), count = inside ? Bytes : 0;
    if constexpr (Bytes == 16 && !Cached)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(from), "r"(count)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(from), "r"(count),
                     "n"(Bytes)
                     : "memory");
}

// Makes a group of the copies that this thread has started since its last group.
__device__ inline void group_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest `Pending`.
template <int Pending>
__device__ inline void finish_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Waits for the copies that this thread has started.
__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Defines one warp's `sums += a * b`, with M = 16, N = 8 and K = 8 words.
#define DEFINE_MMA(name, Sum, place, form)                                                              \
    __device__ inline void name(Sum(&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {        \
        asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : place(sums[0]), place(sums[1]), place(sums[2]), place(sums[3])                            \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                        \
    }
DEFINE_MMA(mma_halves, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(mma_bfloats, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
DEFINE_MMA(mma_int8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
DEFINE_MMA(mma_uint8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")

// One warp loads four matrices of 8 rows by 4 words. Lane 8 * m + r points at row r of matrix m.
__device__ inline void load_matrices(unsigned (&words)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(unsigned(__cvta_generic_to_shared(row)))
                 : "memory");
}

// Likewise, but each matrix has 8 x 8 elements of 16 bits, and is transposed.
__device__ inline void load_transposed(unsigned (&words)[2], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(unsigned(__cvta_generic_to_shared(row))));
}

__device__ inline void load_transposed(unsigned (&words)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(unsigned(__cvta_generic_to_shared(row))));
}

#else

// Older cards copy at once.
template <int Bytes = 16, bool Cached = false>
__device__ inline void start_copy(void* to, const void* from, bool inside) {
    struct alignas(Bytes) Run {
        unsigned word[Bytes / 4];
    };
    *static_cast<Run*>(to) = inside ? *static_cast<const Run*>(from) : Run{};
}
__device__ inline void group_copies() {}
template <int Pending>
__device__ inline void finish_groups() {}

#endif
