/* AVX2 with FMA and F16C: Haswell, Zen and later. */
enum { QUANT_ROWS = 4, FLOAT_ROWS = 6, BYTE_BIAS = 0 };

#define NARROW_DOTS
#include "cpu/kernels/avx.h"

/* The sums are in assembly, or GCC regroups their chains into trees that need more registers. */
INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
}

/* Like vi_dot for unsigned codes, but into two 16-bit sums a lane, which saves a multiply. */
INLINE vi vi_dot_narrow(vi sums, vi codes, vi x) {
    vi products;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
            : "+x"(sums), "=x"(products)
            : "x"(codes), "x"(x));
    return sums;
}

/* The multiplier wants one side unsigned, so the codes hand their signs to x. */
INLINE vi vi_dot(vi sum, vi codes, vi x) {
    __m256i products = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes),
                                            _mm256_sign_epi8((__m256i)x, (__m256i)codes));
    return vi_dot_pairs(sum, (vi)products, vi_splat(0x10001));
}

#include "cpu/kernels/kernel_set.h"

const kernel_set AVX2_KERNELS = KERNEL_SET("avx2");
