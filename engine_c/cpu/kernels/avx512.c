/* AVX-512 with VNNI: Ice Lake, Zen 4 and later. */
#include <immintrin.h>

#define LANES 16
#define HAS_LOOKUP_OF_HALVES
#include "cpu/kernels/vector.h"

/* portable.c explains these. */
enum {
    QUANT_ROWS = 6,
    FLOAT_ROWS = 12,
    BYTE_BIAS = 128,
    UNPACKED_BLOCKS = 2,
    STREAMS = 8,
    BURST_LINES = 5
};

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE float vf_reduce_max(vf v) { return _mm512_reduce_max_ps(v); }
INLINE float vf_reduce_add(vf v) { return _mm512_reduce_add_ps(v); }
INLINE vi vi_round(vf v) { return (vi)_mm512_cvtps_epi32(v); }
INLINE vf vf_load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vi vi_load_shorts(const void *from) {
    return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE vi vi_load_bytes(const void *from) {
    return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE void vf_store_halves(void *to, vf v) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vi_store_bytes(void *to, vi v) {
    _mm_storeu_si128(to, _mm512_cvtsepi32_epi8((__m512i)v));
}

INLINE vi vi_lookup(const int8_t table[16], vi indices) {
    __m128i biased = _mm_xor_si128(_mm_loadu_si128((const void *)table), _mm_set1_epi8(-BYTE_BIAS));
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(biased), (__m512i)indices);
}

/* A permutation looks up 64 entries, and the indices' higher bits then choose among the results.
 * That is several times faster than a gather. */
INLINE vi vi_lookup_halves(const uint16_t *table, int count, vi indices) {
    __m512i pending[6]; /* Entry n is the result for 64 << n entries that still awaits its pair. */
#pragma GCC unroll 32
    for (int part = 0; part < count / 64; part++) {
        const uint16_t *entries = table + 64 * part;
        __m512i found = _mm512_permutex2var_epi16(_mm512_loadu_si512(entries), (__m512i)indices,
                                                  _mm512_loadu_si512(entries + 32));
        const int merges = __builtin_ctz(~(unsigned)part);
        UNROLLED (int n = 0; n < merges; n++) {
            const __mmask32 is_later =
                _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16((short)(64 << n)));
            found = _mm512_mask_blend_epi16(is_later, pending[n], found);
        }
        pending[merges] = found;
    }
    return (vi)pending[__builtin_ctz((unsigned)count / 64)];
}

/* With the intrinsics, GCC copies each sum to another register and back. */
INLINE vi vi_dot(vi sum, vi codes, vi x) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
    return sum;
}

INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "cpu/kernels/kernel_set.h"

const kernel_set AVX512_KERNELS = KERNEL_SET("avx512");
