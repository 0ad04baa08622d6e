/* The weight types: their block layouts, as GGUF stores them, and the one table of their traits.
 *
 * A new type needs a name in lb_type and in Python's WeightType, a row in WEIGHT_TYPES, and a case
 * in code_of (blocks.h), decode_weight (dequantize.c) and decode_quad (cpu/kernels/codes.h). The
 * CUDA kernels follow from its row. A new code_kind or scale_kind needs a case wherever one is
 * decoded. The compiler names each place in C and CUDA that lacks one. */
#pragma once

#include <assert.h>

#include "core/common.h"
#include "core/half.h"

/* A switch over types or their traits has no default, so this refuses any that misses a case. */
#pragma GCC diagnostic error "-Wswitch"

enum { BLOCK = 32, SUPER_BLOCK = 256 };

typedef struct {
    half scale;
    int8_t codes[32];
} q8_0_block;

/* IQ4_NL has this layout too. */
typedef struct {
    half scale;
    uint8_t nibbles[16]; /* weights 0-15 in the low nibbles, 16-31 in the high */
} q4_0_block;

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

/* What the bits of one weight, its code, stand for before any scale is applied. */
typedef enum {
    CODE_F32,
    CODE_F16,
    CODE_BF16,
    CODE_E4M3,
    CODE_INT8, /* a signed byte */
    CODE_UINT, /* an unsigned integer, less the type's zero point */
    CODE_IQ4,  /* an index into IQ4_LEVELS */
    CODE_E2M1,
} code_kind;

/* How a block stores the scales of its groups. The last three are those of super-blocks, whose
 * groups have integer scales under one F16 scale. */
typedef enum {
    SCALES_NONE,
    SCALES_F16,  /* The block is one group, with an F16 scale and perhaps an F16 minimum. */
    SCALES_E4M3, /* Each group has an E4M3 scale. */
    SCALES_K6,   /* Each group has a 6-bit scale and a 6-bit minimum: see k_scale. */
    SCALES_INT8, /* Each group has a signed byte. */
    SCALES_XS6,  /* Each group has a signed 6-bit scale: see xs_scale. */
} scale_kind;

typedef struct {
    const char *name;
    int columns; /* weights in a block */
    int bytes;   /* size of a block */
    code_kind code;
    int code_bits;
    int zero_point;
    scale_kind scales;
    int group_size;   /* weights that share a scale */
    bool has_min;     /* A group has an offset as well as a scale. */
    int scales_at;    /* offset in a block of its scales, which lie together */
    int scale_bytes;  /* size of those scales */
    int halves;       /* 16-bit fields, at the start of a block; the rest is 32-bit words */
    bool halves_last; /* The 16-bit fields end the block instead. */
    int header_bytes; /* size of the float that precedes a row's blocks and scales them all, or 0 */
} format;

/* The traits of each type, in the order of lb_type. The columns are the fields of `format`:
 * name | columns, bytes | code, code_bits, zero_point | scales, group_size, has_min, scales_at,
 * scale_bytes | halves, halves_last | header_bytes */
/* clang-format off */
#define WEIGHT_TYPES(X)                                                                            \
    X(F32,      1,   4, CODE_F32,  32,  0, SCALES_NONE,  1, false,   0,  0, 0, false, 0) \
    X(F16,      1,   2, CODE_F16,  16,  0, SCALES_NONE,  1, false,   0,  0, 1, false, 0) \
    X(BF16,     1,   2, CODE_BF16, 16,  0, SCALES_NONE,  1, false,   0,  0, 1, false, 0) \
    X(FP8,      4,   4, CODE_E4M3,  8,  0, SCALES_NONE,  4, false,   0,  0, 0, false, 4) \
    X(Q8_0,    32,  34, CODE_INT8,  8,  0, SCALES_F16,  32, false,   0,  2, 1, false, 0) \
    X(Q4_0,    32,  18, CODE_UINT,  4,  8, SCALES_F16,  32, false,   0,  2, 1, false, 0) \
    X(Q4_1,    32,  20, CODE_UINT,  4,  0, SCALES_F16,  32, true,    0,  4, 2, false, 0) \
    X(Q5_0,    32,  22, CODE_UINT,  5, 16, SCALES_F16,  32, false,   0,  2, 1, false, 0) \
    X(Q5_1,    32,  24, CODE_UINT,  5,  0, SCALES_F16,  32, true,    0,  4, 2, false, 0) \
    X(IQ4_NL,  32,  18, CODE_IQ4,   4,  0, SCALES_F16,  32, false,   0,  2, 1, false, 0) \
    X(NVFP4,   64,  36, CODE_E2M1,  4,  0, SCALES_E4M3, 16, false,   0,  4, 0, false, 4) \
    X(Q4_K,   256, 144, CODE_UINT,  4,  0, SCALES_K6,   32, true,    0, 16, 2, false, 0) \
    X(Q5_K,   256, 176, CODE_UINT,  5,  0, SCALES_K6,   32, true,    0, 16, 2, false, 0) \
    X(Q6_K,   256, 210, CODE_UINT,  6, 32, SCALES_INT8, 16, false, 192, 18, 1, true,  0) \
    X(IQ4_XS, 256, 136, CODE_IQ4,   4,  0, SCALES_XS6,  32, false,   0,  8, 2, false, 0)
/* clang-format on */

/* The table is in the header, so that a kernel that is specialised by type sees constants. */
#define FORMAT_ROW(name, ...) {#name, __VA_ARGS__},
TABLE format FORMATS[] = {WEIGHT_TYPES(FORMAT_ROW)};
#undef FORMAT_ROW

#define ROW_INDEX(name, ...) ROW_OF_##name,
enum { WEIGHT_TYPES(ROW_INDEX) FORMAT_ROWS };
#undef ROW_INDEX
static_assert((int)FORMAT_ROWS == (int)LB_TYPE_COUNT, "each weight type needs a row in FORMATS");

#define CHECK_ROW(name, columns, bytes, code, bits, zero, scales, group, min, at, scale_bytes,     \
                  ...)                                                                             \
    static_assert((int)ROW_OF_##name == (int)LB_##name, #name " is in the wrong row");             \
    static_assert(8 * (bytes - scale_bytes) == columns * bits, "the sizes of " #name " disagree");
WEIGHT_TYPES(CHECK_ROW)
#undef CHECK_ROW

/* The values of the sixteen IQ4 codes, which GGUF defines. */
TABLE int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};

/* These fold to constants in CPU kernels. They are not INLINE, because device code cannot read
 * FORMATS at run time. */
#define TRAIT static inline __attribute__((always_inline))

/* Float weights multiply float activations. All others multiply activations quantised to 8 bits. */
TRAIT bool is_float(int type) { return FORMATS[type].scales == SCALES_NONE; }

TRAIT bool has_super_blocks(int type) { return FORMATS[type].columns == SUPER_BLOCK; }

TRAIT size_t header_bytes(int type) { return (size_t)FORMATS[type].header_bytes; }

#undef TRAIT

static inline size_t row_bytes(int type, int columns) {
    return header_bytes(type) +
           (size_t)(columns / FORMATS[type].columns) * (size_t)FORMATS[type].bytes;
}

/* Decodes `count` weights, a whole number of blocks, from memory of any alignment. `header` is the
 * start of their row. */
void dequantize(int type, const void *header, const void *blocks, int count, float *out);
