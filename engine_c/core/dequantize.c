/* What each weight type means: the plain definition that the kernels are tested against. */
#include "core/blocks.h"
#include "core/grids.h"

static float from_e4m3(uint8_t byte) {
    const int exponent = byte >> 3 & 15;
    const int mantissa = byte & 7;
    const int steps = exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
    const float magnitude = (float)steps * 0x1p-9f; /* the smallest subnormal */
    return byte & 128 ? -magnitude : magnitude;
}

static float from_e2m1(int code) {
    static const float MAGNITUDES[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return code & 8 ? -MAGNITUDES[code & 7] : MAGNITUDES[code & 7];
}

typedef union {
    uint8_t fp8[4];
    nvfp4_block nvfp4;
    float f32;
    half f16;
    q8_0_block q8_0;
    q4_0_block q4_0;
    q4_1_block q4_1;
    q5_0_block q5_0;
    q5_1_block q5_1;
    q4_k_block q4_k;
    q5_k_block q5_k;
    q6_k_block q6_k;
    iq4_xs_block iq4_xs;
    q2_k_block q2_k;
    q3_k_block q3_k;
    mxfp4_block mxfp4;
    q2_0_block q2_0;
    fp8_block fp8_block;
} any_block;

#define CHECK_FITS(name, columns, bytes, ...)                                                      \
    static_assert(bytes <= sizeof(any_block), "any_block has no room for " #name);
WEIGHT_TYPES(CHECK_FITS)
#undef CHECK_FITS

INLINE float decode_weight(int type, const any_block *b, int i) {
    const int code = code_of(type, b, i);
    const int group = i / BLOCK;
    switch ((lb_type)type) {
    case LB_F32:
    case LB_F16:
    case LB_BF16: return float_weight(FORMATS[type].code, b);
    case LB_FP8: return from_e4m3((uint8_t)code);
    case LB_NVFP4: return from_e4m3(b->nvfp4.groups[i / 16]) * from_e2m1(code);
    case LB_Q8_0: return from_half(b->q8_0.scale) * (int8_t)code;
    case LB_Q4_0: return from_half(b->q4_0.scale) * (float)(code - 8);
    case LB_IQ4_NL: return from_half(b->q4_0.scale) * IQ4_LEVELS[code];
    case LB_Q4_1: return from_half(b->q4_1.scale) * (float)code + from_half(b->q4_1.min);
    case LB_Q5_0: return from_half(b->q5_0.scale) * (float)(code - 16);
    case LB_Q5_1: return from_half(b->q5_1.scale) * (float)code + from_half(b->q5_1.min);
    case LB_Q4_K:
    case LB_Q5_K: /* A Q5_K block starts as a Q4_K block does. */
        return from_half(b->q4_k.scale) * (float)k_scale(b->q4_k.groups, group) * (float)code -
               from_half(b->q4_k.min_scale) * (float)k_min(b->q4_k.groups, group);
    case LB_Q6_K: return from_half(b->q6_k.scale) * b->q6_k.groups[i / 16] * (float)(code - 32);
    case LB_IQ4_XS: {
        const int scale = xs_scale(b->iq4_xs.group_high_bits, b->iq4_xs.group_nibbles, group);
        return from_half(b->iq4_xs.scale) * (float)scale * IQ4_LEVELS[code];
    }
    case LB_Q2_K:
        return from_half(b->q2_k.scale) * (float)(b->q2_k.groups[i / 16] & 15) * (float)code -
               from_half(b->q2_k.min_scale) * (float)(b->q2_k.groups[i / 16] >> 4);
    case LB_Q3_K:
        return from_half(b->q3_k.scale) * (float)(q3_scale(b->q3_k.groups, i / 16) * (code - 4));
    case LB_MXFP4: return ldexpf(from_e2m1(code), b->mxfp4.exponent - 127);
    case LB_Q2_0: return from_half(b->q2_0.scale) * (float)(code - 1);
    case LB_Q1_0: return from_half(b->q2_0.scale) * (float)(2 * code - 1);
    case LB_FP8_BLOCK: return b->fp8_block.scale * from_e4m3((uint8_t)code);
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

static void decode_grid_block(int type, const any_block *block, float *out) {
    const grid_spec *grid = &GRID_OF(type);
    const format f = FORMATS[type];
    uint32_t words[MAX_GRID_WORDS];
    memcpy(words, (const uint8_t *)block + f.narrow_bytes, (size_t)(f.bytes - f.narrow_bytes));
    const float scale = grid->unit * from_half(type == LB_IQ1_M ? iq1_m_scale(words) : block->f16);
    for (int quad = 0; quad < SUPER_BLOCK / 4; quad++) {
        const uint16_t point = grid->points[grid_index(type, words, quad / 4, quad % 4)];
        const int signs = grid_signs(type, words, quad / 4, quad % 4);
        const float group_scale = scale * (float)grid_scale(type, words, quad / 4);
        for (int i = 4 * quad; i < 4 * quad + 4; i++) {
            const int level = grid_level(point, grid->width, i % grid->width);
            out[i] = group_scale * grid->values[level + GRID_SIGN * (signs >> i % 8 & 1)];
        }
    }
}

INLINE void decode_blocks(int type, const uint8_t *blocks, int count, float *out) {
    const format f = FORMATS[type];
    for (int index = 0; index < count / f.columns; index++, out += f.columns) {
        any_block block; /* an aligned copy */
        memcpy(&block, blocks + (size_t)index * (size_t)f.bytes, (size_t)f.bytes);
        if (is_grid(type)) decode_grid_block(type, &block, out);
        else
            for (int i = 0; i < f.columns; i++) out[i] = decode_weight(type, &block, i);
    }
}

void dequantize(int type, const void *header, const void *blocks, int count, float *out) {
    switch (type) {
#define DECODE(name, ...)                                                                          \
    case LB_##name: decode_blocks(LB_##name, blocks, count, out); break;
        WEIGHT_TYPES(DECODE)
#undef DECODE
    }
    if (!header_bytes(type)) return;
    float scale;
    memcpy(&scale, header, sizeof scale);
    for (int i = 0; i < count; i++) out[i] *= scale;
}
