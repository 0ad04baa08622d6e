/* The ops with a recurrent state. They go token by token even in a prefill, because a chunked form
 * would round differently. Threads share out channels, and each takes its own through all rows. */
#include "cpu/ops.h"
#include "cpu/panels.h"

static bool is_draft(const step_plan *step, int row) {
    return row != LB_NONE && step->places[row].draft_index != LB_NONE;
}

/* Causal convolution --------------------------------------------------------------------------- */

enum { CHANNELS_PER_TASK = 256 };

/* A convolution's state is a ring of its last taps - 1 inputs. */
static float *past_input(const op_call *ctx, int row, int position, int taps) {
    const size_t stride = round_up((size_t)ctx->state.width, MAX_PANEL);
    return state_of(ctx, row) + (size_t)(position % (taps - 1)) * stride;
}

static void convolve_row(const op_call *ctx, int row, int first, int count) {
    const step_plan *step = ctx->step;
    const int width = ctx->in[0].width;
    const int taps = ctx->op->weights[0]->shape.columns / width;
    const int position = step->rows[row].position;
    float *restrict out = row_of(ctx->out[0], row) + first;
    memset(out, 0, (size_t)count * sizeof(float));
    int source = row;
    for (int age = 0; age < taps && age <= position; age++) {
        /* Drafts never enter the ring, so their inputs are read from the step. */
        const bool in_step = age == 0 || is_draft(step, source);
        const float *input =
            in_step ? row_of(ctx->in[0], source) : past_input(ctx, row, position - age, taps);
        const float *x = input + first;
        const float *kernel = ctx->op->weights[0]->data;
        const float *w = kernel + (taps - 1 - age) * width + first;
        for (int i = 0; i < count; i++) out[i] += w[i] * x[i];
        if (in_step) source = step->rows[source].parent;
    }
    ctx->kernels->activate(out, count, ctx->op->activation);
    if (!is_draft(step, row))
        memcpy(past_input(ctx, row, position, taps) + first, row_of(ctx->in[0], row) + first,
               (size_t)count * sizeof(float));
}

static void convolve(void *data, int begin, int end, int worker) {
    (void)worker;
    const op_call *ctx = data;
    const int first = begin * CHANNELS_PER_TASK;
    const int count = imin(end * CHANNELS_PER_TASK, ctx->in[0].width) - first;
    for (int row = 0; row < ctx->rows; row++) convolve_row(ctx, row, first, count);
}

static void run_conv(op_call *ctx) {
    pool_for(ctx->pool, ceil_div(ctx->in[0].width, CHANNELS_PER_TASK), convolve, ctx);
}

const cpu_op CONV_OP = {run_conv, NULL};

/* Gated DeltaNet ------------------------------------------------------------------------------- */

static const float L2_NORM_EPSILON = 1e-6f;

/* A smaller decay counts as zero, because it would make the state subnormal, which is slow. */
static const float MIN_LOG_DECAY = -40;

/* A state is [head][panel of value dimensions][key dimension][lane], so that a panel stays in L1
 * for all the rows. */
typedef struct {
    const op_call *ctx;
    int value_heads, key_heads, key_dim, value_dim;
    int panels; /* in a head */
    /* A row holds all q and all k, normalised, and then a decay and a beta for each head. */
    cpu_buffer prepared;
} delta_net;

static delta_net delta_net_for(const op_call *ctx) {
    const int heads = ctx->in[1].width;
    const int qk_width = ctx->in[0].width - ctx->out[0].width;
    const int value_dim = ctx->out[0].width / heads;
    /* The padding lets a kernel overrun a row, and keeps rows out of the same cache sets. */
    const size_t stride =
        round_up((size_t)(qk_width + 2 * heads), MAX_PANEL) + CACHE_LINE_BYTES / sizeof(float);
    return (delta_net){
        .ctx = ctx,
        .value_heads = heads,
        .key_heads = qk_width / 2 / ctx->op->head_dim,
        .key_dim = ctx->op->head_dim,
        .value_dim = value_dim,
        .panels = ceil_div(value_dim, ctx->kernels->panel),
        .prepared = {(float *)ctx->shared_scratch, stride, qk_width},
    };
}

