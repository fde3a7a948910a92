// The dot product of the terms in each 32-bit word of two vectors, which all the integer kernels are built
// on.
//
// With VNNI, a word has four bytes. Without, the instruction for bytes would saturate its pairs, so a word
// has two terms of 16 bits.
#pragma once

#include "vector.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
typedef uint8_t Input;
typedef int8_t Weight;
#else
typedef int16_t Input, Weight;
#endif

enum { TERMS = 4 / sizeof(Input), TERM_BITS = 32 / TERMS };

typedef uint32_t uvec __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

// Adds in the sum's own register, for the reason that ADD_PRODUCT does.
INLINE ivec add_dot(ivec sum, ivec x, ivec w) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
#elif defined(__AVX2__)
    ivec products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(x), "v"(w));
#else
    const ivec low = ((ivec)((uvec)x << 16) >> 16) * ((ivec)((uvec)w << 16) >> 16),
               high = (x >> 16) * (w >> 16);
    sum = (ivec)((uvec)sum + (uvec)low + (uvec)high);
#endif
    return sum;
}

INLINE ivec broadcast_word(const void* from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (ivec){0};
}
