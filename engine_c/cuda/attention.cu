/* Paged attention on tensor cores. Keys and values are the wide operand, straight from the cache
 * to registers, and eight queries are the narrow one. For each page, warps split the keys to score
 * them, and then split the dimensions to add up the values. */
#include "cuda/call.cuh"

namespace {

constexpr int KEYS = LB_PAGE_TOKENS, EIGHTS = QUERIES / 8;
constexpr int SCORERS = 4;                   /* warps */
constexpr int CHUNK = 64;                    /* dimensions whose sums one warp holds */
constexpr int PEAK = 0, TOTAL = 1, SUMS = 4; /* the layout of a partial result */
constexpr float LOG2_E = 1.4426950409f;

struct Attention {
    Cache cache;
    step_plan plan;
    const Schedule *schedule;
    Rows queries, mask, out;
    Rows partials; /* by slot and query head */
    int group;
    float scale;

    DEVICE int chunks() const { return ceil_div(cache.head_dim, CHUNK); }
    DEVICE float *partial(int slot, int head) const {
        return partials[slot * cache.heads * group + head];
    }
};

/* Rows are padded so that the lanes that read together use different banks. */
struct alignas(16) Space {
    struct Ending {
        float *partial; /* NULL if the query sees nothing of the span */
        float old, fresh;
    };
    union {
        float scores[QUERIES][KEYS + 4];
        Ending endings[QUERIES];
    };
    uint32_t weights[QUERIES][KEYS / 2 + 4]; /* pairs of halves */
    int cells[2][KEYS];                      /* in turn, for a warp may be a page ahead */
    float rescales[QUERIES];

    /* The queries follow, as halves. */
    __host__ __device__ static int query_vectors(int head_dim) {
        return ceil_div(head_dim, CHUNK) * 8 + 4;
    }
    DEVICE uint4 *queries() { return (uint4 *)(this + 1); }
};

/* Softmax so far. The sums that go with it are scaled by what `fold` returns. */
struct Mass {
    float peak = -INFINITY, total = 0;

    DEVICE float weight(float score) const { return score == -INFINITY ? 0 : exp2f(score - peak); }

    DEVICE float2 fold(Mass next) {
        const Mass old = *this;
        peak = fmaxf(old.peak, next.peak);
        const float2 factors = {weight(old.peak), weight(next.peak)};
        total = fmaf(next.total, factors.y, old.total * factors.x);
        return factors;
    }
};

DEVICE float folded(float old, float fresh, float2 factors) {
    return fmaf(fresh, factors.y, old * factors.x);
}

/* One task on one KV head. Each four of the first threads also do the softmax of one query. */
struct Work {
    const Attention &a;
    const Task task;
    const int head;
    Space &space;

    int row, query_head, first, end; /* of this thread's query, and what it sees in this task */
    View view;
    Mass mass;
    float sums[EIGHTS][4][4];

    DEVICE Work(const Attention &attention, Task t, int kv_head)
        : a(attention), task(t), head(kv_head), space(*shared<Space>()) {
        const int query = task.first_query + imin(own_query(), task.count - 1);
        row = query / a.group;
        query_head = head * a.group + query % a.group;
        view = a.schedule->views[row];
        first = imax(view.first, task.first);
        end = own_query() < task.count
                  ? imin(task.path == LB_NONE ? view.shared_end : view.end, task.end)
                  : 0;
    }

    DEVICE static int own_query() { return thread_id() / 4; }

    /* With narrow heads, the warps that a chunk is left to share out its queries. */
    DEVICE bool sums_eight(int eight) const {
        const int teams = thread_count() / WARP / a.chunks();
        return 8 * eight < task.count && eight % teams == warp_id() / a.chunks();
    }

    DEVICE void stage_queries() {
        const int size = a.cache.head_dim, stride = 4 * Space::query_vectors(size);
        for (int i = warp_id(); i < ceil_div(task.count, 8) * 8; i += thread_count() / WARP) {
            const int query = task.first_query + imin(i, task.count - 1);
            const float *x = a.queries[query / a.group] + (head * a.group + query % a.group) * size;
            for (int d = 2 * lane_id(); d < a.chunks() * CHUNK; d += 2 * WARP)
                ((uint32_t *)space.queries())[i * stride + d / 2] =
                    pack_halves(d < size ? x[d] : 0, d + 1 < size ? x[d + 1] : 0);
        }
    }

    DEVICE int cell_at(int position) const {
        if (position < task.first || position >= task.end) return LB_NONE;
        return cell_of(task.path == LB_NONE
                           ? paged_slot(&a.cache.paging, sequence_of(&a.plan, row), position)
                           : slot_seen_by(&a.cache.paging, &a.plan, task.path, position));
    }

    DEVICE bool sees_page(int start) const {
        if (start >= end || start + KEYS <= first) return false;
        const int block = start / LB_BLOCK_TOKENS,
                  blocks = a.mask.width / (a.cache.heads * a.group);
        return !a.mask.data || block >= a.plan.rows[row].position / LB_BLOCK_TOKENS ||
               a.mask[row][query_head * blocks + block] != 0;
    }

