/* The sizes of recurrent states on a GPU, and of what their ops keep for a commit. */
#pragma once

#include "core/cuda_sizes/common.h"

typedef struct {
    int heads, key_heads, key_dim, value_dim;
    int padded_keys; /* the key dimension in whole vectors of four floats */
} cuda_delta_shape;

static inline cuda_delta_shape cuda_delta_shape_of(const lb_program_spec *spec, const lb_op *op) {
    const int values = buffer_width(spec, op->out[0]);
    cuda_delta_shape shape;
    shape.heads = buffer_width(spec, op->in[1]);
    shape.key_heads = (buffer_width(spec, op->in[0]) - values) / 2 / op->head_dim;
    shape.key_dim = op->head_dim;
    shape.value_dim = values / shape.heads;
    shape.padded_keys = ceil_div(op->head_dim, 4) * 4;
    return shape;
}

static inline size_t cuda_state_floats(const lb_program_spec *spec, int index) {
    size_t floats = (size_t)spec->states[index].rows * (size_t)spec->states[index].columns;
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (op->kind != LB_GATED_DELTA_NET || op->state != index) continue;
        const size_t padded_keys = (size_t)cuda_delta_shape_of(spec, op).padded_keys;
        floats = size_max(floats, (size_t)buffer_width(spec, op->out[0]) * padded_keys);
    }
    return floats;
}

/* Returns the floats that an op logs for each draft row. A convolution logs its input, and the
 * delta rule its keys, updates and decays. */
static inline size_t cuda_log_floats(const lb_program_spec *spec, const lb_op *op) {
    if (op->kind == LB_CONV) return (size_t)buffer_width(spec, op->in[0]);
    if (op->kind != LB_GATED_DELTA_NET) return 0;
    const cuda_delta_shape shape = cuda_delta_shape_of(spec, op);
    const size_t keys = (size_t)shape.key_heads * (size_t)shape.padded_keys;
    return round_up(keys + (size_t)(shape.heads * shape.value_dim + shape.heads), 4);
}

static inline region_size cuda_log_region(const lb_program_spec *spec, const lb_op *op) {
    return working_region(LB_MAX_DRAFTS * cuda_log_floats(spec, op) * sizeof(float));
}

/* These are upper bounds on structs of cuda/recurrent/scan.cuh. */
enum { CUDA_SCAN_BYTES = 40, CUDA_SCAN_ROW_BYTES = 48 };
