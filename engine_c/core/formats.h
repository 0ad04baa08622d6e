/* The weight types: their block layouts, as GGUF stores them, and the one table of their traits.
 *
 * A new type needs a name in lb_type and in Python's WeightType, a row in WEIGHT_TYPES, and a case
 * in code_of (blocks.h), decode_weight (dequantize.c) and decode_quad (cpu/kernels/codes.h). The
 * CUDA kernels follow from its row. A new code_kind or scale_kind needs a case wherever one is
 * decoded. The compiler names each place in C and CUDA that lacks one. The blocks of the IQ1, IQ2
 * and IQ3 types are in grids.h. */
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

typedef struct {
    uint8_t groups[16]; /* for each 16 weights, a scale in the low nibble and a minimum above it */
    uint8_t
        crumbs[64]; /* 2-bit codes; 32 bytes hold four runs of 32 weights, from the low bits up */
    half scale, min_scale;
} q2_k_block;

typedef struct {
    uint8_t third_bits[32], crumbs[64];
    uint8_t groups[12]; /* a 6-bit scale for each 16 weights */
    half scale;
} q3_k_block;

typedef struct {
    uint8_t exponent;
    uint8_t nibbles[16];
} mxfp4_block;

/* Q1_0 has this layout too. The codes lie in order, from the low bits of a byte up. */
typedef struct {
    half scale;
    uint8_t codes[16];
} q2_0_block;

typedef struct {
    float scale;
    uint8_t codes[128];
} fp8_block;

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
    CODE_SIGN, /* one bit, for -1 or 1 */
    CODE_GRID, /* There is none: see grids.h. */
} code_kind;

/* How a block stores the scales of its groups. The first two belong to float types. Those from
 * SCALES_K6 on belong to super-blocks, whose groups have integer scales under one F16 scale. */
typedef enum {
    SCALES_NONE,
    SCALES_F32,  /* The block, or else its whole row, has one float. */
    SCALES_F16,  /* The block has an F16 scale and perhaps an F16 minimum. */
    SCALES_E8M0, /* The block has one byte, which is the exponent of a power of two. */
    SCALES_E4M3, /* Each group has an E4M3 scale. */
    SCALES_K6,   /* Each group has a 6-bit scale and a 6-bit minimum: see k_scale. */
    SCALES_INT8, /* Each group has a signed byte. */
    SCALES_XS6,  /* Each group has a signed 6-bit scale: see xs_scale. */
    SCALES_K4,   /* Each group has a 4-bit scale and a 4-bit minimum. */
    SCALES_Q3,   /* Each group has a signed 6-bit scale: see q3_scale. */
    SCALES_GRID, /* Each group has an odd scale: see grid_scale. */
} scale_kind;

typedef struct {
    const char *name;
    int columns; /* weights in a block */
    int bytes;   /* size of a block */
    code_kind code;
    int code_bits;
    int zero_point; /* For a grid, this is its largest magnitude. */
    scale_kind scales;
    int group_size;   /* weights that are summed as integers under one scale: at most 32 */
    bool has_min;     /* A group has an offset as well as a scale. */
    int scales_at;    /* offset in a block of its scales, which may wrap round its end */
    int scale_bytes;  /* size of those scales; all of a grid's block counts as such */
    int narrow_bytes; /* size of the 8- or 16-bit fields that start a block; the rest is words */
    bool narrow_last; /* Those fields end the block instead. */
    int header_bytes; /* size of the float that precedes a row's blocks and scales them all, or 0 */
} format;

/* The traits of each type, in the order of lb_type. The columns are the fields of `format`:
 * name | columns, bytes | code, code_bits, zero_point | scales, group_size, has_min, scales_at,
 * scale_bytes | narrow_bytes, narrow_last | header_bytes */
