/* The fields of a block of weights: a code for each, and the scales that are packed in bits. */
#pragma once

#include "core/formats.h"

INLINE int nibble(const uint8_t nibbles[16], int i) { return nibbles[i % 16] >> i / 16 * 4 & 15; }

INLINE int with_fifth_bit(const uint8_t bits[4], const uint8_t nibbles[16], int i) {
    return nibble(nibbles, i) | (bits[i / 8] >> i % 8 & 1) << 4;
}

INLINE int k_nibble(const uint8_t nibbles[128], int i) {
    return nibbles[i / 64 * 32 + i % 32] >> i / 32 % 2 * 4 & 15;
}

/* The bits that stand for weight `i`, in FP8 or a quantised type. */
INLINE int code_of(int type, const void *block, int i) {
    const q5_0_block *q5_0 = (const q5_0_block *)block;
    const q5_1_block *q5_1 = (const q5_1_block *)block;
    const q5_k_block *q5_k = (const q5_k_block *)block;
    const q6_k_block *q6_k = (const q6_k_block *)block;
    switch (type) {
    case LB_FP8: return ((const uint8_t *)block)[i];
    case LB_NVFP4:
        return ((const nvfp4_block *)block)->nibbles[i / 16 * 8 + i % 8] >> i / 8 % 2 * 4 & 15;
    case LB_Q8_0: return (uint8_t)((const q8_0_block *)block)->codes[i];
    case LB_Q4_0:
    case LB_IQ4_NL: return nibble(((const q4_0_block *)block)->nibbles, i);
    case LB_Q4_1: return nibble(((const q4_1_block *)block)->nibbles, i);
    case LB_Q5_0: return with_fifth_bit(q5_0->fifth_bits, q5_0->nibbles, i);
    case LB_Q5_1: return with_fifth_bit(q5_1->fifth_bits, q5_1->nibbles, i);
    case LB_Q4_K: return k_nibble(((const q4_k_block *)block)->nibbles, i);
    case LB_Q5_K: return k_nibble(q5_k->nibbles, i) | (q5_k->fifth_bits[i % 32] >> i / 32 & 1) << 4;
    case LB_Q6_K:
        return (q6_k->nibbles[i / 128 * 64 + i % 64] >> i / 64 % 2 * 4 & 15) |
               (q6_k->high_bits[i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3) << 4;
    default: return nibble(((const iq4_xs_block *)block)->nibbles + i / 32 * 16, i % 32);
    }
}

/* A weight in F32, F16 or BF16. */
INLINE float plain_weight(int type, const void *block) {
    if (type == LB_F32) return *(const float *)block;
    const half bits = *(const half *)block;
    return type == LB_F16 ? from_half(bits) : float_from_bits((uint32_t)bits << 16);
}

INLINE int k_scale(const uint8_t groups[12], int group) {
    const uint8_t *g = groups + group % 4;
    return group < 4 ? g[0] & 63 : (g[8] & 15) | g[0] >> 6 << 4;
}

INLINE int k_min(const uint8_t groups[12], int group) {
    const uint8_t *g = groups + group % 4;
    return group < 4 ? g[4] & 63 : g[8] >> 4 | g[4] >> 6 << 4;
}

INLINE int xs_scale(int high_bits, const uint8_t nibbles[4], int group) {
    return ((nibbles[group / 2] >> group % 2 * 4 & 15) | (high_bits >> 2 * group & 3) << 4) - 32;
}
