// Which builds this processor and its system can run.
#pragma once

#include <stdbool.h>

#ifdef __x86_64__
#define SUPPORTS(feature) __builtin_cpu_supports(feature)
#else
#define SUPPORTS(feature) false
#endif

static inline bool has_avx2(void) { return SUPPORTS("avx2") && SUPPORTS("fma"); }  // All such have F16C.

static inline bool has_avx512(void) {
    return has_avx2() && SUPPORTS("avx512f") && SUPPORTS("avx512bw") && SUPPORTS("avx512dq") &&
           SUPPORTS("avx512vl");
}
