/* Mixtures of experts. Token-expert pairs are sorted by expert, so that each expert's weights are
 * read once a step. A pair's result does not depend on its place in a group, and a row adds up its
 * own pairs in the order of its route. LB_HEAD_MATMUL treats each head as an expert. */
#include "cuda/matmul.cuh"

namespace {

constexpr int MAX_EXPERTS = 4096; /* Their counts fit in shared memory. */
constexpr int SORT_THREADS = 256;

/* This keeps a normalised route finite when all its scores are zero. */
constexpr float ROUTE_EPSILON = 1e-20f;

/* Each warp routes one row. */
__global__ void choose_experts(Rows logits, Rows routes, const float *biases, const float *scales,
                               int activation, bool normalize) {
    const int count = logits.width;
    const int top_k = routes.width / 2;
    const float *x = logits[block_id()];
    float *out = routes[block_id()];
    float *scores = shared<float>();
    float *biased = scores + count; /* The bias chooses experts, but weighs none. */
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
        biased[i] = scores[i] + biases[i];
    }
    __syncwarp();

    /* Each round finds the best expert that ranks below the last round's. */
    sort_key last = ~sort_key();
    for (int k = 0; k < top_k; k++) {
        sort_key best = 0;
        for (int i = lane_id(); i < count; i += WARP)
            if (sort_key_of(biased[i], i) < last) best = Max()(best, sort_key_of(biased[i], i));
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

struct PairSort {
    Rows routes; /* If there is no data, each row has every expert, in order. */
    int experts, pair_count;
    int max_rows;    /* in a group */
    int group_count; /* the most that can be needed */
    int *pairs;
    RowGroup *groups;

    DEVICE int expert_of(int pair) const {
        if (!routes.data) return pair % experts;
        const int top_k = routes.width / 2;
        return expert_at(routes[pair / top_k], pair % top_k, experts);
    }
};

/* One block does this counting sort. The atomics are on integers, and decide only where a pair
 * goes. */
__global__ void sort_pairs(PairSort sort) {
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
        for (int done = 0; done < count; done += sort.max_rows)
            *group++ = {expert, first + done, imin(sort.max_rows, count - done)};
    }
    __syncthreads();
    for (int i = thread_id(); i < sort.pair_count; i += SORT_THREADS)
        sort.pairs[atomicAdd(cursors + sort.expert_of(i), 1)] = i;
    for (int i = *groups_made + thread_id(); i < sort.group_count; i += SORT_THREADS)
        sort.groups[i] = {};
}

/* Returns a grouping by expert, which sorts the pairs when a kernel first asks for it. */
RowGrouping by_expert(Call &ctx, Rows routes, int count, int pairs) {
    require_at_most(count, MAX_EXPERTS, "the number of experts");
    PairSort sort = {routes, count, pairs, 0, 0, ctx.take<int>(pairs), ctx.take<RowGroup>(pairs)};
    const auto assign = [&ctx, sort](MatmulArgs &args, int max_rows) mutable {
        if (max_rows != sort.max_rows) {
            sort.max_rows = max_rows;
            sort.group_count = imin(sort.pair_count, sort.experts + sort.pair_count / max_rows);
            ctx.launch("sort_pairs", sort_pairs,
                       {1, SORT_THREADS, sizeof(int) * (sort.experts + 2)}, sort);
        }
        args.groups = sort.groups;
        args.group_count = sort.group_count;
        args.pairs = sort.pairs;
    };
    /* Routing is uneven, so most pairs belong to experts that have about three times the mean. */
    return {imin(ctx.rows, 3 * pairs / count), assign};
}

/* Returns room for `rows` inputs of one of the op's weights. */
EncodedInput take_inputs(Call &ctx, int weight, int rows) {
    const Form form = form_for(ctx.op.weights[weight]->shape.type);
    EncodedInput inputs = {{}, ceil_div(ctx.columns(weight), TILE_COLUMNS)};
    inputs.forms[form] = ctx.take<uint8_t>((size_t)rows * inputs.tiles * record_bytes(form));
    return inputs;
}

void bias_and_clamp(Call &ctx, int count, Rows gate, Rows up) {
    const Rows routes = ctx.in[1];
    const int top_k = routes.width / 2;
    const float *gate_biases = expert_biases(&ctx.op, GATE);
    const float *up_biases = expert_biases(&ctx.op, UP);
    const bool clamps = ctx.op.flags & LB_CLAMPED;
    const float limit = ctx.op.scalar;
    if (!gate_biases && !clamps) return;
    ctx.each_value(top_k * gate.width, [=] __device__(int row, int i) {
        float &g = gate[row * top_k][i];
        float &u = up[row * top_k][i];
        if (gate_biases) {
            const int at =
                expert_at(routes[row], i / gate.width, count) * gate.width + i % gate.width;
            g += gate_biases[at];
            u += up_biases[at];
        }
        if (clamps) {
            g = clamped_gate(g, limit);
            u = clamped_up(u, limit);
        }
    });
}

} // namespace

