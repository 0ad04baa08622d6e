/* The meta device for CUDA counts the regions that cuda/layout.cu would allocate. */
#include <stdlib.h>

#include "core/cuda_sizes.h"

static void close_device(lb_device *device) { free(device); }

static size_t tensor_bytes(const lb_device *device, const lb_shape *shape) {
    (void)device;
    return cuda_tensor_bytes(shape);
}

static bool count_regions(lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    for (int i = 0; i < spec->buffer_count; i++) count_region(program, cuda_buffer_region(spec, i));
    for (int i = 0; i < spec->cache_count; i++) count_region(program, cuda_cache_region(spec, i));
    for (int i = 0; i < spec->state_count; i++)
        count_region(program, state_region(cuda_state_floats(spec, i)));
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++)
        count_region(program, cuda_log_region(spec, op));

    const cuda_scratch scratch = cuda_scratch_for(spec);
    count_region(program, working_region(scratch.general));
    count_region(program, working_region(CUDA_ENCODINGS * scratch.byte_inputs));
    count_region(program, working_region(CUDA_ENCODINGS * scratch.half_inputs));
    count_region(program, working_region(CUDA_COUNTERS * sizeof(int)));
    count_region(program, working_region(cuda_arena_bytes(program)));
    count_region(program, cuda_sampled_region(spec));
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (cuda_pool_owner(spec, op) != op) continue;
        count_expert_pool(program, op);
        count_region(program, cuda_pool_tables_region(spec, op));
    }
    if (program->expert_stats.experts) count_region(program, cuda_expert_stats_region());
    return true;
}

/* Its programs have no state, so there is nothing to discard. */
static const backend CUDA_META_BACKEND = {
    .close = close_device,
    .tensor_bytes = tensor_bytes,
    .prepare = count_regions,
};

lb_device *lb_cuda_open_meta(void) {
    lb_device *device = new_array(1, sizeof *device);
    if (device)
        *device = (lb_device){.backend = &CUDA_META_BACKEND, .is_meta = true, .can_offload = true};
    return device;
}
