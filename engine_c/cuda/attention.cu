/* Paged attention on tensor cores. Keys and values are the mma's A operand, straight from the cache
 * to registers, and eight queries, an n-tile, are its B operand. For each page, warps split the
 * keys to score them, and then split the dimensions to add up the values. */
#include "cuda/call.cuh"

namespace {

constexpr int KEYS = LB_PAGE_TOKENS;
constexpr int N_TILES = CUDA_TASK_QUERIES / 8;
constexpr int SCORE_WARPS = 4;
constexpr int CHUNK = 64; /* dimensions whose sums one warp holds */
constexpr int BLOCKS_PER_SM = 8;

/* A partial result holds the softmax's maximum and sum, and then the weighted sums of the values.
 */
constexpr int ROW_MAX = 0, ROW_SUM = 1, OUTPUT = CUDA_PARTIAL_HEADER;

/* Scores are in base 2, whose exponential is one instruction. */
constexpr float LOG2_E = 1.4426950409f;

struct Attention {
    KvCache cache;
    step_plan plan;
    const Schedule *schedule;
    Rows queries, mask, out;
    Rows partials;      /* by RowRange::first_partial and query head */
    const float *sinks; /* by query head, or null */
    int gqa_ratio;
    float scale;

    DEVICE int key_chunks() const { return ceil_div(cache.head_dim, CHUNK); }
    DEVICE int chunks() const { return ceil_div(cache.summed_dim, CHUNK); }
    DEVICE float *partial(int index, int head) const {
        return partials[index * cache.n_kv_heads * gqa_ratio + head];
    }
};

/* Rows are padded so that the lanes that read together use different banks. */
struct alignas(16) SharedMemory {
    struct SplitMerge {
        float *partial;   /* NULL if the query sees nothing of the split */
        float old, added; /* the factors for the sums in `partial`, and for the split's */
    };
    union {
        float scores[CUDA_TASK_QUERIES][KEYS + 4];
        SplitMerge merges[CUDA_TASK_QUERIES];
    };
    uint32_t weights[CUDA_TASK_QUERIES][KEYS / 2 + 4]; /* pairs of halves */
    int cells[2][KEYS]; /* Pages alternate between these, because a warp may be a page ahead. */
    float rescales[CUDA_TASK_QUERIES];

    /* The queries follow this struct, as halves, in rows of this many 16-byte vectors. */
    __host__ __device__ static int query_vectors(int head_dim) {
        return ceil_div(head_dim, CHUNK) * 8 + 4;
    }
    static size_t bytes(int head_dim) {
        return sizeof(SharedMemory) + CUDA_TASK_QUERIES * query_vectors(head_dim) * sizeof(uint4);
    }
    DEVICE uint4 *queries() { return (uint4 *)(this + 1); }
};

/* A softmax over the keys so far. `merge_with` returns the factors by which the two sides' weighted
 * sums must be scaled. */
struct OnlineSoftmax {
    float row_max = -INFINITY;
    float row_sum = 0;

    DEVICE float weight(float score) const {
        return score == -INFINITY ? 0 : exp2f(score - row_max);
    }

    DEVICE float2 merge_with(OnlineSoftmax next) {
        const OnlineSoftmax old = *this;
        row_max = fmaxf(old.row_max, next.row_max);
        const float2 factors = {weight(old.row_max), weight(next.row_max)};
        row_sum = fmaf(next.row_sum, factors.y, old.row_sum * factors.x);
        return factors;
    }
};

DEVICE float merged_value(float old, float added, float2 factors) {
    return fmaf(added, factors.y, old * factors.x);
}

/* One task on one KV head. Each four of the first threads also do the softmax of one query. */
struct TaskWork {
    const Attention &a;
    const AttentionTask task;
    const int head;
    SharedMemory &smem;

    int row, query_head, first, end; /* this thread's query, and the positions that it sees */
    RowRange view;
    OnlineSoftmax softmax;
    float sums[N_TILES][4][4];

    DEVICE TaskWork(const Attention &attention, AttentionTask t, int kv_head)
        : a(attention), task(t), head(kv_head), smem(*shared<SharedMemory>()) {
        const int query = task.first_query + imin(thread_query(), task.count - 1);
        row = query / a.gqa_ratio;
        query_head = head * a.gqa_ratio + query % a.gqa_ratio;
        view = a.schedule->views[row];
        first = imax(view.first, task.first);
        const int visible_end = task.path == LB_NONE ? view.shared_end : view.end;
        end = thread_query() < task.count ? imin(visible_end, task.end) : 0;
    }

