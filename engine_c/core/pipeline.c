/* Joins programs as the stages of a pipeline. */
#include "core/pipeline.h"

#include <stdlib.h>
#include <string.h>

static bool have_same_limits(const lb_program_spec *a, const lb_program_spec *b) {
    return a->max_rows == b->max_rows && a->max_outputs == b->max_outputs &&
           a->context == b->context && a->pages == b->pages && a->slots == b->slots;
}

static bool check_stage(lb_program *const *stages, int index, int count) {
    const lb_program *program = stages[index];
    const pass *p = &program->passes[0];
    if (!check_idle(program)) return false;
    for (int earlier = 0; earlier < index; earlier++)
        REQUIRE(stages[earlier] != program, "stage %d is given twice", index);
    REQUIRE(!program->has_been_stage, "stage %d has been in a pipeline already", index);
    REQUIRE(have_same_limits(&program->spec, &stages[0]->spec), "stage %d has other limits", index);
    const int sent = index ? stages[index - 1]->passes[0].sent_width : 0;
    REQUIRE(p->received_width == sent, "stage %d receives %d floats a row, but %d are sent", index,
            p->received_width, sent);
    REQUIRE((p->sent_width > 0) == (index < count - 1), "all stages but the last must send");
    REQUIRE(!index || !p->input_width, "only the first stage can take input vectors");
    return true;
}

static bool connect_stages(stage *from, const stage *to) {
    const size_t bytes = from->program->memory.hand_over;
    if (is_queued(from)) from->pinner = from->program->device;
    else if (is_queued(to)) from->pinner = to->program->device;
    float *box =
        from->pinner ? from->pinner->backend->pin(from->pinner, bytes) : new_array(bytes, 1);
    if (box && from->pinner) memset(box, 0, bytes);
    from->program->outbox = box;
    to->program->inbox = box;
    return box != NULL;
}

/* Each micro-batch would bring the offloaded experts over again. */
static const lb_op *tail_if_divisible(const lb_pipeline *pipeline, int index) {
    if (!in_range(index, pipeline->count)) return NULL;
    const lb_program *program = pipeline->stages[index].program;
    const bool evicts = program->expert_stats.capacity < program->expert_stats.experts;
    return evicts ? NULL : tail_of(program);
}

static bool join(lb_pipeline *pipeline, lb_program *const *programs, int count) {
    const lb_program_spec *spec = &programs[0]->spec;
    pipeline->stages = new_array((size_t)count, sizeof *pipeline->stages);
    pipeline->cut.rows = new_array((size_t)spec->max_rows, sizeof *pipeline->cut.rows);
    pipeline->cut.outputs = new_array((size_t)spec->max_outputs, sizeof *pipeline->cut.outputs);
    if (!pipeline->stages || !pipeline->cut.rows || !pipeline->cut.outputs) return false;

    pipeline->count = count;
    for (int i = 0; i < count; i++) {
        pipeline->stages[i].program = programs[i];
        programs[i]->pipeline = pipeline;
        programs[i]->has_been_stage = true;
    }
    for (int i = 0; i < count; i++) {
        stage *s = &pipeline->stages[i];
        /* Micro-batches pay only where a neighbour works beside the stage. */
        if (tail_if_divisible(pipeline, i - 1) || tail_if_divisible(pipeline, i + 1))
            s->tail = tail_if_divisible(pipeline, i);
        if (i && !connect_stages(s - 1, s)) return false;
    }
    return true;
}

static bool check_stages(lb_program *const *stages, int count, int micro_batch_rows) {
    REQUIRE(count >= 2, "a pipeline needs two stages or more, not %d", count);
    REQUIRE(micro_batch_rows >= 0, "a micro-batch cannot have %d rows", micro_batch_rows);
    for (int i = 0; i < count; i++)
        if (!check_stage(stages, i, count)) return false;
    return true;
}

lb_pipeline *lb_pipeline_create(lb_program *const *stages, int32_t count,
                                int32_t micro_batch_rows) {
    if (!check_stages(stages, count, micro_batch_rows)) return NULL;
    lb_pipeline *pipeline = new_array(1, sizeof *pipeline);
    if (!pipeline) return NULL;
    pipeline->micro_batch_rows = micro_batch_rows;
    if (join(pipeline, stages, count)) return pipeline;
    lb_pipeline_destroy(pipeline);
    return NULL;
}

void end_pipeline(lb_pipeline *pipeline) {
    if (pipeline->is_pending) drain_stages(pipeline);
    for (int i = 0; i < pipeline->count; i++) {
        const stage *s = &pipeline->stages[i];
        lb_program *program = s->program;
        if (!s->pinner) free(program->outbox);
        else if (program->outbox) s->pinner->backend->unpin(s->pinner, program->outbox);
        program->inbox = NULL;
        program->outbox = NULL;
        program->pipeline = NULL;
    }
    pipeline->count = 0;
    pipeline->is_pending = false;
}

void lb_pipeline_destroy(lb_pipeline *pipeline) {
    if (!pipeline) return;
    end_pipeline(pipeline);
    free(pipeline->stages);
    free(pipeline->cut.rows);
    free(pipeline->cut.outputs);
    free(pipeline);
}

bool has_pending_step(const lb_pipeline *pipeline) { return pipeline->is_pending; }

float *lb_program_outbox(const lb_program *program) { return program->outbox; }
