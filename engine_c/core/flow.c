/* Takes a step through the stages of a pipeline, so that they work at the same time.
 *
 * One thread does it, in rounds. In each, every GPU gets its next micro-batch queued, behind a mark
 * of the stage before it, and then every CPU computes one. */
#include "core/pipeline.h"

static stage *last_stage(const lb_pipeline *p) { return &p->stages[p->count - 1]; }

/* Returns the step, or a micro-batch of it, as one stage runs it. */
static step_plan plan_for(const stage *s, step_plan step) {
    const pass *own = &s->program->passes[0];
    step.first_op = own->first_op;
    step.end_op = step.is_piece ? s->tail : own->end_op;
    step.link = 0; /* A link's tokens come by the host. */
    step.input_width = own->input_width;
    if (!own->input_width) step.input_count = 0;
    return step;
}

static bool start(const stage *s, const step_plan *step) {
    const backend *table = s->program->device->backend;
    return (is_queued(s) ? table->submit : table->wait)(s->program, step);
}

/* The LM head is read once, and leaves the logits of all output rows for lb_resample. */
static bool start_tail(const stage *s, const step_plan *whole) {
    step_plan step = plan_for(s, *whole);
    step.first_op = s->tail;
    step.is_piece = true;
    step.input_count = 0;
    return step.first_op == step.end_op || start(s, &step);
}

/* Starts the stage's next micro-batch, or all at once, if the stage before it has got so far. */
static bool advance(lb_pipeline *p, stage *s, const step_plan *whole) {
    const stage *before = s == p->stages ? NULL : s - 1;
    const int count = p->cut.count;
    const int end = s->tail ? s->started + 1 : count;
    if (s->started == count || (before && before->started < end)) return true;

    step_plan step = plan_for(s, s->tail ? p->cut.steps[s->started] : *whole);
    void *sent = before ? before->marks[end - 1] : NULL;
    if (is_queued(s)) step.awaited = sent;
    else if (sent && !before->program->device->backend->await_mark(before->program, sent))
        return false;
    if (!start(s, &step)) return false;
    if (end == count && step.is_piece && !start_tail(s, whole)) return false;

    void *mark = NULL;
    if (is_queued(s) && s != last_stage(p)) {
        mark = s->program->device->backend->mark(s->program, s->started);
        if (!mark) return false;
    }
    while (s->started < end) s->marks[s->started++] = mark;
    return true;
}

static bool advance_all(lb_pipeline *p, const step_plan *step, bool of_gpus) {
    for (stage *s = p->stages; s <= last_stage(p); s++)
        if (is_queued(s) == of_gpus && !advance(p, s, step)) return false;
    return true;
}

/* Queues all that GPUs alone can do. Beside a CPU they get just enough to fill the pipeline, since
 * a full queue would block the thread that the CPU needs. */
static bool begin_flow(lb_pipeline *p, const step_plan *step) {
    cut_step(&p->cut, step, p->micro_batch_rows);
    int rounds = p->cut.count * p->count;
    for (stage *s = p->stages; s <= last_stage(p); s++) {
        s->started = 0;
        if (!is_queued(s)) rounds = p->count - 1;
    }
    for (int round = 0; round < rounds; round++)
        if (!advance_all(p, step, true)) return false;
    return true;
}

static bool finish_flow(lb_pipeline *p, const step_plan *step) {
    while (last_stage(p)->started < p->cut.count)
        if (!advance_all(p, step, true) || !advance_all(p, step, false)) return false;
    for (int i = p->count - 1; i >= 0; i--) {
        const stage *s = &p->stages[i];
        const step_plan own = plan_for(s, *step);
        if (is_queued(s) && !s->program->device->backend->wait(s->program, &own)) return false;
    }
    return true;
}

void drain_stages(lb_pipeline *p) {
    for (int i = 0; i < p->count; i++) {
        const stage *s = &p->stages[i];
        const backend *table = s->program->device->backend;
        void *mark = is_queued(s) ? table->mark(s->program, 0) : NULL;
        if (mark) table->await_mark(s->program, mark);
    }
}

static bool is_split(const lb_pipeline *p, const step_plan *step) {
    return step->first_op == last_stage(p)->program->passes[0].first_op;
}

/* The last stage has any other pass to itself. */
static bool run_alone(const stage *s, step_plan step) {
    step.link = 0;
    return run_step(s->program, &step);
}

static bool finish_link(lb_program *last, const step_plan *step) {
    lb_pipeline *p = last->pipeline;
    if (!is_split(p, step)) return run_alone(last_stage(p), *step);
    return (!step->link || begin_flow(p, step)) && finish_flow(p, step);
}

/* Each stage validates the batch for its own ops, before any has started. */
static bool plan_flow(lb_pipeline *p, const lb_batch *batch, lb_results results) {
    lb_program *last = last_stage(p)->program;
    lb_batch first = *batch;
    first.chain.links = 0;
    step_plan step;
    if (!plan_step(last, &first, results, &step) || !check_chain(last, batch)) return false;
    for (const stage *s = p->stages; s < last_stage(p); s++) {
        const pass *own = &s->program->passes[0];
        if (batch->chain.links && !batch->chain.pass)
            REQUIRE(own->embedded_tokens >= last->passes[0].logits && !own->needs_inputs,
                    "pass 0 cannot go on from the tokens of pass %d", batch->pass);
        if (batch->pass) continue;
        step_plan checked;
        if (!plan_step(s->program, &first, (lb_results){0}, &checked)) return false;
        if (!own->input_width) continue;
        step.inputs = checked.inputs;
        step.input_count = checked.input_count;
        step.input_width = checked.input_width;
    }
    p->step = step;
    p->chain = batch->chain;
    p->vectors = results.vectors;
    return true;
}

bool lb_pipeline_submit(lb_pipeline *p, const lb_batch *batch, lb_results results) {
    REQUIRE(p->count, "the pipeline has lost a stage");
    if (!plan_flow(p, batch, results)) return false;
    p->is_pending = !is_split(p, &p->step) || begin_flow(p, &p->step);
    if (!p->is_pending) drain_stages(p);
    return p->is_pending;
}

bool lb_pipeline_wait(lb_pipeline *p) {
    REQUIRE(p->is_pending, "no step is pending");
    lb_program *last = last_stage(p)->program;
    const bool succeeded = for_each_link(last, p->step, p->chain, finish_link) &&
                           download_vectors(last, &p->step, p->vectors);
    if (!succeeded) drain_stages(p);
    p->is_pending = false;
    return succeeded;
}
