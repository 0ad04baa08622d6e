/* The sizes of the scratch memory of the ops that choose among a row's values on a GPU. */
#pragma once

#include "core/cuda_sizes/common.h"

enum { CUDA_SAMPLER_BLOCKS = 32 }; /* that run at once, each with scratch rows of its own */

/* Returns the bytes of the adjusted logits, and of a list of tokens that is as large. */
static inline size_t cuda_sampler_scratch(const lb_program_spec *spec, const lb_op *op) {
    const size_t blocks = (size_t)imin(max_rows_of(spec, op), CUDA_SAMPLER_BLOCKS);
    return 2 * cuda_floats(blocks, buffer_width(spec, op->in[0]));
}
