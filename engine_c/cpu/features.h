/* Which instructions this CPU has, and the system lets a process use. */
#pragma once

#include <stdbool.h>

#if defined(__x86_64__)
#include <cpuid.h>

/* Every CPU with AVX2 and FMA has F16C. */
static inline bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

/* Older compilers have no name for AVX-VNNI, so this reads its bit of CPUID. */
static inline bool has_avx_vnni(void) {
    enum { LEAF = 7, SUBLEAF = 1, AVX_VNNI = 1 << 4 };
    unsigned eax, unused;
    return has_avx2() && __get_cpuid_count(LEAF, SUBLEAF, &eax, &unused, &unused, &unused) &&
           (eax & AVX_VNNI);
}

static inline bool has_avx512_vnni(void) {
    return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static inline bool has_dotprod(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif
