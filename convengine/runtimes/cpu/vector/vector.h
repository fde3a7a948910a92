// The vector type that every kernel is written over. The compiler's flags give its width, and PRECISION the
// bits of its elements. Intrinsics are used only where GCC's vector extensions have no equivalent.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64 };
#elif defined(__AVX2__)
enum { VECTOR_BYTES = 32 };
#else
enum { VECTOR_BYTES = 16 };
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#if PRECISION == 64
typedef double real;
typedef int64_t lane_int;
#else
typedef float real;
typedef int32_t lane_int;
#endif

enum { LANES = VECTOR_BYTES / sizeof(real), CACHE_LINE = 64 };

// One SIMD register of LANES numbers, and one of integers of the same width.
typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
typedef lane_int ivec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

// Called with constant arguments, an INLINE function acts as a template: its loops unroll, and its arrays
// stay in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLL(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); ++i)

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long floor_div(long a, long b) { return b == 1 ? a : a / b - (a % b < 0); }
INLINE long ceil_div(long a, long b) { return floor_div(a + b - 1, b); }
// Rounds a count of elements up to whole vectors.
INLINE long whole_vectors(long count) { return (count + LANES - 1) & -(long)LANES; }
// Rounds a count of elements up to an odd number of vectors. Rows with such a pitch map to different cache
// sets.
INLINE long odd_vectors(long count) { return whole_vectors(count) | LANES; }

// Returns `*number % base` and divides `*number` by `base`. Repeated calls turn a linear index into
// coordinates, the innermost first.
INLINE long pop_digit(long* number, long base) {
    if (base == 1) return 0;
    const long value = *number % base;
    *number /= base;
    return value;
}

// Unaligned loads and stores, a broadcast, and a selection by lane.
INLINE vec load(const real* from) { return *(const vec*)from; }
INLINE void store(real* to, vec value) { *(vec*)to = value; }
INLINE vec splat(real value) { return value - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

// The vector 0, 1, 2 and so on.
INLINE ivec lane_numbers(void) {
    static const lane_int numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ivec*)numbers;
}

// Computes min(max(value, low), high) in each lane. A NaN stays a NaN.
INLINE vec clamp(vec value, vec low, vec high) {
#if defined(__AVX512F__) && PRECISION == 32
    return _mm512_min_ps(high, _mm512_max_ps(low, value));
#elif defined(__AVX2__) && PRECISION == 32
    return _mm256_min_ps(high, _mm256_max_ps(low, value));
#else
    value = choose(value < low, low, value);
    return choose(value > high, high, value);
#endif
}

// Loads the first `bytes` of a vector, an even number, and zeroes the rest. It touches no memory after them.
INLINE vec load_bytes(const void* from, long bytes) {
#if defined(__AVX512F__)
    return (vec)_mm512_maskz_loadu_epi16((1ull << bytes / 2) - 1, from);
#elif defined(__AVX2__)
    const __v8si words = {0, 1, 2, 3, 4, 5, 6, 7};
    __v8si value = (__v8si)_mm256_maskload_epi32(from, (__m256i)(words < (int)(bytes >> 2)));
    if (bytes & 2) value |= (words == (int)(bytes >> 2)) & ((const uint16_t*)from)[bytes / 2 - 1];
    return (vec)value;
#else
    vec value = {0};
    memcpy(&value, from, bytes);
    return value;
#endif
}

// Stores the first `bytes` of a vector, an even number.
INLINE void store_bytes(void* to, vec value, long bytes) {
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi16(to, (1ull << bytes / 2) - 1, (__m512i)value);
#else
    // AVX2's masked store is slower than these pieces on AMD's processors.
    const char* from = (const char*)&value;
    UNROLL (halvings, __builtin_ctz(VECTOR_BYTES)) {
        const int piece = VECTOR_BYTES >> halvings;
        if (!(bytes & piece)) continue;
        to = (char*)memcpy(to, from, piece) + piece;
        from += piece;
    }
#endif
}

// Loads the first `count` lanes, or all if `count` is larger. The others are zeros.
INLINE vec load_first(const real* from, long count) {
    return count >= LANES ? load(from) : load_bytes(from, count * sizeof(real));
}

// Stores the first `count` lanes, or all if `count` is larger.
INLINE void store_first(real* to, vec value, long count) {
    if (count >= LANES) store(to, value);
    else store_bytes(to, value, count * sizeof(real));
}

// Shuffles two vectors: lane i of the result is lane `picks[i]` of `a` followed by `b`.
INLINE vec pick(vec a, vec b, ivec picks) {
#ifdef __clang__
    vec value;
    UNROLL (i, LANES) value[i] = picks[i] & LANES ? b[picks[i] % LANES] : a[picks[i] % LANES];
    return value;
#else
    return __builtin_shuffle(a, b, picks);
#endif
}

// Shuffles one vector: lane i of the result is its lane `picks[i]`.
INLINE vec permute(vec value, ivec picks) { return pick(value, value, picks); }

// Transposes a square of LANES x LANES in registers. It shuffles first within 128-bit quads and then among
// them, so that each shuffle is one instruction on every processor.
INLINE void transpose(vec rows[LANES]) {
    enum { QUAD = 16 / sizeof(real), QUADS = LANES / QUAD };
    const ivec lane = lane_numbers(), within = lane % QUAD, quad = lane / QUAD;
    const ivec zipped = quad * QUAD + within / 2 + within % 2 * LANES, evens = 2 * quad * QUAD + within;
    vec old[LANES];
    UNROLL (step, __builtin_ctz(QUAD)) {
        UNROLL (i, LANES) old[i] = rows[i];
        UNROLL (i, LANES) {
            const int first = i / QUAD * QUAD + i % QUAD / 2;
            rows[i] = pick(old[first], old[first + QUAD / 2], zipped + i % 2 * QUAD / 2);
        }
    }
    UNROLL (step, __builtin_ctz(QUADS)) {
        UNROLL (i, LANES) old[i] = rows[i];
        UNROLL (i, LANES) {
            const int twice = 2 * (i / QUAD), first = twice % QUADS * QUAD + i % QUAD;
            rows[i] = pick(old[first], old[first + QUAD], evens + twice / QUADS * QUAD);
        }
    }
}

// Adds `step` to `position`, hidden from the optimiser, which would otherwise compute every multiple of the
// step ahead of a loop and keep them on the stack.
#define ADVANCE(position, step) __asm__ volatile("" : "=r"(position) : "0"((position) + (step)))

// Forces a vector into a register. The compiler would otherwise load it again for each use.
#ifdef __x86_64__
#define KEEP(value) __asm__("" : "+v"(value))
#else
#define KEEP(value) (void)0
#endif

// Adds a product to a sum in the sum's own register. Left to choose, the compiler moves sums into the
// registers of dying factors, and then has to move them back.
#if defined(__FMA__) && PRECISION == 32
#define ADD_PRODUCT(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ADD_PRODUCT(sum, a, b) ((sum) += (a) * (b))
#endif
