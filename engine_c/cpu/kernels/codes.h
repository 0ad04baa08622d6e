/* Reads a panel's block (see panels.h) for the rows of one vector. A "quad" is four neighbouring
 * weights of a row: their codes fill one lane, as the dot-product instructions want them. */
#pragma once

typedef struct {
    int bits;     /* of a code as vi_dot sees it */
    int zero;     /* the code that stands for zero */
    bool has_min; /* or, instead, an offset stored in the block */
    int group;    /* weights that share a scale */
} coding;

static const coding CODINGS[LB_TYPE_COUNT] = {
    [LB_Q8_0] = {8, BYTE_BIAS, false, 32},
    [LB_IQ4_NL] = {8, BYTE_BIAS, false, 32},
    [LB_Q4_0] = {4, 8, false, 32},
    [LB_Q4_1] = {4, 0, true, 32},
    [LB_Q5_0] = {5, 16, false, 32},
    [LB_Q5_1] = {5, 0, true, 32},
    [LB_Q4_K] = {4, 0, true, 32},
    [LB_Q5_K] = {5, 0, true, 32},
    [LB_NVFP4] = {5, 12, false, 16},
    [LB_Q6_K] = {6, 32, false, 16},
    [LB_IQ4_XS] = {8, BYTE_BIAS, false, 32},
};

/* Twice an E2M1 value, plus 12, once vi_lookup has added its bias. */
#define E2M1(twice) (int8_t)((twice) + 12 - BYTE_BIAS)
static const int8_t E2M1_CODES[16] = {E2M1(0),  E2M1(1),  E2M1(2),  E2M1(3),  E2M1(4),  E2M1(6),
                                      E2M1(8),  E2M1(12), E2M1(0),  E2M1(-1), E2M1(-2), E2M1(-3),
                                      E2M1(-4), E2M1(-6), E2M1(-8), E2M1(-12)};

typedef struct {
    const uint8_t *halves, *words;
} lanes;

INLINE lanes lanes_of(int type, const uint8_t *block, int vector) {
    return (lanes){block + 2 * LANES * vector,
                   block + 2 * PANEL * FORMATS[type].halves + 4 * LANES * vector};
}

INLINE vf half_field(lanes at, int index) { return vf_load_halves(at.halves + 2 * PANEL * index); }
INLINE vi word(lanes at, unsigned index) { return vi_load(at.words + (size_t)4 * PANEL * index); }
INLINE vi nibbles(vi v, bool high) { return high ? vi_high_nibbles(v) : v & 0x0f0f0f0f; }

/* Moves bit `from` of each byte to just above the low nibble. */
INLINE vi fifth_bits(vi v, unsigned from) {
    v = __builtin_constant_p(from) && from <= 4 ? vi_shift_left(v, 4 - (int)from)
        : __builtin_constant_p(from)            ? vi_shift_right(v, (int)from - 4)
                                                : vi_shift_left(vi_shift_right(v, (int)from), 4);
    return v & 0x10101010;
}

/* Quad `q` of the four in three words from `first` on; see panels.c. */
INLINE vi sixes(lanes at, unsigned first, unsigned q) {
    if (q < 3) return word(at, first + q) & 0x3f3f3f3f;
    return (vi_shift_right(word(at, first), 6) & 0x03030303) |
           (vi_shift_right(word(at, first + 1), 4) & 0x0c0c0c0c) |
           (vi_shift_right(word(at, first + 2), 2) & 0x30303030);
}

/* Quad `q` of the 64 weights numbered `span`; a block of 32 has only span 0. */
INLINE vi codes_of(int type, lanes at, unsigned span, unsigned q) {
    switch (type) {
    case LB_Q8_0: return word(at, q) ^ (int32_t)(BYTE_BIAS * 0x01010101u);
    case LB_Q4_0:
    case LB_Q4_1: return nibbles(word(at, q % 4), q / 4);
    case LB_IQ4_NL: return vi_lookup(IQ4_LEVELS, nibbles(word(at, q % 4), q / 4));
    case LB_NVFP4:
        return vi_lookup(E2M1_CODES, nibbles(word(at, 1 + q / 4 * 2 + q % 2), q / 2 % 2));
    case LB_Q5_0:
    case LB_Q5_1: return nibbles(word(at, 1 + q % 4), q / 4) | fifth_bits(word(at, 0), q);
    case LB_Q4_K: return nibbles(word(at, 3 + 8 * span + q % 8), q / 8);
    case LB_Q5_K:
        return nibbles(word(at, 11 + 8 * span + q % 8), q / 8) |
               fifth_bits(word(at, 3 + q % 8), 2 * span + q / 8);
    case LB_Q6_K: return sixes(at, 12 * span + q / 4 * 3, q % 4);
    default:
        return vi_lookup(IQ4_LEVELS,
                         nibbles(word(at, 1 + 8 * span + q / 8 * 4 + q % 4), q / 4 % 2));
    }
}

INLINE vi bits_of(vi v, int from, int count) {
    return vi_shift_right(v, from) & ((1 << count) - 1);
}

/* One byte of each lane as E4M3. No float on the way is subnormal, which would be slow. */
INLINE vf e4m3_of(vi v, int byte) {
    const vi top = vi_shift_left(v, 24 - 8 * byte);
    const vf as_normal = (vf)((vi_shift_right(top, 4) & 0x07f00000) + (120 << 23));
    /* Below 2^-6 the second is the true size, and above it is the larger. Both are negated. */
    const vf negated = vf_max(-as_normal, vf_fma(as_normal, vf_splat(-2), vf_splat(0x1p-6f)));
    return (vf)((vi)negated ^ (~top & INT32_MIN));
}

/* Q4_K and Q5_K: a group's scale (field 0) or minimum (field 1). */
INLINE vi k_field(lanes at, int field, int group) {
    const int byte = 8 * (group % 4);
    if (group < 4) return bits_of(word(at, (unsigned)field), byte, 6);
    const vi high = vi_shift_right(word(at, (unsigned)field), 2) & 0x30303030;
    return bits_of(nibbles(word(at, 2), field) | high, byte, 6);
}

/* The integer scale of a group in a super-block. */
INLINE vi group_scale(int type, lanes at, int group) {
    switch (type) {
    case LB_Q6_K:
        return vi_shift_left(word(at, 48 + (unsigned)group / 4), 24 - group % 4 * 8) >> 24;
    case LB_IQ4_XS:
        return (bits_of(word(at, 0), 4 * group, 4) |
                bits_of(vi_load_shorts(at.halves + 2 * PANEL), 2 * group, 2) << 4) -
               32;
    default: return k_field(at, 0, group);
    }
}
