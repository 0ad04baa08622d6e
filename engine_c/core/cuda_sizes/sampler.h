/* The sizes of the scratch memory of the ops that choose among a row's values on a GPU. */
#pragma once

#include "core/cuda_sizes/common.h"

enum {
    CUDA_MAX_SLICES = 64,      /* of a row, each for one block */
    CUDA_SHORT_SLICE = 4096,   /* values; a row has at most one slice for so many */
    CUDA_SAMPLED_ROWS = 32,    /* that are sampled at once, each with scratch rows of its own */
    CUDA_MAX_BINS = 1024,      /* of a row's histogram */
    CUDA_SUMMARY_BYTES = 1216, /* of a slice */
    CUDA_BIN_BYTES = 16,
};

static inline int cuda_max_slices(int width) {
    return imin(ceil_div(width, CUDA_SHORT_SLICE), CUDA_MAX_SLICES);
}

static inline int cuda_bins(int vocabulary) { return imin(vocabulary, CUDA_MAX_BINS); }

/* Returns the bytes of the adjusted logits, a list of tokens, the summaries and the histograms. */
static inline size_t cuda_sampler_scratch(const lb_program_spec *spec, const lb_op *op) {
    const size_t rows = (size_t)imin(max_rows_of(spec, op), CUDA_SAMPLED_ROWS);
    const int vocabulary = buffer_width(spec, op->in[0]);
    return 2 * cuda_floats(rows, vocabulary) +
           cuda_aligned(rows * (size_t)cuda_max_slices(vocabulary) * CUDA_SUMMARY_BYTES) +
           cuda_aligned(rows * (size_t)cuda_bins(vocabulary) * CUDA_BIN_BYTES);
}

/* Returns the bytes of the k best ranks of each slice. */
static inline size_t cuda_top_k_scratch(const lb_program_spec *spec, const lb_op *op) {
    const size_t slices = (size_t)cuda_max_slices(buffer_width(spec, op->in[0]));
    const size_t k = (size_t)(buffer_width(spec, op->out[0]) / 2);
    return cuda_aligned((size_t)max_rows_of(spec, op) * slices * k * sizeof(uint64_t));
}