    template <int TYPE> DEVICE void score(int start, int *cells) {
        const int key = 16 * warp_id() + quad_id(), stride = Space::query_vectors(a.cache.head_dim);
        const int own[] = {cell_at(start + key), cell_at(start + key + 8)};
        if (in_quad() < 2) cells[key + 8 * in_quad()] = in_quad() ? own[1] : own[0];
        float dots[EIGHTS][4] = {};
        KEEP_LOOP
        for (int base = 0; base < 2 * a.chunks(); base += 4) {
            uint32_t k[4][2][4];
            UNROLL
            for (int i = 0; i < 8; i++)
                read_eight<TYPE>(a.cache, a.cache.keys, own[i % 2], head,
                                 4 * (base + i / 2) + in_quad(), k[i / 2][i % 2]);
            UNROLL
            for (int n = 0; n < EIGHTS; n++) {
                if (8 * n >= task.count) continue;
                const uint4 *query = space.queries() + (8 * n + quad_id()) * stride + in_quad();
                UNROLL
                for (int i = 0; i < 4; i++) {
                    /* Past the last chunk the keys are zeros, and any finite query will do. */
                    const uint4 q = query[4 * imin(base + i, 2 * a.chunks() - 1)];
                    const uint32_t b[] = {q.x, q.y, q.z, q.w};
                    UNROLL
                    for (int j = 0; j < 4; j += 2) {
                        const uint32_t keys[] = {k[i][0][j], k[i][1][j], k[i][0][j + 1],
                                                 k[i][1][j + 1]};
                        multiply_16_halves(dots[n], keys, b + j);
                    }
                }
            }
        }
        UNROLL
        for (int i = 0; i < 4 * EIGHTS; i++)
            space.scores[i / 4 * 8 + 2 * in_quad() + i % 2][key + i / 2 % 2 * 8] =
                dots[i / 4][i % 4] * a.scale;
    }

    DEVICE void weigh(int start, bool is_seen) {
        float x[KEYS / 4], peak = -INFINITY;
        UNROLL
        for (int i = 0; i < KEYS / 4; i++) {
            const int key = i / 2 * 8 + 2 * in_quad() + i % 2;
            const bool counts = is_seen && start + key >= first && start + key < end;
            x[i] = counts ? space.scores[own_query()][key] : -INFINITY;
            peak = fmaxf(peak, x[i]);
        }
        const float rescale = mass.fold({across_lanes<4>(peak, Max()), 0}).x;
        float total = 0;
        UNROLL
        for (int i = 0; i < KEYS / 8; i++) {
            const uint32_t pair = pack_halves(mass.weight(x[2 * i]), mass.weight(x[2 * i + 1]));
            space.weights[own_query()][4 * i + in_quad()] = pair;
            total += low_half(pair) + high_half(pair);
        }
        mass.total += across_lanes<4>(total, Sum());
        if (in_quad() == 0) space.rescales[own_query()] = rescale;
    }

    /* A lane reads eight dimensions of four keys, and turns them into the rows of four products. */
    template <int TYPE> DEVICE void add_values(const int *cells) {
        const int eight = warp_id() % a.chunks() * 8 + quad_id();
        KEEP_LOOP
        for (int base = 0; base < KEYS; base += 32) {
            uint32_t v[2][4][4];
            UNROLL
            for (int i = 0; i < 8; i++)
                read_eight<TYPE>(a.cache, a.cache.values,
                                 cells[base + i / 2 * 8 + 2 * in_quad() + i % 2], head, eight,
                                 v[i / 4][i % 4]);
            UNROLL
            for (int n = 0; n < EIGHTS; n++) {
                if (!sums_eight(n)) continue;
                const uint32_t *weights = space.weights[8 * n + quad_id()] + base / 2 + in_quad();
                UNROLL
                for (int i = 0; i < 8; i++) {
                    const uint32_t (&k)[4][4] = v[i / 4], j = i % 4;
                    const uint32_t values[] = {__byte_perm(k[0][j], k[1][j], 0x5410),
                                               __byte_perm(k[0][j], k[1][j], 0x7632),
                                               __byte_perm(k[2][j], k[3][j], 0x5410),
                                               __byte_perm(k[2][j], k[3][j], 0x7632)};
                    const uint32_t b[] = {weights[i / 4 * 8], weights[i / 4 * 8 + 4]};
                    multiply_16_halves(sums[n][j], values, b);
                }
            }
        }
    }

    DEVICE void attend_page(int start, bool is_seen, int *cells) {
        const bool scores = warp_id() < SCORERS;
        if (scores)
            for_kv_type(a.cache.keys.type,
                        [&](auto type) { score<decltype(type)::value>(start, cells); });
        __syncthreads();
        if (scores) weigh(start, is_seen);
        __syncthreads();
        if (!sums_eight(warp_id() / a.chunks())) return;
        UNROLL
        for (int i = 0; i < 16 * EIGHTS; i++)
            sums[i / 16][i / 4 % 4][i % 4] *= space.rescales[i / 16 * 8 + 2 * in_quad() + i % 2];
        for_kv_type(a.cache.values.type,
                    [&](auto type) { add_values<decltype(type)::value>(cells); });
    }

