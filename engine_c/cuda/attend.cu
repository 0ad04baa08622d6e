/* Attention on tensor cores, by blocks that stay until no task is left. A slice of keys or values
 * is the mma's A operand, and an n-tile of queries is its B operand. For each tile, warps split the
 * queries to score them, and then split the dimensions to add up the values. */
#include "cuda/staging.cuh"

namespace {

/* A query's reference rises only for a score that is this far above it, so sums are seldom
 * rescaled. A weight of up to 2^8 is as precise a half as one of up to 1. */
constexpr float HEADROOM = 8;

constexpr int M_TILES = CHUNK / 16;
constexpr int MERGED_AT_ONCE = 2; /* n-tiles, whose loads overlap */

/* Reduces over the eight lanes that hold the same queries. */
template <class F> DEVICE float across_quads(float x, F combine) {
    UNROLL
    for (int distance = 4; distance < WARP; distance *= 2)
        x = combine(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}

struct alignas(16) SplitMerge {
    float *sums;    /* null if the query takes nothing from the split */
    float2 factors; /* for what `sums` holds, and for the split's */
};

template <int SCORED_N_TILES, int SUMMED_N_TILES> class TaskWork {
  public:
    DEVICE explicit TaskWork(const Attention &attention)
        : a(attention), task(*shared<HeadTask>()), layout(task.layout) {
        const int chunks = ceil_div(a.cache.summed_dim, CHUNK);
        const int per_team = ceil_div(layout.n_tiles, ATTEND_WARPS / chunks);
        chunk = warp_id() % chunks;
        first_summed = warp_id() / chunks * per_team;
        summed_tiles = imin(per_team, layout.n_tiles - first_summed);
    }

    DEVICE void run() {
        stage_queries();
        TileRing ring(a);
        if (!a.mask.data) note_visible(task.visible(a, thread_id(), task.first, task.end));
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
    const Attention &a;
    const HeadTask &task;
    const TaskLayout &layout;

    /* A team of warps holds all chunks of its n-tiles. With narrow heads there are several. */
    int chunk, first_summed, summed_tiles;

    /* A lane has two queries of each n-tile. Its softmaxes sum only its own keys. */
    OnlineSoftmax softmaxes[SCORED_N_TILES][2];
    float sums[SUMMED_N_TILES][M_TILES][4];

    DEVICE static int scored_tile(int i) { return warp_id() + ATTEND_WARPS * i; }
    DEVICE int summed_tile(int i) const { return first_summed + i; }

    DEVICE bool sums_tile(int i) const {
        return i < summed_tiles && i < max_summed_tiles(SUMMED_N_TILES, is_turing());
    }

    template <class T> DEVICE static T *at(int offset) { return (T *)(shared<uint4>() + offset); }

    /* The weights of a slice and an n-tile are two matrices of eight keys. */
    DEVICE uint4 *weights_of(int slice, int n) const {
        return at<uint4>(layout.weights) + (slice * layout.n_tiles + n) * SLICE;
    }

    DEVICE float2 &factors_of(int slice, int n) const {
        return at<float2>(layout.factors)[(slice * layout.n_tiles + n) * 4 + in_quad()];
    }

    /* Queries lie by n-tile, block and lane. */
    DEVICE void stage_queries() const {
        for (int n = warp_id(); n < layout.n_tiles; n += ATTEND_WARPS) {
            const int query = imin(N_TILE * n + quad_id(), task.count - 1);
            const size_t index = (size_t)task.row_of(a, query) * a.heads() + task.head_of(a, query);
            const uint4 *from = (const uint4 *)(a.queries + index * a.query_blocks * BLOCK);
            uint4 *to = at<uint4>(layout.queries) + n * a.query_blocks * WARP;
            UNROLL_4
            for (int block = 0; block < a.query_blocks; block++)
                start_copy(to + block * WARP + lane_id(), from + 4 * block + in_quad());
        }
    }

    DEVICE void note_visible(Visible seen) const {
        if (thread_id() < layout.n_tiles * N_TILE) at<Visible>(layout.visible)[thread_id()] = seen;
    }

    DEVICE void begin_split() {
        UNROLL
        for (int i = 0; i < 2 * SCORED_N_TILES; i++) softmaxes[i / 2][i % 2] = OnlineSoftmax();
        UNROLL
        for (int i = 0; i < 16 * SUMMED_N_TILES; i++) sums[i / 16][i / 4 % 4][i % 4] = 0;
    }

    DEVICE void attend_tile(TileRing &ring, int start) {
        const int slices = task.slices_in(start);
        if (a.mask.data && (start <= task.first || start % LB_BLOCK_TOKENS == 0))
            note_visible(task.visible_in_block(a, start));
        const uint4 *tile = nullptr;
        bool has_risen = false;
        /* A loop, so that the ring's code is there only once. */
        KEEP_LOOP
        for (int operand = 0; operand < 2; operand++) {
            const bool is_new = operand < a.cache.operands();
            if (is_new) tile = ring.receive(start, operand);
            has_risen = __syncthreads_or(has_risen);
            if (is_new) ring.fetch();
            if (operand == 0) has_risen = weigh_tile(tile, start, slices);
        }
        if (!sums_tile(0)) return;
        KEEP_LOOP
        for (int slice = 0; slice < slices; slice++) {
            if (has_risen) rescale(slice);
            add_values(tile, slice);
        }
    }

    /* Writes the weights of a tile's keys, and says whether any reference has risen. */
    DEVICE bool weigh_tile(const uint4 *keys, int start, int slices) {
        if (layout.shares_keys) return weigh_shared_keys(keys, start, slices);
        return weigh_own_tiles<SCORED_N_TILES>(keys, start, slices);
    }

    /* The warp has at most N n-tiles. */
    template <int N> DEVICE bool weigh_own_tiles(const uint4 *keys, int start, int slices) {
        if (scored_tile(N - 1) >= layout.n_tiles) {
            if constexpr (N > 1) return weigh_own_tiles<N - 1>(keys, start, slices);
            return false;
        }
        bool has_risen = false;
        KEEP_LOOP
        for (int slice = 0; slice < slices; slice++) {
            float dots[N][4] = {};
            score(dots, keys, slice, warp_id());
            has_risen |= softmax(dots, start, slice);
        }
        return has_risen;
    }

    DEVICE bool weigh_shared_keys(const uint4 *keys, int start, int slices) {
        float4 *scores = at<float4>(layout.scores) + lane_id();
        const int own_slice = warp_id() & (task.tiling.slices - 1);
        static_assert(MAX_SLICES == 4, "half of 2 or of 4 is its logarithm");
        const int n = warp_id() >> task.tiling.slices / 2;
        if (own_slice < slices && n < layout.n_tiles) {
            float dots[1][4] = {};
            score(dots, keys, own_slice, n);
            scores[warp_id() * WARP] = {dots[0][0], dots[0][1], dots[0][2], dots[0][3]};
        }
        __syncthreads();
        if (warp_id() >= layout.n_tiles) return false;
        bool has_risen = false;
        KEEP_LOOP
        for (int slice = 0; slice < slices; slice++) {
            const float4 s = scores[(warp_id() * task.tiling.slices + slice) * WARP];
            float dots[1][4] = {{s.x, s.y, s.z, s.w}};
            has_risen |= softmax(dots, start, slice);
        }
        return has_risen;
    }

    template <int N>
    DEVICE void score(float (&dots)[N][4], const uint4 *keys, int slice, int first_tile) const {
        const int blocks = a.query_blocks;
        const uint4 *key =
            keys + (slice * SLICE + lane_id() % 16) * layout.half_row + lane_id() / 16;
        const uint4 *query = at<uint4>(layout.queries) + first_tile * blocks * WARP + lane_id();
        UNROLL_4
        for (int block = 0; block < blocks; block++) {
            uint32_t k[2][4];
            load_matrices(k[0], key + 4 * block);
            load_matrices(k[1], key + 4 * block + 2);
            UNROLL
            for (int i = 0; i < N; i++) {
                const uint4 q = query[(i * ATTEND_WARPS * blocks + block) * WARP];
                const uint32_t b[] = {q.x, q.y, q.z, q.w};
                mma_f16_k16(dots[i], k[0], b);
                mma_f16_k16(dots[i], k[1], b + 2);
            }
        }
    }

    /* Turns a slice's products into weights. What it does for a query depends on no other. */
    template <int N> DEVICE bool softmax(float (&x)[N][4], int start, int slice) {
        const int position = start + slice * SLICE + quad_id();
        bool rises = false;
        UNROLL
        for (int i = 0; i < 4 * N; i++) {
            const int query = N_TILE * scored_tile(i / 4) + 2 * in_quad() + i % 2;
            const Visible seen = at<Visible>(layout.visible)[query];
            const bool counts = (unsigned)(position + i / 2 % 2 * 8 - seen.first) < seen.count;
            float &score = x[i / 4][i % 4];
            score = counts ? score * a.scale : -INFINITY;
            rises |= score > softmaxes[i / 4][i % 2].reference + HEADROOM;
        }
        rises = in_any_lane(rises);
        float factors[N][2];
        UNROLL
        for (int i = 0; i < 2 * N; i++) factors[i / 2][i % 2] = 1;
        if (rises) {
            UNROLL
            for (int i = 0; i < 2 * N; i++) {
                OnlineSoftmax &own = softmaxes[i / 2][i % 2];
                const float top = across_quads(fmaxf(x[i / 2][i % 2], x[i / 2][i % 2 + 2]),
                                               [](float p, float q) { return fmaxf(p, q); });
                if (top > own.reference + HEADROOM)
                    factors[i / 2][i % 2] = own.merge_with({top, 0}).x;
            }
        }
        UNROLL
        for (int i = 0; i < N; i++) {
            OnlineSoftmax(&own)[2] = softmaxes[i];
            if (quad_id() == 0) factors_of(slice, scored_tile(i)) = {factors[i][0], factors[i][1]};
            UNROLL
            for (int side = 0; side < 2; side++) {
                const uint32_t pair =
                    pack_halves(own[0].weight(x[i][2 * side]), own[1].weight(x[i][2 * side + 1]));
                ((uint32_t *)weights_of(slice, scored_tile(i)))[side * WARP + lane_id()] = pair;
                own[0].sum += low_half(pair);
                own[1].sum += high_half(pair);
            }
        }
        return rises;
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
        /* Each of the lanes that share some queries takes one of them. */
        OnlineSoftmax own;
        UNROLL
        for (int i = 0; i < 2 * SCORED_N_TILES; i++) {
            if (scored_tile(i / 2) >= layout.n_tiles) break;
            const OnlineSoftmax softmax = softmaxes[i / 2][i % 2];
            const float sum = across_quads(softmax.sum, Sum());
            if (quad_id() == i) own = {softmax.reference, sum};
        }
        const int query = N_TILE * scored_tile(quad_id() / 2) + 2 * in_quad() + quad_id() % 2;
        const SplitMerge merge = store_softmax(query, own, from, to);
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
