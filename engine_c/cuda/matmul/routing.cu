#include "cuda/matmul/routing.cuh"

namespace {

constexpr int MAX_EXPERTS = 4096; /* Their counts fit in shared memory. */
constexpr int SORT_THREADS = 256;

/* This keeps a normalised route finite when all its scores are zero. */
constexpr float ROUTE_EPSILON = 1e-20f;

struct Router {
    Rows logits, routes;
    const float *biases, *scales;
    int activation;
    bool normalize;

    /* A row has a sort key and a score for each expert in shared memory. */
    __host__ __device__ size_t row_bytes() const {
        return ceil_div(logits.width, 2) * 2 * (sizeof(sort_key) + sizeof(float));
    }
};

Router router_of(const Call &ctx) {
    require_at_most(ctx.in[0].width, MAX_EXPERTS, "the number of experts");
    return {ctx.in[0],     ctx.out[0],        ctx.vector(0),
            ctx.vector(1), ctx.op.activation, (ctx.op.flags & LB_NORMALIZE) != 0};
}

/* One warp routes one row. */
DEVICE void route_row(const Router &router, int row, uint8_t *memory) {
    const auto [logits, routes, biases, scales, activation, normalize] = router;
    const int count = logits.width;
    const int top_k = routes.width / 2;
    const float *x = logits[row];
    float *out = routes[row];
    sort_key *keys = (sort_key *)memory; /* The bias chooses experts, but weighs none. */
    float *scores = (float *)(keys + count);
    float row_max = -INFINITY;
    float total = 0;
    float chosen_sum = 0;
    for (int i = lane_id(); i < count; i += WARP) row_max = fmaxf(row_max, x[i]);
    row_max = warp_reduce<WARP>(row_max, Max());
    for (int i = lane_id(); i < count; i += WARP) {
        scores[i] =
            activation == LB_SOFTMAX ? expf(x[i] - row_max) : apply_activation(x[i], activation);
        total += scores[i];
    }
    total = activation == LB_SOFTMAX ? warp_reduce<WARP>(total, Sum()) : 1;
    for (int i = lane_id(); i < count; i += WARP) {
        scores[i] /= total;
        keys[i] = sort_key_of(scores[i] + biases[i], i);
    }
    __syncwarp();

    /* Each round finds the best expert that ranks below the last round's. */
    sort_key last = ~sort_key();
    for (int k = 0; k < top_k; k++) {
        sort_key best = 0;
        UNROLL_4
        for (int i = lane_id(); i < count; i += WARP)
            best = Max()(best, keys[i] < last ? keys[i] : 0);
        last = warp_reduce<WARP>(best, Max());
        chosen_sum += scores[index_in(last)];
        if (lane_id() == k % WARP) out[k] = (float)index_in(last);
    }
    for (int k = lane_id(); k < top_k; k += WARP) {
        const int expert = (int)out[k];
        out[top_k + k] =
            scores[expert] * scales[expert] / (normalize ? chosen_sum + ROUTE_EPSILON : 1);
    }
}

__global__ void choose_experts(Router router) { route_row(router, block_id(), shared<uint8_t>()); }

struct PairSort {
    Rows routes;
    int experts, pair_count;
    int max_rows;    /* in a group */
    int group_count; /* the most that can be needed */
    int *pairs;
    RowGroup *groups;
    const int *slot_of;

    DEVICE int expert_of(int pair) const {
        if (!routes.data) return pair % experts;
        const int top_k = routes.width / 2;
        return expert_at(routes[pair / top_k], pair % top_k, experts);
    }
};

/* One block does this counting sort. The atomics are on integers, and decide only where a pair
 * goes. The first `unrouted_rows` warps route a row each beforehand. */
__global__ void sort_pairs(PairSort sort, Router router, int unrouted_rows) {
    if (warp_id() < unrouted_rows)
        route_row(router, warp_id(), shared<uint8_t>() + warp_id() * router.row_bytes());
    __syncthreads();

    int *cursors = shared<int>();
    int *pairs_placed = cursors + sort.experts;
    int *groups_made = pairs_placed + 1;
    for (int i = thread_id(); i < sort.experts + 2; i += SORT_THREADS) cursors[i] = 0;
    __syncthreads();
    for (int i = thread_id(); i < sort.pair_count; i += SORT_THREADS)
        atomicAdd(cursors + sort.expert_of(i), 1);
    __syncthreads();
    for (int expert = thread_id(); expert < sort.experts; expert += SORT_THREADS) {
        const int count = cursors[expert];
        if (!count) continue;
        const int first = atomicAdd(pairs_placed, count);
        cursors[expert] = first;
        RowGroup *group = sort.groups + atomicAdd(groups_made, ceil_div(count, sort.max_rows));
        const int place = sort.slot_of ? sort.slot_of[expert] : expert;
        insist(place != LB_NONE, "an expert was evicted while in use");
        for (int done = 0; done < count; done += sort.max_rows)
            *group++ = {place, first + done, imin(sort.max_rows, count - done)};
    }
    __syncthreads();
    for (int i = thread_id(); i < sort.pair_count; i += SORT_THREADS)
        sort.pairs[atomicAdd(cursors + sort.expert_of(i), 1)] = i;
    for (int i = *groups_made + thread_id(); i < sort.group_count; i += SORT_THREADS)
        sort.groups[i] = {};
}

/* The sort's block also routes the rows of a step that has a warp and shared memory for each. */
void launch_sort(Call &ctx, const PairSort &sort, Call *route) {
    const Router router = route ? router_of(*route) : Router{};
    const size_t routing_bytes = ctx.rows * router.row_bytes();
    const bool routes =
        route && ctx.rows <= SORT_THREADS / WARP && routing_bytes <= DEFAULT_SHARED_BYTES;
    if (route && !routes) launch_alone(*route);
    const size_t shared_bytes =
        size_max(sizeof(int) * (sort.experts + 2), routes ? routing_bytes : 0);
    ctx.launch("sort_pairs", sort_pairs, {1, SORT_THREADS, shared_bytes}, sort, router,
               routes ? ctx.rows : 0);
}

} // namespace

void route(Call &ctx) {
    const Router router = router_of(ctx);
    ctx.launch("choose_experts", choose_experts, {(unsigned)ctx.rows, WARP, router.row_bytes()},
               router);
}

RowGrouping by_expert(Call &ctx, Rows routes, int experts, int top_k, Call *route,
                      const int *slot_of) {
    require_at_most(experts, MAX_EXPERTS, "the number of experts");
    const int pairs = ctx.rows * top_k;
    /* Copies of the grouping share the sort. */
    const auto sort = std::make_shared<PairSort>(PairSort{
        routes, experts, pairs, 0, 0, ctx.take<int>(pairs), ctx.take<RowGroup>(pairs), slot_of});
    const auto assign = [&ctx, sort, route](MatmulArgs &args) {
        if (args.group_rows != sort->max_rows) {
            const bool is_first = !sort->max_rows;
            sort->max_rows = args.group_rows;
            sort->group_count =
                imin(sort->pair_count, sort->experts + sort->pair_count / sort->max_rows);
            launch_sort(ctx, *sort, is_first ? route : nullptr);
        }
        args.groups = sort->groups;
        args.group_count = sort->group_count;
        args.pairs = sort->pairs;
    };
    /* Routing is uneven, so most pairs belong to experts that have up to twice the mean. */
    return {imin(ctx.rows, ceil_div(2 * pairs, experts)), ctx.rows, assign};
}
