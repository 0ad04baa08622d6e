/* Checks every index of a batch, then hands it to the back end. */
#include <math.h>
#include <time.h>

#include "core/backend.h"

static bool check_tokens(const char *what, const int32_t *tokens, int count, int vocabulary) {
    for (int i = 0; i < count; i++)
        REQUIRE(in_range(tokens[i], vocabulary), "%s token %d is outside the vocabulary of %d",
                what, tokens[i], vocabulary);
    return true;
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
    REQUIRE(!s->mask || s->mask_words >= ceil_div(vocabulary, 32), "the token mask is too short");
    return check_tokens("biased", s->bias_tokens, s->bias_count, vocabulary);
}

static bool check_sequence(const lb_program *program, const pass *p, const lb_sequence *sequence) {
    for (int i = 0; i < sequence->page_count; i++)
        REQUIRE(in_range(sequence->pages[i], program->spec.pages), "there is no page %d",
                sequence->pages[i]);
    REQUIRE(in_range(sequence->slot, program->spec.slots), "there is no slot %d", sequence->slot);
    REQUIRE(sequence->window >= 0, "a window cannot be %d", sequence->window);
    if (!p->logits) return true;
    return check_sampler(&sequence->sampler, p->logits) &&
           (!has_penalties(&sequence->sampler) ||
            check_tokens("history", sequence->tokens, sequence->token_count, p->logits));
}

/* `first` is the first row of this row's sequence. */
static bool check_parent(const lb_row *rows, int index, int first) {
    const lb_row *row = &rows[index];
    bool is_root = row->parent == LB_NONE, is_draft = row->flags & LB_ROW_DRAFT;
    REQUIRE(is_root || (row->parent >= first && row->parent < index),
            "row %d: its parent is not an earlier row of its sequence", index);
    REQUIRE(row->position == (is_root ? rows[first].position : rows[row->parent].position + 1),
            "row %d: position %d does not follow its parent's", index, row->position);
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
    return check_tokens("input", &row->token, 1, p->vocabulary) &&
           check_tokens("input", &row->token, p->logits > 0, p->logits) &&
           check_tokens("forced", &row->forced, row->forced != LB_NONE, p->logits);
}

static bool plan_step(lb_program *program, const lb_batch *batch, step_plan *s) {
    const lb_program_spec *spec = &program->spec;
    REQUIRE(batch->row_count >= 1 && batch->row_count <= spec->max_rows,
            "a step takes 1 to %d rows, not %d", spec->max_rows, batch->row_count);
    REQUIRE(in_range(batch->pass, program->pass_count), "there is no pass %d", batch->pass);
    const pass *p = &program->passes[batch->pass];
    for (int i = 0; i < batch->sequence_count; i++)
        if (!check_sequence(program, p, &batch->sequences[i])) return false;

    *s = (step_plan){.rows = batch->rows,
                     .sequences = batch->sequences,
                     .places = program->places,
                     .outputs = program->outputs,
                     .row_count = batch->row_count,
                     .first_op = p->first_op,
                     .end_op = p->end_op};
    for (int i = 0, first = 0, drafts = 0; i < batch->row_count; i++) {
        const lb_row *row = &batch->rows[i];
        if (row->sequence != batch->rows[first].sequence) first = i;
        if (!check_row(program, batch, i) || !check_parent(batch->rows, i, first)) return false;

        if (row->flags & LB_ROW_DRAFT) {
            REQUIRE(drafts < LB_MAX_DRAFTS, "a step takes at most %d drafts", LB_MAX_DRAFTS);
            int paged = row->parent == LB_NONE ? row->position : s->places[row->parent].paged;
            s->places[i] = (row_place){paged, drafts++};
        } else {
            s->places[i] = (row_place){row->position + 1, LB_NONE};
        }

        if (!(row->flags & LB_ROW_OUTPUT)) continue;
        const lb_sequence *sequence = sequence_of(s, i);
        REQUIRE(s->output_count < spec->max_outputs, "a step has at most %d outputs",
                spec->max_outputs);
        REQUIRE(!has_penalties(&sequence->sampler) || sequence->token_count >= s->places[i].paged,
                "row %d: penalties need the tokens before it", i);
        s->outputs[s->output_count++] = i;
    }
    return true;
}

