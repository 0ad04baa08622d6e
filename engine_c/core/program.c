/* A program's life: validated, copied, prepared by its back end, destroyed. */
#include <stdlib.h>
#include <string.h>

#include "core/backend.h"

static void *copy_of(const void *array, int count, size_t size) {
    void *copy = new_array((size_t)count, size);
    return copy && count ? memcpy(copy, array, (size_t)count * size) : copy;
}

static bool find_passes(lb_program *program) {
    const lb_program_spec *spec = &program->spec;
    for (const lb_op *op = spec->ops, *end = op + spec->op_count; op < end;) {
        REQUIRE(program->pass_count < MAX_PASSES, "a program has at most %d passes", MAX_PASSES);
        pass found = {.first_op = op, .vocabulary = MAX_WIDTH};
        for (; op < end && !found.logits; op++) {
            if (op->kind == LB_EMBED)
                found.vocabulary = imin(found.vocabulary, op->weights[0]->shape.rows);
            if (op->kind == LB_SAMPLE) found.logits = spec->buffers[op->in[0]].width;
        }
        found.end_op = op;
        program->passes[program->pass_count++] = found;
    }
    return true;
}

lb_program *lb_program_create(lb_device *device, const lb_program_spec *spec) {
    if (!validate_program(device, spec)) return NULL;
    lb_program *program = new_array(1, sizeof *program);
    if (!program) return NULL;
    hold(device);
    *program = (lb_program){
        .device = device,
        .spec = *spec,
        .places = new_array((size_t)spec->max_rows, sizeof(row_place)),
        .outputs = new_array((size_t)spec->max_outputs, sizeof(int)),
    };
    lb_program_spec *own = &program->spec;
    own->ops = copy_of(spec->ops, spec->op_count, sizeof *spec->ops);
    own->buffers = copy_of(spec->buffers, spec->buffer_count, sizeof *spec->buffers);
    own->caches = copy_of(spec->caches, spec->cache_count, sizeof *spec->caches);
    own->states = copy_of(spec->states, spec->state_count, sizeof *spec->states);
    if (program->places && program->outputs && own->ops && own->buffers && own->caches &&
        own->states && find_passes(program) && device->backend->prepare(program))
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
    free((void *)program->spec.states);
    lb_device_close(program->device);
    free(program->places);
    free(program->outputs);
    free(program);
}

size_t lb_unit_bytes(const lb_program *program, int32_t unit) {
    return program->device->backend->unit_bytes(program, unit == LB_PAGE ? LB_PAGE : LB_SLOT);
}

bool lb_copy(lb_program *program, int32_t unit, int32_t to, int32_t from, void *host, size_t size) {
    const int count = unit == LB_PAGE ? program->spec.pages : program->spec.slots;
    REQUIRE((unit == LB_PAGE || unit == LB_SLOT) && to != from && to >= LB_NONE && to < count &&
                from >= LB_NONE && from < count,
            "cannot copy unit %d to %d of %d", from, to, count);
    REQUIRE(imin(to, from) != LB_NONE || size == lb_unit_bytes(program, unit),
            "a unit has %zu bytes, not %zu", lb_unit_bytes(program, unit), size);
    return program->device->backend->copy(program, unit, to, from, host);
}
