/* A program on the CPU: layout.c lays out its memory, and run.c walks its ops. */
#pragma once

#include "cpu/ops.h"

typedef struct {
    lb_device base;
    const kernel_set *kernels;
    pool *pool; /* NULL on a meta device */
    int threads;
} cpu_device;

typedef struct region region;

typedef struct {
    cpu_buffer *buffers, *states;
    cpu_buffer *saved_inputs; /* by op: the inputs of draft rows, side by side, for a commit */
    kv_cache *caches;
    char *shared_scratch, *worker_scratch;
    size_t worker_bytes;
    region *regions;
    int region_count;
} cpu_program;

static inline const cpu_device *cpu_of(const lb_device *device) {
    return (const cpu_device *)device;
}

const cpu_op *implementation(const lb_program *program, const lb_op *op);
op_call call_for(const lb_program *program, const lb_op *op, int all_rows, int outputs);

bool cpu_prepare(lb_program *program);
void cpu_discard(lb_program *program);
bool cpu_copy(lb_program *program, int unit, int to, int from, void *host);

bool cpu_run(lb_program *program, const step_plan *step);
bool cpu_resample(lb_program *program, const step_plan *step, int output);
bool cpu_commit(lb_program *program, const step_plan *step, const int *draft_indices);
bool cpu_download(const lb_program *program, int index, int rows, float *out);
