/* What all of the CUDA back end's sizes are made of. */
#pragma once

#include "core/backend.h"

enum {
    CUDA_ALIGNMENT = 256,     /* of tensors, and of the arrays in scratch memory */
    CUDA_COUNTERS = 4096,     /* by which the blocks of a kernel find out which ends last */
    CUDA_ARENA_PADDING = 128, /* covers the alignment of a few arrays, and a header before them */
};

static inline size_t cuda_aligned(size_t bytes) { return round_up(bytes, CUDA_ALIGNMENT); }

static inline size_t cuda_floats(size_t rows, int width) {
    return cuda_aligned(rows * (size_t)width * sizeof(float));
}

static inline int buffer_width(const lb_program_spec *spec, int buffer) {
    return spec->buffers[buffer].width;
}

static inline int max_rows_of(const lb_program_spec *spec, const lb_op *op) {
    return is_selected(spec, op) ? spec->max_outputs : spec->max_rows;
}

static inline region_size cuda_buffer_region(const lb_program_spec *spec, int index) {
    const lb_buffer_spec buffer = spec->buffers[index];
    const int rows = buffer.selected ? spec->max_outputs : spec->max_rows;
    return working_region((size_t)rows * (size_t)buffer.width * sizeof(float));
}
