/* The sizes of weights on a GPU, and of the scratch memory of the ops that multiply by them. */
#pragma once

#include "core/cuda_sizes/common.h"
#include "core/formats.h"

enum { CUDA_TILE_ROWS = 16, CUDA_TILE_COLUMNS = 256 };

/* A matrix is whole tiles, in which each row takes whole words. Floats, and the types that have a
 * scale for each row, keep those scales after the last tile. */
static inline size_t cuda_tensor_bytes(const lb_shape *shape) {
    if (shape->is_vector) return cuda_floats(1, shape->columns);
    const size_t header = header_bytes(shape->type);
    const size_t in_tile =
        round_up(row_bytes(shape->type, CUDA_TILE_COLUMNS) - header, sizeof(uint32_t));
    size_t row = (size_t)ceil_div(shape->columns, CUDA_TILE_COLUMNS) * in_tile;
    if (is_float(shape->type) || header) row += sizeof(float);
    return cuda_aligned(round_up((size_t)shape->rows, CUDA_TILE_ROWS) * row);
}

/* A matmul takes its input as bytes for quantised weights, and as halves for floats. These are the
 * bytes of a row for each tile's columns. */
enum { CUDA_BYTE_RECORD = 320, CUDA_HALF_RECORD = 1088 };

/* So many inputs are kept in each form, so that a kernel can read one while it writes the next. */
enum { CUDA_ENCODINGS = 2 };

static inline size_t cuda_encoded_bytes(size_t rows, const lb_shape *matrix) {
    const size_t record = is_float(matrix->type) ? CUDA_HALF_RECORD : CUDA_BYTE_RECORD;
    return rows * (size_t)ceil_div(matrix->columns, CUDA_TILE_COLUMNS) * record;
}

/* Returns the bytes of the sorted token-expert pairs, and of their groups. */
static inline size_t cuda_pair_sort_scratch(size_t pairs) {
    const size_t group = 3 * sizeof(int); /* expert, first and count */
    return cuda_aligned(pairs * sizeof(int)) + cuda_aligned(pairs * group);
}

static inline size_t cuda_head_matmul_scratch(const lb_program_spec *spec, const lb_op *op) {
    const lb_shape *stack = &op->weights[0]->shape;
    const size_t heads = (size_t)max_rows_of(spec, op) * (size_t)(stack->rows / op->head_dim);
    return cuda_pair_sort_scratch(heads) + cuda_aligned(cuda_encoded_bytes(heads, stack));
}

static inline size_t cuda_experts_scratch(const lb_program_spec *spec, const lb_op *op) {
    const lb_shape *down = &op->weights[2]->shape;
    const size_t active_experts = (size_t)(buffer_width(spec, op->in[1]) / 2);
    const size_t pairs = (size_t)max_rows_of(spec, op) * active_experts; /* token-expert pairs */
    const size_t hidden = cuda_floats(pairs, down->columns);
    const size_t down_inputs = cuda_aligned(cuda_encoded_bytes(pairs, down));
    const size_t results = cuda_floats(pairs, buffer_width(spec, op->out[0]));
    return cuda_pair_sort_scratch(pairs) + hidden + down_inputs + results;
}

/* Returns how many of the op's weights, from the first on, are multiplied by in[0]. */
static inline int matrices_of_input(const lb_op *op) {
    if (op->kind == LB_GLU || op->kind == LB_EXPERTS) return 2;
    if (op->kind != LB_MATMUL) return 0;
    int count = 0;
    while (count < LB_OPERANDS && op->weights[count]) count++;
    return count;
}
