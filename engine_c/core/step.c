/* Checks every index of a batch, then hands it to the back end. */
#include <math.h>
#include <time.h>

#include "core/program.h"

static bool check_token(const char *what, int token, int vocabulary) {
    REQUIRE(in_range(token, vocabulary), "%s token %d is outside the vocabulary of %d", what, token,
            vocabulary);
    return true;
}

static bool check_history(const lb_sequence *sequence, int vocabulary) {
    /* A history is long, and a loop that never leaves early is vectorised. */
    int largest = 0;
    for (int i = 0; i < sequence->token_count; i++) largest = imax(largest, sequence->tokens[i]);
    return check_token("history", largest, vocabulary);
}

static bool check_sampler(const lb_sampler *s, int vocabulary) {
    REQUIRE(isfinite(s->temperature) && s->temperature >= 0, "temperature must be 0 or more");
    REQUIRE(s->top_k >= 0, "top_k must be 0 or more");
    REQUIRE(s->top_p >= 0 && s->top_p <= 1, "top_p must be 0 to 1");
    REQUIRE(s->min_p >= 0 && s->min_p <= 1, "min_p must be 0 to 1");
    REQUIRE(isfinite(s->repetition_penalty) && s->repetition_penalty > 0,
            "repetition_penalty must be above 0");
    REQUIRE(isfinite(s->presence_penalty) && isfinite(s->frequency_penalty),
            "penalties must be finite");
    REQUIRE(s->logprobs >= LB_NONE && s->logprobs <= LB_MAX_TOP, "logprobs must be at most %d",
            LB_MAX_TOP);
    REQUIRE(!s->mask || s->mask_words >= ceil_div(vocabulary, MASK_WORD_BITS),
            "the token mask is too short");
    for (int i = 0; i < s->bias_count; i++)
        if (!check_token("biased", s->bias_tokens[i], vocabulary)) return false;
    return true;
}

static bool check_sequence(const lb_program *program, const pass *p, const lb_sequence *sequence) {
    for (int i = 0; i < sequence->page_count; i++)
        REQUIRE(in_range(sequence->pages[i], program->spec.pages), "there is no page %d",
                sequence->pages[i]);
    REQUIRE(in_range(sequence->slot, program->spec.slots), "there is no slot %d", sequence->slot);
    REQUIRE(sequence->window >= 0, "a window cannot be %d", sequence->window);
    if (!check_images(sequence)) return false;
    if (!p->logits) return true;
    if (!check_sampler(&sequence->sampler, p->logits)) return false;
    return !has_penalties(&sequence->sampler) || check_history(sequence, p->logits);
}

/* `first` is the first row of this row's sequence. */
static bool check_parent(const lb_row *rows, int index, int first) {
    const lb_row *row = &rows[index];
    const bool is_root = row->parent == LB_NONE;
    const bool is_draft = row->flags & LB_ROW_DRAFT;
    REQUIRE(is_root || (row->parent >= first && row->parent < index),
            "row %d: its parent is not an earlier row of its sequence", index);
    const int expected = is_root ? rows[first].position : rows[row->parent].position + 1;
    REQUIRE(row->position == expected, "row %d: position %d does not follow its parent's", index,
            row->position);
    REQUIRE(is_draft || index == first ||
                (row->parent == index - 1 && !(rows[index - 1].flags & LB_ROW_DRAFT)),
            "row %d: plain rows must form a chain, ahead of any draft", index);
    return true;
}

