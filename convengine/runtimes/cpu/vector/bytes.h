// Moves 8-bit integers between memory and vectors of `real`. An int8 is handled as the uint8 with its top bit
// flipped.
#pragma once

#include "vector.h"

#if defined(__AVX512F__)
#define X86(operation) _mm512_##operation
typedef __m512i Register;
#elif defined(__AVX2__)
#define X86(operation) _mm256_##operation
typedef __m256i Register;
#endif

typedef uint8_t bvec __attribute__((vector_size(LANES), aligned(1), may_alias));  // One byte a lane.

// A byte stands for `scale * ((byte ^ flip) - zero_point)`.
typedef struct {
    float scale;
    int32_t zero_point, flip;
    int32_t is_used;  // Otherwise the tensor holds `real`.
} Encoding;

INLINE long itemsize_of(const Encoding* e) { return e->is_used ? 1 : sizeof(real); }

// Loads the first `count` bytes into lanes, or all if `count` is larger. It touches no memory after them.
INLINE ivec load_widened(const uint8_t* from, long count) {
#if defined(__AVX512F__) && PRECISION == 32
    return (ivec)_mm512_cvtepu8_epi32(count >= LANES ? _mm_loadu_si128((const void*)from)
                                                     : _mm_maskz_loadu_epi8((1u << count) - 1, from));
#else
    bvec bytes = {0};
    if (count >= LANES) bytes = *(const bvec*)from;
    else memcpy(&bytes, from, count);
#if defined(__AVX2__) && PRECISION == 32
    return (ivec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
    return __builtin_convertvector(bytes, ivec);
#endif
#endif
}

// Stores the first `count` lanes as bytes, or all if `count` is larger. They must lie from 0 to 255.
INLINE void store_narrowed(uint8_t* to, ivec values, long count) {
#if defined(__AVX512F__) && PRECISION == 32
    const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)values);
    if (count >= LANES) _mm_storeu_si128((void*)to, bytes);
    else _mm_mask_storeu_epi8(to, (1u << count) - 1, bytes);
#else
#if defined(__AVX2__) && PRECISION == 32
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                          _mm256_extracti128_si256((__m256i)values, 1));
    const bvec bytes = (bvec)_mm_cvtsi128_si64(_mm_packus_epi16(words, words));
#else
    const bvec bytes = __builtin_convertvector(values, bvec);
#endif
    if (count >= LANES) *(bvec*)to = bytes;
    else memcpy(to, &bytes, count);
#endif
}

INLINE vec to_reals(ivec values) { return __builtin_convertvector(values, vec); }

// Like `clamp`, but a NaN becomes `low`.
INLINE vec saturate(vec value, vec low, vec high) {
#if defined(__AVX512F__) && PRECISION == 32
    return _mm512_min_ps(_mm512_max_ps(value, low), high);
#elif defined(__AVX2__) && PRECISION == 32
    return _mm256_min_ps(_mm256_max_ps(value, low), high);
#else
    value = choose(value > low, value, low);
    return choose(value < high, value, high);
#endif
}

// Adding this to a small number and taking it away again rounds to an integer, with ties to even.
static const real WHOLE = PRECISION == 32 ? 0x1.8p23 : 0x1.8p52;

// The nearest integers to small numbers, with ties to even.
INLINE ivec to_integers(vec values) {
#if defined(__AVX512F__) && PRECISION == 32
    return (ivec)_mm512_cvtps_epi32(values);
#elif defined(__AVX2__) && PRECISION == 32
    return (ivec)_mm256_cvtps_epi32(values);
#else
    return __builtin_convertvector(values + WHOLE - WHOLE, ivec);
#endif
}

// What the bytes stand for, in units of the scale.
INLINE vec to_units(ivec bytes, const Encoding* e) { return to_reals((bytes ^ e->flip) - e->zero_point); }

// The bytes for values that are in units of the scale.
INLINE ivec from_units(vec values, const Encoding* e) {
    const vec bounded = saturate(values, splat(-e->zero_point), splat(255 - e->zero_point));
    return (to_integers(bounded) + e->zero_point) ^ e->flip;
}

// A strip is as many bytes as fill a register, and so has four vectors of lanes.
enum { STRIP_VECTORS = VECTOR_BYTES / LANES, STRIP = VECTOR_BYTES };
typedef uint8_t Bytes __attribute__((vector_size(STRIP), aligned(1), may_alias));

// Adds the zero point to the first `vectors` of a strip's integers, and saturates them to uint8.
INLINE Bytes to_bytes(const ivec values[STRIP_VECTORS], int vectors, int zero_point) {
#if defined(__AVX2__) && PRECISION == 32
    Register words[2];
    UNROLL (i, 2) {
        const Register low = (Register)values[min(2 * i, vectors - 1)],
                       high = (Register)values[min(2 * i + 1, vectors - 1)];
        words[i] = 2 * i < vectors ? X86(adds_epi16)(X86(packs_epi32)(low, high), X86(set1_epi16)(zero_point))
                                   : words[0];
    }
    // Packing works within each 128 bits, so it interleaves the four vectors.
    const ivec lane = lane_numbers(), bytes = (ivec)X86(packus_epi16)(words[0], words[1]);
    return (Bytes)permute((vec)bytes, lane % (LANES / 4) * 4 + lane / (LANES / 4));
#else
    Bytes bytes = {0};
    UNROLL (v, vectors)
        UNROLL (i, LANES) bytes[v * LANES + i] = min(max((long)values[v][i] + zero_point, 0), 255);
    return bytes;
#endif
}

// Stores the first `count` bytes of a strip.
INLINE void store_strip(uint8_t* to, Bytes bytes, long count) {
    if (count == STRIP) return (void)(*(Bytes*)to = bytes);
#ifdef __AVX512F__
    _mm512_mask_storeu_epi8(to, (1ull << count) - 1, (__m512i)bytes);
#else
    store_bytes(to, (vec)bytes, count & -2);
    if (count & 1) to[count - 1] = bytes[count - 1];
#endif
}

#if defined(__AVX2__) && PRECISION == 32
INLINE Bytes larger_bytes(Bytes a, Bytes b) { return (Bytes)X86(max_epu8)((Register)a, (Register)b); }
INLINE Bytes smaller_bytes(Bytes a, Bytes b) { return (Bytes)X86(min_epu8)((Register)a, (Register)b); }
#else
INLINE Bytes larger_bytes(Bytes a, Bytes b) { return a ^ ((a ^ b) & (Bytes)(b > a)); }
INLINE Bytes smaller_bytes(Bytes a, Bytes b) { return a ^ ((a ^ b) & (Bytes)(b < a)); }
#endif
