#include "cuda/attention/schedule.cuh"

#include <algorithm>
#include <queue>
#include <tuple>

namespace {

/* Costs count the products of a query and a key. Reading a key is taken to cost this many. */
constexpr int READING_COST = 24;

/* Neighbouring rows of a sequence, which read the keys before their tails together. */
struct Bundle {
    int sequence, first_row, rows;
    int first, end; /* positions */
    int cut_from;
    int64_t key_cost;

    int first_piece() const { return piece_of(split_of(first), cut_from); }
    int pieces() const { return piece_of(split_of(end - 1), cut_from) - first_piece() + 1; }

    int64_t cost_of(int first_split, int splits) const {
        const int stop = imin(end, split_start(first_split + splits));
        return key_cost * imax(0, stop - imax(first, split_start(first_split)));
    }

    /* Returns the cost of the dearest section that is still whole, or 0. */
    int64_t dearest_section() const {
        int64_t cost = 0;
        for (int split = 0; split < cut_from; split += CUDA_SECTION_SPLITS)
            cost = std::max(cost, cost_of(split, CUDA_SECTION_SPLITS));
        return cost;
    }

    int64_t dearest_split() const {
        const int last = split_of(end - 1);
        return std::max(cost_of(last, 1), cost_of(imax(0, last - 1), 1));
    }
};

/* One way to share out a round's rows. */
struct Division {
    int max_rows; /* of a bundle */
    std::vector<Bundle> bundles;
    int64_t duration; /* an estimate, as a cost */
};

class RoundPlanner {
  public:
    RoundPlanner(const Gpu &gpu, const lb_program_spec &spec, const ScheduleKey &of_key,
                 const step_plan &of_step, RowRange *row_ranges, const Tiler &of_tiler,
                 std::vector<int> sequence_starts)
        : key(of_key), step(of_step), tiler(of_tiler), ranges(row_ranges),
          starts(std::move(sequence_starts)), max_queries(tiler.max_queries()),
          kv_heads(spec.caches[key.op->cache].n_kv_heads),
          blocks(gpu.multiprocessors * tiler.blocks_per_sm()),
          max_partials(cuda_max_partials(&spec)) {}

    /* Returns the round's tasks, and completes its rows' ranges. */
    std::vector<AttentionTask> plan() {
        const Division division = best_division();
        int partials = row_count();
        for (const Bundle &bundle : division.bundles) {
            for (int row = bundle.first_row; row < bundle.first_row + bundle.rows; row++) {
                ranges[row].cut_from = bundle.cut_from;
                ranges[row].partial_offset = partials - bundle.first_piece();
                partials += bundle.pieces();
            }
            add_pieces(bundle);
        }
        for (int sequence = 0; sequence < sequence_count(); sequence++)
            add_tails(sequence, division.max_rows);

        /* The longest go first, so that the last to start are soon done. Those that read the same
         * keys run side by side, and so meet in L2. */
        const auto order = [](const AttentionTask &task) {
            return std::tuple(task.first - task.end, task.sequence, task.first, task.first_query);
        };
        std::sort(tasks.begin(), tasks.end(),
                  [&](auto &a, auto &b) { return order(a) < order(b); });
        return std::move(tasks);
    }

  private:
    const ScheduleKey &key;
    const step_plan &step;
    const Tiler &tiler;
    RowRange *const ranges;
    const std::vector<int> starts; /* of the sequences, within the round */

    const int max_queries, kv_heads, blocks, max_partials;
    std::vector<AttentionTask> tasks;

    int sequence_count() const { return (int)starts.size() - 1; }
    int row_count() const { return starts.back() - starts.front(); }

    /* Large bundles read the cache least often, but a short context has too few to fill a GPU. */
    Division best_division() const {
        int longest = 1;
        for (int i = 0; i < sequence_count(); i++)
            longest = imax(longest, starts[i + 1] - starts[i]);
        Division best = divide(std::clamp(max_queries / key.group, 1, longest));
        while (best.max_rows > 1) {
            Division finer = divide(ceil_div(best.max_rows, 2));
            if (finer.duration >= best.duration) break;
            best = std::move(finer);
        }
        return best;
    }

    Division divide(int max_rows) const {
        std::vector<Bundle> bundles;
        for (int sequence = 0; sequence < sequence_count(); sequence++) {
            const int end = starts[sequence + 1];
            for (int row = starts[sequence]; row < end;) {
                const int rows = ceil_div(end - row, ceil_div(end - row, max_rows));
                const Bundle bundle = bundle_of(sequence, row, rows);
                if (bundle.first < bundle.end) bundles.push_back(bundle);
                row += rows;
            }
        }
        const int64_t cut_cost = cut_sections(bundles);
        const int64_t duration = duration_of(bundles, cut_cost);
        return {max_rows, std::move(bundles), duration};
    }

    /* Blocks idle for about half of the last task. The splits come last, and even the sections out.
     */
    int64_t duration_of(const std::vector<Bundle> &bundles, int64_t cut_cost) const {
        int64_t total = 0;
        int64_t section = 0;
        int64_t split = 0;
        for (const Bundle &bundle : bundles) {
            total += kv_heads * bundle.key_cost * (bundle.end - bundle.first);
            section = std::max(section, bundle.dearest_section());
            split = std::max(split, bundle.dearest_split());
        }
        const int64_t idle = std::max(split / 2, section / 2 - cut_cost / blocks);
        return std::max({section, split, total / blocks + idle});
    }

