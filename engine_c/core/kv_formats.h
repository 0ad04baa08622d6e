/* The KV cache types. In a quantised one, 32 values are codes of a few bits, times one scale. */
#pragma once

#include "core/formats.h"

/* Each type and the bits of its codes, in the order of lb_kv_type. */
#define QUANTIZED_KV_TYPES(X) X(Q8_0, 8) X(Q4_0, 4) X(TQ3_0, 3)
#define KV_TYPES(X) X(F32, 32) X(F16, 16) QUANTIZED_KV_TYPES(X)

#define BITS_ROW(name, bits) bits,
TABLE int KV_BITS[] = {KV_TYPES(BITS_ROW)};
#undef BITS_ROW

#define ROW_INDEX(name, bits) KV_ROW_OF_##name,
enum { KV_TYPES(ROW_INDEX) KV_ROWS };
#undef ROW_INDEX
static_assert((int)KV_ROWS == (int)LB_KV_TYPE_COUNT, "each KV type needs a row in KV_TYPES");

#define CHECK_ROW(name, bits)                                                                      \
    static_assert((int)KV_ROW_OF_##name == (int)LB_KV_##name, #name " is in the wrong row");
KV_TYPES(CHECK_ROW)
#undef CHECK_ROW

INLINE bool is_quantized_kv(int type) { return type > LB_KV_F16; }

/* The codes that stand for zero. That of TQ3_0 lies midway between two codes. */
enum { KV_Q8_ZERO = 128, KV_Q4_ZERO = 8 };
#define TQ3_ZERO 3.5f

/* This cubic is within 2% of the eight levels that are best for a normal distribution, which a
 * rotated head has. It is a macro so that it takes vectors too. */
#define TQ3_LEVEL(centred) ((centred) * (0.4758f + 0.01125f * (centred) * (centred)))

/* Returns what a code stands for, before its scale. */
INLINE float kv_level(int type, int code) {
    switch ((lb_kv_type)type) {
    case LB_KV_Q8_0: return (float)(code - KV_Q8_ZERO);
    case LB_KV_Q4_0: return (float)(code - KV_Q4_ZERO);
    case LB_KV_TQ3_0: return TQ3_LEVEL((float)code - TQ3_ZERO);
    case LB_KV_F32:
    case LB_KV_F16:
    case LB_KV_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}

/* Rounds to the evenly spaced codes from 0 to 2 * zero - 1. */
INLINE int nearest_uniform_code(float level, float zero) {
    const float top = 2 * zero - 1;
    const float code = level > -zero ? level + zero : 0;
    return (int)((code < top ? code : top) + 0.5f);
}

INLINE int nearest_tq3_code(float level) {
    /* The thresholds lie midway between the levels. Counting those below takes no branch, which
     * lets the caller's loop be vectorised. */
    const float size = fabsf(level);
    const int step = (size > 0.496f ? 1 : 0) + (size > 1.058f ? 1 : 0) + (size > 1.756f ? 1 : 0);
    return level < 0 ? 3 - step : 4 + step;
}

INLINE int nearest_kv_code(int type, float level) {
    switch ((lb_kv_type)type) {
    case LB_KV_Q8_0: return nearest_uniform_code(level, KV_Q8_ZERO);
    case LB_KV_Q4_0: return nearest_uniform_code(level, KV_Q4_ZERO);
    case LB_KV_TQ3_0: return nearest_tq3_code(level);
    case LB_KV_F32:
    case LB_KV_F16:
    case LB_KV_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}

/* Rounds a block to codes under `scale`, and returns the scale that fits those codes best. */
INLINE float assign_codes(int type, const float *x, float scale, uint8_t *codes) {
    const float inverse_scale = fabsf(scale) > 1e-30f ? 1 / scale : 0;
    /* The sums are kept in eight lanes, which lets the compiler vectorise. */
    float products[8] = {0};
    float squares[8] = {0};
    for (int start = 0; start < BLOCK; start += 8)
        for (int i = 0; i < 8; i++) {
            const int code = nearest_kv_code(type, x[start + i] * inverse_scale);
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

/* Writes a block's codes, and returns its scale. */
INLINE half kv_quantize(int type, const float x[BLOCK], uint8_t codes[BLOCK]) {
    float signed_max = 0;
    float squares = 0;
    for (int i = 0; i < BLOCK; i++) {
        signed_max = fabsf(x[i]) > fabsf(signed_max) ? x[i] : signed_max;
        squares += x[i] * x[i];
    }
    /* Uniform codes reach further below zero, so the largest value goes to that side. */
    switch ((lb_kv_type)type) {
    case LB_KV_Q8_0: return to_half(assign_codes(LB_KV_Q8_0, x, signed_max / -KV_Q8_ZERO, codes));
    case LB_KV_Q4_0: return to_half(assign_codes(LB_KV_Q4_0, x, signed_max / -KV_Q4_ZERO, codes));
    case LB_KV_TQ3_0: {
        const float first_fit = assign_codes(LB_KV_TQ3_0, x, sqrtf(squares / BLOCK), codes);
        return to_half(assign_codes(LB_KV_TQ3_0, x, first_fit, codes));
    }
    case LB_KV_F32:
    case LB_KV_F16:
    case LB_KV_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}

/* A head is transformed in runs of the largest power of two that divides its size. */
INLINE int hadamard_size(int head_dim) { return head_dim & -head_dim; }

INLINE int value_dim_of(lb_cache_spec cache) {
    return cache.latent_dim ? cache.latent_dim : cache.head_dim;
}

/* Returns the dimensions of a value that attention adds up. A rotation can only be undone in whole
 * runs, so a quantised latent cache may need more than the value's own. */
INLINE int summed_dim_of(lb_cache_spec cache) {
    if (!is_quantized_kv(cache.value_type)) return value_dim_of(cache);
    const int run = hadamard_size(cache.head_dim);
    return ceil_div(value_dim_of(cache), run) * run;
}

/* Returns the sign and the normalisation of dimension `i`. The signs come from a fixed hash, so
 * that no regular head is rotated onto a single value. */
INLINE float rotation_factor(int i, int head_dim) {
    const float scale = 1 / sqrtf((float)hadamard_size(head_dim));
    const uint32_t hash = (uint32_t)(i * i * i + i) * 0x9e3779b1u;
    return hash >> 31 ? -scale : scale;
}

/* A Hadamard rotation spreads a head's few large values over all of it, and keeps dot products.
 * These do nothing for floats. */
void rotate_for(int type, float *head, int size);
void unrotate_for(int type, float *head, int size);
