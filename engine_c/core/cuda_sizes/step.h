/* The sizes of what carries a step to a GPU, which is the arena, and its results back. */
#pragma once

#include "core/cuda_sizes/attention.h"
#include "core/cuda_sizes/recurrent.h"

enum {
    CUDA_USUAL_BIASES = 4096, /* for each output row; one row more may bias the whole vocabulary */
};

static inline size_t cuda_arena_bytes(const lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    size_t vocabulary = 0;
    size_t input_width = 0;
    for (int i = 0; i < spec->pass_count; i++) {
        vocabulary = size_max(vocabulary, (size_t)program->passes[i].logits);
        input_width = size_max(input_width, (size_t)program->passes[i].input_width);
    }

    /* Each row may be a sequence of its own, with a whole page table. */
    const size_t page_table = sizeof(int) * (size_t)ceil_div(spec->context, LB_PAGE_TOKENS);
    const size_t per_row = sizeof(lb_row) + sizeof(row_place) + input_width * sizeof(float) +
                           sizeof(lb_sequence) + page_table + CUDA_SCAN_BYTES +
                           CUDA_SCAN_ROW_BYTES + CUDA_ARENA_PADDING;

    const size_t bias = sizeof(int) + sizeof(float);
    const size_t usual_biases = bias * (size_t)imin((int)vocabulary, CUDA_USUAL_BIASES);
    const size_t history = vocabulary ? sizeof(int) * (size_t)spec->context : 0;
    const size_t mask = vocabulary / 8;
    const size_t per_output = history + mask + usual_biases + CUDA_ARENA_PADDING;

    size_t bytes = (size_t)spec->max_rows * per_row + (size_t)spec->max_outputs * per_output +
                   bias * vocabulary;
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++)
        if (op->kind == LB_ATTENTION && cuda_schedule_owner(spec, op) == op)
            bytes += cuda_schedule_bytes(spec, op);
    return bytes;
}

static inline region_size cuda_sampled_region(const lb_program_spec *spec) {
    return working_region((size_t)spec->max_outputs * sizeof(lb_sampled_token));
}