/* clang-format off */
#define WEIGHT_TYPES(X)                                                                            \
    X(F32,         1,   4, CODE_F32,  32,  0, SCALES_NONE,  1, false,   0,   0, 0, false, 0) \
    X(F16,         1,   2, CODE_F16,  16,  0, SCALES_NONE,  1, false,   0,   0, 2, false, 0) \
    X(BF16,        1,   2, CODE_BF16, 16,  0, SCALES_NONE,  1, false,   0,   0, 2, false, 0) \
    X(FP8,         4,   4, CODE_E4M3,  8,  0, SCALES_F32,   4, false,   0,   0, 0, false, 4) \
    X(Q8_0,       32,  34, CODE_INT8,  8,  0, SCALES_F16,  32, false,   0,   2, 2, false, 0) \
    X(Q4_0,       32,  18, CODE_UINT,  4,  8, SCALES_F16,  32, false,   0,   2, 2, false, 0) \
    X(Q4_1,       32,  20, CODE_UINT,  4,  0, SCALES_F16,  32, true,    0,   4, 4, false, 0) \
    X(Q5_0,       32,  22, CODE_UINT,  5, 16, SCALES_F16,  32, false,   0,   2, 2, false, 0) \
    X(Q5_1,       32,  24, CODE_UINT,  5,  0, SCALES_F16,  32, true,    0,   4, 4, false, 0) \
    X(IQ4_NL,     32,  18, CODE_IQ4,   4,  0, SCALES_F16,  32, false,   0,   2, 2, false, 0) \
    X(NVFP4,      64,  36, CODE_E2M1,  4,  0, SCALES_E4M3, 16, false,   0,   4, 0, false, 4) \
    X(Q4_K,      256, 144, CODE_UINT,  4,  0, SCALES_K6,   32, true,    0,  16, 4, false, 0) \
    X(Q5_K,      256, 176, CODE_UINT,  5,  0, SCALES_K6,   32, true,    0,  16, 4, false, 0) \
    X(Q6_K,      256, 210, CODE_UINT,  6, 32, SCALES_INT8, 16, false, 192,  18, 2, true,  0) \
    X(IQ4_XS,    256, 136, CODE_IQ4,   4,  0, SCALES_XS6,  32, false,   0,   8, 4, false, 0) \
    X(Q2_K,      256,  84, CODE_UINT,  2,  0, SCALES_K4,   16, true,   80,  20, 4, true,  0) \
    X(Q3_K,      256, 110, CODE_UINT,  3,  4, SCALES_Q3,   16, false,  96,  14, 2, true,  0) \
    X(IQ3_S,     256, 110, CODE_GRID,  0, 15, SCALES_GRID, 32, false,   2, 110, 2, false, 0) \
    X(IQ3_XXS,   256,  98, CODE_GRID,  0, 31, SCALES_GRID, 32, false,   2,  98, 2, false, 0) \
    X(IQ2_S,     256,  82, CODE_GRID,  0, 43, SCALES_GRID, 16, false,   2,  82, 2, false, 0) \
    X(IQ2_XS,    256,  74, CODE_GRID,  0, 43, SCALES_GRID, 16, false,   2,  74, 2, false, 0) \
    X(IQ2_XXS,   256,  66, CODE_GRID,  0, 43, SCALES_GRID, 32, false,   2,  66, 2, false, 0) \
    X(IQ1_S,     256,  50, CODE_GRID,  0,  9, SCALES_GRID, 32, false,   2,  50, 2, false, 0) \
    X(IQ1_M,     256,  56, CODE_GRID,  0,  9, SCALES_GRID, 16, false,   0,  56, 0, false, 0) \
    X(MXFP4,      32,  17, CODE_E2M1,  4,  0, SCALES_E8M0, 32, false,   0,   1, 1, false, 0) \
    X(Q2_0,       64,  18, CODE_UINT,  2,  1, SCALES_F16,  32, false,   0,   2, 2, false, 0) \
    X(Q1_0,      128,  18, CODE_SIGN,  1,  0, SCALES_F16,  32, false,   0,   2, 2, false, 0) \
    X(FP8_BLOCK, 128, 132, CODE_E4M3,  8,  0, SCALES_F32,   4, false,   0,   4, 0, false, 0)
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
TRAIT bool is_float(int type) { return FORMATS[type].scales <= SCALES_F32; }

TRAIT bool is_grid(int type) { return FORMATS[type].code == CODE_GRID; }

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
