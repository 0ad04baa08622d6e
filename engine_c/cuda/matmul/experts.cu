/* Mixtures of experts. A token-expert pair's result does not depend on its place in a group, and a
 * row adds up its own pairs in the order of its route. LB_HEAD_MATMUL treats each head as an
 * expert. */
#include "cuda/matmul/routing.cuh"

namespace {

/* Returns `floats` as the input of one of the op's weights, with scratch memory for `encoding`. */
Operand pair_inputs(Call &ctx, int weight, Rows floats, int pairs, Encoding &encoding) {
    const Form form = form_for(ctx.op.weights[weight]->shape.type);
    Operand operand = {floats, pairs};
    encoding.data = ctx.take<uint8_t>(encoded_bytes(form, pairs, operand.tiles()));
    operand.forms[form] = &encoding;
    return operand;
}

void sum_experts(Call &ctx, Rows results) {
    const Rows routes = ctx.in[1];
    const Rows out = ctx.out[0];
    const int top_k = routes.width / 2;
    const bool accumulate = ctx.op.flags & LB_ACCUMULATE;
    ctx.each_value(out.width, [=] __device__(int row, int i) {
        float sum = accumulate ? out[row][i] : 0;
        UNROLL_4
        for (int k = 0; k < top_k; k++)
            sum = fmaf(routes[row][top_k + k], results[row * top_k + k][i], sum);
        out[row][i] = sum;
    });
}

void launch_experts(Call &ctx, Call *route) {
    const int intermediate_size = ctx.columns(DOWN);
    const int top_k = ctx.in[1].width / 2;
    const int pairs = ctx.rows * top_k;
    const auto [source, slot_of] = ctx.program.experts.bring(ctx);
    const RowGrouping grouping =
        by_expert(ctx, ctx.in[1], expert_count(&ctx.op), top_k, route, slot_of);

    Encoding encoding;
    const Operand hidden =
        pair_inputs(ctx, DOWN, ctx.take_rows(pairs, intermediate_size), pairs, encoding);
    Matmul{ctx, input_of(ctx), grouping, top_k}.launch_gated(source, hidden);
    const Rows results = ctx.take_rows(pairs, ctx.out[0].width);
    Matmul{ctx, hidden, grouping}.launch(
        {{source.weights[DOWN], results, expert_biases(&source, DOWN)}});
    sum_experts(ctx, results);
}

} // namespace

void experts(Call &ctx) { launch_experts(ctx, nullptr); }

bool fuse_routing(Call &ctx) {
    if (ctx.op.kind != LB_ROUTE) return false;
    auto next = ctx.next(LB_EXPERTS);
    if (!next || next->op.in[1] != ctx.op.out[0] || next->op.in[0] == ctx.op.out[0]) return false;
    if (has_offloaded_experts(&next->op)) return false; /* They are placed before the sort. */
    ctx.absorb(*next);
    launch_experts(*next, &ctx);
    return true;
}

void head_matmul(Call &ctx) {
    const Rows out = {ctx.out[0].data, ctx.op.head_dim};
    const int heads = ctx.out[0].width / out.width;
    const RowGrouping grouping = by_expert(ctx, {}, heads, heads);
    Encoding encoding;
    const Operand x =
        pair_inputs(ctx, 0, {ctx.in[0].data, ctx.columns(0)}, ctx.rows * heads, encoding);
    Matmul{ctx, x, grouping}.launch({{ctx.op.weights[0], out}});
}
