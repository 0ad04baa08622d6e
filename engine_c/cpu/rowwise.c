/* The ops that treat each row alone. They are plain enough to be their own reference. */
#include "cpu/ops.h"
#include "cpu/panels.h"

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
    c->kernels->rms_norm(row_of(c->out[0], row), row_of(c->in[0], row), c->op->weights[0]->data,
                         c->in[0].width, c->op->scalar);
}
ROW_OP(RMS_NORM_OP, rms_norm);

static void angles(const op_call *c, int row) {
    const float *frequencies = c->op->weights[0]->data;
    const int count = c->out[0].width / 2;
    float *out = row_of(c->out[0], row);
    for (int i = 0; i < count; i++) {
        /* In single precision, as the models were trained. */
        const float angle = (float)c->step->rows[row].position * frequencies[i];
        out[i] = cosf(angle);
        out[count + i] = sinf(angle);
    }
}
ROW_OP(ANGLES_OP, angles);

INLINE void rotate(float *restrict x, float *restrict y, int step, const float *cosines,
                   int count) {
    const float *sines = cosines + count;
    for (int i = 0; i < count; i++) {
        const float a = x[i * step], b = y[i * step];
        x[i * step] = a * cosines[i] - b * sines[i];
        y[i * step] = a * sines[i] + b * cosines[i];
    }
}

static void rope(const op_call *c, int row) {
    const float *cosines = row_of(c->in[0], row);
    const int count = c->in[0].width / 2;
    for (int start = 0; start < c->out[0].width; start += c->op->head_dim) {
        float *head = row_of(c->out[0], row) + start;
        if (c->op->flags & LB_NEIGHBOURS) rotate(head, head + 1, 2, cosines, count);
        else rotate(head, head + count, 1, cosines, count);
    }
}
ROW_OP(ROPE_OP, rope);

static void select_output(const op_call *c, int output) {
    memcpy(row_of(c->out[0], output), row_of(c->in[0], c->step->outputs[output]),
           (size_t)c->in[0].width * sizeof(float));
}
ROW_OP(SELECT_OP, select_output);
