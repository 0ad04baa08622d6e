/* The sizes of recurrent states on a GPU, and of what their ops keep for a commit. */
#pragma once

#include "core/cuda_sizes/common.h"

/* The gated delta net pads its key dimension to whole vectors of four floats. */
static inline size_t cuda_state_floats(const lb_program_spec *spec, int index) {
    size_t floats = (size_t)spec->states[index].rows * (size_t)spec->states[index].columns;
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (op->kind != LB_GATED_DELTA_NET || op->state != index) continue;
        const size_t padded_keys = round_up((size_t)op->head_dim, 4);
        floats = size_max(floats, (size_t)buffer_width(spec, op->out[0]) * padded_keys);
    }
    return floats;
}

/* An op that writes to pages or state slots keeps its draft rows' inputs for a commit. */
static inline region_size cuda_saved_inputs_region(const lb_program_spec *spec, const lb_op *op) {
    return working_region(LB_MAX_DRAFTS * total_input_width(spec, op) * sizeof(float));
}

/* These are upper bounds on structs of cuda/scan.cuh. */
enum { CUDA_SCAN_BYTES = 24, CUDA_SCAN_ROW_BYTES = 8 };
