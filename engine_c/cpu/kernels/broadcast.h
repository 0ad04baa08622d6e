/* Multiplies by one element of an input row. Most kernel sets broadcast it to every lane. One that
 * defines BY_LANE supplies these itself: it loads a whole vector, and its instructions name the
 * lane. */
#pragma once

#ifdef BY_LANE
enum { COLUMNS_AT_ONCE = LANES };
#else
enum { COLUMNS_AT_ONCE = 1 };

INLINE vf vf_fma_by(vf a, const float *x, int i, vf sum) { return vf_fma(a, vf_splat(x[i]), sum); }

#ifndef AVX2_DOTS
INLINE vi vi_dot_by(vi sum, vi codes, const int8_t *x, int quad) {
    return vi_dot(sum, codes, vi_splat_word(x + 4 * quad));
}
#endif

/* Adds the low half of each lane times x[i], and the high half times x[i + 1]. */
INLINE vi vi_dot_pair_by(vi sum, vi pairs, const int16_t *x, int i) {
    return vi_dot_pairs(sum, pairs, vi_splat_word(x + i));
}
#endif
