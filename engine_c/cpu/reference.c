/* The obvious way to compute each op: one thread, double precision, no tiles and no quantised
 * activations. It is far too slow to serve with, and exists to check the others. */
#include "cpu/ops.h"
#include "cpu/panels.h"

static void rms_norm(float *out, const float *x, const float *gains, int count, float epsilon) {
    double squares = 0;
    for (int i = 0; i < count; i++) squares += (double)x[i] * x[i];
    for (int i = 0; i < count; i++)
        out[i] = (float)(x[i] / sqrt(squares / count + epsilon) * gains[i]);
}

static void to_halves(half *out, const float *x, int count) {
    for (int i = 0; i < count; i++) out[i] = to_half(x[i]);
}

static float max(const float *x, int count) {
    float largest = -INFINITY;
    for (int i = 0; i < count; i++) largest = fmaxf(largest, x[i]);
    return largest;
}

static float exp_sum(float *out, const float *x, int count, float peak, float scale) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += out[i] = (float)exp(((double)x[i] - peak) * scale);
    return (float)sum;
}

const kernel_set REFERENCE_KERNELS = {.name = "reference",
                                      .panel = 1,
                                      .rms_norm = rms_norm,
                                      .to_halves = to_halves,
                                      .max = max,
                                      .exp_sum = exp_sum};

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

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

static void gated(op_call *c) {
    const int columns = c->in[0].width;
    float *gate_weights = (float *)c->shared_scratch, *up_weights = gate_weights + columns;
    for (int i = 0; i < c->out[0].width; i++) {
        read_row(c->op->weights[0], 1, i, gate_weights);
        read_row(c->op->weights[1], 1, i, up_weights);
        for (int row = 0; row < c->rows; row++) {
            const double gate = dot(gate_weights, row_of(c->in[0], row), columns);
            const double up = dot(up_weights, row_of(c->in[0], row), columns);
            row_of(c->out[0], row)[i] = (float)(gate / (1 + exp(-gate)) * up);
        }
    }
}

static void attend(const op_call *c, int row, int query_head) {
    const kv_cache *cache = c->cache;
    const int size = cache->head_dim, past = c->step->rows[row].position + 1;
    const int head = query_head / (c->in[0].width / size / cache->heads);
    const float *query = row_of(c->in[0], row) + query_head * size;
    float *scores = (float *)c->shared_scratch;
    for (int position = 0; position < past; position++) {
        const kv_slot slot = slot_seen_by(cache, c->step, row, position);
        double score = 0;
        for (int d = 0; d < size; d++)
            score += (double)query[d] * from_half(*key_at(cache, slot, head, d));
        scores[position] = (float)(score * c->op->scalar);
    }
    const float total = exp_sum(scores, scores, past, max(scores, past), 1);
    for (int d = 0; d < size; d++) {
        double sum = 0;
        for (int position = 0; position < past; position++) {
            const kv_slot slot = slot_seen_by(cache, c->step, row, position);
            sum += (double)scores[position] * from_half(*value_at(cache, slot, head, d));
        }
        row_of(c->out[0], row)[query_head * size + d] = (float)(sum / total);
    }
}

static void attention(op_call *c) {
    for (int row = 0; row < c->rows; row++)
        for (int head = 0; head < c->in[0].width / c->cache->head_dim; head++) attend(c, row, head);
}

static scratch_size weight_rows(const op_call *c) {
    return (scratch_size){2 * (size_t)c->in[0].width * sizeof(float), 0};
}

static scratch_size all_scores(const op_call *c) {
    return (scratch_size){(size_t)c->spec->context * sizeof(float), 0};
}

const cpu_op REFERENCE_MATMUL_OP = {matmul, weight_rows}, REFERENCE_GATED_OP = {gated, weight_rows},
             REFERENCE_ATTENTION_OP = {attention, all_scores};
