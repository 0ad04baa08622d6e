/* Moves bits within a block's 32-bit words, between GGUF's order and the one that the kernels read.
 * The kernels want each quad, which is four neighbouring weights, in the four bytes of a word. */
#pragma once

#include "core/grids.h"

typedef enum { PACK, UNPACK } direction;

/* Trades the bits under `mask` for those `distance` above them. Doing so twice undoes it. */
INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
    const uint32_t differing = (word ^ word >> distance) & mask;
    return word ^ differing ^ differing << distance;
}

/* Takes a bit for each of 32 weights from their own order to that of quad_bit, or back. */
INLINE uint32_t transpose_bits(uint32_t word) {
    return swap_bits(swap_bits(word, 0x0000cccc, 14), 0x00aa00aa, 7);
}

/* Returns which bit of each byte belongs to quad `q`, in a word with a bit for 32 weights. */
INLINE unsigned quad_bit(unsigned q) { return q % 2 * 4 + q / 2; }

/* Takes two bits for each of 16 weights from their own order to bits 2q and 2q + 1 of the bytes of
 * quad q, or back. */
INLINE uint32_t transpose_crumbs(uint32_t word) {
    return swap_bits(swap_bits(word, 0x0000f0f0, 12), 0x00cc00cc, 6);
}

/* Q6_K keeps four bits of a weight in one place and two in another. Kernels want a group's first
 * three quads (four neighbouring codes) whole, in the low six bits of three words' bytes, and its
 * fourth quad in their top bits. */
enum { Q6_WORDS = 48, LOW_TWO_BITS = 0x03030303 };

INLINE int low_word(int quad) { return quad / 32 * 16 + quad % 16; }
INLINE int low_shift(int quad) { return quad / 16 % 2 * 4; }
INLINE int high_word(int quad) { return 32 + quad / 32 * 8 + quad % 8; }
INLINE int high_shift(int quad) { return quad / 8 % 4 * 2; }

static inline void join_q6_codes(uint32_t *words) {
    uint32_t quads[64];
#pragma GCC unroll 64
    for (int q = 0; q < 64; q++)
        quads[q] = (words[low_word(q)] >> low_shift(q) & 0x0f0f0f0f) |
                   (words[high_word(q)] >> high_shift(q) & LOW_TWO_BITS) << 4;
#pragma GCC unroll 48
    for (int i = 0; i < Q6_WORDS; i++)
        words[i] = quads[i / 3 * 4 + i % 3] | (quads[i / 3 * 4 + 3] >> i % 3 * 2 & LOW_TWO_BITS)
                                                  << 6;
}

static inline void split_q6_codes(uint32_t *words) {
    uint32_t quads[64] = {0};
    uint32_t split[Q6_WORDS] = {0};
    for (int i = 0; i < Q6_WORDS; i++) {
        quads[i / 3 * 4 + i % 3] = words[i] & 0x3f3f3f3f;
        quads[i / 3 * 4 + 3] |= (words[i] >> 6 & LOW_TWO_BITS) << i % 3 * 2;
    }
    for (int q = 0; q < 64; q++) {
        split[low_word(q)] |= (quads[q] & 0x0f0f0f0f) << low_shift(q);
        split[high_word(q)] |= (quads[q] >> 4 & LOW_TWO_BITS) << high_shift(q);
    }
    memcpy(words, split, sizeof split);
}

/* Q3_K keeps two bits of a weight in one place and one in another. Kernels want eight quads in
 * three words. Each word's bytes hold two of the first six. Quads 6 and 7 have their low bits at
 * the top of the first two words, and their third bits at the top of the last. */
enum { Q3_WORDS = 24, LOW_BIT = 0x01010101, LOW_THREE_BITS = 0x07070707 };

static inline void join_q3_codes(uint32_t *words) {
    uint32_t split[Q3_WORDS];
    memcpy(split, words, sizeof split);
#pragma GCC unroll 8
    for (int run = 0; run < 8; run++) {
        uint32_t quads[8];
        for (int q = 0; q < 8; q++)
            quads[q] = (split[8 + run / 4 * 8 + q] >> run % 4 * 2 & LOW_TWO_BITS) |
                       (split[q] >> run & LOW_BIT) << 2;
        const uint32_t third_bits = (quads[6] >> 2 & LOW_BIT) | (quads[7] >> 2 & LOW_BIT) << 1;
        const uint32_t tops[] = {quads[6] & LOW_TWO_BITS, quads[7] & LOW_TWO_BITS, third_bits};
        for (int i = 0; i < 3; i++)
            words[3 * run + i] = quads[2 * i] | quads[2 * i + 1] << 3 | tops[i] << 6;
    }
}