static bool check_row(const lb_program *program, const lb_batch *batch, int index) {
    const lb_row *row = &batch->rows[index];
    const pass *p = &program->passes[batch->pass];
    REQUIRE(in_range(row->sequence, batch->sequence_count) &&
                (index == 0 || row->sequence >= row[-1].sequence),
            "row %d: sequence %d is unknown or out of order", index, row->sequence);
    REQUIRE(in_range(row->position, program->spec.context),
            "row %d: position %d is outside the context of %d", index, row->position,
            program->spec.context);
    REQUIRE(row->position / LB_PAGE_TOKENS < batch->sequences[row->sequence].page_count,
            "row %d: position %d has no page", index, row->position);
    REQUIRE(!(row->flags & ~(LB_ROW_OUTPUT | LB_ROW_DRAFT)), "row %d: unknown flags", index);
    if (!check_token("input", row->token, p->embedded_tokens)) return false;
    /* Penalties look up a draft row's token among the logits. */
    if (p->logits && !check_token("input", row->token, p->logits)) return false;
    if (p->sent_width) return true; /* A forced token is for the last stage. */
    return row->forced == LB_NONE || check_token("forced", row->forced, p->logits);
}

/* Tells each row how many later ones it could see. A draft row is of no image. */
static void count_later_rows(const step_plan *step) {
    for (int i = step->row_count - 1; i >= 0; i--) {
        row_place *place = &step->places[i];
        const bool is_last =
            i + 1 == step->row_count || step->rows[i + 1].sequence != step->rows[i].sequence;
        place->rest_of_sequence = is_last ? 0 : place[1].rest_of_sequence + 1;
        if (is_last || place[1].draft_index != LB_NONE) place->rest_of_image = 0;
        else place->rest_of_image = imin(place->rest_of_image, place[1].rest_of_image + 1);
    }
}

/* Works out where each row finds its past, and lists the output rows. */
static bool place_rows(const lb_program *program, const lb_batch *batch, step_plan *step) {
    const int max_outputs = program->spec.max_outputs;
    const bool samples = program->passes[batch->pass].logits > 0;
    int first = 0; /* the first row of the current sequence */
    int drafts = 0;
    for (int i = 0; i < batch->row_count; i++) {
        const lb_row *row = &batch->rows[i];
        if (row->sequence != batch->rows[first].sequence) first = i;
        if (!check_row(program, batch, i) || !check_parent(batch->rows, i, first)) return false;

        const lb_sequence *sequence = sequence_of(step, i);
        row_place *place = &step->places[i];
        *place = place_at(sequence, row->position);
        if (row->flags & LB_ROW_DRAFT) {
            REQUIRE(drafts < LB_MAX_DRAFTS, "a step takes at most %d drafts", LB_MAX_DRAFTS);
            const bool is_root = row->parent == LB_NONE;
            place->paged = is_root ? row->position : step->places[row->parent].paged;
            place->draft_index = drafts++;
        }

        if (!(row->flags & LB_ROW_OUTPUT)) continue;
        REQUIRE(step->output_count < max_outputs, "a step has at most %d outputs", max_outputs);
        if (samples && has_penalties(&sequence->sampler))
            REQUIRE(sequence->token_count >= place->paged,
                    "row %d: penalties need the tokens before it", i);
        step->outputs[step->output_count++] = i;
    }
    count_later_rows(step);
    return true;
}

/* Validates all of a batch but its input vectors. */
static bool plan_rows(lb_program *program, const lb_batch *batch, step_plan *step) {
    const lb_program_spec *spec = &program->spec;
    if (!check_idle(program)) return false;
    REQUIRE(batch->row_count >= 1 && batch->row_count <= spec->max_rows,
            "a step takes 1 to %d rows, not %d", spec->max_rows, batch->row_count);
    REQUIRE(in_range(batch->pass, spec->pass_count), "there is no pass %d", batch->pass);
    REQUIRE(!batch->chain.links, "only a step that is submitted can have links");
    const pass *p = &program->passes[batch->pass];
    REQUIRE(program->pipeline || (!p->sent_width && !p->received_width),
            "a stage cannot run without its pipeline");
    for (int i = 0; i < batch->sequence_count; i++)
        if (!check_sequence(program, p, &batch->sequences[i])) return false;

    *step = (step_plan){.rows = batch->rows,
                        .sequences = batch->sequences,
                        .places = program->places,
                        .outputs = program->outputs,
                        .row_count = batch->row_count,
                        .first_op = p->first_op,
                        .end_op = p->end_op};
    return place_rows(program, batch, step);
}

