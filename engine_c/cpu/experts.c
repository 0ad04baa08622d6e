/* Mixtures of experts. Rows are grouped by expert, so that each expert's weights are read once a
 * step. A row adds up its experts in the order of their numbers, whoever else uses them. */
#include "cpu/products.h"

static void route_rows(void *context, int begin, int end, int worker) {
    const op_call *c = context;
    const int count = c->in[0].width, used = c->out[0].width / 2;
    const float *biases = c->op->weights[0]->data, *scales = c->op->weights[1]->data;
    float *scores = scratch_of(c, worker), *merits = scores + c->in[0].stride;
    for (int row = begin; row < end; row++) {
        float *out = row_of(c->out[0], row), total = 1, chosen = 0;
        memcpy(scores, row_of(c->in[0], row), (size_t)count * sizeof(float));
        if (c->op->activation == LB_SOFTMAX)
            total = c->kernels->exp_sum(scores, scores, count, c->kernels->max(scores, count), 1);
        else c->kernels->activate(scores, count, c->op->activation);
        for (int i = 0; i < count; i++) merits[i] = (scores[i] /= total) + biases[i];

        for (int rank = 0; rank < used; rank++) {
            const float top = c->kernels->max(merits, count);
            int best = 0;
            while (best + 1 < count && merits[best] != top) best++;
            merits[best] = -INFINITY;
            out[rank] = (float)best;
            out[used + rank] = scores[best] * scales[best];
            chosen += scores[best];
        }
        for (int rank = 0; rank < used && c->op->flags & LB_NORMALIZE; rank++)
            out[used + rank] /= chosen + 1e-20f;
    }
}

static void run_route(op_call *c) { for_light_rows(c, route_rows, c); }

static scratch_size route_scratch(const op_call *c) {
    return (scratch_size){0, 2 * c->in[0].stride * sizeof(float)};
}

const cpu_op ROUTE_OP = {run_route, route_scratch};

/* A row's visit to one expert. */
typedef struct {
    int row;
    float weight;
} visit;

/* An expert that has visits, and which those are. */
typedef struct {
    int expert, first, count;
} group;

typedef struct {
    const op_call *call;
    int experts, inner, visit_count, group_count;
    int *cursors;    /* [experts] */
    group *groups;   /* [experts] */
    visit *visits;   /* by expert */
    input inputs[3]; /* by visit, for the gate, up and down matrices */
    cpu_buffer hidden;
    size_t bytes;
} mixture;

/* With no scratch memory yet, this only counts. */
static void *take(mixture *m, int count, size_t size) {
    char *memory = m->call->shared_scratch ? m->call->shared_scratch + m->bytes : NULL;
    m->bytes += round_up((size_t)count * size, 64);
    return memory;
}

static mixture mixture_for(const op_call *c) {
    const lb_tensor *const *w = c->op->weights;
    const int inner = w[2]->shape.columns, visits = c->rows * (c->in[1].width / 2);
    mixture m = {
        .call = c, .experts = w[0]->shape.rows / inner, .inner = inner, .visit_count = visits};
    m.cursors = take(&m, m.experts, sizeof(int));
    m.groups = take(&m, m.experts, sizeof(group));
    m.visits = take(&m, visits, sizeof(visit));
    m.hidden = (cpu_buffer){take(&m, visits, (size_t)(inner + 16) * sizeof(float)),
                            (size_t)inner + 16, inner};
    for (int i = 0; i < 3; i++) {
        const size_t bytes = encoded_bytes(form_for(w[i]), w[i]->shape.columns);
        const bool is_shared = i == 1 && form_for(w[1]) == form_for(w[0]);
        m.inputs[i] = is_shared ? m.inputs[0] : (input){take(&m, visits, bytes), bytes};
    }
    return m;
}

static void group_visits(mixture *m) {
    const op_call *c = m->call;
    const int used = c->in[1].width / 2;
    memset(m->cursors, 0, (size_t)m->experts * sizeof(int));
    for (int i = 0; i < m->visit_count; i++)
        m->cursors[expert_at(row_of(c->in[1], i / used), i % used, m->experts)]++;
    for (int expert = 0, first = 0; expert < m->experts; expert++) {
        const int count = m->cursors[expert];
        if (count) m->groups[m->group_count++] = (group){expert, first, count};
        m->cursors[expert] = first;
        first += count;
    }
    for (int i = 0; i < m->visit_count; i++) {
        const float *route = row_of(c->in[1], i / used);
        m->visits[m->cursors[expert_at(route, i % used, m->experts)]++] =
            (visit){i / used, route[used + i % used]};
    }
}

