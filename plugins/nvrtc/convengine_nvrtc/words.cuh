// Elements in 32-bit words, each of which holds four bytes, two 16-bit channels or one float32. In words, the
// tensor cores' fragments have the same layout for all types.
#pragma once

#include <numbers.cuh>

// An element's bits, where a word holds the element with that index. It is 0 if not `inside` its tensor.
template <typename T>
__device__ inline unsigned bits_of(const T* element, bool inside, int index) {
    if constexpr (sizeof(T) == 1) return unsigned(inside ? uint8(*element) : 0) << index % 4 * 8;
    else if constexpr (sizeof(T) == 2) return unsigned(inside ? element->bits : 0) << index % 2 * 16;
    else return __float_as_uint(inside ? *element : 0);
}

#if __CUDA_ARCH__ >= 800

// One warp-wide MMA, `sums += a * b`. The first parameter only selects the element type.
__device__ inline void multiply(float16*, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma_halves(sums, a, b);
}
__device__ inline void multiply(bfloat16*, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma_bfloats(sums, a, b);
}
__device__ inline void multiply(float32*, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma_tf32(sums, a, b);
}
__device__ inline void multiply(int8*, int (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma_int8(sums, a, b);
}
__device__ inline void multiply(uint8*, int (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    mma_uint8(sums, a, b);
}

// x * scale + shift for two 16-bit elements, and then a ReLU if `Clamps`.
template <bool Clamps>
__device__ inline unsigned affine(float16*, unsigned x, unsigned scale, unsigned shift) {
    return affine_of_halves<Clamps>(x, scale, shift);
}
template <bool Clamps>
__device__ inline unsigned affine(bfloat16*, unsigned x, unsigned scale, unsigned shift) {
    return affine_of_bfloats<Clamps>(x, scale, shift);
}

// Rounds a float32 word to TF32, since the tensor cores would truncate it. Other words are unchanged.
template <typename T>
__device__ inline unsigned rounded(unsigned word) {
    return sizeof(T) == 4 ? round_to_tf32(__uint_as_float(word)) : word;
}

#endif