static bool plan_inputs(const lb_program *program, const lb_batch *batch, step_plan *step) {
    const pass *p = &program->passes[batch->pass];
    const int max_inputs = program->spec.max_rows;
    if (p->received_width && !p->input_width) return true; /* They are for an earlier stage. */
    if (batch->input_count) {
        REQUIRE(p->input_width, "pass %d takes no input vectors", batch->pass);
        REQUIRE(batch->inputs && batch->input_count > 0 && batch->input_count <= max_inputs,
                "a step takes up to %d input vectors, not %d", max_inputs, batch->input_count);
        REQUIRE(batch->input_width == p->input_width, "an input vector has %d values, not %d",
                p->input_width, batch->input_width);
    }
    for (int i = 0; i < batch->row_count; i++) {
        const int input = batch->rows[i].input;
        if (input == LB_NONE) REQUIRE(!p->needs_inputs, "row %d: it needs an input vector", i);
        else
            REQUIRE(in_range(input, batch->input_count), "row %d: there is no input vector %d", i,
                    input);
    }
    step->inputs = batch->inputs;
    step->input_count = batch->input_count;
    step->input_width = p->input_width;
    return true;
}

static bool plan_results(const lb_program *program, const lb_batch *batch, lb_results results,
                         step_plan *step) {
    const pass *p = &program->passes[batch->pass];
    REQUIRE(p->logits || !results.tokens, "pass %d does not sample", batch->pass);
    REQUIRE(p->output_width || !results.vectors, "pass %d returns no vectors", batch->pass);
    REQUIRE(!p->logits || results.tokens, "pass %d returns sampled tokens", batch->pass);
    REQUIRE(!p->output_width || results.vectors, "pass %d returns vectors", batch->pass);
    step->sampled = results.tokens;
    return true;
}

bool plan_step(lb_program *program, const lb_batch *batch, lb_results results, step_plan *step) {
    return plan_rows(program, batch, step) && plan_inputs(program, batch, step) &&
           plan_results(program, batch, results, step);
}

bool run_step(lb_program *program, const step_plan *step) {
    const backend *table = program->device->backend;
    return (!table->submit || table->submit(program, step)) && table->wait(program, step);
}

bool download_vectors(const lb_program *program, const step_plan *step, float *vectors) {
    if (!vectors) return true;
    const int buffer = step->end_op[-1].in[0];
    return program->device->backend->download(program, buffer, step->output_count, vectors);
}

bool lb_submit(lb_program *program, const lb_batch *batch, lb_results results) {
    lb_batch first = *batch;
    first.chain.links = 0;
    step_plan step;
    if (!plan_step(program, &first, results, &step) || !check_chain(program, batch)) return false;
    step_action *start = program->device->backend->submit;
    if (start && !for_each_link(program, step, batch->chain, start)) return false;
    program->is_pending = true;
    program->pending_step = step;
    program->pending_chain = batch->chain;
    program->pending_vectors = results.vectors;
    return true;
}

bool lb_wait(lb_program *program) {
    REQUIRE(program->is_pending, "no step is pending");
    const step_plan *step = &program->pending_step;
    step_action *wait = program->device->backend->wait;
    const bool succeeded = for_each_link(program, *step, program->pending_chain, wait) &&
                           download_vectors(program, step, program->pending_vectors);
    program->is_pending = false;
    return succeeded;
}

static bool run_alone(lb_program *program, step_plan step, const lb_op *op) {
    step.first_op = op;
    step.end_op = op + 1;
    return run_step(program, &step);
}

