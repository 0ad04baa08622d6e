/* The ops with a state. They go token by token even in a prefill, because a chunked form would
 * round differently. Threads share out channels, and each takes its own through all the rows. */
#include "cpu/ops.h"
#include "cpu/panels.h"

enum { CHANNELS = 256 }; /* in a task of a convolution */

static bool is_draft(const step_plan *s, int row) {
    return row != LB_NONE && s->places[row].draft_slot != LB_NONE;
}

/* A convolution's state is a ring of its last inputs. */
static float *remembered(const op_call *c, int row, int position, int taps) {
    const size_t stride = round_up((size_t)c->state.width, MAX_PANEL);
    return state_of(c, row) + (size_t)(position % (taps - 1)) * stride;
}

static void convolve_row(const op_call *c, int row, int first, int count) {
    const step_plan *s = c->step;
    const int width = c->in[0].width, taps = c->op->weights[0]->shape.columns / width;
    const int position = s->rows[row].position;
    float *restrict out = memset(row_of(c->out[0], row) + first, 0, (size_t)count * sizeof(float));
    for (int age = 0, source = row; age < taps && age <= position; age++) {
        const bool in_step = age == 0 || is_draft(s, source);
        const float *x =
            first + (in_step ? row_of(c->in[0], source) : remembered(c, row, position - age, taps));
        const float *w = (const float *)c->op->weights[0]->data + (taps - 1 - age) * width + first;
        for (int i = 0; i < count; i++) out[i] += w[i] * x[i];
        if (in_step) source = s->rows[source].parent;
    }
    c->kernels->activate(out, count, c->op->activation);
    if (!is_draft(s, row))
        memcpy(remembered(c, row, position, taps) + first, row_of(c->in[0], row) + first,
               (size_t)count * sizeof(float));
}

static void convolve(void *context, int begin, int end, int worker) {
    (void)worker;
    const op_call *c = context;
    const int first = begin * CHANNELS, count = imin(end * CHANNELS, c->in[0].width) - first;
    for (int row = 0; row < c->rows; row++) convolve_row(c, row, first, count);
}

static void run_conv(op_call *c) {
    pool_for(c->pool, ceil_div(c->in[0].width, CHANNELS), convolve, c);
}

const cpu_op CONV_OP = {run_conv, NULL};

/* A state is [head][panel of value columns][key dimension][panel], so that a panel stays in the
 * core's first cache for all the rows. */
typedef struct {
    const op_call *call;
    int heads, key_heads, key_size, value_size, panels;
    cpu_buffer prepared; /* all q and all k, normalised, then a decay and a rate for each head */
} delta_rule;

static delta_rule delta_rule_for(const op_call *c) {
    const int heads = c->in[1].width, both = c->in[0].width - c->out[0].width;
    const int value_size = c->out[0].width / heads;
    return (delta_rule){
        c,
        heads,
        both / 2 / c->op->head_dim,
        c->op->head_dim,
        value_size,
        ceil_div(value_size, c->kernels->panel),
        {(float *)c->shared_scratch, round_up((size_t)(both + 2 * heads), 32) + 16, both}};
}

static void prepare_rows(void *context, int begin, int end, int worker) {
    const delta_rule *d = context;
    const op_call *c = d->call;
    const int size = d->key_size;
    const float *slopes = c->op->weights[0]->data, *biases = c->op->weights[1]->data;
    /* An L2 norm is an RMS norm with these gains. Those of q include the output's scale. */
    float *gains = scratch_of(c, worker);
    for (int i = 0; i < size; i++) {
        gains[i] = 1 / (float)size;
        gains[size + i] = 1 / sqrtf((float)size);
    }
    for (int row = begin; row < end; row++) {
        float *out = row_of(d->prepared, row), *gates = out + d->prepared.width;
        for (int head = 0; head < 2 * d->key_heads; head++)
            c->kernels->rms_norm(out + head * size, row_of(c->in[0], row) + head * size,
                                 gains + head / d->key_heads * size, size, 1e-6f / (float)size);
        for (int head = 0; head < d->heads; head++) {
            const float exponent =
                slopes[head] * softplus(row_of(c->in[1], row)[head] + biases[head]);
            gates[2 * head] = exponent < -40 ? 0 : expf(exponent); /* subnormals are slow */
            gates[2 * head + 1] = 1 / (1 + expf(-row_of(c->in[2], row)[head]));
        }
    }
}

static void advance_panel(const delta_rule *d, int task, int row, float *drafts) {
    const op_call *c = d->call;
    const step_plan *s = c->step;
    const int head = task / d->panels, lane = task % d->panels * c->kernels->panel;
    const int key_head =
        c->op->flags & LB_TILED_KEY_HEADS ? head % d->key_heads : head / (d->heads / d->key_heads);
    const int column = head * d->value_size + lane, parent = s->rows[row].parent;
    const size_t floats = (size_t)(d->key_size * c->kernels->panel);
    float *state = state_of(c, row) + (size_t)task * floats, out[MAX_PANEL];
    float *after = is_draft(s, row) ? drafts + (size_t)s->places[row].draft_slot * floats : state;
    const float *prepared = row_of(d->prepared, row), *gates = prepared + d->prepared.width;
    c->kernels->delta(&(delta_step){
        .before = s->rows[row].position == 0 ? memset(after, 0, floats * sizeof(float))
                  : is_draft(s, parent) ? drafts + (size_t)s->places[parent].draft_slot * floats
                                        : state,
        .after = after,
        .query = prepared + key_head * d->key_size,
        .key = prepared + (d->key_heads + key_head) * d->key_size,
        .value = row_of(c->in[0], row) + d->prepared.width + column,
        .size = d->key_size,
        .decay = gates[2 * head],
        .rate = gates[2 * head + 1],
        .out = out,
    });
    memcpy(row_of(c->out[0], row) + column, out,
           (size_t)imin(c->kernels->panel, d->value_size - lane) * sizeof(float));
}

static void advance_panels(void *context, int begin, int end, int worker) {
    const delta_rule *d = context;
    for (int task = begin; task < end; task++)
        for (int row = 0; row < d->call->rows; row++)
            advance_panel(d, task, row, scratch_of(d->call, worker));
}

static void run_delta(op_call *c) {
    delta_rule d = delta_rule_for(c);
    for_light_rows(c, prepare_rows, &d);
    pool_for(c->pool, d.heads * d.panels, advance_panels, &d);
}

static scratch_size delta_scratch(const op_call *c) {
    const delta_rule d = delta_rule_for(c);
    return (scratch_size){(size_t)c->rows * d.prepared.stride * sizeof(float),
                          (size_t)(LB_MAX_DRAFTS * d.key_size * MAX_PANEL) * sizeof(float)};
}

const cpu_op DELTA_OP = {run_delta, delta_scratch};
