/* The sizes of all that the CUDA back end allocates. They are in plain C, so that memory can be
 * planned for a GPU before its library is built: cuda/layout.cu allocates by them, and cuda_meta.c
 * only adds them up. Creating a program on a GPU fails if its kernels want other sizes. */
#pragma once

#include "core/cuda_sizes/attention.h"
#include "core/cuda_sizes/expert_cache.h"
#include "core/cuda_sizes/matmul.h"
#include "core/cuda_sizes/recurrent.h"
#include "core/cuda_sizes/sampler.h"
#include "core/cuda_sizes/step.h"

typedef struct {
    size_t general;                  /* for the op that needs most */
    size_t byte_inputs, half_inputs; /* for each of CUDA_ENCODINGS inputs */
} cuda_scratch;

static inline size_t cuda_op_scratch(const lb_program_spec *spec, const lb_op *op) {
    const int rows = max_rows_of(spec, op);
    switch (op->kind) {
    case LB_EXPERTS: return cuda_experts_scratch(spec, op);
    case LB_HEAD_MATMUL: return cuda_head_matmul_scratch(spec, op);
    case LB_PAIR_SCORES: { /* the predecessors and the candidates, and their rows of the tables */
        const size_t tokens = (size_t)rows * (size_t)(buffer_width(spec, op->in[0]) / 2);
        return 2 * (cuda_aligned(tokens * sizeof(int)) +
                    cuda_floats(tokens, buffer_width(spec, op->in[1])));
    }
    case LB_ATTENTION: return cuda_attention_scratch(spec, op);
    case LB_SALIENCE: { /* a score for each row, head and position */
        const int heads = buffer_width(spec, op->in[0]) / spec->caches[op->cache].head_dim;
        return cuda_floats((size_t)rows * (size_t)heads, spec->context);
    }
    case LB_RANK_BLOCKS: { /* a mean key for each block */
        const lb_cache_spec cache = spec->caches[op->cache];
        return cuda_floats((size_t)(cache.n_kv_heads * cache.head_dim),
                           ceil_div(spec->context, LB_BLOCK_TOKENS));
    }
    case LB_TOP_K: return cuda_top_k_scratch(spec, op);
    case LB_SAMPLE: return cuda_sampler_scratch(spec, op);
    default: return 0;
    }
}

static inline cuda_scratch cuda_scratch_for(const lb_program_spec *spec) {
    cuda_scratch scratch = {0, 0, 0};
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        scratch.general = size_max(scratch.general, cuda_op_scratch(spec, op));
        for (int i = 0; i < matrices_of_input(op); i++) {
            const lb_shape *matrix = &op->weights[i]->shape;
            size_t *inputs = is_float(matrix->type) ? &scratch.half_inputs : &scratch.byte_inputs;
            *inputs = size_max(*inputs, cuda_encoded_bytes((size_t)max_rows_of(spec, op), matrix));
        }
    }
    return scratch;
}
