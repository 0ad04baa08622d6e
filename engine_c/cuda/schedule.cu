#include "cuda/schedule.cuh"

#include <algorithm>

namespace {

constexpr int MAX_SPLIT_KV_ROWS = 128; /* More rows fill a GPU by themselves. */

/* Gives each row its partial results, and returns their number. */
int assign_partials(std::vector<RowRange> &views, bool split_kv) {
    int partials = 0;
    for (RowRange &view : views) {
        view.last_merged = split_of(split_kv ? view.first : imax(view.first, view.shared_end - 1));
        view.first_partial = partials;
        view.partials = view.first < view.end ? split_of(view.end - 1) - view.last_merged + 1 : 0;
        partials += view.partials;
    }
    return partials;
}

void add_tasks(std::vector<AttentionTask> &tasks, AttentionTask whole, bool split_kv) {
    for (int first = whole.first; first < whole.end; first = tasks.back().end) {
        const int end = split_kv ? imin(whole.end, split_start(split_of(first) + 1)) : whole.end;
        tasks.push_back({whole.first_query, whole.count, first, end, whole.path});
    }
}

} // namespace

Schedule schedule_for(const Gpu &, Arena &arena, const lb_program_spec &spec,
                      const ScheduleKey &key, const step_plan &step,
                      const std::vector<int> &starts) {
    std::vector<RowRange> views(step.row_count);
    for (int row = 0; row < step.row_count; row++) {
        const int last_visible_row = last_visible_row_of(key.op, &step, row);
        const int paged = step.places[last_visible_row].paged;
        RowRange &view = views[row];
        view.first = first_visible_position(&key.paging, &step, row);
        view.end = step.rows[last_visible_row].position + 1;
        view.shared_end = paged == view.end ? view.end : split_start(split_of(paged));
    }
    const int max_partials = cuda_max_partials(&spec);
    const bool split_kv =
        step.row_count <= MAX_SPLIT_KV_ROWS && assign_partials(views, true) <= max_partials;
    if (assign_partials(views, split_kv) > max_partials)
        throw Refusal("too many rows of the step attend to drafts");

    /* Up to their drafts, the rows of a sequence share tasks. */
    std::vector<AttentionTask> tasks;
    const int group = key.group;
    for (size_t i = 0; i + 1 < starts.size(); i++)
        for (int query = starts[i] * group, end = starts[i + 1] * group; query < end;
             query += CUDA_TASK_QUERIES) {
            AttentionTask task = {query, imin(CUDA_TASK_QUERIES, end - query), MAX_CONTEXT, 0,
                                  LB_NONE};
            for (int row = query / group; row * group < query + task.count; row++) {
                if (views[row].first >= views[row].shared_end) continue;
                task.first = imin(task.first, views[row].first);
                task.end = imax(task.end, views[row].shared_end);
            }
            add_tasks(tasks, task, split_kv);
        }
    /* Beyond that, each row gathers its own path. */
    for (int row = 0; row < step.row_count; row++) {
        const RowRange &view = views[row];
        for (int head = 0; head < group; head += CUDA_TASK_QUERIES)
            add_tasks(tasks,
                      {row * group + head, imin(CUDA_TASK_QUERIES, group - head),
                       imax(view.first, view.shared_end), view.end,
                       last_visible_row_of(key.op, &step, row)},
                      true);
    }
    /* The longest go first, so that the last to start are soon done. */
    std::stable_sort(tasks.begin(), tasks.end(), [](AttentionTask a, AttentionTask b) {
        return a.end - a.first > b.end - b.first;
    });
    return {arena.put(views.data(), step.row_count), arena.put(tasks.data(), (int)tasks.size()),
            (int)tasks.size()};
}
