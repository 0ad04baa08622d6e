/* What each weight type means: the plain definition that the kernels are tested against. */
#include "core/formats.h"

static int nibble(const uint8_t nibbles[16], int i) { return nibbles[i % 16] >> i / 16 * 4 & 15; }

static int fifth_bit(const uint8_t bits[4], int i) { return (bits[i / 8] >> i % 8 & 1) << 4; }

static float k_weight(const q4_k_block *head, int group, int code) {
    const uint8_t *g = head->groups + group % 4;
    int scale = group < 4 ? g[0] & 63 : (g[8] & 15) | g[0] >> 6 << 4;
    int min = group < 4 ? g[4] & 63 : g[8] >> 4 | g[4] >> 6 << 4;
    return from_half(head->scale) * (float)scale * (float)code -
           from_half(head->min_scale) * (float)min;
}

static int k_nibble(const uint8_t nibbles[128], int i) {
    return nibbles[i / 64 * 32 + i % 32] >> i / 32 % 2 * 4 & 15;
}

static float from_e4m3(uint8_t byte) {
    const int exponent = byte >> 3 & 15, mantissa = byte & 7;
    const float size = (float)(exponent ? (8 + mantissa) << (exponent - 1) : mantissa) * 0x1p-9f;
    return byte & 128 ? -size : size;
}

static float from_e2m1(int code) {
    static const float SIZES[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return code & 8 ? -SIZES[code & 7] : SIZES[code & 7];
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
} any_block;

INLINE float weight(int type, const any_block *b, int i) {
    switch (type) {
    case LB_F32: return b->f32;
    case LB_F16: return from_half(b->f16);
    case LB_BF16: return float_from_bits((uint32_t)b->f16 << 16);
    case LB_FP8: return from_e4m3(b->fp8[i]);
    case LB_NVFP4:
        return from_e4m3(b->nvfp4.groups[i / 16]) *
               from_e2m1(b->nvfp4.nibbles[i / 16 * 8 + i % 8] >> i / 8 % 2 * 4 & 15);
    case LB_Q8_0: return from_half(b->q8_0.scale) * b->q8_0.codes[i];
    case LB_Q4_0: return from_half(b->q4_0.scale) * (float)(nibble(b->q4_0.nibbles, i) - 8);
    case LB_IQ4_NL: return from_half(b->q4_0.scale) * IQ4_LEVELS[nibble(b->q4_0.nibbles, i)];
    case LB_Q4_1:
        return from_half(b->q4_1.scale) * (float)nibble(b->q4_1.nibbles, i) +
               from_half(b->q4_1.min);
    case LB_Q5_0: {
        int code = nibble(b->q5_0.nibbles, i) | fifth_bit(b->q5_0.fifth_bits, i);
        return from_half(b->q5_0.scale) * (float)(code - 16);
    }
    case LB_Q5_1: {
        int code = nibble(b->q5_1.nibbles, i) | fifth_bit(b->q5_1.fifth_bits, i);
        return from_half(b->q5_1.scale) * (float)code + from_half(b->q5_1.min);
    }
    case LB_Q4_K: return k_weight(&b->q4_k, i / 32, k_nibble(b->q4_k.nibbles, i));
    case LB_Q5_K: { /* starts as a Q4_K block does */
        int high = b->q5_k.fifth_bits[i % 32] >> i / 32 & 1;
        return k_weight(&b->q4_k, i / 32, k_nibble(b->q5_k.nibbles, i) | high << 4);
    }
    case LB_Q6_K: {
        int low = b->q6_k.nibbles[i / 128 * 64 + i % 64] >> i / 64 % 2 * 4 & 15;
        int high = b->q6_k.high_bits[i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3;
        return from_half(b->q6_k.scale) * b->q6_k.groups[i / 16] * (float)((low | high << 4) - 32);
    }
    default: {
        const iq4_xs_block *xs = &b->iq4_xs;
        int group = i / 32, low = xs->group_nibbles[group / 2] >> group % 2 * 4 & 15;
        int scale = (low | (xs->group_high_bits >> 2 * group & 3) << 4) - 32;
        return from_half(xs->scale) * (float)scale *
               IQ4_LEVELS[nibble(xs->nibbles + 16 * group, i % 32)];
    }
    }
}

INLINE void decode(int type, const uint8_t *blocks, int count, float *out) {
    const format f = FORMATS[type];
    for (int index = 0; index < count / f.columns; index++) {
        any_block block;
        memcpy(&block, blocks + (size_t)index * (size_t)f.bytes, (size_t)f.bytes);
        for (int i = 0; i < f.columns; i++) *out++ = weight(type, &block, i);
    }
}

void dequantize(int type, const void *header, const void *blocks, int count, float *out) {
    switch (type) {
#define DECODE(type)                                                                               \
    case type: decode(type, blocks, count, out); break;
        EACH_TYPE(DECODE)
#undef DECODE
    }
    if (!header_bytes(type)) return;
    float scale;
    memcpy(&scale, header, sizeof scale);
    for (int i = 0; i < count; i++) out[i] *= scale;
}
