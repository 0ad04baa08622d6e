/* Mixtures of experts. Visits are grouped by expert, so that each expert's weights are read once a
 * step. A visit's result does not depend on its place in a group, and a row adds up its own in the
 * order of its route. */
#include "cuda/matmul.cuh"

namespace {

constexpr int MOST_EXPERTS = 4096; /* whose counts fit in shared memory */
constexpr int GROUPERS = 256;

/* A warp for each row. */
__global__ void choose_experts(Rows logits, Rows routes, const float *biases, const float *scales,
                               int activation, bool normalize) {
    const int count = logits.width, used = routes.width / 2;
    const float *x = logits[block_id()];
    float *out = routes[block_id()], *scores = shared<float>(), *merits = scores + count;
    float peak = -INFINITY, total = 0, chosen = 0;
    for (int i = lane_id(); i < count; i += WARP) peak = fmaxf(peak, x[i]);
    peak = across_lanes<WARP>(peak, Max());
    for (int i = lane_id(); i < count; i += WARP)
        total += scores[i] =
            activation == LB_SOFTMAX ? expf(x[i] - peak) : activated(x[i], activation);
    total = activation == LB_SOFTMAX ? across_lanes<WARP>(total, Sum()) : 1;
    for (int i = lane_id(); i < count; i += WARP) merits[i] = (scores[i] /= total) + biases[i];
    __syncwarp();

    rank_t last = ~rank_t();
    for (int place = 0; place < used; place++) {
        rank_t best = 0;
        for (int i = lane_id(); i < count; i += WARP)
            if (rank_of(merits[i], i) < last) best = Max()(best, rank_of(merits[i], i));
        last = across_lanes<WARP>(best, Max());
        chosen += scores[index_in(last)];
        if (lane_id() == place % WARP) out[place] = (float)index_in(last);
    }
    for (int place = lane_id(); place < used; place += WARP) {
        const int expert = (int)out[place];
        out[used + place] = scores[expert] * scales[expert] / (normalize ? chosen + 1e-20f : 1);
    }
}

struct Grouping {
    Rows routes;
    int experts, visit_count;
    int most, batch_count; /* rows in a batch, and the batches that can be needed */
    int *visits;
    Batch *batches;

    DEVICE int expert_of(int visit) const {
        const int used = routes.width / 2;
        return expert_at(routes[visit / used], visit % used, experts);
    }
};

/* One block. The atomics are on integers, and decide only where a visit goes. */
__global__ void group_visits(Grouping g) {
    int *cursors = shared<int>(), *visits_placed = cursors + g.experts,
        *batches_made = visits_placed + 1;
    for (int i = thread_id(); i < g.experts + 2; i += GROUPERS) cursors[i] = 0;
    __syncthreads();
    for (int i = thread_id(); i < g.visit_count; i += GROUPERS)
        atomicAdd(cursors + g.expert_of(i), 1);
    __syncthreads();
    for (int expert = thread_id(); expert < g.experts; expert += GROUPERS) {
        const int count = cursors[expert];
        if (!count) continue;
        const int first = cursors[expert] = atomicAdd(visits_placed, count);
        Batch *batch = g.batches + atomicAdd(batches_made, ceil_div(count, g.most));
        for (int done = 0; done < count; done += g.most)
            *batch++ = {expert, first + done, imin(g.most, count - done)};
    }
    __syncthreads();
    for (int i = thread_id(); i < g.visit_count; i += GROUPERS)
        g.visits[atomicAdd(cursors + g.expert_of(i), 1)] = i;
    for (int i = *batches_made + thread_id(); i < g.batch_count; i += GROUPERS) g.batches[i] = {};
}

} // namespace

void route(Call &c) {
    require_at_most(c.in[0].width, MOST_EXPERTS, "the number of experts");
    c.launch("choose_experts", choose_experts,
             {(unsigned)c.rows, WARP, 2 * sizeof(float) * c.in[0].width}, c.in[0], c.out[0],
             c.vector(0), c.vector(1), c.op.activation, (c.op.flags & LB_NORMALIZE) != 0);
}

void experts(Call &c) {
    const Rows routes = c.in[1], out = c.out[0];
    const int inner = c.columns(2), used = routes.width / 2, visits = c.rows * used;
    const int count = c.op.weights[0]->shape.rows / inner;
    require_at_most(count, MOST_EXPERTS, "the number of experts");
    Grouping g = {routes, count, visits, 0, 0, c.take<int>(visits), c.take<Batch>(visits)};
    const auto by_expert = [&](Product &p, int most) {
        if (most != g.most) {
            g.most = most;
            g.batch_count = imin(visits, count + visits / most);
            c.launch("group_visits", group_visits, {1, GROUPERS, sizeof(int) * (count + 2)}, g);
        }
        p.batches = g.batches, p.batch_count = g.batch_count, p.visits = g.visits;
    };
    /* Routes are uneven, so most visits are to experts that have several times the mean. */
    const Batching batching = {imin(c.rows, 3 * visits / count), by_expert};

    const Rows gates = c.take_rows(visits, inner), values = c.take_rows(visits, inner);
    Product p = {};
    p.inputs = encoded_input(c);
    p.visits_per_input = used;
    multiply_weights(c, p, batching, 0, {gates, values});

    const Form form = form_for(c.op.weights[2]->shape.type);
    p.inputs = {{}, ceil_div(inner, TILE_COLUMNS)};
    p.inputs.forms[form] = c.take<uint8_t>((size_t)visits * p.inputs.tiles * record_bytes(form));
    p.visits_per_input = 1;
    activate(c, visits, gates, values, {}, p.inputs);
    const Rows results = c.take_rows(visits, out.width);
    multiply_weights(c, p, batching, 2, {results});

    const bool accumulate = c.op.flags & LB_ACCUMULATE;
    c.each_value(out.width, [=] __device__(int row, int i) {
        float sum = accumulate ? out[row][i] : 0;
        UNROLL_4
        for (int place = 0; place < used; place++)
            sum = fmaf(routes[row][used + place], results[row * used + place][i], sum);
        out[row][i] = sum;
    });
}