static void prepare_rows(void *data, int begin, int end, int worker) {
    const delta_net *net = data;
    const op_call *ctx = net->ctx;
    const int dim = net->key_dim;
    const float *slopes = ctx->op->weights[0]->data;
    const float *biases = ctx->op->weights[1]->data;
    /* An L2 norm is an RMS norm with these weights. Those of q include the output's scale. */
    float *norm_weights = scratch_of(ctx, worker);
    for (int i = 0; i < dim; i++) {
        norm_weights[i] = 1 / (float)dim;
        norm_weights[dim + i] = 1 / sqrtf((float)dim);
    }
    for (int row = begin; row < end; row++) {
        float *out = row_of(net->prepared, row);
        float *gates = out + net->prepared.width;
        for (int head = 0; head < 2 * net->key_heads; head++)
            ctx->kernels->rms_norm(out + head * dim, row_of(ctx->in[0], row) + head * dim,
                                   norm_weights + head / net->key_heads * dim, dim,
                                   L2_NORM_EPSILON / (float)dim);
        for (int head = 0; head < net->value_heads; head++) {
            const float log_decay =
                slopes[head] * softplus(row_of(ctx->in[1], row)[head] + biases[head]);
            gates[2 * head] = log_decay < MIN_LOG_DECAY ? 0 : expf(log_decay);
            gates[2 * head + 1] = 1 / (1 + expf(-row_of(ctx->in[2], row)[head]));
        }
    }
}

/* Advances one panel of the state by one row. A draft's state goes to `draft_states`. */
static void advance_panel(const delta_net *net, int task, int row, float *draft_states) {
    const op_call *ctx = net->ctx;
    const step_plan *step = ctx->step;
    const int head = task / net->panels;
    const int first_lane = task % net->panels * ctx->kernels->panel;
    const int key_head = ctx->op->flags & LB_TILED_KEY_HEADS
                             ? head % net->key_heads
                             : head / (net->value_heads / net->key_heads);
    const int column = head * net->value_dim + first_lane;
    const size_t floats = (size_t)(net->key_dim * ctx->kernels->panel);

    float *before = state_of(ctx, row) + (size_t)task * floats;
    float *after = before;
    if (is_draft(step, row)) after = draft_states + (size_t)step->places[row].draft_index * floats;
    const int parent = step->rows[row].parent;
    if (step->rows[row].position == 0) {
        memset(after, 0, floats * sizeof(float));
        before = after;
    } else if (is_draft(step, parent)) {
        before = draft_states + (size_t)step->places[parent].draft_index * floats;
    }

    const float *prepared = row_of(net->prepared, row);
    const float *gates = prepared + net->prepared.width;
    float out[MAX_PANEL];
    ctx->kernels->delta(&(delta_rule_args){
        .before = before,
        .after = after,
        .query = prepared + key_head * net->key_dim,
        .key = prepared + (net->key_heads + key_head) * net->key_dim,
        .value = row_of(ctx->in[0], row) + net->prepared.width + column,
        .size = net->key_dim,
        .decay = gates[2 * head],
        .beta = gates[2 * head + 1],
        .out = out,
    });
    const int lanes = imin(ctx->kernels->panel, net->value_dim - first_lane);
    memcpy(row_of(ctx->out[0], row) + column, out, (size_t)lanes * sizeof(float));
}

static void advance_panels(void *data, int begin, int end, int worker) {
    const delta_net *net = data;
    for (int task = begin; task < end; task++)
        for (int row = 0; row < net->ctx->rows; row++)
            advance_panel(net, task, row, scratch_of(net->ctx, worker));
}

static void run_delta_net(op_call *ctx) {
    delta_net net = delta_net_for(ctx);
    for_light_rows(ctx, prepare_rows, &net);
    pool_for(ctx->pool, net.value_heads * net.panels, advance_panels, &net);
}

static scratch_size delta_net_scratch(const op_call *ctx) {
    const delta_net net = delta_net_for(ctx);
    return (scratch_size){
        .shared = (size_t)ctx->rows * net.prepared.stride * sizeof(float),
        .per_worker = (size_t)(LB_MAX_DRAFTS * net.key_dim * MAX_PANEL) * sizeof(float),
    };
}

const cpu_op GATED_DELTA_NET_OP = {run_delta_net, delta_net_scratch};
