/* Computes each op the obvious way: one thread, double precision, no tiles and no quantised
 * activations. It is far too slow to serve with, and exists to check the other kernel sets. */
#include "cpu/ops.h"
#include "cpu/panels.h"

static void rms_norm(float *out, const float *x, const float *weight, int count, float epsilon) {
    double squares = 0;
    for (int i = 0; i < count; i++) squares += (double)x[i] * x[i];
    for (int i = 0; i < count; i++)
        out[i] = (float)(x[i] / sqrt(squares / count + epsilon) * weight[i]);
}

static void layer_norm(float *out, const float *x, const float *weight, const float *bias,
                       int count, float epsilon) {
    double mean = 0;
    for (int i = 0; i < count; i++) mean += (double)x[i] / count;
    double variance = 0;
    for (int i = 0; i < count; i++) variance += (x[i] - mean) * (x[i] - mean) / count;
    for (int i = 0; i < count; i++)
        out[i] = (float)((x[i] - mean) / sqrt(variance + epsilon) * weight[i] + bias[i]);
}

static void to_halves(half *out, const float *x, int count) {
    for (int i = 0; i < count; i++) out[i] = to_half(x[i]);
}

static float max(const float *x, int count) {
    float largest = -INFINITY;
    for (int i = 0; i < count; i++) largest = fmaxf(largest, x[i]);
    return largest;
}

static float exp_sum(float *out, const float *x, int count, float max_value, float scale) {
    double sum = 0;
    for (int i = 0; i < count; i++) {
        out[i] = (float)exp(((double)x[i] - max_value) * scale);
        sum += out[i];
    }
    return (float)sum;
}

static double activated(double x, int activation) {
    switch (activation) {
    case LB_SILU: return x / (1 + exp(-x));
    case LB_GELU: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case LB_EXACT_GELU: return x / 2 * erfc(-x / sqrt(2));
    case LB_QUICK_GELU: return x / (1 + exp(-1.702 * x));
    case LB_SIGMOID: return 1 / (1 + exp(-x));
    case LB_TANH: return tanh(x);
    case LB_SOFTPLUS: return fmax(x, 0) + log1p(exp(-fabs(x)));
    default: return x;
    }
}

static void activate(float *x, int count, int activation) {
    for (int i = 0; i < count; i++) x[i] = (float)activated(x[i], activation);
}

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static void delta(const delta_rule_args *d) {
    const double change = d->beta * (*d->value - d->decay * dot(d->before, d->key, d->size));
    for (int i = 0; i < d->size; i++)
        d->after[i] = (float)((double)d->decay * d->before[i] + d->key[i] * change);
    *d->out = (float)dot(d->after, d->query, d->size);
}

const kernel_set REFERENCE_KERNELS = {.name = "reference",
                                      .panel = 1,
                                      .rms_norm = rms_norm,
                                      .layer_norm = layer_norm,
                                      .to_halves = to_halves,
                                      .max = max,
                                      .activate = activate,
                                      .delta = delta,
                                      .exp_sum = exp_sum};

static void matmul(op_call *c) {
    float *weights = (float *)c->shared_scratch;
    for (int w = 0; w < LB_OPERANDS && c->op->weights[w]; w++)
        for (int i = 0; i < c->out[w].width; i++) {
            read_row(c->op->weights[w], 1, i, weights);
            for (int row = 0; row < c->rows; row++) {
                float *out = row_of(c->out[w], row) + i;
                const double before = c->op->flags & LB_ACCUMULATE ? *out : 0;
                *out = (float)(before + dot(weights, row_of(c->in[0], row), c->in[0].width));
            }
        }
}

/* Returns the dot product of x and the row `index` of one of the op's weights, plus its bias. */
static double dot_row(const op_call *c, int weight, int index, const float *x) {
    float *weights = (float *)c->shared_scratch;
    read_row(c->op->weights[weight], 1, index, weights);
    const float *biases = expert_biases(c->op, weight);
    return dot(weights, x, c->op->weights[weight]->shape.columns) + (biases ? biases[index] : 0);
}

static float glu_unit(const op_call *c, int index, const float *x) {
    double gate = dot_row(c, GATE, index, x);
    double up = dot_row(c, UP, index, x);
    if (c->op->flags & LB_CLAMPED) {
        gate = clamped_gate((float)gate, c->op->scalar);
        up = clamped_up((float)up, c->op->scalar);
    }
    return (float)(activated(gate, c->op->activation) * up);
}

