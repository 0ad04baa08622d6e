/* Error reporting and arithmetic that every part of the engine uses. */
#pragma once

#include <math.h>

#include "lucebox.h"

/* Records a failure for lb_error_code() and lb_error(), and returns false. */
__attribute__((format(printf, 2, 3))) bool fail_with(lb_status code, const char *format, ...);

/* This is fail_with for LB_BAD_ARGUMENT. */
__attribute__((format(printf, 1, 2))) bool fail(const char *format, ...);

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) return fail(__VA_ARGS__);                                                \
    } while (0)

/* This is a calloc that records its failure, and succeeds for a count of zero. */
void *new_array(size_t count, size_t size);

/* INLINE marks code that constant arguments specialise. CUDA kernels can call it too. */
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

enum { MASK_WORD_BITS = 32 }; /* tokens in a word of a sampler's mask */

INLINE int imin(int a, int b) { return a < b ? a : b; }
INLINE int imax(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE size_t round_up(size_t a, size_t b) { return (a + b - 1) / b * b; }
INLINE size_t size_max(size_t a, size_t b) { return a > b ? a : b; }
INLINE bool in_range(int64_t index, int64_t count) { return index >= 0 && index < count; }

/* Above 20, the result rounds to x. */
INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
