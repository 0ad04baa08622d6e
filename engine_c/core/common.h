/* Error reporting and arithmetic that every part of the engine uses. */
#pragma once

#include <math.h>

#include "lucebox.h"

/* Records the reason for lb_error() and returns false. */
__attribute__((format(printf, 1, 2))) bool fail(const char *format, ...);

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) return fail(__VA_ARGS__);                                                \
    } while (0)

/* calloc that reports its failure, and succeeds for a count of zero. */
void *new_array(size_t count, size_t size);

/* For code that is specialised by constant arguments. CUDA kernels can call it too. */
#ifdef __CUDACC__
#define INLINE static __forceinline__ __host__ __device__
#else
#define INLINE static inline __attribute__((always_inline))
#endif

#ifdef __cplusplus
#define TABLE static constexpr
#else
#define TABLE static const
#endif

INLINE int imin(int a, int b) { return a < b ? a : b; }
INLINE int imax(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE size_t round_up(size_t a, size_t b) { return (a + b - 1) / b * b; }
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
INLINE bool in_range(int64_t index, int64_t count) { return index >= 0 && index < count; }
