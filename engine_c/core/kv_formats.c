#include "core/kv_formats.h"

/* Returns the scale that fits the codes best. */
INLINE float assign_codes(int type, const float *x, float scale, uint8_t *codes) {
    const float pitch = fabsf(scale) > 1e-30f ? 1 / scale : 0,
                zero = (float)(1 << (KV_BITS[type] - 1));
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

half kv_quantize(int type, const float x[BLOCK], uint8_t codes[BLOCK]) {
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

INLINE void butterflies(float *x, int size, int reach) {
    for (int start = 0; start < size; start += 2 * reach)
        for (int i = start; i < start + reach; i++) {
            const float a = x[i], b = x[i + reach];
            x[i] = a + b;
            x[i + reach] = a - b;
        }
}

/* On the largest runs of a power of two that make up the head. */
static void hadamard(float *x, int size) {
    butterflies(x, size, 1);
    butterflies(x, size, 2);
    butterflies(x, size, 4);
    butterflies(x, size, 8);
    for (int reach = 16; reach < (size & -size); reach *= 2) butterflies(x, size, reach);
}

/* The signs are fixed but irregular, so that no regular head is rotated onto a single value. */
static void flip_and_normalize(float *x, int size) {
    const float scale = 1 / sqrtf((float)(size & -size));
    for (int i = 0; i < size; i++)
        x[i] *= (uint32_t)(i * i * i + i) * 0x9e3779b1u >> 31 ? -scale : scale;
}

void rotate_for(int type, float *head, int size) {
    if (type == LB_KV_F16) return;
    flip_and_normalize(head, size);
    hadamard(head, size);
}

void unrotate_for(int type, float *head, int size) {
    if (type == LB_KV_F16) return;
    hadamard(head, size);
    flip_and_normalize(head, size);
}
