/* The kernels on the compiler's own 128-bit vectors, for any CPU. This file also defines what
 * each operation of a kernel set must do. */
#define LANES 4
#include "cpu/kernels/vector.h"

enum {
    QUANT_ROWS = 2,      /* input rows in a register tile, for quantised weights */
    FLOAT_ROWS = 4,      /* input rows in a register tile, for float weights */
    BYTE_BIAS = 0,       /* added to signed codes before vi_dot: 128 if it wants them unsigned */
    UNPACKED_BLOCKS = 4, /* super-blocks that a prefill unpacks at a time */
    STREAMS = 8,         /* prefetch streams: 4 or 8 */
    BURST_LINES = 5,     /* cache lines from one stream, before the next has its turn */
};

#define EACH_LANE for (int i = 0; i < LANES; i++)

INLINE vf vf_fma(vf a, vf b, vf c) {
#ifdef __FP_FAST_FMAF
    EACH_LANE c[i] = fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE vf vf_max(vf a, vf b) { return vf_select(a > b, a, b); }
INLINE float vf_reduce_max(vf v) { return fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3])); }
INLINE float vf_reduce_add(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }

/* Rounds to nearest, for magnitudes below 2^22. */
INLINE vi vi_round(vf v) { return (vi)((vu)(v + 0x1.8p23f) - bits_of_float(0x1.8p23f)); }

/* Loads 16-bit integers, and extends them with zeros. */
INLINE vi vi_load_shorts(const void *from) {
    half_vector shorts;
    memcpy(&shorts, from, sizeof shorts);
    return __builtin_convertvector(shorts, vi);
}

/* Loads 8-bit integers, and extends them with zeros. */
INLINE vi vi_load_bytes(const void *from) {
    uint8_t __attribute__((vector_size(LANES))) bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, vi);
}

INLINE vf vf_load_halves(const void *from) {
    const vi h = vi_load_shorts(from); /* from_half explains the constants. */
    const vi bits = (h & 0x7fff) << 13;
    const vf magnitude =
        vf_select((h & 0x7c00) == 0x7c00, (vf)(bits | 0x7f800000), (vf)bits * 0x1p112f);
    return (vf)((vi)magnitude | vi_shift_left(h & 0x8000, 16));
}

INLINE void vf_store_halves(void *to, vf v) { EACH_LANE((half *)to)[i] = to_half(v[i]); }
INLINE void vi_store_bytes(void *to, vi v) { EACH_LANE((int8_t *)to)[i] = (int8_t)v[i]; }

/* Each byte of `indices` becomes its entry in the table, plus BYTE_BIAS. */
INLINE vi vi_lookup(const int8_t table[16], vi indices) {
    int8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return vi_load(bytes);
}

/* Adds to each lane the products of its two pairs of signed 16-bit halves. */
INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    return sum + (vi_shift_left(a, 16) >> 16) * (vi_shift_left(b, 16) >> 16) +
           (a >> 16) * (b >> 16);
}

/* Adds to each lane the products of its four pairs of bytes. No byte of x is -128. */
INLINE vi vi_dot(vi sum, vi codes, vi x) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    shorts even = ((shorts)vi_shift_left(codes, 8) >> 8) * ((shorts)vi_shift_left(x, 8) >> 8);
    shorts odd = ((shorts)codes >> 8) * ((shorts)x >> 8);
    return vi_dot_pairs(sum, (vi)(even + odd), vi_splat(0x10001));
}

#include "cpu/kernels/kernel_set.h"

const kernel_set PORTABLE_KERNELS = KERNEL_SET("portable");
