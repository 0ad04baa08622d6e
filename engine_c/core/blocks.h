/* Reads the fields of a GGUF block: each weight's code, and the scales that are packed in bits. */
#pragma once

#include "core/formats.h"

INLINE int nibble(const uint8_t nibbles[16], int i) { return nibbles[i % 16] >> i / 16 * 4 & 15; }

INLINE int with_fifth_bit(const uint8_t bits[4], const uint8_t nibbles[16], int i) {
    return nibble(nibbles, i) | (bits[i / 8] >> i % 8 & 1) << 4;
}

INLINE int k_nibble(const uint8_t nibbles[128], int i) {
    return nibbles[i / 64 * 32 + i % 32] >> i / 32 % 2 * 4 & 15;
}

INLINE int k_crumb(const uint8_t crumbs[64], int i) {
    return crumbs[i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3;
}

/* Returns the code of weight `i` in a block. */
INLINE int code_of(int type, const void *block, int i) {
    const q5_0_block *q5_0 = (const q5_0_block *)block;
    const q5_1_block *q5_1 = (const q5_1_block *)block;
    const q5_k_block *q5_k = (const q5_k_block *)block;
    const q6_k_block *q6_k = (const q6_k_block *)block;
    const q3_k_block *q3_k = (const q3_k_block *)block;
    switch ((lb_type)type) {
    case LB_F32: return (int)*(const uint32_t *)block;
    case LB_F16:
    case LB_BF16: return *(const uint16_t *)block;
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
    case LB_IQ4_XS: return nibble(((const iq4_xs_block *)block)->nibbles + i / 32 * 16, i % 32);
    case LB_Q2_K: return k_crumb(((const q2_k_block *)block)->crumbs, i);
    case LB_Q3_K: return k_crumb(q3_k->crumbs, i) | (q3_k->third_bits[i % 32] >> i / 32 & 1) << 2;
    case LB_MXFP4: return nibble(((const mxfp4_block *)block)->nibbles, i);
    case LB_Q2_0: return ((const q2_0_block *)block)->codes[i / 4] >> i % 4 * 2 & 3;
    case LB_Q1_0: return ((const q2_0_block *)block)->codes[i / 8] >> i % 8 & 1;
    case LB_FP8_BLOCK: return ((const fp8_block *)block)->codes[i];
    case LB_IQ3_S:
    case LB_IQ3_XXS:
    case LB_IQ2_S:
    case LB_IQ2_XS:
    case LB_IQ2_XXS:
    case LB_IQ1_S:
    case LB_IQ1_M:
    case LB_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}

/* Returns the value of a weight that is stored as a float of 16 or 32 bits. */
INLINE float float_weight(code_kind code, const void *weight) {
    switch (code) {
    case CODE_F32: return *(const float *)weight;
    case CODE_F16: return from_half(*(const half *)weight);
    case CODE_BF16: return float_from_bits((uint32_t)*(const uint16_t *)weight << 16);
    case CODE_E4M3:
    case CODE_INT8:
    case CODE_UINT:
    case CODE_IQ4:
    case CODE_E2M1:
    case CODE_SIGN:
    case CODE_GRID: break;
    }
    __builtin_unreachable();
}

/* In Q4_K and Q5_K, bytes 0-3 hold the scales of groups 0-3 in their low six bits, and bytes 4-7
 * the minimums. Groups 4-7 have their low nibbles in bytes 8-11, and their top two bits above
 * those. */
INLINE int k_scale(const uint8_t groups[12], int group) {
    const uint8_t *g = groups + group % 4;
    return group < 4 ? g[0] & 63 : (g[8] & 15) | g[0] >> 6 << 4;
}

INLINE int k_min(const uint8_t groups[12], int group) {
    const uint8_t *g = groups + group % 4;
    return group < 4 ? g[4] & 63 : g[8] >> 4 | g[4] >> 6 << 4;
}

/* IQ4_XS splits a group's scale into a nibble and two high bits, and stores it plus 32. */
INLINE int xs_scale(int high_bits, const uint8_t nibbles[4], int group) {
    return ((nibbles[group / 2] >> group % 2 * 4 & 15) | (high_bits >> 2 * group & 3) << 4) - 32;
}

/* Q3_K has its scales' low nibbles in bytes 0-7 and their top two bits in bytes 8-11, and stores
 * each scale plus 32. */
INLINE int q3_scale(const uint8_t groups[12], int group) {
    const int low = groups[group % 8] >> group / 8 * 4 & 15;
    const int high = groups[8 + group % 4] >> group / 4 * 2 & 3;
    return (low | high << 4) - 32;
}