    DEVICE void end_span(int span) {
        if (warp_id() < SCORERS && in_quad() == 0) {
            auto &ending = space.endings[own_query()];
            ending.partial = nullptr;
            if (imax(first, span_start(span)) < imin(end, span_start(span + 1))) {
                float *p =
                    a.partial(view.first_slot + imax(0, span - view.last_folded), query_head);
                const bool goes_on = span > span_of(view.first) && span <= view.last_folded;
                Mass all = goes_on ? Mass{p[PEAK], p[TOTAL]} : Mass();
                const float2 factors = all.fold(mass);
                p[PEAK] = all.peak, p[TOTAL] = all.total;
                ending = {p, factors.x, factors.y};
            }
        }
        __syncthreads();
        const int d = warp_id() % a.chunks() * CHUNK + 8 * quad_id();
        UNROLL
        for (int i = 0; i < 4 * EIGHTS; i++) {
            const int n = i / 4, odd = i / 2 % 2, j = i % 2 * 2;
            const auto ending = space.endings[8 * n + 2 * in_quad() + odd];
            if (!sums_eight(n) || !ending.partial || d >= a.cache.head_dim) continue;
            float4 &to = *(float4 *)(ending.partial + SUMS + d + 2 * j);
            const float4 old = ending.old == 0 ? float4{} : to;
            const float2 f = {ending.old, ending.fresh};
            to = {folded(old.x, sums[n][j][odd], f), folded(old.y, sums[n][j][2 + odd], f),
                  folded(old.z, sums[n][j + 1][odd], f), folded(old.w, sums[n][j + 1][2 + odd], f)};
        }
        __syncthreads();
    }

    DEVICE void run() {
        stage_queries();
        __syncthreads();
        for (int span = span_of(task.first), turn = 0; span_start(span) < task.end; span++) {
            mass = Mass();
            UNROLL
            for (int i = 0; i < 16 * EIGHTS; i++) sums[i / 16][i / 4 % 4][i % 4] = 0;
            const int stop = imin(span_start(span + 1), task.end);
            for (int start = imax(span_start(span), task.first / KEYS * KEYS); start < stop;
                 start += KEYS) {
                const bool is_seen = sees_page(start);
                if (a.mask.data && !__syncthreads_or(is_seen)) continue;
                attend_page(start, is_seen, space.cells[turn ^= 1]);
            }
            end_span(span);
        }
    }
};

__global__ __launch_bounds__(MOST_HEAD_DIM / CHUNK *
                             WARP) void attend(const __grid_constant__ Attention a) {
    const int heads = a.cache.heads;
    for (int i = block_id(); i < a.schedule->task_count * heads; i += (int)gridDim.x)
        Work(a, a.schedule->tasks[i / heads], i % heads).run();
}

/* A block for each row and query head. */
__global__ void finish(const __grid_constant__ Attention a) {
    const View view = a.schedule->views[block_id()];
    const int head = (int)blockIdx.y, size = a.cache.head_dim, d = imin(thread_id(), size - 1);
    Mass mass;
    float sum = 0;
    UNROLL_4
    for (int slot = view.first_slot; slot < view.first_slot + view.slots; slot++) {
        const float *p = a.partial(slot, head);
        sum = folded(sum, p[SUMS + d], mass.fold({p[PEAK], p[TOTAL]}));
    }
    float y = sum / mass.total;
    if (a.cache.values.type != LB_KV_F16) y = unrotated(y, size, shared<float>());
    if (thread_id() < size) a.out[block_id()][head * size + d] = y;
}

__global__ void rotate_heads(Rows from, Rows to) {
    to[block_id()][thread_id()] =
        rotated(from[block_id()][thread_id()], from.width, shared<float>());
}

} // namespace

void attention(Call &c) {
    const Cache &cache = c.cache();
    const int size = cache.head_dim, heads = c.in[0].width / size,
              threads = threads_for_head(cache);
    const int sight = c.program.sight_of[&c.op - c.program.spec.ops];
    Attention a = {
        cache,
        c.step.plan,
        c.progress.is_rehearsal ? nullptr : c.step.schedules + sight,
        c.in[0],
        c.in[1],
        c.out[0],
        c.take_rows((size_t)partial_slots(c.program.spec) * heads, SUMS + cache.padded_dim),
        heads / cache.heads,
        c.op.scalar * LOG2_E};
    if (cache.keys.type != LB_KV_F16) {
        a.queries = c.take_rows(c.rows, c.in[0].width);
        c.launch("rotate_heads", rotate_heads,
                 {(unsigned)c.rows * heads, threads, threads * sizeof(float)},
                 Rows{c.in[0].data, size}, Rows{a.queries.data, size});
    }
    const size_t queries = QUERIES * Space::query_vectors(size) * sizeof(uint4);
    c.launch("attend", attend,
             {8u * c.program.gpu.multiprocessors, imax(SCORERS, ceil_div(size, CHUNK)) * WARP,
              sizeof(Space) + queries},
             a);
    c.launch("finish", finish, {dim3(c.rows, heads), threads, threads * sizeof(float)}, a);
}