static bool plan_picks(lb_program *program, const lb_batch *batch, lb_sampled_token *picks,
                       step_plan *s) {
    if (!plan_step(program, batch, s)) return false;
    REQUIRE(program->passes[batch->pass].logits && picks,
            "a step needs a pass that samples, and room for picks");
    s->picks = picks;
    return true;
}

bool lb_step(lb_program *program, const lb_batch *batch, lb_sampled_token *picks) {
    step_plan s;
    return plan_picks(program, batch, picks, &s) && program->device->backend->run(program, &s);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

bool lb_timed_step(lb_program *program, const lb_batch *batch, lb_sampled_token *picks,
                   double *seconds) {
    step_plan s;
    if (!plan_picks(program, batch, picks, &s)) return false;
    for (const lb_op *end = s.end_op; s.first_op < end; s.first_op++) {
        const double began = now();
        s.end_op = s.first_op + 1;
        if (!program->device->backend->run(program, &s)) return false;
        *seconds++ = now() - began;
    }
    return true;
}

bool lb_profile_step(lb_program *program, const lb_batch *batch, lb_sampled_token *picks,
                     lb_launch *launches, int32_t *count) {
    const backend *device = program->device->backend;
    REQUIRE(device->profile, "only a GPU has launches to time");
    step_plan s;
    return plan_picks(program, batch, picks, &s) && device->profile(program, &s, launches, count);
}

bool lb_resample(lb_program *program, const lb_batch *batch, int32_t row, lb_sampled_token *pick) {
    step_plan s;
    if (!plan_picks(program, batch, pick, &s)) return false;
    int output = 0;
    while (output < s.output_count && s.outputs[output] != row) output++;
    REQUIRE(output < s.output_count, "row %d is no output", row);
    return program->device->backend->resample(program, &s, output);
}

bool lb_commit(lb_program *program, const lb_batch *batch, int32_t row) {
    step_plan s;
    if (!plan_step(program, batch, &s)) return false;
    REQUIRE(in_range(row, s.row_count), "there is no row %d", row);
    lb_row rows[LB_MAX_DRAFTS];
    row_place places[LB_MAX_DRAFTS];
    int draft_slots[LB_MAX_DRAFTS];
    const int count = s.rows[row].position + 1 - s.places[row].paged;
    for (int i = count - 1; i >= 0; i--, row = s.rows[row].parent) {
        rows[i] = s.rows[row];
        rows[i].parent = i - 1;
        rows[i].flags = 0;
        places[i] = (row_place){rows[i].position + 1, LB_NONE};
        draft_slots[i] = s.places[row].draft_slot;
    }
    const step_plan path = {.rows = rows,
                            .sequences = s.sequences,
                            .places = places,
                            .row_count = count,
                            .first_op = s.first_op,
                            .end_op = s.end_op};
    return !count || program->device->backend->commit(program, &path, draft_slots);
}

bool lb_trace(lb_program *program, const lb_batch *batch, int32_t op, int32_t buffer, float *out,
              size_t count) {
    const lb_program_spec *spec = &program->spec;
    step_plan s;
    if (!plan_step(program, batch, &s)) return false;
    REQUIRE(op >= s.first_op - spec->ops && op < s.end_op - spec->ops &&
                spec->ops[op].kind != LB_SAMPLE && in_range(buffer, spec->buffer_count),
            "cannot trace buffer %d after op %d", buffer, op);
    s.end_op = spec->ops + op + 1;
    int rows = spec->buffers[buffer].selected ? s.output_count : s.row_count;
    REQUIRE(count == (size_t)rows * (size_t)spec->buffers[buffer].width,
            "the buffer holds %d rows of %d", rows, spec->buffers[buffer].width);
    return program->device->backend->run(program, &s) &&
           program->device->backend->download(program, buffer, rows, out);
}
