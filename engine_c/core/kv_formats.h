/* What the quantised cache types mean: 32 values are codes of a few bits, times one scale. */
#pragma once

#include "core/formats.h"

static const int KV_BITS[LB_KV_TYPE_COUNT] = {16, 8, 4, 3};

/* Within 2% of the eight levels that are best for a normal distribution, as a rotated head has. */
#define TQ3_LEVEL(centred) ((centred) * (0.4758f + 0.01125f * (centred) * (centred)))

INLINE float kv_level(int type, int code) {
    return type == LB_KV_TQ3_0 ? TQ3_LEVEL((float)code - 3.5f)
                               : (float)(code - (1 << (KV_BITS[type] - 1)));
}

/* Returns the scale. */
half kv_quantize(int type, const float x[BLOCK], uint8_t codes[BLOCK]);

/* A rotation spreads a head's few large values over all of it, and keeps dot products. These do
 * nothing for F16. */
void rotate_for(int type, float *head, int size);
void unrotate_for(int type, float *head, int size);