    DEVICE static int thread_query() { return thread_id() / 4; }

    /* With narrow heads, several warps hold the same chunk, and share out the n-tiles. */
    DEVICE bool owns_n_tile(int n) const {
        const int teams = thread_count() / WARP / a.chunks();
        return 8 * n < task.count && n % teams == warp_id() / a.chunks();
    }

    DEVICE void stage_queries() {
        const int head_dim = a.cache.head_dim;
        const int stride = 4 * SharedMemory::query_vectors(head_dim);
        for (int i = warp_id(); i < ceil_div(task.count, 8) * 8; i += thread_count() / WARP) {
            const int query = task.first_query + imin(i, task.count - 1);
            const float *x = a.queries[query / a.gqa_ratio] +
                             (head * a.gqa_ratio + query % a.gqa_ratio) * head_dim;
            for (int d = 2 * lane_id(); d < a.key_chunks() * CHUNK; d += 2 * WARP)
                ((uint32_t *)smem.queries())[i * stride + d / 2] =
                    pack_halves(d < head_dim ? x[d] : 0, d + 1 < head_dim ? x[d + 1] : 0);
        }
    }

    DEVICE int cell_at(int position) const {
        if (position < task.first || position >= task.end) return LB_NONE;
        return cell_of(task.path == LB_NONE
                           ? paged_location(&a.cache.paging, sequence_of(&a.plan, row), position)
                           : location_seen_by(&a.cache.paging, &a.plan, task.path, position));
    }

    DEVICE bool sees_page(int start) const {
        if (start >= end || start + KEYS <= first) return false;
        const int block = start / LB_BLOCK_TOKENS;
        const int blocks = a.mask.width / (a.cache.n_kv_heads * a.gqa_ratio);
        return !a.mask.data || block >= a.plan.rows[row].position / LB_BLOCK_TOKENS ||
               a.mask[row][query_head * blocks + block] != 0;
    }

    template <int TYPE> DEVICE void score(int start, int *cells) {
        const int key = 16 * warp_id() + quad_id();
        const int stride = SharedMemory::query_vectors(a.cache.head_dim);
        const int own_cells[] = {cell_at(start + key), cell_at(start + key + 8)};
        if (in_quad() < 2) cells[key + 8 * in_quad()] = in_quad() ? own_cells[1] : own_cells[0];
        float dots[N_TILES][4] = {};
        KEEP_LOOP
        for (int base = 0; base < 2 * a.key_chunks(); base += 4) {
            uint32_t k[4][2][4];
            UNROLL
            for (int i = 0; i < 8; i++)
                read_vec8<TYPE>(a.cache, a.cache.keys, own_cells[i % 2], head,
                                4 * (base + i / 2) + in_quad(), k[i / 2][i % 2]);
            UNROLL
            for (int n = 0; n < N_TILES; n++) {
                if (8 * n >= task.count) continue;
                const uint4 *query = smem.queries() + (8 * n + quad_id()) * stride + in_quad();
                UNROLL
                for (int i = 0; i < 4; i++) {
                    /* Past the last chunk the keys are zeros, and any finite query will do. */
                    const uint4 q = query[4 * imin(base + i, 2 * a.key_chunks() - 1)];
                    const uint32_t b[] = {q.x, q.y, q.z, q.w};
                    UNROLL
                    for (int j = 0; j < 4; j += 2) {
                        const uint32_t keys[] = {k[i][0][j], k[i][1][j], k[i][0][j + 1],
                                                 k[i][1][j + 1]};
                        mma_f16_k16(dots[n], keys, b + j);
                    }
                }
            }
        }
        UNROLL
        for (int i = 0; i < 4 * N_TILES; i++)
            smem.scores[i / 4 * 8 + 2 * in_quad() + i % 2][key + i / 2 % 2 * 8] =
                dots[i / 4][i % 4] * a.scale;
    }

    DEVICE void softmax_page(int start, bool is_seen) {
        float x[KEYS / 4];
        float row_max = -INFINITY;
        UNROLL
        for (int i = 0; i < KEYS / 4; i++) {
            const int key = i / 2 * 8 + 2 * in_quad() + i % 2;
            const bool counts = is_seen && start + key >= first && start + key < end;
            x[i] = counts ? smem.scores[thread_query()][key] : -INFINITY;
            row_max = fmaxf(row_max, x[i]);
        }
        const float rescale = softmax.merge_with({warp_reduce<4>(row_max, Max()), 0}).x;
        float row_sum = 0;
        UNROLL
        for (int i = 0; i < KEYS / 8; i++) {
            const uint32_t pair =
                pack_halves(softmax.weight(x[2 * i]), softmax.weight(x[2 * i + 1]));
            smem.weights[thread_query()][4 * i + in_quad()] = pair;
            row_sum += low_half(pair) + high_half(pair);
        }
        softmax.row_sum += warp_reduce<4>(row_sum, Sum());
        if (in_quad() == 0) smem.rescales[thread_query()] = rescale;
    }

