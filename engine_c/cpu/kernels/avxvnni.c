/* AVX2 with the dot products of AVX-VNNI: Alder Lake and later, efficiency cores included. */
/* portable.c explains these. */
enum {
    QUANT_ROWS = 5,
    FLOAT_ROWS = 6,
    BYTE_BIAS = 128,
    UNPACKED_BLOCKS = 4,
    STREAMS = 8,
    BURST_LINES = 5
};

#include "cpu/kernels/avx.h"

/* These are in assembly, as in avx512.c. Without the prefix they would be encoded for AVX-512. */
INLINE vi vi_dot(vi sum, vi codes, vi x) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
    return sum;
}

INLINE vi vi_dot_pairs(vi sum, vi a, vi b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

#include "cpu/kernels/kernel_set.h"

const kernel_set AVXVNNI_KERNELS = KERNEL_SET("avxvnni");
