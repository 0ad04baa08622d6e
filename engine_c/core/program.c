/* Creates and destroys programs, and copies what they keep between steps. */
#include <stdlib.h>
#include <string.h>

#include "core/program.h"

static void *copy_of(const void *array, int count, size_t size) {
    void *copy = new_array((size_t)count, size);
    if (copy && count) memcpy(copy, array, (size_t)count * size);
    return copy;
}

static pass describe_pass(const lb_program_spec *spec, const lb_pass_spec *declared,
                          const lb_op *first_op) {
    pass p = {.first_op = first_op,
              .end_op = first_op + declared->op_count,
              .embedded_tokens = MAX_WIDTH,
              .input_width = declared->input_width,
              .output_width = declared->output_width};
    for (const lb_op *op = p.first_op; op < p.end_op; op++) {
        if (op->kind == LB_EMBED)
            p.embedded_tokens = imin(p.embedded_tokens, op->weights[0]->shape.rows);
        if (op->kind == LB_INPUT && !updates_in_place(op)) p.needs_inputs = true;
        if (op->kind == LB_SAMPLE) p.logits = spec->buffers[op->in[0]].width;
        if (op->kind == LB_SEND)
            p.sent_width = imax(p.sent_width, op->offset + spec->buffers[op->in[0]].width);
        if (op->kind == LB_RECEIVE)
            p.received_width = imax(p.received_width, op->offset + spec->buffers[op->out[0]].width);
    }
    return p;
}

/* Replaces the caller's arrays with copies. One that cannot be copied becomes NULL. */
static bool copy_arrays(lb_program_spec *spec) {
    spec->passes = copy_of(spec->passes, spec->pass_count, sizeof *spec->passes);
    spec->ops = copy_of(spec->ops, spec->op_count, sizeof *spec->ops);
    spec->buffers = copy_of(spec->buffers, spec->buffer_count, sizeof *spec->buffers);
    spec->caches = copy_of(spec->caches, spec->cache_count, sizeof *spec->caches);
    spec->states = copy_of(spec->states, spec->state_count, sizeof *spec->states);
    return spec->passes && spec->ops && spec->buffers && spec->caches && spec->states;
}

static bool initialize(lb_program *program) {
    lb_program_spec *spec = &program->spec;
    if (!copy_arrays(spec)) return false;
    program->places = new_array((size_t)spec->max_rows, sizeof *program->places);
    program->outputs = new_array((size_t)spec->max_outputs, sizeof *program->outputs);
    program->link_rows = new_array((size_t)spec->max_outputs, sizeof *program->link_rows);
    if (!program->places || !program->outputs || !program->link_rows) return false;

    const lb_op *next_op = spec->ops;
    for (int i = 0; i < spec->pass_count; i++) {
        program->passes[i] = describe_pass(spec, &spec->passes[i], next_op);
        next_op = program->passes[i].end_op;
    }
    const size_t sent_floats = (size_t)spec->max_rows * (size_t)program->passes[0].sent_width;
    program->memory.hand_over = sent_floats * sizeof(float);
    return program->device->backend->prepare(program);
}

lb_program *lb_program_create(lb_device *device, const lb_program_spec *spec) {
    if (!validate_program(device, spec)) return NULL;
    lb_program *program = new_array(1, sizeof *program);
    if (!program) return NULL;
    retain_device(device);
    program->device = device;
    program->spec = *spec;
    if (initialize(program)) return program;
    lb_program_destroy(program);
    return NULL;
}

void lb_program_destroy(lb_program *program) {
    if (!program) return;
    if (program->pipeline) end_pipeline(program->pipeline);
    if (program->state) program->device->backend->discard(program);
    free((void *)program->spec.passes);
    free((void *)program->spec.ops);
    free((void *)program->spec.buffers);
    free((void *)program->spec.caches);
    free((void *)program->spec.states);
    lb_device_close(program->device);
    free(program->places);
    free(program->outputs);
    free(program->link_rows);
    free(program);
}

lb_memory lb_program_memory(const lb_program *program) { return program->memory; }

bool check_idle(const lb_program *program) {
    REQUIRE(!program->device->is_meta, "a program on a meta device can only be measured");
    REQUIRE(!program->is_pending && !(program->pipeline && has_pending_step(program->pipeline)),
            "a step is pending: wait for it first");
    return true;
}

bool lb_copy(lb_program *program, int32_t unit, int32_t to, int32_t from, void *host, size_t size) {
    if (!check_idle(program)) return false;
    REQUIRE(unit == LB_PAGE || unit == LB_SLOT, "unknown cache unit %d", unit);
    const int count = unit == LB_PAGE ? program->spec.pages : program->spec.slots;
    const size_t bytes = unit == LB_PAGE ? program->memory.page : program->memory.slot;
    REQUIRE(to != from && to >= LB_NONE && to < count && from >= LB_NONE && from < count,
            "cannot copy unit %d to %d of %d", from, to, count);
    const bool uses_host = to == LB_NONE || from == LB_NONE;
    REQUIRE(!uses_host || size == bytes, "a unit has %zu bytes, not %zu", bytes, size);
    return program->device->backend->copy(program, unit, to, from, host);
}

lb_expert_stats lb_expert_cache_stats(const lb_program *program) { return program->expert_stats; }

static bool check_use_counts(const lb_program *program, size_t count) {
    const int experts = program->expert_stats.experts;
    REQUIRE(count == (size_t)experts, "%d experts are offloaded, not %zu", experts, count);
    return check_idle(program);
}

bool lb_read_use_counts(lb_program *program, float *counts, size_t count) {
    if (!check_use_counts(program, count)) return false;
    return !count || program->device->backend->read_use_counts(program, counts);
}

bool lb_write_use_counts(lb_program *program, const float *counts, size_t count) {
    if (!check_use_counts(program, count)) return false;
    for (size_t i = 0; i < count; i++)
        REQUIRE(isfinite(counts[i]) && counts[i] >= 0, "use count %zu must be 0 or more", i);
    return !count || program->device->backend->write_use_counts(program, counts);
}