    /* A lane reads eight dimensions of four keys, and transposes them into the operands of four
     * mmas. */
    template <int TYPE> DEVICE void add_values(const int *cells) {
        const int vec = warp_id() % a.chunks() * 8 + quad_id();
        KEEP_LOOP
        for (int base = 0; base < KEYS; base += 32) {
            uint32_t v[2][4][4];
            UNROLL
            for (int i = 0; i < 8; i++)
                read_vec8<TYPE>(a.cache, a.cache.values,
                                cells[base + i / 2 * 8 + 2 * in_quad() + i % 2], head, vec,
                                v[i / 4][i % 4]);
            UNROLL
            for (int n = 0; n < N_TILES; n++) {
                if (!owns_n_tile(n)) continue;
                const uint32_t *weights = smem.weights[8 * n + quad_id()] + base / 2 + in_quad();
                UNROLL
                for (int i = 0; i < 8; i++) {
                    const uint32_t (&k)[4][4] = v[i / 4];
                    const uint32_t j = i % 4;
                    const uint32_t values[] = {__byte_perm(k[0][j], k[1][j], 0x5410),
                                               __byte_perm(k[0][j], k[1][j], 0x7632),
                                               __byte_perm(k[2][j], k[3][j], 0x5410),
                                               __byte_perm(k[2][j], k[3][j], 0x7632)};
                    const uint32_t b[] = {weights[i / 4 * 8], weights[i / 4 * 8 + 4]};
                    mma_f16_k16(sums[n][j], values, b);
                }
            }
        }
    }

    DEVICE void attend_page(int start, bool is_seen, int *cells) {
        const bool scores = warp_id() < SCORE_WARPS;
        if (scores)
            for_kv_type(a.cache.keys.type,
                        [&](auto type) { score<decltype(type)::value>(start, cells); });
        __syncthreads();
        if (scores) softmax_page(start, is_seen);
        __syncthreads();
        if (!owns_n_tile(warp_id() / a.chunks())) return;
        UNROLL
        for (int i = 0; i < 16 * N_TILES; i++)
            sums[i / 16][i / 4 % 4][i % 4] *= smem.rescales[i / 16 * 8 + 2 * in_quad() + i % 2];
        for_kv_type(a.cache.values.type,
                    [&](auto type) { add_values<decltype(type)::value>(cells); });
    }

    /* Stores the split's result, merged with the earlier splits that share its partial result. */
    DEVICE void end_split(int split) {
        if (warp_id() < SCORE_WARPS && in_quad() == 0) {
            auto &merge = smem.merges[thread_query()];
            merge.partial = nullptr;
            if (imax(first, split_start(split)) < imin(end, split_start(split + 1))) {
                float *p =
                    a.partial(view.first_partial + imax(0, split - view.last_merged), query_head);
                const bool continues = split > split_of(view.first) && split <= view.last_merged;
                OnlineSoftmax all =
                    continues ? OnlineSoftmax{p[ROW_MAX], p[ROW_SUM]} : OnlineSoftmax();
                const float2 factors = all.merge_with(softmax);
                p[ROW_MAX] = all.row_max;
                p[ROW_SUM] = all.row_sum;
                merge = {p, factors.x, factors.y};
            }
        }
        __syncthreads();
        const int d = warp_id() % a.chunks() * CHUNK + 8 * quad_id();
        UNROLL
        for (int i = 0; i < 4 * N_TILES; i++) {
            const int n = i / 4;
            const int odd = i / 2 % 2;
            const int j = i % 2 * 2;
            const auto merge = smem.merges[8 * n + 2 * in_quad() + odd];
            if (!owns_n_tile(n) || !merge.partial || d >= a.cache.summed_dim) continue;
            float4 &to = *(float4 *)(merge.partial + OUTPUT + d + 2 * j);
            const float4 old = merge.old == 0 ? float4{} : to;
            const float2 f = {merge.old, merge.added};
            to = {merged_value(old.x, sums[n][j][odd], f),
                  merged_value(old.y, sums[n][j][2 + odd], f),
                  merged_value(old.z, sums[n][j + 1][odd], f),
                  merged_value(old.w, sums[n][j + 1][2 + odd], f)};
        }
        __syncthreads();
    }