    Bundle bundle_of(int sequence, int first_row, int rows) const {
        Bundle bundle = {sequence, first_row, rows, MAX_CONTEXT, 0};
        for (const RowRange *range = ranges + first_row; range < ranges + first_row + rows;
             range++) {
            if (range->first == range->tail) continue;
            bundle.first = imin(bundle.first, range->first);
            bundle.end = imax(bundle.end, range->tail);
        }
        bundle.cut_from = section_end(split_of(imax(0, bundle.end - 1)));
        bundle.key_cost = ceil_div(rows * key.group, N_TILE) * N_TILE + READING_COST;
        return bundle;
    }

    /* Cuts the dearest sections, as far as there is room for partial results, until the splits can
     * keep all blocks busy for as long as any whole section takes. Returns their cost. */
    int64_t cut_sections(std::vector<Bundle> &bundles) const {
        int partials = row_count();
        std::priority_queue<std::pair<int64_t, Bundle *>> dearest;
        for (Bundle &bundle : bundles) {
            partials += bundle.rows * bundle.pieces();
            dearest.emplace(bundle.dearest_section(), &bundle);
        }
        int64_t cut_cost = 0;
        while (!dearest.empty() && cut_cost < blocks * dearest.top().first) {
            Bundle *bundle = dearest.top().second;
            dearest.pop();
            Bundle cut = *bundle;
            cut.cut_from -= CUDA_SECTION_SPLITS;
            const int added = cut.rows * (cut.pieces() - bundle->pieces());
            if (partials + added > max_partials) continue;
            partials += added;
            cut_cost += kv_heads * cut.cost_of(cut.cut_from, CUDA_SECTION_SPLITS);
            *bundle = cut;
            dearest.emplace(cut.dearest_section(), bundle);
        }
        return cut_cost;
    }

    /* A single row may have more queries than a task has room for. */
    template <class F> void share_out(int first_row, int rows, F add) const {
        const int end = (first_row + rows) * key.group;
        for (int query = first_row * key.group; query < end; query += max_queries) {
            const int count = imin(max_queries, end - query);
            add(query, count, tiler.tiling_for(count));
        }
    }

    void add_pieces(const Bundle &bundle) {
        share_out(bundle.first_row, bundle.rows, [&](int query, int count, Tiling tiling) {
            for (int first = bundle.first; first < bundle.end; first = tasks.back().end) {
                const int split = split_of(first);
                const int next = split < bundle.cut_from ? section_end(split) : split + 1;
                const int end = imin(bundle.end, split_start(next));
                tasks.push_back({query, count, first, end, bundle.sequence, LB_NONE, tiling});
            }
        });
    }

    /* Rows share a task for as long as each one's past includes that of the row before it. */
    void add_tails(int sequence, int max_rows) {
        for (int row = starts[sequence]; row < starts[sequence + 1];) {
            const int first_row = row;
            const int limit = imin(starts[sequence + 1], row + max_rows);
            int path = last_visible_row_of(key.op, &step, row);
            for (row++; row < limit; row++) {
                const int own = last_visible_row_of(key.op, &step, row);
                if (own != path && step.rows[own].parent != path) break;
                path = own;
            }
            int first = MAX_CONTEXT;
            for (int i = first_row; i < row; i++) first = imin(first, ranges[i].tail);
            const int end = ranges[row - 1].end;
            if (first >= end) continue;
            share_out(first_row, row - first_row, [&](int query, int count, Tiling tiling) {
                tasks.push_back({query, count, first, end, sequence, path, tiling});
            });
        }
    }
};

RowRange range_of(const ScheduleKey &key, const step_plan &step, int row) {
    RowRange range = {};
    range.first = first_visible_position(&key.paging, &step, row);
    range.end = step.rows[last_visible_row_of(key.op, &step, row)].position + 1;
    range.tail = imax(range.first, (range.end - LB_MAX_DRAFTS) / SLICE * SLICE);
    return range;
}

} // namespace

Schedule schedule_for(const Gpu &gpu, Arena &arena, const lb_program_spec &spec,
                      const ScheduleKey &key, const step_plan &step,
                      const std::vector<int> &starts) {
    const auto ranges = arena.take<RowRange>(step.row_count);
    for (int row = 0; row < step.row_count; row++) ranges.host[row] = range_of(key, step, row);
    const int rounds = cuda_attention_rounds(step.row_count);
    const bool is_decoding = (int)starts.size() - 1 == step.row_count;
    const Tiler tiler(gpu, cache_for(spec, spec.caches[key.op->cache]), key.group, is_decoding);
    Schedule schedule = {};
    for (int round = rounds - 1; round >= 0; round--) {
        std::vector<int> in_round = starts;
        for (int &start : in_round)
            start = std::clamp(start, round_start(round, rounds, step.row_count),
                               round_start(round + 1, rounds, step.row_count));
        const auto tasks = RoundPlanner(gpu, spec, key, step, ranges.host, tiler, in_round).plan();
        const Schedule *next = round + 1 < rounds ? arena.put(&schedule, 1) : nullptr;
        schedule = {ranges.device, arena.put(tasks.data(), tasks.size()), (int)tasks.size(), next};
    }
    return schedule;
}
