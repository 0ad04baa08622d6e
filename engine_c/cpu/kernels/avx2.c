/* AVX2 with FMA and F16C: Haswell, Zen and later. */
#include <immintrin.h>

#define LANES 8
#define NARROW_DOTS
#include "cpu/kernels/vector.h"

enum { QUANT_ROWS = 4, FLOAT_ROWS = 6, BYTE_BIAS = 0 };

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }

INLINE float vf_largest(vf v) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_max_ss(x, _mm_movehdup_ps(x))[0];
}

INLINE float vf_total(vf v) {
    __m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    x += _mm_movehl_ps(x, x);
    return x[0] + x[1];
}

INLINE vi vi_round(vf v) { return (vi)_mm256_cvtps_epi32(v); }
INLINE vf vf_load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vi vi_load_shorts(const void *from) {
    return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE void vf_store_halves(void *to, vf v) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vi_store_bytes(void *to, vi v) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                                     _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE vi vi_lookup(const int8_t table[16], vi indices) {
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vi)_mm256_shuffle_epi8(twice, (__m256i)indices);
}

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
