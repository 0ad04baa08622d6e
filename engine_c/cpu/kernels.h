/* A kernel set: the inner loops, for one instruction set. Kernels know nothing of threads. */
#pragma once

#include "core/formats.h"
#include "core/kv_formats.h"
#include "cpu/prefetch.h"

/* Quantised weights multiply activations that are quantised to 8 bits, in blocks of the same
 * length. The sums of the codes let a kernel multiply by unsigned weights, and subtract their zero
 * point afterwards. */
typedef struct {
    int8_t codes[BLOCK];
    float scale;
    int32_t negated_sum;
    int32_t negated_sum_of_16; /* of the first 16 codes */
} input_block;

typedef struct {
    int8_t codes[SUPER_BLOCK];
    int16_t sums_of_16[16];
    int16_t sums_of_32[8];
    float scale;
    int32_t sum;
    char padding[8];        /* to whole cache lines */
    int32_t start_sums[16]; /* Some types' sums start from these: see compute_start_sums. */
} input_super_block;

/* One panel of weights times any number of input rows. */
typedef struct {
    const void *weights;
    int columns;
    const void *inputs; /* floats for float weights, else input blocks */
    size_t input_bytes; /* from one row to the next */
    int rows;
    float *out; /* [rows][panel] */
    size_t out_stride;
    bool accumulate;            /* The sums start from the values in `out`. */
    prefetch_streams *prefetch; /* The kernel advances these by the panel's size in all. */
} matmul_args;

/* Columns of a quantised KV panel (see cache.h), to be turned into floats. */
typedef struct {
    const uint32_t *codes;
    const half *scales;
    /* Values have a scale for each column. Keys have one for each lane, and the next 32 columns'
     * scales lie LB_PAGE_TOKENS further on. */
    bool scales_by_column;
    int first, count;
    float *out; /* [count][panel] */
} kv_dequantize_args;

/* One token of the gated delta rule, for one panel of a head's state. */
typedef struct {
    const float *before; /* [size][panel] */
    float *after;        /* may be `before` */
    const float *query, *key, *value;
    int size; /* of a key */
    float decay, beta;
    float *out; /* [panel] */
} delta_rule_args;

/* Float rows are padded to whole panels, and a kernel may read and write the padding. */
typedef struct {
    const char *name;
    int panel;   /* lanes in a panel */
    int streams; /* prefetch streams in use */
    void (*matmul[LB_TYPE_COUNT])(const matmul_args *);
    void (*quantize_blocks)(input_block *out, const float *x, int count);
    void (*quantize_super_blocks)(input_super_block *out, const float *x, int count);
    void (*rms_norm)(float *out, const float *x, const float *weight, int count, float epsilon);
    void (*layer_norm)(float *out, const float *x, const float *weight, const float *bias,
                       int count, float epsilon);
    void (*activate)(float *x, int count, int activation);
    void (*dequantize_kv[LB_KV_TYPE_COUNT])(const kv_dequantize_args *);
    void (*delta)(const delta_rule_args *);
    void (*to_halves)(half *out, const float *x, int count);
    float (*max)(const float *x, int count);
    /* This sets out = exp((x - row_max) * scale), for x <= row_max, and returns the sum. */
    float (*exp_sum)(float *out, const float *x, int count, float row_max, float scale);
} kernel_set;

extern const kernel_set AVX512_KERNELS, AVXVNNI_KERNELS, AVX2_KERNELS, NEON_KERNELS,
    PORTABLE_KERNELS, REFERENCE_KERNELS;