static void glu(op_call *c) {
    for (int row = 0; row < c->rows; row++)
        for (int i = 0; i < c->out[0].width; i++)
            row_of(c->out[0], row)[i] = glu_unit(c, i, row_of(c->in[0], row));
}

static void experts(op_call *c) {
    const int inner = c->op->weights[2]->shape.columns;
    const int width = c->out[0].width;
    const int active_experts = c->in[1].width / 2;
    const int count = expert_count(c->op);
    float *hidden = scratch_of(c, 0);
    for (int row = 0; row < c->rows; row++) {
        const float *route = row_of(c->in[1], row);
        float *out = row_of(c->out[0], row);
        if (!(c->op->flags & LB_ACCUMULATE)) memset(out, 0, (size_t)width * sizeof(float));
        for (int rank = 0; rank < active_experts; rank++) {
            const int expert = expert_at(route, rank, count);
            for (int i = 0; i < inner; i++)
                hidden[i] = glu_unit(c, expert * inner + i, row_of(c->in[0], row));
            for (int i = 0; i < width; i++)
                out[i] += (float)(route[active_experts + rank] *
                                  dot_row(c, 2, expert * width + i, hidden));
        }
    }
}

static void head_matmul(op_call *c) {
    const int columns = c->op->weights[0]->shape.columns;
    for (int row = 0; row < c->rows; row++)
        for (int i = 0; i < c->out[0].width; i++) {
            const float *x = row_of(c->in[0], row) + i / c->op->head_dim * columns;
            row_of(c->out[0], row)[i] = (float)dot_row(c, 0, i, x);
        }
}

static void attend(const op_call *c, int row, int query_head) {
    const kv_cache *cache = c->cache;
    const int last_visible_row = last_visible_row_of(c->op, c->step, row);
    const int first = first_visible_position(&cache->paging, c->step, row);
    const int size = cache->head_dim;
    const int count = c->step->rows[last_visible_row].position + 1 - first;
    const int kv_head = query_head / (c->in[0].width / size / cache->n_kv_heads);
    const float *query = row_of(c->in[0], row) + query_head * size;
    float *scores = (float *)c->shared_scratch;
    float stored[MAX_HEAD_DIM];
    double sums[MAX_HEAD_DIM] = {0};
    for (int i = 0; i < count; i++) {
        read_head(cache, &cache->keys,
                  location_seen_by(&cache->paging, c->step, last_visible_row, first + i), kv_head,
                  stored);
        scores[i] = (float)(dot(query, stored, size) * c->op->scalar);
        if (is_masked(c, row, query_head, first + i)) scores[i] = -INFINITY;
    }
    const float largest = max(scores, count);
    double total = exp_sum(scores, scores, count, largest, 1);
    if (c->op->weights[0]) total += exp((double)sink_of(c, query_head) - largest);
    const kv_layout *values = cache->is_latent ? &cache->keys : &cache->values;
    for (int i = 0; i < count; i++) {
        read_head(cache, values,
                  location_seen_by(&cache->paging, c->step, last_visible_row, first + i), kv_head,
                  stored);
        for (int d = 0; d < size; d++) sums[d] += (double)scores[i] / total * stored[d];
    }
    float *out = row_of(c->out[0], row) + query_head * cache->value_dim;
    for (int d = 0; d < cache->value_dim; d++) out[d] = (float)sums[d];
}

static void attention(op_call *c) {
    for (int row = 0; row < c->rows; row++)
        for (int kv_head = 0; kv_head < c->in[0].width / c->cache->head_dim; kv_head++)
            attend(c, row, kv_head);
}

static scratch_size weight_row_scratch(const op_call *c) {
    const size_t inner = c->op->kind == LB_EXPERTS ? (size_t)c->op->weights[2]->shape.columns : 0;
    return (scratch_size){((size_t)c->in[0].width + inner) * sizeof(float), inner * sizeof(float)};
}

static scratch_size score_scratch(const op_call *c) {
    return (scratch_size){(size_t)c->spec->context * sizeof(float), 0};
}

const cpu_op REFERENCE_MATMUL_OP = {matmul, weight_row_scratch};
const cpu_op REFERENCE_GLU_OP = {glu, weight_row_scratch};
const cpu_op REFERENCE_EXPERTS_OP = {experts, weight_row_scratch};
const cpu_op REFERENCE_HEAD_MATMUL_OP = {head_matmul, weight_row_scratch};
const cpu_op REFERENCE_ATTENTION_OP = {attention, score_scratch};
