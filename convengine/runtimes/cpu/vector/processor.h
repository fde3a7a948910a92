// Detects the instruction sets that this processor and its operating system support.
#pragma once

#include <stdbool.h>

#ifdef __x86_64__
#include <cpuid.h>
#define SUPPORTS(feature) __builtin_cpu_supports(feature)
#else
#define SUPPORTS(feature) false
#endif

// Whether the AVX2 build can run. Every processor with AVX2 and FMA also has F16C.
static inline bool has_avx2(void) { return SUPPORTS("avx2") && SUPPORTS("fma"); }

// Whether the AVX-512 build can run.
static inline bool has_avx512(void) {
    return has_avx2() && SUPPORTS("avx512f") && SUPPORTS("avx512bw") && SUPPORTS("avx512dq") &&
           SUPPORTS("avx512vl");
}

typedef struct {
    unsigned eax, ebx, ecx, edx;
} Features;

// A part of CPUID's leaf 7, for the features that older compilers have no name for.
static inline Features extended_features(unsigned part) {
    Features f = {0};
#ifdef __x86_64__
    __get_cpuid_count(7, part, &f.eax, &f.ebx, &f.ecx, &f.edx);
#endif
    return f;
}
