/* The vector operations that the 256-bit kernel sets share. Each adds its own dot products. */
#pragma once

#include <immintrin.h>

#define LANES 8
#include "cpu/kernels/vector.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }

INLINE float vf_reduce_max(vf v) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_max_ss(x, _mm_movehdup_ps(x))[0];
}

INLINE float vf_reduce_add(vf v) {
    __m128 x = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    x += _mm_movehl_ps(x, x);
    return x[0] + x[1];
}

INLINE vi vi_round(vf v) { return (vi)_mm256_cvtps_epi32(v); }
INLINE vf vf_load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vi vi_load_shorts(const void *from) {
    return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE vi vi_load_bytes(const void *from) {
    return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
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
    __m128i biased = _mm_xor_si128(_mm_loadu_si128((const void *)table), _mm_set1_epi8(-BYTE_BIAS));
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(biased), (__m256i)indices);
}
