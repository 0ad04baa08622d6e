/* Reads a panel's block (see panels.h) for the rows of one vector. A quad is four neighbouring
 * weights of a row: their codes fill one lane, as the dot-product instructions want them. A
 * super-block is read in quarters of 64 weights. */
#pragma once

#include "cpu/block_words.h"

enum { QUARTERS = 4, QUARTER_WEIGHTS = 64, QUARTER_QUADS = 16 };

/* Twice an E2M1 value is an integer, and adding this makes it unsigned. */
enum { E2M1_ZERO = 12 };

/* vi_lookup adds BYTE_BIAS to each entry, so the table takes it off. */
#define E2M1(twice) (int8_t)((twice) + E2M1_ZERO - BYTE_BIAS)
static const int8_t E2M1_CODES[16] = {E2M1(0),  E2M1(1),  E2M1(2),  E2M1(3),  E2M1(4),  E2M1(6),
                                      E2M1(8),  E2M1(12), E2M1(0),  E2M1(-1), E2M1(-2), E2M1(-3),
                                      E2M1(-4), E2M1(-6), E2M1(-8), E2M1(-12)};
#undef E2M1

/* A quantised weight as decode_quad hands it to the dot product. */
typedef struct {
    int bits;
    int zero_point;
} operand;

INLINE operand operand_of(int type) {
    switch (FORMATS[type].code) {
    case CODE_UINT: return (operand){FORMATS[type].code_bits, FORMATS[type].zero_point};
    case CODE_INT8:
    case CODE_IQ4: return (operand){8, BYTE_BIAS};
    case CODE_E2M1: return (operand){5, E2M1_ZERO};
    case CODE_SIGN: return (operand){2, 1};
    case CODE_GRID: {
#ifdef AVX2_DOTS /* There, narrow codes are summed in 16 bits for longer. */
        const int zero_point = FORMATS[type].zero_point;
        return (operand){32 - __builtin_clz(2 * (unsigned)zero_point), zero_point};
#else
        return (operand){8, BYTE_BIAS};
#endif
    }
    case CODE_F32:
    case CODE_F16:
    case CODE_BF16:
    case CODE_E4M3: break;
    }
    __builtin_unreachable();
}

/* Where one vector's lanes start in a panel's block. */
typedef struct {
    const uint8_t *narrow, *words;
} block_view;

INLINE block_view view_of(int type, const uint8_t *block, int vector) {
    return (block_view){
        .narrow = block + imin(2, FORMATS[type].narrow_bytes) * LANES * vector,
        .words = block + PANEL * FORMATS[type].narrow_bytes + 4 * LANES * vector,
    };
}

INLINE vf half_field(block_view at, int index) {
    return vf_load_halves(at.narrow + 2 * PANEL * index);
}

INLINE vi word(block_view at, unsigned index) {
    return vi_load(at.words + (size_t)4 * PANEL * index);
}

INLINE vi nibbles(vi v, bool high) { return high ? vi_high_nibbles(v) : v & 0x0f0f0f0f; }

/* Shifts so that bit `from` comes to bit `to`. One shift does if they are constants. */
INLINE vi moved(vi v, unsigned from, unsigned to) {
    if (!__builtin_constant_p(from)) return vi_shift_left(vi_shift_right(v, (int)from), (int)to);
    return from <= to ? vi_shift_left(v, (int)(to - from)) : vi_shift_right(v, (int)(from - to));
}

/* Returns bit `from` of each byte as its bit `to`. */
INLINE vi byte_bits(vi v, unsigned from, unsigned to) { return moved(v, from, to) & LOW_BIT << to; }

INLINE vi crumbs(vi v, unsigned index) { return vi_shift_right(v, 2 * (int)index) & LOW_TWO_BITS; }

/* Returns quad `q` of the eight that block_words.h packs in the three words from `first` on. */
INLINE vi q3_quad(block_view at, unsigned first, unsigned q) {
    if (q < 6) return vi_shift_right(word(at, first + q / 2), (int)(q % 2 * 3)) & LOW_THREE_BITS;
    return crumbs(word(at, first + q - 6), 3) | byte_bits(word(at, first + 2), q, 2);
}

