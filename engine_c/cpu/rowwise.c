/* The ops that compute each row by itself. They are plain enough to be their own reference. */
#include "cpu/ops.h"
#include "cpu/panels.h"

enum { GATES_AT_ONCE = 256 }; /* that LB_MUL_ACT activates, in a buffer on the stack */

/* Defines the op NAME, which calls row_fn(call, row) for each row. */
#define ROW_OP(NAME, row_fn)                                                                       \
    static void row_fn##_range(void *call, int begin, int end, int worker) {                       \
        (void)worker;                                                                              \
        for (int row = begin; row < end; row++) row_fn(call, row);                                 \
    }                                                                                              \
    static void row_fn##_all(op_call *call) { for_light_rows(call, row_fn##_range, call); }        \
    const cpu_op NAME = {row_fn##_all, NULL}

static void embed(const op_call *c, int row) {
    read_row(c->op->weights[0], c->kernels->panel, c->step->rows[row].token,
             row_of(c->out[0], row));
}
ROW_OP(EMBED_OP, embed);

static void rms_norm(const op_call *c, int row) {
    const lb_tensor *weight = c->op->weights[0];
    /* The groups go in order, because a kernel may write past the end of its group. */
    for (int start = 0; start < c->in[0].width; start += weight->shape.columns)
        c->kernels->rms_norm(row_of(c->out[0], row) + start, row_of(c->in[0], row) + start,
                             weight->data, weight->shape.columns, c->op->scalar);
}
ROW_OP(RMS_NORM_OP, rms_norm);

static void layer_norm(const op_call *c, int row) {
    c->kernels->layer_norm(row_of(c->out[0], row), row_of(c->in[0], row), c->op->weights[0]->data,
                           c->op->weights[1]->data, c->in[0].width, c->op->scalar);
}
ROW_OP(LAYER_NORM_OP, layer_norm);

static void add_to(float *restrict out, const float *x, int count) {
    for (int i = 0; i < count; i++) out[i] += x[i];
}

static void multiply_by(float *out, float factor, int count) {
    for (int i = 0; i < count; i++) out[i] *= factor;
}

static void add(const op_call *c, int row) {
    add_to(row_of(c->out[0], row), row_of(c->in[0], row), c->out[0].width);
}
ROW_OP(ADD_OP, add);

static void bias(const op_call *c, int row) {
    add_to(row_of(c->out[0], row), c->op->weights[0]->data, c->out[0].width);
    c->kernels->activate(row_of(c->out[0], row), c->out[0].width, c->op->activation);
}
ROW_OP(BIAS_OP, bias);

static void scale(const op_call *c, int row) {
    multiply_by(row_of(c->out[0], row), *(const float *)c->op->weights[0]->data, c->out[0].width);
}
ROW_OP(SCALE_OP, scale);

static void mul_act(const op_call *c, int row) {
    const int values_per_gate = c->out[0].width / c->in[0].width;
    float gates[GATES_AT_ONCE] = {0};
    float *out = row_of(c->out[0], row);
    for (int start = 0; start < c->in[0].width; start += GATES_AT_ONCE) {
        const int count = imin(GATES_AT_ONCE, c->in[0].width - start);
        memcpy(gates, row_of(c->in[0], row) + start, (size_t)count * sizeof(float));
        c->kernels->activate(gates, count, c->op->activation);
        if (values_per_gate == 1)
            for (int i = 0; i < count; i++) out[start + i] *= gates[i];
        else
            for (int i = 0; i < count; i++)
                multiply_by(out + (start + i) * values_per_gate, gates[i], values_per_gate);
    }
}
ROW_OP(MUL_ACT_OP, mul_act);

static void softcap(const op_call *c, int row) {
    float *x = row_of(c->out[0], row);
    multiply_by(x, 1 / c->op->scalar, c->out[0].width);
    c->kernels->activate(x, c->out[0].width, LB_TANH);
    multiply_by(x, c->op->scalar, c->out[0].width);
}
ROW_OP(SOFTCAP_OP, softcap);

static void clamp(const op_call *c, int row) {
    const float *x = row_of(c->in[0], row);
    float *restrict out = row_of(c->out[0], row);
    for (int i = 0; i < c->out[0].width; i++) out[i] = clamped(x[i], c->op->weights[0]->data);
}
ROW_OP(CLAMP_OP, clamp);

static void position_scale(const op_call *c, int row) {
    const float factor = position_factor(c->step->rows[row].position, c->op->period, c->op->scalar);
    multiply_by(row_of(c->out[0], row), factor, c->out[0].width);
}
ROW_OP(POSITION_SCALE_OP, position_scale);

/* Few values enter the list once it is full, so inserting them in order is cheap. */
static void top_k(const op_call *c, int row) {
    const int k = c->out[0].width / 2;
    const float *x = row_of(c->in[0], row);
    float *indices = row_of(c->out[0], row);
    float *values = indices + k;
    for (int i = 0; i < c->in[0].width; i++) {
        const float value = isnan(x[i]) ? INFINITY : x[i];
        if (i >= k && value <= values[k - 1]) continue;
        int rank = imin(i, k - 1);
        for (; rank > 0 && value > values[rank - 1]; rank--) {
            indices[rank] = indices[rank - 1];
            values[rank] = values[rank - 1];
        }
        indices[rank] = (float)i;
        values[rank] = value;
    }
}
ROW_OP(TOP_K_OP, top_k);

static void score_pairs(void *data, int begin, int end, int worker) {
    const op_call *c = data;
    const int k = c->in[0].width / 2;
    const int rank = c->in[1].width;
    const int vocabulary = c->op->weights[0]->shape.rows;
    float *predecessor = scratch_of(c, worker);
    const cpu_buffer successors = {predecessor + rank, (size_t)rank, rank};
    for (int row = begin; row < end; row++) {
        const float *candidates = row_of(c->in[0], row);
        const float *gates = row_of(c->in[1], row);
        float *out = row_of(c->out[0], row);
        for (int j = 0; j < k; j++) {
            *out++ = candidates[j];
            read_row(c->op->weights[1], c->kernels->panel, expert_at(candidates, j, vocabulary),
                     row_of(successors, j));
        }
        for (int i = 0; i < k; i++) {
            const int token =
                predecessor_at(c->step, row, c->in[0].data, c->in[0].stride, i, vocabulary);
            read_row(c->op->weights[0], c->kernels->panel, token, predecessor);
            for (int j = 0; j < k; j++) {
                const float *successor = row_of(successors, j);
                float sum = 0;
                for (int d = 0; d < rank; d++) sum += predecessor[d] * gates[d] * successor[d];
                *out++ = candidates[k + j] + sum;
            }
        }
    }
}

static void run_pair_scores(op_call *c) { pool_for(c->pool, c->rows, score_pairs, c); }

static scratch_size pair_scores_scratch(const op_call *c) {
    const size_t rows = 1 + (size_t)c->in[0].width / 2;
    return (scratch_size){.per_worker = rows * (size_t)c->in[1].width * sizeof(float)};
}

const cpu_op PAIR_SCORES_OP = {run_pair_scores, pair_scores_scratch};

static void slice(const op_call *c, int row) {
    const int heads = c->in[0].width / c->op->head_dim;
    const int width = c->out[0].width / heads;
    const float *x = row_of(c->in[0], row) + c->op->offset;
    for (int head = 0; head < heads; head++)
        memcpy(row_of(c->out[0], row) + head * width, x + head * c->op->head_dim,
               (size_t)width * sizeof(float));
}
ROW_OP(SLICE_OP, slice);

static void concat(const op_call *c, int row) {
    const int heads = c->out[0].width / c->op->head_dim;
    float *out = row_of(c->out[0], row);
    for (int head = 0; head < heads; head++)
        for (int i = 0; i < 2; i++) {
            const int width = c->in[i].width / heads;
            memcpy(out, row_of(c->in[i], row) + head * width, (size_t)width * sizeof(float));
            out += width;
        }
}
ROW_OP(CONCAT_OP, concat);

static void dynamic_conv(const op_call *c, int row) {
    const int width = c->in[0].width;
    const int taps = c->op->weights[0]->shape.columns / width;
    const int groups = c->in[1].width / taps;
    const int group_size = width / groups;
    float *restrict out = row_of(c->out[0], row);
    memset(out, 0, (size_t)width * sizeof(float));
    int source = row;
    for (int age = 0; age < taps && source != LB_NONE; age++) {
        const float *x = row_of(c->in[0], source);
        const float *base = (const float *)c->op->weights[0]->data + age * width;
        const float *own = row_of(c->in[1], row) + age * groups;
        for (int group = 0; group < groups; group++)
            for (int i = group * group_size; i < (group + 1) * group_size; i++)
                out[i] += (base[i] + own[group]) * x[i];
        source = c->step->rows[source].parent;
    }
}
ROW_OP(DYNAMIC_CONV_OP, dynamic_conv);

static void read_state(const op_call *c, int row) {
    memcpy(row_of(c->out[0], row), state_of(c, row), (size_t)c->out[0].width * sizeof(float));
}
ROW_OP(READ_STATE_OP, read_state);

static void rope_angles(const op_call *c, int row) {
    const float *frequencies = c->op->weights[0]->data;
    const float *axes = c->op->weights[1] ? c->op->weights[1]->data : NULL;
    const int count = c->out[0].width / 2;
    float *out = row_of(c->out[0], row);
    for (int i = 0; i < count; i++) {
        const int position = rotary_position(c->step, row, axes, i) + c->op->offset;
        /* The angle is in single precision, as it was when the models were trained. */
        const float angle = (float)position * frequencies[i];
        out[i] = c->op->scalar * cosf(angle);
        out[count + i] = c->op->scalar * sinf(angle);
    }
}
ROW_OP(ROPE_ANGLES_OP, rope_angles);

INLINE void rotate(float *restrict x, float *restrict y, int stride, const float *cosines,
                   int count) {
    const float *sines = cosines + count;
    for (int i = 0; i < count; i++) {
        const float a = x[i * stride];
        const float b = y[i * stride];
        x[i * stride] = a * cosines[i] - b * sines[i];
        y[i * stride] = a * sines[i] + b * cosines[i];
    }
}

static void rope(const op_call *c, int row) {
    const float *cosines = row_of(c->in[0], row);
    const int count = c->in[0].width / 2;
    for (int start = 0; start < c->out[0].width; start += c->op->head_dim) {
        float *head = row_of(c->out[0], row) + start;
        if (c->op->flags & LB_INTERLEAVED) rotate(head, head + 1, 2, cosines, count);
        else rotate(head, head + count, 1, cosines, count);
    }
}
ROW_OP(ROPE_OP, rope);

static void select_output(const op_call *c, int output) {
    memcpy(row_of(c->out[0], c->step->first_output + output),
           row_of(c->in[0], c->step->outputs[output]), (size_t)c->in[0].width * sizeof(float));
}
ROW_OP(SELECT_OP, select_output);

static void read_input(const op_call *c, int row) {
    const int input = c->step->rows[row].input;
    if (input == LB_NONE) return;
    const float *x = c->step->inputs + (size_t)input * (size_t)c->step->input_width + c->op->offset;
    if (c->op->flags & LB_ACCUMULATE) add_to(row_of(c->out[0], row), x, c->out[0].width);
    else memcpy(row_of(c->out[0], row), x, (size_t)c->out[0].width * sizeof(float));
}
ROW_OP(INPUT_OP, read_input);

static void send_row(const op_call *c, int row) {
    const size_t width = (size_t)c->in[0].width;
    memcpy(c->handed_over + (size_t)row * width, row_of(c->in[0], row), width * sizeof(float));
}
ROW_OP(SEND_OP, send_row);

static void receive_row(const op_call *c, int row) {
    const size_t width = (size_t)c->out[0].width;
    memcpy(row_of(c->out[0], row), c->handed_over + (size_t)row * width, width * sizeof(float));
}
ROW_OP(RECEIVE_OP, receive_row);

/* LB_OUTPUT computes nothing: the core downloads its buffer after the step. */
static void leave_in_buffer(op_call *c) { (void)c; }
const cpu_op OUTPUT_OP = {leave_in_buffer, NULL};
