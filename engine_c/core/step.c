/* Checks every index of a batch, then hands it to the back end. */
#include <math.h>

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

static bool check_sequence(const lb_program *program, const lb_sequence *sequence) {
    for (int i = 0; i < sequence->page_count; i++)
        REQUIRE(in_range(sequence->pages[i], program->spec.pages), "there is no page %d",
                sequence->pages[i]);
    if (!program->logits) return true;
    return check_sampler(&sequence->sampler, program->logits) &&
           (!has_penalties(&sequence->sampler) ||
            check_tokens("history", sequence->tokens, sequence->token_count, program->logits));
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
    REQUIRE(in_range(row->sequence, batch->sequence_count) &&
                (index == 0 || row->sequence >= row[-1].sequence),
            "row %d: sequence %d is unknown or out of order", index, row->sequence);
    REQUIRE(in_range(row->position, program->spec.context),
            "row %d: position %d is outside the context of %d", index, row->position,
            program->spec.context);
    REQUIRE(row->position / LB_PAGE_TOKENS < batch->sequences[row->sequence].page_count,
            "row %d: position %d has no page", index, row->position);
    REQUIRE(!(row->flags & ~(LB_ROW_OUTPUT | LB_ROW_DRAFT)), "row %d: unknown flags", index);
    return check_tokens("input", &row->token, 1, program->vocabulary) &&
           check_tokens("input", &row->token, program->logits > 0, program->logits) &&
           check_tokens("forced", &row->forced, row->forced != LB_NONE, program->logits);
}

static bool plan_step(lb_program *program, const lb_batch *batch, step_plan *s) {
    const lb_program_spec *spec = &program->spec;
    REQUIRE(batch->row_count >= 1 && batch->row_count <= spec->max_rows,
            "a step takes 1 to %d rows, not %d", spec->max_rows, batch->row_count);
    for (int i = 0; i < batch->sequence_count; i++)
        if (!check_sequence(program, &batch->sequences[i])) return false;

    *s = (step_plan){.rows = batch->rows,
                     .sequences = batch->sequences,
                     .places = program->places,
                     .outputs = program->outputs,
                     .row_count = batch->row_count};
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

bool lb_step(lb_program *program, const lb_batch *batch, lb_pick *picks) {
    step_plan s;
    REQUIRE(program->logits && picks, "a step needs a program that samples, and room for picks");
    if (!plan_step(program, batch, &s)) return false;
    s.picks = picks;
    return program->device->backend->run(program, &s, program->spec.op_count);
}

bool lb_commit(lb_program *program, const lb_batch *batch, int32_t row) {
    step_plan s;
    if (!plan_step(program, batch, &s)) return false;
    REQUIRE(in_range(row, s.row_count), "there is no row %d", row);
    for (; row != LB_NONE && s.rows[row].flags & LB_ROW_DRAFT; row = s.rows[row].parent)
        program->device->backend->commit(program, &s, row);
    return true;
}

bool lb_trace(lb_program *program, const lb_batch *batch, int32_t op, int32_t buffer, float *out,
              size_t count) {
    const lb_program_spec *spec = &program->spec;
    step_plan s;
    REQUIRE(in_range(op, spec->op_count) && spec->ops[op].kind != LB_SAMPLE &&
                in_range(buffer, spec->buffer_count),
            "cannot trace buffer %d after op %d", buffer, op);
    if (!plan_step(program, batch, &s)) return false;
    int rows = spec->buffers[buffer].selected ? s.output_count : s.row_count;
    REQUIRE(count == (size_t)rows * (size_t)spec->buffers[buffer].width,
            "the buffer holds %d rows of %d", rows, spec->buffers[buffer].width);
    if (!program->device->backend->run(program, &s, op + 1)) return false;
    program->device->backend->download(program, buffer, rows, out);
    return true;
}
