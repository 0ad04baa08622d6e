/* The IQ1, IQ2 and IQ3 types. Their blocks have no code for each weight: an index picks four or
 * eight magnitudes at once from a grid of points, and the signs lie apart.
 *
 * The functions here read a block's 32-bit `words`, which follow its F16 scale. They name a quad,
 * which is four neighbouring weights, as number `t` (0-3) of the sixteen weights `g` (0-15). Only
 * `g` chooses a word, so a GPU can keep the block in registers while `t` varies by lane. */
#pragma once

#include "core/formats.h"
#include "core/grid_points.h"

typedef struct {
    const uint16_t *points;
    int count;         /* of points */
    int width;         /* weights in a point */
    float unit;        /* A weight is unit * the block's scale * its group's scale * its value. */
    int8_t values[16]; /* by level, plus GRID_SIGN if the weight's sign bit is set */
} grid_spec;

enum { GRID_SIGN = 8 };

/* These are in the order of lb_type. IQ1's magnitudes are -1, 0 and 1, and its sign bits move them
 * up or down by an eighth. */
/* clang-format off */
TABLE grid_spec GRIDS[] = {
    {IQ3_S_POINTS,   512, 4, 1,      {1, 3,  5,  7,  9, 11, 13, 15, -1, -3,  -5,  -7,  -9, -11, -13, -15}},
    {IQ3_XXS_POINTS, 256, 4, 0.5f,   {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}},
    {IQ2_S_POINTS,  1024, 8, 0.125f, { 8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}},
    {IQ2_XS_POINTS,  512, 8, 0.125f, { 8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}},
    {IQ2_XXS_POINTS, 256, 8, 0.125f, { 8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43}},
    {IQ1_POINTS,    2048, 8, 0.125f, {-7,  1,  9, 0, 0, 0, 0, 0, -9,  -1,   7}},
    {IQ1_POINTS,    2048, 8, 0.125f, {-7,  1,  9, 0, 0, 0, 0, 0, -9,  -1,   7}},
};
/* clang-format on */

#define GRID_OF(type) GRIDS[(type) - LB_IQ3_S]

/* The CUDA back end calls these functions while it compiles. */
#ifdef __cplusplus
#define CONSTEXPR INLINE constexpr
#else
#define CONSTEXPR INLINE
#endif

/* Where a block's parts start, in words. Most start with the low bytes of their indices. */
enum {
    IQ3_S_HIGH_BITS = 16, /* one for each index */
    IQ3_S_SIGNS = 18,
    IQ3_S_SCALES = 26,
    IQ3_XXS_SIGNS = 16, /* each four times seven signs, and a scale */
    IQ2_S_SIGNS = 8,
    IQ2_S_HIGH_BITS = 16, /* two for each index */
    IQ2_S_SCALES = 18,
    IQ2_XS_SCALES = 16, /* They follow 16-bit fields of an index and seven signs. */
    IQ1_HIGH_BITS = 8,  /* three for each index, among the signs and IQ1_S's scales */
    IQ1_M_SCALES = 12,  /* Each 16 bits hold four scales, and a nibble of the block's scale. */
    MAX_GRID_WORDS = 27,
};

CONSTEXPR int bit_field(uint32_t word, int from, int count) {
    return (int)(word >> from & ((1u << count) - 1));
}

/* Returns the index of the point that holds a quad. */
INLINE int grid_index(int type, const uint32_t *words, int g, int t) {
    const int octet = g % 2 * 2 + t / 2; /* of the four in 32 weights */
    if (type == LB_IQ3_XXS) return bit_field(words[g], 8 * t, 8);
    if (type == LB_IQ3_S)
        return bit_field(words[g], 8 * t, 8) |
               bit_field(words[IQ3_S_HIGH_BITS + g / 8], g % 8 * 4 + t, 1) << 8;
    if (type == LB_IQ2_XS) return bit_field(words[g], t / 2 * 16, 9);
    /* In IQ2_XXS, words of indices alternate with words like those of IQ3_XXS's signs. */
    if (type == LB_IQ2_XXS) return bit_field(words[g / 2 * 2], 8 * octet, 8);

    const int low = bit_field(words[g / 2], 8 * octet, 8);
    if (type == LB_IQ2_S)
        return low | bit_field(words[IQ2_S_HIGH_BITS + g / 8], g / 2 % 4 * 8 + 2 * octet, 2) << 8;
    const int stride = type == LB_IQ1_S ? 3 : 4;
    return low | bit_field(words[IQ1_HIGH_BITS + g / 4], g / 2 % 2 * 16 + stride * octet, 3) << 8;
}

