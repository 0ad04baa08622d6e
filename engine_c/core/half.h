/* IEEE half precision in plain C, rounding as the hardware does. */
#pragma once

#include <string.h>

#include "core/common.h"

typedef uint16_t half;

INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float from_half(half h) {
    const uint32_t sign = (uint32_t)(h & 0x8000) << 16;
    const uint32_t magnitude = (uint32_t)(h & 0x7fff) << 13;
    /* The multiplication moves the exponent's bias from 15 to 127, and normalises subnormals. */
    const uint32_t finite = bits_of_float(float_from_bits(magnitude) * 0x1p112f);
    const bool is_inf_or_nan = (h & 0x7c00) == 0x7c00;
    return float_from_bits(sign | (is_inf_or_nan ? magnitude | 0x7f800000 : finite));
}

INLINE half to_half(float value) {
    const uint32_t sign = bits_of_float(value) >> 16 & 0x8000;
    const uint32_t bits = bits_of_float(fabsf(value));
    if (isnan(value)) return (half)(sign | 0x7e00);
    if (fabsf(value) >= 65520.0f) return (half)(sign | 0x7c00); /* This rounds to infinity. */
    /* Beside 0.5, the last bit of a float is worth that of a subnormal half. */
    if (fabsf(value) < 0x1p-14f) return (half)(sign | (bits_of_float(fabsf(value) + 0.5f) & 0x7ff));
    /* This moves the exponent's bias from 127 to 15, and rounds the mantissa to nearest even. */
    return (half)(sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}
