/* Matmuls in which each head has a matrix of its own. */
#include "cpu/matmul.h"

static int head_count(const op_call *ctx) { return ctx->out[0].width / ctx->op->head_dim; }

static size_t encoded_head_bytes(const op_call *ctx) {
    const lb_tensor *stack = ctx->op->weights[0];
    return input_row_bytes(input_format_for(stack), stack->shape.columns);
}

/* The encoded inputs lie in scratch memory, as [head][row]. */
static input_rows inputs_of(const op_call *ctx, int head) {
    return from_row((input_rows){ctx->shared_scratch, encoded_head_bytes(ctx)}, head * ctx->rows);
}

static void encode_heads(void *data, int begin, int end, int worker) {
    (void)worker;
    const op_call *ctx = data;
    const lb_tensor *stack = ctx->op->weights[0];
    const int columns = stack->shape.columns;
    for (int row = begin; row < end; row++)
        for (int head = 0; head < head_count(ctx); head++)
            encode_row(ctx->kernels, input_format_for(stack),
                       from_row(inputs_of(ctx, head), row).data,
                       row_of(ctx->in[0], row) + head * columns, columns);
}

static void multiply_panels(void *data, int begin, int end, int worker) {
    (void)worker;
    const op_call *ctx = data;
    const lb_tensor *stack = ctx->op->weights[0];
    const int width = ctx->kernels->panel;
    const int distance = prefetch_distance(ctx->kernels, stack);
    for (int panel = begin; panel < end; panel++) {
        const input_rows x = inputs_of(ctx, panel * width / ctx->op->head_dim);
        const int next = imin(panel + distance, stack->shape.rows / width - 1);
        matmul_args args = panel_args(ctx->kernels, stack, panel, x, ctx->rows);
        args.out = ctx->out[0].data + panel * width;
        args.out_stride = ctx->out[0].stride;
        matmul_panel(ctx->kernels, stack, args, prefetch_for(ctx->kernels, stack, next));
    }
}

static void run_head_matmul(op_call *ctx) {
    for_light_rows(ctx, encode_heads, ctx);
    pool_for(ctx->pool, ctx->out[0].width / ctx->kernels->panel, multiply_panels, ctx);
}

static scratch_size head_matmul_scratch(const op_call *ctx) {
    return (scratch_size){.shared =
                              (size_t)(ctx->rows * head_count(ctx)) * encoded_head_bytes(ctx)};
}

const cpu_op HEAD_MATMUL_OP = {run_head_matmul, head_matmul_scratch};
