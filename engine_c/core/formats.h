/* The block layouts of the weight types, as GGUF stores them. */
#pragma once

#include "core/common.h"
#include "core/half.h"

enum { BLOCK = 32, SUPER_BLOCK = 256 };

typedef struct {
    half scale;
    int8_t codes[32];
} q8_0_block;

typedef struct {
    half scale;
    uint8_t nibbles[16]; /* low: weights 0-15; high: 16-31 */
} q4_0_block;            /* also IQ4_NL */

typedef struct {
    half scale, min;
    uint8_t nibbles[16];
} q4_1_block;

typedef struct {
    half scale;
    uint8_t fifth_bits[4], nibbles[16];
} q5_0_block;

typedef struct {
    half scale, min;
    uint8_t fifth_bits[4], nibbles[16];
} q5_1_block;

typedef struct {
    uint8_t groups[4];   /* an E4M3 scale for each 16 weights */
    uint8_t nibbles[32]; /* 8 bytes hold a group: weights 0-7 in low nibbles, 8-15 in high */
} nvfp4_block;

typedef struct {
    half scale, min_scale;
    uint8_t groups[12];   /* a 6-bit scale and a 6-bit minimum for each 32 weights */
    uint8_t nibbles[128]; /* 32 bytes hold an even group in low nibbles and the next in high */
} q4_k_block;

typedef struct {
    half scale, min_scale;
    uint8_t groups[12], fifth_bits[32], nibbles[128];
} q5_k_block;

typedef struct {
    uint8_t nibbles[128], high_bits[64];
    int8_t groups[16]; /* a scale for each 16 weights */
    half scale;
} q6_k_block;

typedef struct {
    half scale;
    uint16_t group_high_bits;
    uint8_t group_nibbles[4], nibbles[128];
} iq4_xs_block;

typedef struct {
    const char *name;
    int columns, bytes; /* of a block */
    int halves;         /* 16-bit fields; the rest of a block is whole 32-bit words */
    bool halves_last;
} format;

/* In the order of lb_type. In the header, so that kernels specialised by type see constants. */
TABLE format FORMATS[LB_TYPE_COUNT] = {
    {"F32", 1, 4, 0, false},
    {"F16", 1, 2, 1, false},
    {"BF16", 1, 2, 1, false},
    {"FP8", 4, 4, 0, false},
    {"Q8_0", BLOCK, sizeof(q8_0_block), 1, false},
    {"Q4_0", BLOCK, sizeof(q4_0_block), 1, false},
    {"Q4_1", BLOCK, sizeof(q4_1_block), 2, false},
    {"Q5_0", BLOCK, sizeof(q5_0_block), 1, false},
    {"Q5_1", BLOCK, sizeof(q5_1_block), 2, false},
    {"IQ4_NL", BLOCK, sizeof(q4_0_block), 1, false},
    {"NVFP4", 2 * BLOCK, sizeof(nvfp4_block), 0, false},
    {"Q4_K", SUPER_BLOCK, sizeof(q4_k_block), 2, false},
    {"Q5_K", SUPER_BLOCK, sizeof(q5_k_block), 2, false},
    {"Q6_K", SUPER_BLOCK, sizeof(q6_k_block), 1, true},
    {"IQ4_XS", SUPER_BLOCK, sizeof(iq4_xs_block), 2, false},
};

/* clang-format off */
#define EACH_TYPE(X)                                                                               \
    X(LB_F32) X(LB_F16) X(LB_BF16) X(LB_FP8)                                                       \
    X(LB_Q8_0) X(LB_Q4_0) X(LB_Q4_1) X(LB_Q5_0) X(LB_Q5_1) X(LB_IQ4_NL) X(LB_NVFP4)                \
    X(LB_Q4_K) X(LB_Q5_K) X(LB_Q6_K) X(LB_IQ4_XS)
/* clang-format on */

/* What the sixteen codes of the IQ4 types stand for. */
TABLE int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};

INLINE bool is_float(int type) { return type <= LB_FP8; }
INLINE bool has_super_blocks(int type) { return type >= LB_Q4_K; }

/* The bytes of a row's own scale, which come before its blocks. */
INLINE size_t header_bytes(int type) { return type == LB_FP8 || type == LB_NVFP4 ? 4 : 0; }

static inline size_t row_bytes(int type, int columns) {
    return header_bytes(type) +
           (size_t)(columns / FORMATS[type].columns) * (size_t)FORMATS[type].bytes;
}

/* Decodes `count` weights, a whole number of blocks, from memory of any alignment. */
void dequantize(int type, const void *header, const void *blocks, int count, float *out);
