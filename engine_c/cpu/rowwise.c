/* The ops that treat each row alone. They are plain enough to be their own reference. */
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

static void read_state(const op_call *c, int row) {
    memcpy(row_of(c->out[0], row), state_of(c, row), (size_t)c->out[0].width * sizeof(float));
}
ROW_OP(READ_STATE_OP, read_state);

static void rope_angles(const op_call *c, int row) {
    const float *frequencies = c->op->weights[0]->data;
    const int count = c->out[0].width / 2;
    float *out = row_of(c->out[0], row);
    for (int i = 0; i < count; i++) {
        /* The angle is in single precision, as it was when the models were trained. */
        const float angle = (float)c->step->rows[row].position * frequencies[i];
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
    memcpy(row_of(c->out[0], output), row_of(c->in[0], c->step->outputs[output]),
           (size_t)c->in[0].width * sizeof(float));
}
ROW_OP(SELECT_OP, select_output);

static void read_input(const op_call *c, int row) {
    const int input = c->step->rows[row].input;
    if (input == LB_NONE) return;
    const size_t width = (size_t)c->out[0].width;
    memcpy(row_of(c->out[0], row), c->step->inputs + (size_t)input * width, width * sizeof(float));
}
ROW_OP(INPUT_OP, read_input);

/* LB_OUTPUT computes nothing: the core downloads its buffer after the step. */
static void leave_in_buffer(op_call *c) { (void)c; }
const cpu_op OUTPUT_OP = {leave_in_buffer, NULL};
