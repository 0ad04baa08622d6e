/* Chains: steps that follow each other with no word from the caller. */
#include "core/program.h"

bool check_chain(const lb_program *program, const lb_batch *batch) {
    const lb_program_spec *spec = &program->spec;
    const lb_chain chain = batch->chain;
    if (!chain.links) return true;
    REQUIRE(in_range(chain.links, spec->max_outputs / batch->row_count),
            "a chain cannot have %d links of %d rows, with at most %d outputs in all", chain.links,
            batch->row_count, spec->max_outputs);
    REQUIRE(chain.stride == 0 || chain.stride == 1, "a chain's stride must be 0 or 1");
    REQUIRE(in_range(chain.pass, spec->pass_count), "there is no pass %d", chain.pass);
    const pass *p = &program->passes[chain.pass];
    const int logits = program->passes[batch->pass].logits;
    REQUIRE(logits && p->logits == logits && p->embedded_tokens >= logits && !p->needs_inputs,
            "pass %d cannot go on from the tokens of pass %d", chain.pass, batch->pass);

    for (int i = 0; i < batch->row_count; i++) {
        const lb_row *row = &batch->rows[i];
        const lb_sequence *sequence = &batch->sequences[row->sequence];
        REQUIRE(row->flags == LB_ROW_OUTPUT && row->parent == LB_NONE,
                "row %d: a chain takes one plain output row of each sequence", i);
        REQUIRE(!has_penalties(&sequence->sampler), "row %d: a chain takes no penalties", i);
        const int last = row->position + chain.links * chain.stride;
        REQUIRE(last < spec->context && last / LB_PAGE_TOKENS < sequence->page_count,
                "row %d: its chain ends at position %d, which has no page", i, last);
    }
    return true;
}

/* Turns a step of a chain into the next. Its tokens are right only if that step has been awaited,
 * so a back end that starts earlier takes them from its own results. */
static void advance(lb_program *program, step_plan *step, lb_chain chain) {
    const pass *p = &program->passes[chain.pass];
    for (int i = 0; i < step->row_count; i++) {
        lb_row row = step->rows[i];
        row.token = chained_token(step->sampled[i].token);
        row.position += chain.stride;
        row.input = LB_NONE;
        program->link_rows[i] = row;
        step->places[i] = place_at(&step->sequences[row.sequence], row.position);
        step->places[i].rest_of_image = 0;
    }
    step->rows = program->link_rows;
    step->input_count = 0;
    step->input_width = p->input_width;
    step->sampled += step->row_count;
    step->first_op = p->first_op;
    step->end_op = p->end_op;
    step->link++;
}

bool for_each_link(lb_program *program, step_plan step, lb_chain chain, step_action *action) {
    while (action(program, &step)) {
        if (step.link == chain.links) return true;
        advance(program, &step, chain);
    }
    return false;
}