/* An even number of eight signs is set, so seven of them give the eighth. */
INLINE int with_parity(int seven) {
    const int folded = (seven ^ seven >> 4) & 15;
    return seven | (0x6996 >> folded & 1) << 7;
}

/* Returns the sign bits of the eight weights among which a quad lies. */
INLINE int grid_signs(int type, const uint32_t *words, int g, int t) {
    const int octet = g % 2 * 2 + t / 2;
    if (type == LB_IQ3_S) return bit_field(words[IQ3_S_SIGNS + g / 2], 8 * octet, 8);
    if (type == LB_IQ2_S) return bit_field(words[IQ2_S_SIGNS + g / 2], 8 * octet, 8);
    if (type == LB_IQ3_XXS)
        return with_parity(bit_field(words[IQ3_XXS_SIGNS + g / 2], 7 * octet, 7));
    if (type == LB_IQ2_XXS) return with_parity(bit_field(words[g | 1], 7 * octet, 7));
    if (type == LB_IQ2_XS) return with_parity(bit_field(words[g], t / 2 * 16 + 9, 7));
    const int at = type == LB_IQ1_S ? 15 : 4 * octet + 3;
    return 255 * bit_field(words[IQ1_HIGH_BITS + g / 4], g / 2 % 2 * 16 + at, 1);
}

typedef struct {
    int word, from, count;
} field_place;

/* Says where the scale of the sixteen weights `g` lies. The number s there stands for 2s + 1. */
INLINE field_place grid_scale_place(int type, int g) {
    field_place place = {0, 0, 4};
    if (type == LB_IQ3_S) {
        place.word = IQ3_S_SCALES;
        place.from = g / 2 * 4;
    } else if (type == LB_IQ3_XXS || type == LB_IQ2_XXS) {
        place.word = type == LB_IQ3_XXS ? IQ3_XXS_SIGNS + g / 2 : g | 1;
        place.from = 28;
    } else if (type == LB_IQ2_S || type == LB_IQ2_XS) {
        place.word = (type == LB_IQ2_S ? IQ2_S_SCALES : IQ2_XS_SCALES) + g / 8;
        place.from = g % 8 * 4;
    } else {
        place.word = type == LB_IQ1_S ? IQ1_HIGH_BITS + g / 4 : IQ1_M_SCALES + g / 8;
        place.from = type == LB_IQ1_S ? g / 2 % 2 * 16 + 12 : g / 4 % 2 * 16 + g % 4 * 3;
        place.count = 3;
    }
    return place;
}

INLINE int grid_scale(int type, const uint32_t *words, int g) {
    const field_place place = grid_scale_place(type, g);
    return 2 * bit_field(words[place.word], place.from, place.count) + 1;
}

/* Returns IQ1_M's F16 scale, which is scattered among the scales of its groups. */
INLINE half iq1_m_scale(const uint32_t *words) {
    int bits = 0;
    for (int i = 0; i < 4; i++)
        bits |= bit_field(words[IQ1_M_SCALES + i / 2], i % 2 * 16 + 12, 4) << 4 * i;
    return (half)bits;
}

/* Returns the level of weight `i` in a point of `width` weights. */
CONSTEXPR int grid_level(uint16_t point, int width, int i) {
    const int nibble = bit_field(point, i % 2 * 8 + i / 2 % 2 * 4, 4);
    return width == 4 ? nibble : nibble >> i / 4 * 2 & 3;
}
