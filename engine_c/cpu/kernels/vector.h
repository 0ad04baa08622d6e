/* The vector types, and the operations that are the same on every instruction set.
 *
 * A kernel set defines LANES, includes this file, supplies the operations that C has no operator
 * for (portable.c lists them; broadcast.h and grids.h have the optional ones), and includes
 * kernel_set.h. */
#pragma once

#include "cpu/kernels.h"

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t half_vector __attribute__((vector_size(2 * LANES)));

/* A panel is two vectors wide. */
enum { VECTORS = 2, PANEL = VECTORS * LANES };

#define UNROLLED _Pragma("GCC unroll 16") for
#define EACH_VECTOR UNROLLED (int v = 0; v < VECTORS; v++)

INLINE vf vf_load(const void *from) {
    vf v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE vi vi_load(const void *from) { return (vi)vf_load(from); }
INLINE void vf_store(void *to, vf v) { memcpy(to, &v, sizeof v); }
INLINE vf vf_splat(float x) { return x - (vf){0}; }
INLINE vi vi_splat(int32_t x) { return x + (vi){0}; }
INLINE vf vf_from_ints(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf vf_abs(vf v) { return (vf)((vi)v & INT32_MAX); }
INLINE vf vf_select(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vi vi_shift_left(vi v, int bits) { return (vi)((vu)v << bits); }
INLINE vi vi_shift_right(vi v, int bits) { return (vi)((vu)v >> bits); }

INLINE vi vi_high_nibbles(vi v) {
#ifdef __x86_64__ /* x86 cannot shift bytes. */
    return vi_shift_right(v, 4) & 0x0f0f0f0f;
#else
    return (vi)((uint8_t __attribute__((vector_size(sizeof v))))v >> 4);
#endif
}

/* Returns the four bytes at `from`, in every lane. */
INLINE vi vi_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return vi_splat(word);
}

/* Returns lanes whose 16-bit halves are `low` and `high`. */
INLINE vi vi_pair(vi low, vi high) { return (low & 0xffff) | vi_shift_left(high, 16); }

/* Returns the first `count` lanes of `v`, and `fill` in the others. */
INLINE vf vf_first(vf v, int count, float fill) {
    static const int32_t INDICES[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vf_select(vi_load(INDICES) < count, v, vf_splat(fill));
}
