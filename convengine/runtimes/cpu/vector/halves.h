// Converts vectors from and to float16 and bfloat16, whose bits fill the first half of a vec. Rounding is to
// the nearest even.
#pragma once

#include "vector.h"

// The element type of a tensor. REAL is `real`, the type of the accumulators.
typedef enum { REAL, FLOAT16, BFLOAT16 } Type;

#if PRECISION == 32

typedef uint32_t uvec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t half_vec __attribute__((vector_size(VECTOR_BYTES / 2)));

// A vector, overlaid with the 16-bit elements in its first half.
typedef union {
    vec whole;
    half_vec half;
} Halves;

// Zero-extends each 16-bit element to 32 bits.
INLINE uvec extend(half_vec bits) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32((__m256i)bits);
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu16_epi32((__m128i)bits);
#else
    return __builtin_convertvector(bits, uvec);
#endif
}

// Converts float16 bits to float32.
INLINE vec from_float16(half_vec bits) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)bits);
#else
    // The product moves the exponent's bias, and normalises a subnormal number.
    const uvec wide = extend(bits), magnitude = (wide & 0x7fff) << 13;
    const uvec is_special = (uvec)(magnitude >= 0x0f800000);
    return (vec)((uvec)((vec)magnitude * 0x1p112f) | (is_special & 0x7f800000) | (wide & 0x8000) << 16);
#endif
}

// Rounds float32 to float16 bits.
INLINE half_vec to_float16(vec value) {
#if defined(__AVX512F__)
    return (half_vec)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (half_vec)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
    const uvec magnitude = (uvec)value & 0x7fffffff;
    const uvec normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uvec subnormal = (uvec)((vec)magnitude + 0.5f) - (uvec)splat(0.5f);  // 0.5's last bit is 2^-24.
    const uvec special = 0x7c00 | ((uvec)(value != value) & 0x200);
    const vec finite = choose(magnitude < 113u << 23, (vec)subnormal, (vec)normal);
    const uvec bits = (uvec)choose(magnitude < 143u << 23, finite, (vec)special);
    return __builtin_convertvector(bits | ((uvec)value >> 16 & 0x8000), half_vec);
#endif
}

// Rounds float32 to bfloat16 bits. A NaN stays a NaN.
INLINE half_vec to_bfloat16(vec value) {
    const uvec bits = (uvec)value, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((uvec)choose(value != value, (vec)(bits | 0x400000), (vec)rounded) >> 16,
                                   half_vec);
}

// Converts raw elements of that type to `real`.
INLINE vec decode(vec raw, Type type) {
    const half_vec bits = (Halves){raw}.half;
    return type == REAL ? raw : type == FLOAT16 ? from_float16(bits) : (vec)(extend(bits) << 16);
}

// Converts `real` to raw elements of that type.
INLINE vec encode(vec value, Type type) {
    if (type == REAL) return value;
    return (Halves){.half = type == FLOAT16 ? to_float16(value) : to_bfloat16(value)}.whole;
}

// Loads LANES contiguous elements of that type.
INLINE vec load_whole(const char* from, Type type) {
    if (type == REAL) return load((const real*)from);
    half_vec bits;
    memcpy(&bits, from, sizeof bits);
    return type == FLOAT16 ? from_float16(bits) : (vec)(extend(bits) << 16);
}

// Stores LANES contiguous elements of that type.
INLINE void store_whole(char* to, vec value, Type type) {
    if (type == REAL) return store((real*)to, value);
    const half_vec bits = type == FLOAT16 ? to_float16(value) : to_bfloat16(value);
    memcpy(to, &bits, sizeof bits);
}

// Calls an inline function with the type as a constant, which specialises it for each type.
#define FOR_TYPE(type, function, ...)                     \
    ((type) == REAL      ? function(REAL, __VA_ARGS__)    \
     : (type) == FLOAT16 ? function(FLOAT16, __VA_ARGS__) \
                         : function(BFLOAT16, __VA_ARGS__))

#else

INLINE vec decode(vec raw, Type type) { return raw; }
INLINE vec encode(vec value, Type type) { return value; }
INLINE vec load_whole(const char* from, Type type) { return load((const real*)from); }
INLINE void store_whole(char* to, vec value, Type type) { store((real*)to, value); }

#define FOR_TYPE(type, function, ...) function(REAL, __VA_ARGS__)

#endif

// The bytes in one element.
INLINE long size_of(Type type) { return type == REAL ? sizeof(real) : 2; }

// Loads `count` elements from the one at `index`, or LANES if `count` is larger. Other lanes are zeros.
INLINE vec load_elements(Type type, const void* tensor, long index, long count) {
    const char* from = (const char*)tensor + index * size_of(type);
    return count >= LANES ? load_whole(from, type) : decode(load_bytes(from, count * size_of(type)), type);
}

// Stores as many.
INLINE void store_elements(Type type, void* tensor, long index, long count, vec value) {
    char* to = (char*)tensor + index * size_of(type);
    if (count >= LANES) store_whole(to, value, type);
    else store_bytes(to, encode(value, type), count * size_of(type));
}
