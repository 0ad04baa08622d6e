/* Attention on tensor cores, by blocks that stay until no task is left. A slice of keys or values
 * is the mma's A operand, and an n-tile of queries is its B operand. For each tile, warps split the
 * queries to score them, and then split the dimensions to add up the values. */
#include "cuda/attention/scoring.cuh"

namespace {

constexpr int M_TILES = CHUNK / 16;
constexpr int MERGED_AT_ONCE = 2; /* n-tiles, whose loads overlap */

struct alignas(16) SplitMerge {
    float *sums;    /* null if the query takes nothing from the split */
    float2 factors; /* for what `sums` holds, and for the split's */
};

template <int SCORED_N_TILES, int SUMMED_N_TILES> class TaskWork : TaskView {
  public:
    DEVICE explicit TaskWork(const Attention &attention) : TaskView(attention), scorer(attention) {
        const int chunks = ceil_div(a.cache.summed_dim, CHUNK);
        const int per_team = ceil_div(layout.n_tiles, ATTEND_WARPS / chunks);
        chunk = warp_id() % chunks;
        first_summed = warp_id() / chunks * per_team;
        summed_tiles = imin(per_team, layout.n_tiles - first_summed);
    }

    DEVICE void run() {
        scorer.stage_queries();
        TileRing ring(a);
        if (!a.mask.data) scorer.note_visible(task.visible(a, thread_id(), task.first, task.end));
        int start = task.first_tile(a);
        for (int from = task.first, to; from < task.end; from = to) {
            to = task.is_tail() ? task.end : imin(task.end, split_start(split_of(from) + 1));
            begin_split();
            for (; start < to; start = task.tile_after(a, start)) attend_tile(ring, start);
            end_split(from, to);
        }
        await_groups(0);
    }

  private:
    Scorer<SCORED_N_TILES> scorer;

    /* A team of warps holds all chunks of its n-tiles. With narrow heads there are several. */
    int chunk, first_summed, summed_tiles;

    float sums[SUMMED_N_TILES][M_TILES][4];

    DEVICE int summed_tile(int i) const { return first_summed + i; }

    DEVICE bool sums_tile(int i) const {
        return i < summed_tiles && i < max_summed_tiles(SUMMED_N_TILES, is_turing());
    }

    DEVICE void begin_split() {
        scorer.begin_split();
        UNROLL
        for (int i = 0; i < 16 * SUMMED_N_TILES; i++) sums[i / 16][i / 4 % 4][i % 4] = 0;
    }

    DEVICE void attend_tile(TileRing &ring, int start) {
        const int slices = task.slices_in(start);
        if (a.mask.data && (start <= task.first || start % LB_BLOCK_TOKENS == 0))
            scorer.note_visible(task.visible_in_block(a, start));
        const uint4 *tile = nullptr;
        bool has_risen = false;
        /* A loop, so that the ring's code is there only once. */
        KEEP_LOOP
        for (int operand = 0; operand < 2; operand++) {
            const bool is_new = operand < a.cache.operands();
            if (is_new) tile = ring.receive(start, operand);
            has_risen = __syncthreads_or(has_risen);
            if (is_new) ring.fetch();
            if (operand == 0) has_risen = scorer.weigh_tile(tile, start, slices);
        }
        if (!sums_tile(0)) return;
        KEEP_LOOP
        for (int slice = 0; slice < slices; slice++) {
            if (has_risen) rescale(slice);
            add_values(tile, slice);
        }
    }

    DEVICE void rescale(int slice) {
        UNROLL
        for (int i = 0; i < SUMMED_N_TILES; i++) {
            if (!sums_tile(i)) break;
            const float2 factors = factors_of(slice, summed_tile(i));
            UNROLL
            for (int j = 0; j < 4 * M_TILES; j++)
                sums[i][j / 4][j % 4] *= j % 2 ? factors.y : factors.x;
        }
    }

    /* Past the head's end and the last n-tile, this loads bytes that reach no result. */
    DEVICE void add_values(const uint4 *values, int slice) {
        const int key = slice * SLICE + lane_id() / 16 * 8 + lane_id() % 8;
        const uint4 *value = values + key * layout.half_row + chunk * CHUNK / 8 + lane_id() / 8 % 2;
        const uint4 *weight = weights_of(slice, first_summed) + lane_id();
        uint32_t v[M_TILES][4];
        uint32_t w[2][4]; /* for two n-tiles each */
        load_transposed_matrices(w[0], weight);
        UNROLL
        for (int m = 0; m < M_TILES; m++) load_transposed_matrices(v[m], value + 2 * m);
        UNROLL
        for (int i = 0; i < SUMMED_N_TILES; i++) {
            if (!sums_tile(i)) break;
            if (i % 2 == 0 && sums_tile(i + 2))
                load_transposed_matrices(w[(i / 2 + 1) % 2], weight + (i + 2) * SLICE);
            UNROLL
            for (int m = 0; m < M_TILES; m++)
                mma_f16_k16(sums[i][m], v[m], w[i / 2 % 2] + i % 2 * 2);
        }
    }

    /* Stores a query's softmax, merged with those of the earlier splits of its piece. */
    DEVICE SplitMerge store_softmax(int query, OnlineSoftmax softmax, int from, int to) const {
        if (!task.visible(a, query, from, to).count) return {};
        const int row = task.row_of(a, query);
        const RowRange &range = a.schedule().ranges[row];
        const int index = task.is_tail()
                              ? a.tail_index(row)
                              : range.partial_offset + piece_of(split_of(from), range.cut_from);
        const int partial = a.partial(index, task.head_of(a, query));
        const bool continues = from > task.first && from > range.first;
        OnlineSoftmax all = continues ? a.softmaxes[partial] : OnlineSoftmax();
        const float2 factors = all.merge_with(softmax);
        a.softmaxes[partial] = all;
        return {a.sums[partial], {continues ? factors.x : 0, factors.y}};
    }

    DEVICE void end_split(int from, int to) {
        const int query = scorer.own_query();
        const SplitMerge merge = store_softmax(query, scorer.own_softmax(), from, to);
        SplitMerge *merges = at<SplitMerge>(layout.weights);
        __syncthreads();
        if (query < layout.n_tiles * N_TILE) merges[query] = merge;
        __syncthreads();
        UNROLL
        for (int i = 0; i < SUMMED_N_TILES; i += MERGED_AT_ONCE)
            if (sums_tile(i)) store_sums(merges, i);
    }

    /* A lane has a vector for each of an n-tile's two queries and each of its chunk's two blocks.
     */
    DEVICE void store_sums(const SplitMerge *merges, int first) const {
        const auto for_vectors = [&](auto f) {
            UNROLL
            for (int v = 0; v < 4 * MERGED_AT_ONCE; v++) {
                const int i = first + v / 4;
                const int column = chunk * CHUNK + v % 2 * BLOCK + 4 * quad_id();
                if (!sums_tile(i)) continue;
                const SplitMerge merge =
                    merges[N_TILE * summed_tile(i) + 2 * in_quad() + v / 2 % 2];
                if (merge.sums && column < a.sums.width)
                    f(v, (float4 *)(merge.sums + column), merge.factors);
            }
        };
        float4 old[4 * MERGED_AT_ONCE] = {};
        for_vectors([&](int v, const float4 *stored, float2 factors) {
            if (factors.x != 0) old[v] = *stored;
        });
        for_vectors([&](int v, float4 *stored, float2 factors) {
            const float (*added)[4] = sums[first + v / 4] + v % 2 * 2;
            const int odd = v / 2 % 2;
            *stored = {merged_value(old[v].x, added[0][odd], factors),
                       merged_value(old[v].y, added[0][2 + odd], factors),
                       merged_value(old[v].z, added[1][odd], factors),
                       merged_value(old[v].w, added[1][2 + odd], factors)};
        });
    }
};

/* Blocks take the tasks in order, each as it becomes free. The last to finish resets the count. */
DEVICE int next_task(int *tasks_done, int total) {
    if (total <= (int)gridDim.x) return total;
    const int done = atomicAdd(tasks_done, 1);
    if (done == total - 1) *tasks_done = 0;
    return (int)gridDim.x + done;
}

/* Puts the block's next task in shared memory, or returns false if none is left. */
DEVICE bool take_task(const Attention &a, bool is_first) {
    bool is_taken = false;
    if (thread_id() == 0) {
        const Schedule &schedule = a.schedule();
        const int kv_heads = a.cache.n_kv_heads;
        const int total = schedule.task_count * kv_heads;
        const int index = is_first ? block_id() : next_task(a.tasks_done, total);
        is_taken = index < total;
        if (is_taken) {
            const AttentionTask task = schedule.tasks[index / kv_heads];
            const TaskLayout layout(a.cache, a.staging, task.count, task.tiling);
            *shared<HeadTask>() = {task, layout, index % kv_heads};
        }
    }
    return __syncthreads_or(is_taken);
}

template <int PER_SM, int SCORED_N_TILES, int SUMMED_N_TILES>
__global__ __launch_bounds__(ATTEND_THREADS,
                             PER_SM) void attend(const __grid_constant__ Attention a) {
    for (bool is_first = true; take_task(a, is_first); is_first = false) {
        TaskWork<SCORED_N_TILES, SUMMED_N_TILES>{a}.run();
        __syncthreads();
    }
}

template <const BlockSize &SIZE> auto kernel_for() {
    return &attend<SIZE.per_sm, SIZE.scored_tiles, SIZE.summed_tiles>;
}

} // namespace

void launch_attend(Call &call, const Attention &a) {
    const Gpu &gpu = call.program.gpu;
    const Tiler tiler(gpu, a.cache, a.gqa_ratio, call.step.sequence_count == call.rows);
    const int per_sm = tiler.blocks_per_sm();
    call.launch("attend",
                per_sm == HALF_BLOCK.per_sm ? kernel_for<HALF_BLOCK>() : kernel_for<WHOLE_BLOCK>(),
                {(unsigned)(per_sm * gpu.multiprocessors), ATTEND_THREADS, tiler.shared_bytes()},
                a);
}
