/* Copies a step to the device, with what the host can work out ahead for its kernels. */
#include "cuda/program.cuh"

namespace {

/* Returns the sequence with its arrays on the device, as far as its rows can read them.
 * `vocabulary` is 0 if the step samples no token for it. */
lb_sequence upload_sequence(Arena &arena, lb_sequence sequence, int last_position, int vocabulary) {
    lb_sampler &sampler = sequence.sampler;
    const bool needs_history = vocabulary && has_penalties(&sampler);
    const int history = needs_history ? imin(sequence.token_count, last_position + 1) : 0;
    const int biases = vocabulary ? sampler.bias_count : 0;
    sequence.pages = arena.put(sequence.pages, last_position / LB_PAGE_TOKENS + 1);
    sequence.images = nullptr; /* The rows' places have all that follows from them. */
    sequence.tokens = arena.put(sequence.tokens, history);
    sampler.bias_tokens = arena.put(sampler.bias_tokens, biases);
    sampler.biases = arena.put(sampler.biases, biases);
    sampler.mask = arena.put(sampler.mask, ceil_div(vocabulary, MASK_WORD_BITS));
    return sequence;
}

/* Returns the first row of each sequence that has rows, and then the number of rows. */
std::vector<int> sequence_starts(const step_plan &plan) {
    std::vector<int> starts = {0};
    for (int row = 1; row < plan.row_count; row++)
        if (plan.rows[row].sequence != plan.rows[row - 1].sequence) starts.push_back(row);
    starts.push_back(plan.row_count);
    return starts;
}

/* A link is queued before the host has seen the tokens that the step before it sampled. */
__global__ void take_sampled_tokens(lb_row *rows, const lb_sampled_token *sampled, int count) {
    const int row = block_id() * thread_count() + thread_id();
    if (row < count) rows[row].token = chained_token(sampled[row].token);
}

Step fill_arena(Program &program, const step_plan &plan, const int *draft_indices) {
    const std::vector<int> starts = sequence_starts(plan);
    const int sequence_count = (int)starts.size() - 1;
    Arena &arena = program.arena;

    /* The arrays whose sizes follow from the step's shape come first, and so never move. */
    const auto rows = arena.take<lb_row>(plan.row_count);
    const auto sequences = arena.take<lb_sequence>(sequence_count);
    const auto scans = arena.take<Scan>(sequence_count);
    const auto schedules = arena.take<Schedule>(program.schedule_keys.size());
    const auto inputs = arena.take<const float *>(1);
    Step step = {};
    step.plan = plan;
    step.plan.rows = rows.device;
    step.plan.sequences = sequences.device;
    step.plan.places = arena.put(plan.places, plan.row_count);
    step.plan.outputs = arena.put(plan.outputs, plan.output_count);
    step.plan.inputs = nullptr;
    step.plan.sampled = program.sampled;
    step.scans = scans.device;
    step.schedules = schedules.device;
    step.draft_indices = arena.put(draft_indices, plan.row_count);
    step.inputs = inputs.device;
    step.sequence_count = sequence_count;

    /* From here on, sizes vary between steps of one shape. */
    *inputs.host = arena.put(plan.inputs, (int64_t)plan.input_count * plan.input_width);
    const lb_op &last = plan.end_op[-1];
    const int vocabulary = last.kind == LB_SAMPLE ? program.spec.buffers[last.in[0]].width : 0;
    for (int i = 0; i < sequence_count; i++) {
        bool has_output = false;
        for (int row = starts[i]; row < starts[i + 1]; row++) {
            rows.host[row] = plan.rows[row];
            rows.host[row].sequence = i;
            if (plan.rows[row].flags & LB_ROW_OUTPUT) has_output = true;
            if (plan.places[row].draft_index != LB_NONE) step.has_drafts = true;
        }
        scans.host[i] = plan_scan(arena, plan, starts[i], starts[i + 1]);
        sequences.host[i] =
            upload_sequence(arena, *sequence_of(&plan, starts[i]), scans.host[i].last_position,
                            has_output ? vocabulary : 0);
    }
    if (!draft_indices) /* a commit does not attend */
        for (size_t i = 0; i < program.schedule_keys.size(); i++)
            schedules.host[i] = schedule_for(program.gpu, arena, program.spec,
                                             program.schedule_keys[i], plan, starts);
    return step;
}

/* A link or a piece is queued while the steps before it may not even have been sent. */
Step lay_out(Program &program, const step_plan &plan, const int *draft_indices) {
    const bool is_first = !plan.first_row && plan.first_op == program.spec.ops;
    if (plan.link || (plan.is_piece && !is_first)) {
        try {
            program.arena.start_behind();
            return fill_arena(program, plan, draft_indices);
        } catch (const Refusal &) { /* It needs their room. */
        }
    }
    program.arena.clear();
    return fill_arena(program, plan, draft_indices);
}

} // namespace

Step upload_step(Program &program, const step_plan &plan, const int *draft_indices) {
    const Step step = lay_out(program, plan, draft_indices);
    program.arena.send(program.gpu);
    if (plan.link)
        program.gpu.launch(take_sampled_tokens, {dim3(ceil_div(plan.row_count, WARP)), WARP},
                           const_cast<lb_row *>(step.plan.rows), program.sampled, plan.row_count);
    return step;
}