bool lb_run_op(lb_program *program, const lb_batch *batch, lb_results results, int32_t op) {
    step_plan step;
    if (!plan_step(program, batch, results, &step)) return false;
    const int count = (int)(step.end_op - step.first_op);
    REQUIRE(in_range(op, count), "pass %d has no op %d", batch->pass, op);
    if (!run_alone(program, step, step.first_op + op)) return false;
    return op + 1 < count || download_vectors(program, &step, results.vectors);
}

static double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

bool lb_timed_step(lb_program *program, const lb_batch *batch, lb_results results,
                   double *seconds) {
    step_plan step;
    if (!plan_step(program, batch, results, &step)) return false;
    for (const lb_op *op = step.first_op; op < step.end_op; op++) {
        const double began = monotonic_seconds();
        if (!run_alone(program, step, op)) return false;
        seconds[op - step.first_op] = monotonic_seconds() - began;
    }
    return download_vectors(program, &step, results.vectors);
}

bool lb_profile_step(lb_program *program, const lb_batch *batch, lb_results results,
                     lb_launch *launches, int32_t *count) {
    const backend *table = program->device->backend;
    REQUIRE(table->profile, "only a GPU has launches to time");
    step_plan step;
    return plan_step(program, batch, results, &step) &&
           table->profile(program, &step, launches, count) &&
           download_vectors(program, &step, results.vectors);
}

bool lb_resample(lb_program *program, const lb_batch *batch, int32_t row, lb_sampled_token *token) {
    step_plan step;
    if (!plan_rows(program, batch, &step)) return false;
    REQUIRE(token, "there is no room for the sampled token");
    if (!plan_results(program, batch, (lb_results){.tokens = token}, &step)) return false;
    int output = 0;
    while (output < step.output_count && step.outputs[output] != row) output++;
    REQUIRE(output < step.output_count, "row %d is no output", row);
    return program->device->backend->resample(program, &step, output);
}

bool lb_commit(lb_program *program, const lb_batch *batch, int32_t row) {
    step_plan step;
    if (!plan_rows(program, batch, &step)) return false;
    REQUIRE(in_range(row, step.row_count), "there is no row %d", row);
    const int count = step.rows[row].position + 1 - step.places[row].paged;
    if (!count) return true;

    /* The path from the sequence's pages to `row` becomes a chain of plain rows. */
    lb_row rows[LB_MAX_DRAFTS];
    row_place places[LB_MAX_DRAFTS];
    int draft_indices[LB_MAX_DRAFTS];
    for (int i = count - 1; i >= 0; i--) {
        rows[i] = step.rows[row];
        rows[i].parent = i == 0 ? LB_NONE : i - 1;
        rows[i].flags = 0;
        places[i] = (row_place){.paged = rows[i].position + 1, .draft_index = LB_NONE};
        draft_indices[i] = step.places[row].draft_index;
        row = step.rows[row].parent;
    }
    const step_plan path = {.rows = rows,
                            .sequences = step.sequences,
                            .places = places,
                            .row_count = count,
                            .first_op = step.first_op,
                            .end_op = step.end_op};
    return program->device->backend->commit(program, &path, draft_indices);
}

bool lb_trace(lb_program *program, const lb_batch *batch, int32_t op, int32_t buffer, float *out,
              size_t count) {
    const lb_program_spec *spec = &program->spec;
    step_plan step;
    if (!plan_rows(program, batch, &step) || !plan_inputs(program, batch, &step)) return false;
    const bool is_in_pass = op >= step.first_op - spec->ops && op < step.end_op - spec->ops;
    REQUIRE(is_in_pass && spec->ops[op].kind != LB_SAMPLE && in_range(buffer, spec->buffer_count),
            "cannot trace buffer %d after op %d", buffer, op);
    step.end_op = spec->ops + op + 1;
    const int rows = spec->buffers[buffer].selected ? step.output_count : step.row_count;
    const int width = spec->buffers[buffer].width;
    REQUIRE(count == (size_t)rows * (size_t)width, "the buffer holds %d rows of %d", rows, width);
    return run_step(program, &step) &&
           program->device->backend->download(program, buffer, rows, out);
}
