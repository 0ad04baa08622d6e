#include "cuda/schedule.cuh"

#include <algorithm>

namespace {

constexpr int SPLIT_ROWS = 32;       /* that can have a slot for every span of a full context */
constexpr int MOST_SPLIT_ROWS = 128; /* more fill a GPU by themselves */

/* Returns the slots taken. */
int assign_slots(std::vector<View> &views, bool split) {
    int slots = 0;
    for (View &v : views) {
        v.last_folded = span_of(split ? v.first : imax(v.first, v.shared_end - 1));
        v.first_slot = slots;
        slots += v.slots = v.first < v.end ? span_of(v.end - 1) - v.last_folded + 1 : 0;
    }
    return slots;
}

void add_tasks(std::vector<Task> &tasks, Task whole, bool split) {
    for (int first = whole.first; first < whole.end; first = tasks.back().end) {
        const int end = split ? imin(whole.end, span_start(span_of(first) + 1)) : whole.end;
        tasks.push_back({whole.first_query, whole.count, first, end, whole.path});
    }
}

} // namespace

/* A path of drafts is shorter than a span, so it adds at most two to a row's folded slot. */
int partial_slots(const lb_program_spec &spec) {
    const int split = imin(spec.max_rows, SPLIT_ROWS) * (span_of(spec.context - 1) + 1);
    return imax(split, spec.max_rows + 2 * imin(spec.max_rows, LB_MAX_DRAFTS));
}

size_t schedule_bytes(const lb_program_spec &spec, const Sight &sight) {
    const size_t tasks =
        (size_t)(partial_slots(spec) + 2 * spec.max_rows) * (sight.group / QUERIES + 2);
    return sizeof(Schedule) + spec.max_rows * sizeof(View) + tasks * sizeof(Task) + 64;
}

Schedule schedule_for(Arena &arena, const lb_program_spec &spec, const Sight &sight,
                      const step_plan &s, const std::vector<int> &starts) {
    std::vector<View> views(s.row_count);
    for (int row = 0; row < s.row_count; row++) {
        const int viewer = viewer_of(sight.op, &s, row), paged = s.places[viewer].paged;
        View &v = views[row];
        v.first = first_seen(&sight.paging, &s, row);
        v.end = s.rows[viewer].position + 1;
        v.shared_end = paged == v.end ? v.end : span_start(span_of(paged));
    }
    const bool split =
        s.row_count <= MOST_SPLIT_ROWS && assign_slots(views, true) <= partial_slots(spec);
    if (assign_slots(views, split) > partial_slots(spec))
        throw Refusal("too many rows of the step attend to drafts");

    std::vector<Task> tasks;
    const int group = sight.group;
    for (size_t i = 0; i + 1 < starts.size(); i++)
        for (int query = starts[i] * group, end = starts[i + 1] * group; query < end;
             query += QUERIES) {
            Task task = {query, imin(QUERIES, end - query), MAX_CONTEXT, 0, LB_NONE};
            for (int row = query / group; row * group < query + task.count; row++) {
                if (views[row].first >= views[row].shared_end) continue;
                task.first = imin(task.first, views[row].first);
                task.end = imax(task.end, views[row].shared_end);
            }
            add_tasks(tasks, task, split);
        }
    for (int row = 0; row < s.row_count; row++) {
        const View &v = views[row];
        for (int head = 0; head < group; head += QUERIES)
            add_tasks(tasks,
                      {row * group + head, imin(QUERIES, group - head), imax(v.first, v.shared_end),
                       v.end, viewer_of(sight.op, &s, row)},
                      true);
    }
    /* Longest first, so that the last to start are soon done. */
    std::stable_sort(tasks.begin(), tasks.end(),
                     [](Task a, Task b) { return a.end - a.first > b.end - b.first; });
    return {arena.put(views.data(), s.row_count), arena.put(tasks.data(), (int)tasks.size()),
            (int)tasks.size()};
}
