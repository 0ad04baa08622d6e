/* AVX2 with FMA and F16C: Haswell, Zen and later. */
/* portable.c explains these. */
enum {
    QUANT_ROWS = 4,
    FLOAT_ROWS = 6,
    BYTE_BIAS = 0,
    UNPACKED_BLOCKS = 8,
    STREAMS = 4,
    BURST_LINES = 3
};

#define AVX2_DOTS
#include "cpu/kernels/avx.h"

/* The sums are in assembly, or GCC regroups their chains into trees that need more registers. */
INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
}

#include "cpu/kernels/kernel_set.h"

const kernel_set AVX2_KERNELS = KERNEL_SET("avx2");
