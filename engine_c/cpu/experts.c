/* Mixtures of experts. Token-expert pairs are sorted by expert, so that each expert's weights are
 * read once a step. A row adds up its experts in the order of their numbers, whatever other rows
 * use them. */
#include "cpu/matmul.h"

/* Routing -------------------------------------------------------------------------------------- */

/* This keeps a normalised route finite when all its scores are zero. */
static const float ROUTE_EPSILON = 1e-20f;

static void route_rows(void *data, int begin, int end, int worker) {
    const op_call *ctx = data;
    const kernel_set *kernels = ctx->kernels;
    const int experts = ctx->in[0].width;
    const int top_k = ctx->out[0].width / 2;
    const float *biases = ctx->op->weights[0]->data;
    const float *scales = ctx->op->weights[1]->data;
    float *scores = scratch_of(ctx, worker);
    float *biased = scores + ctx->in[0].stride; /* The bias chooses experts, but weighs none. */
    for (int row = begin; row < end; row++) {
        memcpy(scores, row_of(ctx->in[0], row), (size_t)experts * sizeof(float));
        float sum = 1;
        if (ctx->op->activation == LB_SOFTMAX)
            sum = kernels->exp_sum(scores, scores, experts, kernels->max(scores, experts), 1);
        else kernels->activate(scores, experts, ctx->op->activation);
        for (int i = 0; i < experts; i++) {
            scores[i] /= sum;
            biased[i] = scores[i] + biases[i];
        }

        float *ids = row_of(ctx->out[0], row);
        float *weights = ids + top_k;
        float chosen_sum = 0;
        for (int k = 0; k < top_k; k++) {
            const float top = kernels->max(biased, experts);
            int best = 0;
            while (best + 1 < experts && biased[best] != top) best++;
            biased[best] = -INFINITY;
            ids[k] = (float)best;
            weights[k] = scores[best] * scales[best];
            chosen_sum += scores[best];
        }
        if (ctx->op->flags & LB_NORMALIZE)
            for (int k = 0; k < top_k; k++) weights[k] /= chosen_sum + ROUTE_EPSILON;
    }
}

static void run_route(op_call *ctx) { for_light_rows(ctx, route_rows, ctx); }

static scratch_size route_scratch(const op_call *ctx) {
    return (scratch_size){.per_worker = 2 * ctx->in[0].stride * sizeof(float)};
}

const cpu_op ROUTE_OP = {run_route, route_scratch};

/* Experts -------------------------------------------------------------------------------------- */

typedef struct {
    int row;
    float weight;
} token_expert_pair;

/* An expert that some row uses, and the range of its pairs. */
typedef struct {
    int expert, first, count;
} expert_group;

typedef struct {
    const op_call *ctx;
    int experts, intermediate_size, pair_count, group_count;
    int *cursors;             /* [experts] */
    expert_group *groups;     /* [group_count] */
    token_expert_pair *pairs; /* [pair_count], sorted by expert */
    input_rows inputs[3];     /* [pair_count], for GATE, UP and DOWN */
    cpu_buffer hidden;        /* [pair_count] */
    size_t scratch_bytes;
} moe;

/* Takes an array from the op's scratch memory. While that is being planned, this only counts. */
static void *take_scratch(moe *m, int count, size_t size) {
    char *memory = m->ctx->shared_scratch ? m->ctx->shared_scratch + m->scratch_bytes : NULL;
    m->scratch_bytes += round_up((size_t)count * size, CACHE_LINE_BYTES);
    return memory;
}

static moe moe_for(const op_call *ctx) {
    const lb_tensor *const *w = ctx->op->weights;
    const int size = w[DOWN]->shape.columns;
    const int pairs = ctx->rows * (ctx->in[1].width / 2);
    moe m = {
        .ctx = ctx,
        .experts = expert_count(ctx->op),
        .intermediate_size = size,
        .pair_count = pairs,
    };
    m.cursors = take_scratch(&m, m.experts, sizeof(int));
    m.groups = take_scratch(&m, m.experts, sizeof(expert_group));
    m.pairs = take_scratch(&m, pairs, sizeof(token_expert_pair));
    /* The padding keeps rows from mapping to the same cache sets. */
    const size_t stride = (size_t)size + CACHE_LINE_BYTES / sizeof(float);
    m.hidden = (cpu_buffer){take_scratch(&m, pairs, stride * sizeof(float)), stride, size};
    for (int i = GATE; i <= DOWN; i++) {
        const input_format input = input_format_for(w[i]);
        const size_t bytes = input_row_bytes(input, w[i]->shape.columns);
        if (i == UP && input == input_format_for(w[GATE])) m.inputs[UP] = m.inputs[GATE];
        else m.inputs[i] = (input_rows){take_scratch(&m, pairs, bytes), bytes};
    }
    return m;
}