static void encode_visit(const mixture *m, int weight, int index, const float *x) {
    const lb_tensor *w = m->call->op->weights[weight];
    encode(m->call->kernels, form_for(w), from_row(m->inputs[weight], index).data, x,
           w->shape.columns);
}

static void encode_inputs(void *context, int begin, int end, int worker) {
    (void)worker;
    const mixture *m = context;
    for (int i = begin; i < end; i++) {
        const float *x = row_of(m->call->in[0], m->visits[i].row);
        encode_visit(m, 0, i, x);
        if (m->inputs[1].data != m->inputs[0].data) encode_visit(m, 1, i, x);
    }
}

static void encode_hidden(void *context, int begin, int end, int worker) {
    (void)worker;
    const mixture *m = context;
    for (int i = begin; i < end; i++) encode_visit(m, 2, i, row_of(m->hidden, i));
}

static void gate_and_up(void *context, int begin, int end, int worker) {
    const mixture *m = context;
    const int width = m->call->kernels->panel, panels = m->inner / width;
    const int lead = lead_of(m->call->kernels, m->call->op->weights[0]);
    for (int task = begin; task < end; task++) {
        const group g = m->groups[task / panels];
        const input x[] = {from_row(m->inputs[0], g.first), from_row(m->inputs[1], g.first)};
        const int after = imin(task + lead, m->group_count * panels - 1);
        gated_panel(m->call, worker, g.expert * panels + task % panels,
                    m->groups[after / panels].expert * panels + after % panels, x, g.count,
                    row_of(m->hidden, g.first) + task % panels * width, m->hidden.stride);
    }
}

/* Threads share out the output's panels, and each takes its own through all the experts. */
static void down(void *context, int begin, int end, int worker) {
    const mixture *m = context;
    const op_call *c = m->call;
    const lb_tensor *w = c->op->weights[2];
    const int width = c->kernels->panel, panels = c->out[0].width / width;
    for (int row = 0; row < c->rows && !(c->op->flags & LB_ACCUMULATE); row++)
        memset(row_of(c->out[0], row) + begin * width, 0,
               (size_t)((end - begin) * width) * sizeof(float));

    for (const group *g = m->groups, *last = g + m->group_count - 1; g <= last; g++)
        for (int panel = begin; panel < end; panel++) {
            const int index = g->expert * panels + panel;
            /* The same panels of the next expert, or else what the next claim may start with. */
            const int next =
                g < last ? g[1].expert * panels + begin : m->groups->expert * panels + end;
            product p =
                product_of(c->kernels, w, index, from_row(m->inputs[2], g->first), g->count);
            p.out = scratch_of(c, worker);
            multiply_panel(c->kernels, w, p,
                           share_of_fetching(c->kernels, w, next, end - begin, panel - begin));
            for (int i = 0; i < g->count; i++) {
                const visit v = m->visits[g->first + i];
                float *restrict out = row_of(c->out[0], v.row) + panel * width;
                for (int lane = 0; lane < width; lane++)
                    out[lane] += v.weight * p.out[i * width + lane];
            }
        }
}

static void run_experts(op_call *c) {
    mixture m = mixture_for(c);
    group_visits(&m);
    pool_for(c->pool, m.visit_count, encode_inputs, &m);
    pool_for(c->pool, m.group_count * (m.inner / c->kernels->panel), gate_and_up, &m);
    pool_for(c->pool, m.visit_count, encode_hidden, &m);
    pool_for(c->pool, c->out[0].width / c->kernels->panel, down, &m);
}

static scratch_size experts_scratch(const op_call *c) {
    const mixture m = mixture_for(c);
    return (scratch_size){m.bytes, gated_scratch((size_t)m.visit_count)};
}

const cpu_op EXPERTS_OP = {run_experts, experts_scratch};
