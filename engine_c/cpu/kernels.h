/* A kernel set: the inner loops, for one instruction set. Kernels know nothing of threads. */
#pragma once

#include "core/formats.h"
#include "core/kv_formats.h"
#include "cpu/prefetch.h"

/* Activations meet quantised weights as 8-bit blocks of the same length. The sums let a kernel
 * multiply by unsigned codes and take their zero point off afterwards. */
typedef struct {
    int8_t codes[BLOCK];
    float scale;
    int32_t negated_sum, negated_sum_of_16; /* of all, and of the first half */
} input_block;

typedef struct {
    int8_t codes[SUPER_BLOCK];
    union {
        int16_t sums_of_16[16];
        int16_t centres[16][2]; /* in their place, for avx2_dots.h */
    };
    int16_t sums_of_32[8];
    float scale;
    char padding[12];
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
    bool accumulate; /* go on summing from the values in `out` */
    streams *ahead;  /* are moved on by as many bytes as the panel has */
} product;

/* Lines of a quantised cache's panel (see cache.h), to be turned into floats. */
typedef struct {
    const uint32_t *codes;
    const half *scales;
    bool scales_by_line; /* or else by lane, LB_PAGE_TOKENS further on for each 32 lines */
    int first, count;
    float *out; /* [count][panel] */
} expansion;

/* One token of the delta rule, for a panel of a state's columns. */
typedef struct {
    const float *before; /* [size][panel] */
    float *after;        /* may be the same */
    const float *query, *key, *value;
    int size;
    float decay, rate;
    float *out; /* [panel] */
} delta_step;

/* Float rows are padded to whole panels, and a kernel may read and write the padding. */
typedef struct {
    const char *name;
    int panel, streams;
    void (*multiply[LB_TYPE_COUNT])(const product *);
    void (*quantize_blocks)(input_block *out, const float *x, int count);
    void (*quantize_super_blocks)(input_super_block *out, const float *x, int count);
    void (*rms_norm)(float *out, const float *x, const float *gains, int count, float epsilon);
    void (*activate)(float *x, int count, int activation);
    void (*expand[LB_KV_TYPE_COUNT])(const expansion *);
    void (*delta)(const delta_step *);
    void (*to_halves)(half *out, const float *x, int count);
    float (*max)(const float *x, int count);
    /* out = exp((x - peak) * scale), with x <= peak. Returns the sum. */
    float (*exp_sum)(float *out, const float *x, int count, float peak, float scale);
} kernel_set;

extern const kernel_set AVX512_KERNELS, AVXVNNI_KERNELS, AVX2_KERNELS, NEON_KERNELS,
    PORTABLE_KERNELS, REFERENCE_KERNELS;
