/* Dense matmuls. The input is quantised once, and then threads share out the weights' panels. */
#include "cpu/matmul.h"

typedef struct {
    const op_call *ctx;
    input_rows inputs[INPUT_FORMATS]; /* A format that no weight takes has no data. */
} matmul;

/* Returns the bytes of an input row in this format, or 0 if none of the op's weights takes it. */
static size_t needed_row_bytes(const op_call *ctx, input_format input) {
    for (int i = 0; i < LB_OPERANDS && ctx->op->weights[i]; i++)
        if (input_format_for(ctx->op->weights[i]) == input)
            return input_row_bytes(input, ctx->in[0].width);
    return 0;
}

static void quantize_rows(void *data, int begin, int end, int worker) {
    (void)worker;
    const matmul *m = data;
    const op_call *ctx = m->ctx;
    for (int row = begin; row < end; row++)
        for (input_format input = INPUT_BLOCKS; input < INPUT_FORMATS; input++)
            if (m->inputs[input].data)
                encode_row(ctx->kernels, input, from_row(m->inputs[input], row).data,
                           row_of(ctx->in[0], row), ctx->in[0].width);
}

static matmul prepare_inputs(const op_call *ctx) {
    matmul m = {.ctx = ctx};
    m.inputs[INPUT_F32] = (input_rows){(char *)ctx->in[0].data, ctx->in[0].stride * sizeof(float)};
    char *scratch = ctx->shared_scratch;
    for (input_format input = INPUT_BLOCKS; input < INPUT_FORMATS; input++) {
        const size_t bytes = needed_row_bytes(ctx, input);
        if (!bytes) continue;
        m.inputs[input] = (input_rows){scratch, bytes};
        scratch += bytes * (size_t)ctx->rows;
    }
    if (scratch != ctx->shared_scratch) for_light_rows(ctx, quantize_rows, &m);
    return m;
}

static int panel_count(const op_call *ctx, int weight) {
    return ceil_div(ctx->op->weights[weight]->shape.rows, ctx->kernels->panel);
}

typedef struct {
    int weight, panel;
} panel_index;

/* Tasks number the panels of all the op's weights in turn. A task past the end gets the last. */
static panel_index panel_of_task(const op_call *ctx, int task) {
    for (int weight = 0;; weight++) {
        const int panels = panel_count(ctx, weight);
        const bool is_last = weight + 1 == LB_OPERANDS || !ctx->op->weights[weight + 1];
        if (is_last || task < panels) return (panel_index){weight, imin(task, panels - 1)};
        task -= panels;
    }
}

static void matmul_panels(void *data, int begin, int end, int worker) {
    (void)worker;
    const matmul *m = data;
    const op_call *ctx = m->ctx;
    for (int task = begin; task < end; task++) {
        const panel_index at = panel_of_task(ctx, task);
        const lb_tensor *w = ctx->op->weights[at.weight];
        const panel_index next = panel_of_task(ctx, task + prefetch_distance(ctx->kernels, w));
        const input_rows x = m->inputs[input_format_for(w)];
        matmul_args args = panel_args(ctx->kernels, w, at.panel, x, ctx->rows);
        args.out = ctx->out[at.weight].data + at.panel * ctx->kernels->panel;
        args.out_stride = ctx->out[at.weight].stride;
        args.accumulate = ctx->op->flags & LB_ACCUMULATE;
        matmul_panel(ctx->kernels, w, args,
                     prefetch_for(ctx->kernels, ctx->op->weights[next.weight], next.panel));
    }
}

static void run_matmul(op_call *ctx) {
    matmul m = prepare_inputs(ctx);
    int panels = 0;
    for (int i = 0; i < LB_OPERANDS && ctx->op->weights[i]; i++) panels += panel_count(ctx, i);
    pool_for(ctx->pool, panels, matmul_panels, &m);
}

static void glu_panels(void *data, int begin, int end, int worker) {
    const matmul *m = data;
    const op_call *ctx = m->ctx;
    const input_rows x[] = {m->inputs[input_format_for(ctx->op->weights[GATE])],
                            m->inputs[input_format_for(ctx->op->weights[UP])]};
    const int distance = prefetch_distance(ctx->kernels, ctx->op->weights[GATE]);
    const int last = panel_count(ctx, GATE) - 1;
    for (int panel = begin; panel < end; panel++)
        glu_panel(ctx, worker, panel, imin(panel + distance, last), x, ctx->rows,
                  ctx->out[0].data + panel * ctx->kernels->panel, ctx->out[0].stride);
}

static void run_glu(op_call *ctx) {
    matmul m = prepare_inputs(ctx);
    pool_for(ctx->pool, panel_count(ctx, GATE), glu_panels, &m);
}

static scratch_size matmul_scratch(const op_call *ctx) {
    const size_t rows = (size_t)ctx->rows;
    const size_t bytes_per_row =
        needed_row_bytes(ctx, INPUT_BLOCKS) + needed_row_bytes(ctx, INPUT_SUPER_BLOCKS);
    return (scratch_size){
        .shared = rows * bytes_per_row,
        .per_worker = ctx->op->kind == LB_GLU ? glu_scratch_bytes(rows) : 0,
    };
}

const cpu_op MATMUL_OP = {run_matmul, matmul_scratch};
const cpu_op GLU_OP = {run_glu, matmul_scratch};
