/* Copies a step to the device, with what the host can work out ahead for its kernels. */
#include <algorithm>

#include "cuda/program.cuh"

namespace {

constexpr int USUAL_BIASES = 4096; /* of each output; one may have the whole vocabulary */

Walk walk_over(Arena &arena, const step_plan &s, int first, int end) {
    const auto is_draft = [&](int row) {
        return row != LB_NONE && s.places[row].draft_slot != LB_NONE;
    };
    const auto stop_at = [&](int row) {
        return Stop{row, !is_draft(row), !is_draft(s.rows[row].parent), s.rows[row].position == 0};
    };
    std::vector<Stop> stops;
    std::vector<bool> has_child(end - first);
    Walk walk = {};
    for (int row = first; row < end; row++) {
        if (s.rows[row].parent != LB_NONE) has_child[s.rows[row].parent - first] = true;
        walk.last_position = imax(walk.last_position, s.rows[row].position);
        if (is_draft(row)) continue;
        stops.push_back(stop_at(row));
        walk.plain_end = s.rows[row].position + 1;
    }
    for (int leaf = first; leaf < end; leaf++) {
        if (has_child[leaf - first]) continue;
        const size_t start = stops.size();
        for (int row = leaf; is_draft(row); row = s.rows[row].parent) stops.push_back(stop_at(row));
        std::reverse(stops.begin() + start, stops.end());
    }
    walk.length = (int)stops.size();
    walk.stops = arena.put(stops.data(), walk.length);
    return walk;
}

/* Takes only what the rows can read. */
lb_sequence staged(Arena &arena, lb_sequence s, const Walk &walk, int vocabulary) {
    s.pages = arena.put(s.pages, walk.last_position / LB_PAGE_TOKENS + 1);
    const bool penalises = vocabulary && has_penalties(&s.sampler);
    s.tokens = arena.put(s.tokens, penalises ? imin(s.token_count, walk.last_position + 1) : 0);
    lb_sampler &sampler = s.sampler;
    sampler.bias_tokens = arena.put(sampler.bias_tokens, vocabulary ? sampler.bias_count : 0);
    sampler.biases = arena.put(sampler.biases, vocabulary ? sampler.bias_count : 0);
    sampler.mask = arena.put(sampler.mask, ceil_div(vocabulary, 32));
    return s;
}

} // namespace

size_t arena_bytes(const lb_program &program, const Program &own) {
    const lb_program_spec &spec = program.spec;
    size_t vocabulary = 0;
    for (int i = 0; i < program.pass_count; i++)
        vocabulary = std::max(vocabulary, (size_t)program.passes[i].logits);
    const size_t row = sizeof(lb_row) + sizeof(row_place) + sizeof(lb_sequence) + sizeof(Walk) +
                       sizeof(Stop) + sizeof(int) * ceil_div(spec.context, LB_PAGE_TOKENS) + 64;
    const size_t output = sizeof(int) * spec.context + vocabulary / 8 +
                          8 * std::min(vocabulary, (size_t)USUAL_BIASES) + 128;
    size_t bytes = spec.max_rows * row + spec.max_outputs * output + 8 * vocabulary +
                   LB_MAX_DRAFTS * LB_MAX_DRAFTS * sizeof(Stop);
    for (const Sight &sight : own.sights) bytes += schedule_bytes(spec, sight);
    return bytes;
}

Step stage(Program &own, const step_plan &s, const int *draft_slots) {
    Arena &arena = own.arena;
    std::vector<int> starts; /* of each sequence's rows */
    for (int row = 0; row < s.row_count; row++)
        if (row == 0 || s.rows[row].sequence != s.rows[row - 1].sequence) starts.push_back(row);
    const int count = (int)starts.size();
    starts.push_back(s.row_count);

    own.gpu.wait(); /* a commit may still be reading the arena */
    arena.clear();
    const auto rows = arena.take<lb_row>(s.row_count);
    const auto sequences = arena.take<lb_sequence>(count);
    const auto walks = arena.take<Walk>(count);
    const auto schedules = arena.take<Schedule>(own.sights.size());
    Step step = {s,     walks.device, schedules.device, arena.put(draft_slots, s.row_count),
                 count, false};
    step.plan.rows = rows.device;
    step.plan.sequences = sequences.device;
    step.plan.places = arena.put(s.places, s.row_count);
    step.plan.outputs = arena.put(s.outputs, s.output_count);
    step.plan.picks = (lb_sampled_token *)own.picks.get();

    /* From here on, sizes vary within a shape. */
    const lb_op &last = s.end_op[-1];
    const int vocabulary = last.kind == LB_SAMPLE ? own.spec.buffers[last.in[0]].width : 0;
    for (int i = 0; i < count; i++) {
        bool has_output = false;
        for (int row = starts[i]; row < starts[i + 1]; row++) {
            rows.host[row] = s.rows[row];
            rows.host[row].sequence = i;
            has_output |= (s.rows[row].flags & LB_ROW_OUTPUT) != 0;
            step.has_drafts |= s.places[row].draft_slot != LB_NONE;
        }
        walks.host[i] = walk_over(arena, s, starts[i], starts[i + 1]);
        sequences.host[i] =
            staged(arena, *sequence_of(&s, starts[i]), walks.host[i], has_output ? vocabulary : 0);
    }
    for (size_t i = 0; i < own.sights.size() && !draft_slots; i++)
        schedules.host[i] = schedule_for(arena, own.spec, own.sights[i], s, starts);
    arena.send(own.gpu);
    return step;
}