void route(Call &ctx) {
    require_at_most(ctx.in[0].width, MAX_EXPERTS, "the number of experts");
    ctx.launch("choose_experts", choose_experts,
               {(unsigned)ctx.rows, WARP, 2 * sizeof(float) * ctx.in[0].width}, ctx.in[0],
               ctx.out[0], ctx.vector(0), ctx.vector(1), ctx.op.activation,
               (ctx.op.flags & LB_NORMALIZE) != 0);
}

void experts(Call &ctx) {
    const Rows routes = ctx.in[1];
    const Rows out = ctx.out[0];
    const int intermediate_size = ctx.columns(2);
    const int top_k = routes.width / 2;
    const int pairs = ctx.rows * top_k;
    const int count = ctx.op.weights[0]->shape.rows / intermediate_size;
    const RowGrouping grouping = by_expert(ctx, routes, count, pairs);

    const Rows gate = ctx.take_rows(pairs, intermediate_size);
    const Rows up = ctx.take_rows(pairs, intermediate_size);
    MatmulArgs args = {};
    args.inputs = encoded_input(ctx);
    args.pairs_per_input = top_k;
    launch_matmuls(ctx, args, grouping, 0, {gate, up});
    bias_and_clamp(ctx, count, gate, up);

    args.inputs = take_inputs(ctx, DOWN, pairs);
    args.pairs_per_input = 1;
    activate(ctx, pairs, gate, up, {}, args.inputs);
    const Rows results = ctx.take_rows(pairs, out.width);
    launch_matmuls(ctx, args, grouping, 2, {results});

    const bool accumulate = ctx.op.flags & LB_ACCUMULATE;
    const float *biases = expert_biases(&ctx.op, DOWN);
    ctx.each_value(out.width, [=] __device__(int row, int i) {
        float sum = accumulate ? out[row][i] : 0;
        UNROLL_4
        for (int k = 0; k < top_k; k++) {
            float result = results[row * top_k + k][i];
            if (biases) result += biases[expert_at(routes[row], k, count) * out.width + i];
            sum = fmaf(routes[row][top_k + k], result, sum);
        }
        out[row][i] = sum;
    });
}

void head_matmul(Call &ctx) {
    const Rows x = {ctx.in[0].data, ctx.columns(0)};
    const Rows out = {ctx.out[0].data, ctx.op.head_dim};
    const int heads = ctx.out[0].width / out.width;
    const int pairs = ctx.rows * heads;
    const RowGrouping grouping = by_expert(ctx, {}, heads, pairs);
    MatmulArgs args = {};
    args.inputs = take_inputs(ctx, 0, pairs);
    args.pairs_per_input = 1;
    encode_values(ctx, args.inputs, pairs, x);
    launch_matmuls(ctx, args, grouping, 0, {out});
}
