/* A program's life: validated, copied, prepared by its back end, destroyed. */
#include <stdlib.h>
#include <string.h>

#include "core/backend.h"

static void *copy_of(const void *array, int count, size_t size) {
    void *copy = new_array((size_t)count, size);
    return copy && count ? memcpy(copy, array, (size_t)count * size) : copy;
}

lb_program *lb_program_create(lb_device *device, const lb_program_spec *spec) {
    if (!validate_program(device, spec)) return NULL;
    lb_program *program = new_array(1, sizeof *program);
    if (!program) return NULL;
    atomic_fetch_add(&device->dependants, 1);
    *program = (lb_program){
        .device = device,
        .spec = *spec,
        .vocabulary = MAX_WIDTH,
        .places = new_array((size_t)spec->max_rows, sizeof(row_place)),
        .outputs = new_array((size_t)spec->max_outputs, sizeof(int)),
    };
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (op->kind == LB_EMBED)
            program->vocabulary = imin(program->vocabulary, op->weights[0]->shape.rows);
        if (op->kind == LB_SAMPLE) program->logits = spec->buffers[op->in[0]].width;
    }

    lb_program_spec *own = &program->spec;
    own->ops = copy_of(spec->ops, spec->op_count, sizeof *spec->ops);
    own->buffers = copy_of(spec->buffers, spec->buffer_count, sizeof *spec->buffers);
    own->caches = copy_of(spec->caches, spec->cache_count, sizeof *spec->caches);
    if (program->places && program->outputs && own->ops && own->buffers && own->caches &&
        device->backend->prepare(program))
        return program;
    lb_program_destroy(program);
    return NULL;
}

void lb_program_destroy(lb_program *program) {
    if (!program) return;
    if (program->state) program->device->backend->discard(program);
    free((void *)program->spec.ops);
    free((void *)program->spec.buffers);
    free((void *)program->spec.caches);
    lb_device_close(program->device);
    free(program->places);
    free(program->outputs);
    free(program);
}
