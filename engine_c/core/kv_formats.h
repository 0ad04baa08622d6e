/* What the quantised cache types mean: 32 values are codes of a few bits, times one scale. */
#pragma once

#include "core/formats.h"

TABLE int KV_BITS[LB_KV_TYPE_COUNT] = {16, 8, 4, 3};

/* Within 2% of the eight levels that are best for a normal distribution, as a rotated head has. */
#define TQ3_LEVEL(centred) ((centred) * (0.4758f + 0.01125f * (centred) * (centred)))

INLINE int kv_zero(int type) { return type == LB_KV_Q8_0 ? 128 : 8; }

INLINE float kv_level(int type, int code) {
    return type == LB_KV_TQ3_0 ? TQ3_LEVEL((float)code - 3.5f) : (float)(code - kv_zero(type));
}

/* Returns the scale that fits the codes best. */
INLINE float assign_codes(int type, const float *x, float scale, uint8_t *codes) {
    const float pitch = fabsf(scale) > 1e-30f ? 1 / scale : 0, zero = (float)kv_zero(type);
    float products[8] = {0}, squares[8] = {0}; /* in lanes, which lets the compiler vectorise */
    for (int start = 0; start < BLOCK; start += 8)
        for (int i = 0; i < 8; i++) {
            const float y = x[start + i] * pitch, size = fabsf(y);
            int code;
            if (type == LB_KV_TQ3_0) {
                const int step = (size > 0.496f) + (size > 1.058f) + (size > 1.756f);
                code = y < 0 ? 3 - step : 4 + step;
            } else {
                const float above = y > -zero ? y + zero : 0;
                code = (int)((above < 2 * zero - 1 ? above : 2 * zero - 1) + 0.5f);
            }
            codes[start + i] = (uint8_t)code;
            products[i] += kv_level(type, code) * x[start + i];
            squares[i] += kv_level(type, code) * kv_level(type, code);
        }
    for (int i = 1; i < 8; i++) {
        products[0] += products[i];
        squares[0] += squares[i];
    }
    return squares[0] > 0 ? products[0] / squares[0] : 0;
}

/* Returns the scale. */
INLINE half kv_quantize(int type, const float x[BLOCK], uint8_t codes[BLOCK]) {
    float extreme = 0, squares = 0;
    for (int i = 0; i < BLOCK; i++) {
        extreme = fabsf(x[i]) > fabsf(extreme) ? x[i] : extreme;
        squares += x[i] * x[i];
    }
    switch (type) { /* even codes reach further below zero, so the largest value goes there */
    case LB_KV_Q8_0: return to_half(assign_codes(LB_KV_Q8_0, x, extreme / -128, codes));
    case LB_KV_Q4_0: return to_half(assign_codes(LB_KV_Q4_0, x, extreme / -8, codes));
    default: {
        const float first = assign_codes(LB_KV_TQ3_0, x, sqrtf(squares / BLOCK), codes);
        return to_half(assign_codes(LB_KV_TQ3_0, x, first, codes));
    }
    }
}

/* The signs are fixed but irregular, so that no regular head is rotated onto a single value. */
INLINE float rotation_factor(int i, int size) {
    const float scale = 1 / sqrtf((float)(size & -size));
    return (uint32_t)(i * i * i + i) * 0x9e3779b1u >> 31 ? -scale : scale;
}

/* A rotation spreads a head's few large values over all of it, and keeps dot products. These do
 * nothing for F16. */
void rotate_for(int type, float *head, int size);
void unrotate_for(int type, float *head, int size);