static inline void split_q3_codes(uint32_t *words) {
    uint32_t split[Q3_WORDS] = {0};
    for (int run = 0; run < 8; run++) {
        const uint32_t *three = words + 3 * run;
        for (int q = 0; q < 8; q++) {
            const uint32_t quad =
                q < 6 ? three[q / 2] >> q % 2 * 3 & LOW_THREE_BITS
                      : (three[q - 6] >> 6 & LOW_TWO_BITS) | (three[2] >> q & LOW_BIT) << 2;
            split[8 + run / 4 * 8 + q] |= (quad & LOW_TWO_BITS) << run % 4 * 2;
            split[q] |= (quad >> 2 & LOW_BIT) << run;
        }
    }
    memcpy(words, split, sizeof split);
}

/* Moves four times seven signs and a nibble to where transpose_bits puts four times eight signs.
 * The nibble then stays at the top, in place of the four signs that parity gives. */
INLINE uint32_t move_seven_signs(uint32_t word, direction way) {
    if (way == UNPACK) word = transpose_bits(word);
    uint32_t moved = 0;
    for (int i = 0; i < 4; i++)
        moved |= way == PACK
                     ? ((word >> 7 * i & 127) | (word >> (28 + i) & 1) << 7) << 8 * i
                     : (word >> 8 * i & 127) << 7 * i | (word >> (8 * i + 7) & 1) << (28 + i);
    return way == PACK ? transpose_bits(moved) : moved;
}

/* IQ2_XS has four 16-bit fields for 32 weights. They become the two words of IQ2_XXS, with the
 * indices' ninth bits in place of its scale. */
INLINE void move_iq2_xs_fields(uint32_t two[2], direction way) {
    uint32_t moved[2] = {0};
    if (way == UNPACK) two[1] = transpose_bits(two[1]);
    for (int i = 0; i < 4; i++) {
        if (way == PACK) {
            const uint32_t field = two[i / 2] >> i % 2 * 16 & 0xffff;
            moved[0] |= (field & 255) << 8 * i;
            moved[1] |= (field >> 9 | (field >> 8 & 1) << 7) << 8 * i;
        } else {
            const uint32_t signs = two[1] >> 8 * i & 255;
            const uint32_t field = (two[0] >> 8 * i & 255) | signs >> 7 << 8 | (signs & 127) << 9;
            moved[i / 2] |= field << i % 2 * 16;
        }
    }
    two[0] = moved[0];
    two[1] = way == PACK ? transpose_bits(moved[1]) : moved[1];
}

/* Kernels look up the points i and i + 2 together, and want their high bits 16 apart. */
INLINE void move_grid_bits(int type, uint32_t *words, direction way) {
    for (int i = 0; i < SUPER_BLOCK / BLOCK; i++) {
        if (type == LB_IQ3_S) words[IQ3_S_SIGNS + i] = transpose_bits(words[IQ3_S_SIGNS + i]);
        if (type == LB_IQ2_S) words[IQ2_S_SIGNS + i] = transpose_bits(words[IQ2_S_SIGNS + i]);
        if (type == LB_IQ3_XXS)
            words[IQ3_XXS_SIGNS + i] = move_seven_signs(words[IQ3_XXS_SIGNS + i], way);
        if (type == LB_IQ2_XXS) words[2 * i + 1] = move_seven_signs(words[2 * i + 1], way);
        if (type == LB_IQ2_XS) move_iq2_xs_fields(words + 2 * i, way);
    }
    for (int i = 0; i < 2; i++) {
        if (type == LB_IQ3_S)
            words[IQ3_S_HIGH_BITS + i] = swap_bits(words[IQ3_S_HIGH_BITS + i], 0x0000cccc, 14);
        if (type == LB_IQ2_S)
            words[IQ2_S_HIGH_BITS + i] = swap_bits(words[IQ2_S_HIGH_BITS + i], 0x0000f0f0, 12);
    }
}

/* `words` are those that follow or precede the block's narrow fields. */
INLINE void move_bits(int type, uint32_t *words, direction way) {
    if (is_grid(type)) move_grid_bits(type, words, way);
    if (type == LB_Q6_K) (way == PACK ? join_q6_codes : split_q6_codes)(words);
    if (type == LB_Q3_K) (way == PACK ? join_q3_codes : split_q3_codes)(words);
    if (type == LB_Q5_0 || type == LB_Q5_1) words[0] = transpose_bits(words[0]);
    for (int i = 0; i < 4; i++) {
        if (type == LB_Q2_0) words[i] = transpose_crumbs(words[i]);
        if (type == LB_Q1_0) words[i] = transpose_bits(words[i]);
    }
}