/* Returns quad `q` of the four that block_words.h packs in the three words from `first` on. */
INLINE vi q6_quad(block_view at, unsigned first, unsigned q) {
    if (q < 3) return word(at, first + q) & 0x3f3f3f3f;
    return (vi_shift_right(word(at, first), 6) & 0x03030303) |
           (vi_shift_right(word(at, first + 1), 4) & 0x0c0c0c0c) |
           (vi_shift_right(word(at, first + 2), 2) & 0x30303030);
}

/* Returns quad `q` of a quarter. A smaller block than a super-block has only quarter 0. The
 * words are numbered as they lie in the type's struct, without its narrow fields. */
INLINE vi decode_quad(int type, block_view at, unsigned quarter, unsigned q) {
    switch ((lb_type)type) {
    case LB_Q8_0: return word(at, q) ^ (int32_t)(BYTE_BIAS * 0x01010101u);
    case LB_Q4_0:
    case LB_Q4_1: return nibbles(word(at, q % 4), q / 4);
    case LB_IQ4_NL: return vi_lookup(IQ4_LEVELS, nibbles(word(at, q % 4), q / 4));
    case LB_NVFP4:
        return vi_lookup(E2M1_CODES, nibbles(word(at, 1 + q / 4 * 2 + q % 2), q / 2 % 2));
    case LB_Q5_0:
    case LB_Q5_1:
        return nibbles(word(at, 1 + q % 4), q / 4) | byte_bits(word(at, 0), quad_bit(q), 4);
    case LB_Q4_K: return nibbles(word(at, 3 + 8 * quarter + q % 8), q / 8);
    case LB_Q5_K:
        return nibbles(word(at, 11 + 8 * quarter + q % 8), q / 8) |
               byte_bits(word(at, 3 + q % 8), 2 * quarter + q / 8, 4);
    case LB_Q6_K: return q6_quad(at, 12 * quarter + q / 4 * 3, q % 4);
    case LB_IQ4_XS:
        return vi_lookup(IQ4_LEVELS,
                         nibbles(word(at, 1 + 8 * quarter + q / 8 * 4 + q % 4), q / 4 % 2));
    case LB_Q2_K: return crumbs(word(at, 4 + quarter / 2 * 8 + q % 8), quarter % 2 * 2 + q / 8);
    case LB_Q3_K: return q3_quad(at, 6 * quarter + q / 8 * 3, q % 8);
    case LB_MXFP4: return vi_lookup(E2M1_CODES, nibbles(word(at, q % 4), q / 4));
    case LB_Q2_0: return crumbs(word(at, q / 4), q % 4);
    case LB_Q1_0: return byte_bits(word(at, 0), quad_bit(q), 1);
    case LB_IQ3_S:
    case LB_IQ3_XXS:
    case LB_IQ2_S:
    case LB_IQ2_XS:
    case LB_IQ2_XXS:
    case LB_IQ1_S:
    case LB_IQ1_M:
    case LB_F32:
    case LB_F16:
    case LB_BF16:
    case LB_FP8:
    case LB_FP8_BLOCK:
    case LB_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}

INLINE vi bits_of(vi v, int from, int count) {
    return vi_shift_right(v, from) & ((1 << count) - 1);
}

/* Decodes one byte of each lane as E4M3. No float on the way is subnormal, which would be slow. */
INLINE vf e4m3_of(vi v, int byte) {
    const vi top = vi_shift_left(v, 24 - 8 * byte);
    /* This moves the exponent's bias from 7 to 127. */
    const vf as_normal = (vf)((vi_shift_right(top, 4) & 0x07f00000) + (120 << 23));
    /* A subnormal's true size is 2 * as_normal - 2^-6, which is the smaller of the two just when
     * the value is subnormal. Negating both turns that minimum into a maximum. */
    const vf negated = vf_max(-as_normal, vf_fma(as_normal, vf_splat(-2), vf_splat(0x1p-6f)));
    return (vf)((vi)negated ^ (~top & INT32_MIN));
}

enum { K_SCALE, K_MIN };

/* Returns what k_scale or k_min does, for each lane. */
INLINE vi k_field(block_view at, int field, int group) {
    const int shift = 8 * (group % 4);
    if (group < 4) return bits_of(word(at, (unsigned)field), shift, 6);
    const vi high = vi_shift_right(word(at, (unsigned)field), 2) & 0x30303030;
    return bits_of(nibbles(word(at, 2), field == K_MIN) | high, shift, 6);
}

/* Returns the integer scale of a group in a super-block. */
INLINE vi group_scale(int type, block_view at, int group) {
    switch (FORMATS[type].scales) {
    case SCALES_K6: return k_field(at, K_SCALE, group);
    case SCALES_INT8: {
        const vi four = word(at, (unsigned)FORMATS[type].scales_at / 4 + (unsigned)group / 4);
        return vi_shift_left(four, 24 - group % 4 * 8) >> 24;
    }
    case SCALES_XS6: {
        const vi low = bits_of(word(at, 0), 4 * group, 4);
        const vi high = bits_of(vi_load_shorts(at.narrow + 2 * PANEL), 2 * group, 2);
        return (low | high << 4) - 32;
    }
    case SCALES_K4: return bits_of(word(at, (unsigned)group / 4), group % 4 * 8, 4);
    case SCALES_Q3: { /* This decodes four scales, which the compiler shares among their groups. */
        const unsigned four = (unsigned)group / 4;
        const vi low = nibbles(word(at, Q3_WORDS + four % 2), four / 2);
        const vi high = moved(word(at, Q3_WORDS + 2), 2 * four, 4) & 0x30303030;
        return vi_shift_left((low | high) ^ 0x20202020, 26 - group % 4 * 8) >> 26;
    }
    case SCALES_GRID: {
        const field_place place = grid_scale_place(type, group * FORMATS[type].group_size / 16);
        const vi doubled = moved(word(at, (unsigned)place.word), (unsigned)place.from, 1);
        return (doubled & ((2 << place.count) - 1)) | 1;
    }
    case SCALES_NONE:
    case SCALES_F32:
    case SCALES_F16:
    case SCALES_E8M0:
    case SCALES_E4M3: break;
    }
    __builtin_unreachable();
}

/* Returns the integer minimum of a group in a super-block that has them. */
INLINE vi group_min(int type, block_view at, int group) {
    switch (FORMATS[type].scales) {
    case SCALES_K6: return k_field(at, K_MIN, group);
    case SCALES_K4: return bits_of(word(at, (unsigned)group / 4), group % 4 * 8 + 4, 4);
    case SCALES_NONE:
    case SCALES_F32:
    case SCALES_F16:
    case SCALES_E8M0:
    case SCALES_E4M3:
    case SCALES_INT8:
    case SCALES_XS6:
    case SCALES_Q3:
    case SCALES_GRID: break;
    }
    __builtin_unreachable();
}

/* Returns the float by which a whole block is scaled. */
INLINE vf block_scale(int type, block_view at) {
    if (type == LB_MXFP4) /* The half undoes the doubling in E2M1_CODES. */
        return (vf)vi_shift_left(vi_load_bytes(at.narrow), 23) * 0.5f;
    if (type != LB_IQ1_M)
        return is_grid(type) ? half_field(at, 0) * GRID_OF(type).unit : half_field(at, 0);
    vi bits = vi_splat(0); /* as in iq1_m_scale */
    UNROLLED (unsigned i = 0; i < 4; i++)
        bits |= moved(word(at, IQ1_M_SCALES + i / 2), i % 2 * 16 + 12, 4 * i) & 15 << 4 * i;
    const half_vector halves = __builtin_convertvector(bits, half_vector);
    return vf_load_halves(&halves) * GRID_OF(type).unit;
}