    DEVICE void run() {
        stage_queries();
        __syncthreads();
        int turn = 0;
        for (int split = split_of(task.first); split_start(split) < task.end; split++) {
            softmax = OnlineSoftmax();
            UNROLL
            for (int i = 0; i < 16 * N_TILES; i++) sums[i / 16][i / 4 % 4][i % 4] = 0;
            const int stop = imin(split_start(split + 1), task.end);
            for (int start = imax(split_start(split), task.first / KEYS * KEYS); start < stop;
                 start += KEYS) {
                const bool is_seen = sees_page(start);
                if (a.mask.data && !__syncthreads_or(is_seen)) continue;
                turn ^= 1;
                attend_page(start, is_seen, smem.cells[turn]);
            }
            end_split(split);
        }
    }
};

__global__ __launch_bounds__(MAX_CUDA_HEAD_DIM / CHUNK *
                             WARP) void attend(const __grid_constant__ Attention a) {
    const int kv_heads = a.cache.n_kv_heads;
    for (int i = block_id(); i < a.schedule->task_count * kv_heads; i += (int)gridDim.x)
        TaskWork(a, a.schedule->tasks[i / kv_heads], i % kv_heads).run();
}

/* Each block merges the partial results of one query head of one row. */
__global__
__launch_bounds__(MAX_CUDA_LATENT_HEAD_DIM) void merge_splits(const __grid_constant__ Attention a) {
    const RowRange view = a.schedule->views[block_id()];
    const int head = (int)blockIdx.y;
    const int head_dim = a.cache.head_dim;
    const int d = imin(thread_id(), a.cache.summed_dim - 1);
    OnlineSoftmax softmax;
    float sum = 0;
    UNROLL_4
    for (int index = view.first_partial; index < view.first_partial + view.partials; index++) {
        const float *p = a.partial(index, head);
        sum = merged_value(sum, p[OUTPUT + d], softmax.merge_with({p[ROW_MAX], p[ROW_SUM]}));
    }
    if (a.sinks) sum *= softmax.merge_with({a.sinks[head] * LOG2_E, 1}).x;
    float y = sum / softmax.row_sum;
    if (a.cache.values.type != LB_KV_F16) y = unrotated(y, head_dim, shared<float>());
    if (thread_id() < a.cache.value_dim) a.out[block_id()][head * a.cache.value_dim + d] = y;
}

__global__ void rotate_heads(Rows from, Rows to) {
    to[block_id()][thread_id()] =
        rotated(from[block_id()][thread_id()], from.width, shared<float>());
}

} // namespace

void attention(Call &ctx) {
    const KvCache &cache = ctx.cache();
    const int head_dim = cache.head_dim;
    const int heads = ctx.in[0].width / head_dim;
    const int threads = threads_for_head(cache);
    const int schedule = ctx.program.schedule_of[&ctx.op - ctx.program.spec.ops];
    const size_t partials = (size_t)cuda_max_partials(&ctx.program.spec) * heads;
    Attention a = {};
    a.cache = cache;
    a.plan = ctx.step.plan;
    a.schedule = ctx.progress.is_dry_run ? nullptr : ctx.step.schedules + schedule;
    a.queries = ctx.in[0];
    a.mask = ctx.in[1];
    a.out = ctx.out[0];
    a.partials = ctx.take_rows(partials, OUTPUT + cache.padded_dim);
    a.sinks = ctx.op.weights[0] ? ctx.vector(0) : nullptr;
    a.gqa_ratio = heads / cache.n_kv_heads;
    a.scale = ctx.op.scalar * LOG2_E;
    if (cache.keys.type != LB_KV_F16) {
        a.queries = ctx.take_rows(ctx.rows, ctx.in[0].width);
        ctx.launch("rotate_heads", rotate_heads,
                   {(unsigned)ctx.rows * heads, threads, threads * sizeof(float)},
                   Rows{ctx.in[0].data, head_dim}, Rows{a.queries.data, head_dim});
    }
    ctx.launch("attend", attend,
               {(unsigned)(BLOCKS_PER_SM * ctx.program.gpu.multiprocessors),
                imax(SCORE_WARPS, ceil_div(cache.summed_dim, CHUNK)) * WARP,
                SharedMemory::bytes(head_dim)},
               a);
    ctx.launch("merge_splits", merge_splits,
               {dim3(ctx.rows, heads), threads, threads * sizeof(float)}, a);
}