/* This is a counting sort. */
static void sort_pairs(moe *m) {
    const cpu_buffer routes = m->ctx->in[1];
    const int top_k = routes.width / 2;
    memset(m->cursors, 0, (size_t)m->experts * sizeof(int));
    for (int i = 0; i < m->pair_count; i++)
        m->cursors[expert_at(row_of(routes, i / top_k), i % top_k, m->experts)]++;
    int first = 0;
    for (int expert = 0; expert < m->experts; expert++) {
        const int count = m->cursors[expert];
        if (count) m->groups[m->group_count++] = (expert_group){expert, first, count};
        m->cursors[expert] = first;
        first += count;
    }
    for (int i = 0; i < m->pair_count; i++) {
        const float *route = row_of(routes, i / top_k);
        const int expert = expert_at(route, i % top_k, m->experts);
        m->pairs[m->cursors[expert]++] = (token_expert_pair){i / top_k, route[top_k + i % top_k]};
    }
}

static void encode_pair(const moe *m, int weight, int pair, const float *x) {
    const lb_tensor *w = m->ctx->op->weights[weight];
    encode_row(m->ctx->kernels, input_format_for(w), from_row(m->inputs[weight], pair).data, x,
               w->shape.columns);
}

static void encode_inputs(void *data, int begin, int end, int worker) {
    (void)worker;
    const moe *m = data;
    for (int i = begin; i < end; i++) {
        const float *x = row_of(m->ctx->in[0], m->pairs[i].row);
        encode_pair(m, GATE, i, x);
        if (m->inputs[UP].data != m->inputs[GATE].data) encode_pair(m, UP, i, x);
    }
}

static void encode_hidden(void *data, int begin, int end, int worker) {
    (void)worker;
    const moe *m = data;
    for (int i = begin; i < end; i++) encode_pair(m, DOWN, i, row_of(m->hidden, i));
}

/* Each task is one panel of one group's expert. */
static void project_gate_up(void *data, int begin, int end, int worker) {
    const moe *m = data;
    const int width = m->ctx->kernels->panel;
    const int panels = m->intermediate_size / width;
    const int distance = prefetch_distance(m->ctx->kernels, m->ctx->op->weights[GATE]);
    for (int task = begin; task < end; task++) {
        const expert_group group = m->groups[task / panels];
        const input_rows x[] = {from_row(m->inputs[GATE], group.first),
                                from_row(m->inputs[UP], group.first)};
        const int next_task = imin(task + distance, m->group_count * panels - 1);
        const int panel = group.expert * panels + task % panels;
        const int next = m->groups[next_task / panels].expert * panels + next_task % panels;
        float *out = row_of(m->hidden, group.first) + task % panels * width;
        glu_panel(m->ctx, worker, panel, next, x, group.count, out, m->hidden.stride);
    }
}

/* Threads share out the output's panels, and each takes its own through all the experts. */
static void project_down(void *data, int begin, int end, int worker) {
    const moe *m = data;
    const op_call *ctx = m->ctx;
    const lb_tensor *w = ctx->op->weights[DOWN];
    const int width = ctx->kernels->panel;
    const int panels = ctx->out[0].width / width;
    if (!(ctx->op->flags & LB_ACCUMULATE))
        for (int row = 0; row < ctx->rows; row++)
            memset(row_of(ctx->out[0], row) + begin * width, 0,
                   (size_t)((end - begin) * width) * sizeof(float));

    const expert_group *last = m->groups + m->group_count - 1;
    for (const expert_group *group = m->groups; group <= last; group++) {
        /* The thread prefetches the same panels of the next expert. After the last expert, it
         * prefetches those that its next range may start with. */
        const int next =
            group < last ? group[1].expert * panels + begin : m->groups[0].expert * panels + end;
        for (int panel = begin; panel < end; panel++) {
            matmul_args args = panel_args(ctx->kernels, w, group->expert * panels + panel,
                                          from_row(m->inputs[DOWN], group->first), group->count);
            args.out = scratch_of(ctx, worker);
            matmul_panel(ctx->kernels, w, args,
                         prefetch_share(ctx->kernels, w, next, end - begin, panel - begin));
            add_panel_biases(ctx, DOWN, group->expert * panels + panel, group->count, args.out);
            for (int i = 0; i < group->count; i++) {
                const token_expert_pair pair = m->pairs[group->first + i];
                float *restrict out = row_of(ctx->out[0], pair.row) + panel * width;
                for (int lane = 0; lane < width; lane++)
                    out[lane] += pair.weight * args.out[i * width + lane];
            }
        }
    }
}

static void run_experts(op_call *ctx) {
    moe m = moe_for(ctx);
    const int width = ctx->kernels->panel;
    sort_pairs(&m);
    pool_for(ctx->pool, m.pair_count, encode_inputs, &m);
    pool_for(ctx->pool, m.group_count * (m.intermediate_size / width), project_gate_up, &m);
    pool_for(ctx->pool, m.pair_count, encode_hidden, &m);
    pool_for(ctx->pool, ctx->out[0].width / width, project_down, &m);
}

static scratch_size experts_scratch(const op_call *ctx) {
    const moe m = moe_for(ctx);
    return (scratch_size){
        .shared = m.scratch_bytes,
        .per_worker = glu_scratch_bytes((size_t)m.pair_count),
    };
}

const cpu_op EXPERTS_OP = {run_experts, experts_scratch};
