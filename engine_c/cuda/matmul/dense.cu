/* LB_MATMUL and LB_GLU, and the ops around them that their kernels take over. */
#include "cuda/matmul/matmul.cuh"

namespace {

Matmul dense_matmul(Call &ctx, Call *norm) {
    const auto evenly = [](MatmulArgs &args) {
        args.group_count = ceil_div(args.rows, args.group_rows);
    };
    return {ctx, input_of(ctx), {ctx.rows, ctx.rows, evenly}, 1, norm};
}

void add_products(std::vector<Product> &products, const Call &call) {
    for (int i = 0; i < matrices_of_input(&call.op); i++)
        products.push_back({call.op.weights[i], call.out[i]});
}

/* Says whether no op from `first` until `op` uses the buffers that `op` writes. */
bool can_run_before(const lb_op &op, const lb_op *first) {
    const auto is_used = [&](int buffer) {
        const auto uses = [&](const lb_op &other) {
            return reads(other, buffer) || writes(other, buffer);
        };
        return buffer != LB_NONE && std::any_of(first, &op, uses);
    };
    return std::none_of(op.out, op.out + LB_OPERANDS, is_used);
}

/* Takes over the later matmuls of the same input, such as that of a shared expert's gate. */
void absorb_siblings(Call &ctx, std::vector<Product> &products) {
    const int input = ctx.op.in[0];
    for (const lb_op *op = &ctx.op + 1; op < ctx.step.plan.end_op && !writes(*op, input); op++) {
        if (op->kind != LB_MATMUL || op->in[0] != input || updates_in_place(op)) continue;
        if (products.size() + matrices_of_input(op) > LB_OPERANDS) continue;
        if (ctx.progress.absorbed.count(op) || !can_run_before(*op, &ctx.op)) continue;
        const Call sibling(ctx.program, *op, ctx.step, ctx.progress);
        add_products(products, sibling);
        ctx.absorb(sibling);
    }
}

void absorb_biases(Call &ctx, std::vector<Product> &products) {
    while (const auto bias = ctx.next(LB_BIAS)) {
        const auto product = std::find_if(products.begin(), products.end(), [&](const Product &p) {
            return p.out.data == bias->out[0].data && !p.biases;
        });
        if (product == products.end() || bias->op.activation != LB_IDENTITY) return;
        product->biases = bias->vector(0);
        ctx.absorb(*bias);
    }
}

/* Takes over a gate for the whole row, and the addition of the result to another value. */
Epilogue absorb_gate_and_sum(Call &ctx, Product &product) {
    const int result = ctx.op.out[0];
    Epilogue epilogue = {};
    const auto gate = ctx.next(LB_MUL_ACT);
    if (gate && gate->op.out[0] == result && gate->in[0].width == 1 && product.out.width > 1) {
        epilogue.is_gated = true;
        epilogue.gates = gate->in[0];
        epilogue.activation = gate->op.activation;
        ctx.absorb(*gate);
    }
    const auto sum = ctx.next(LB_ADD);
    if (sum && sum->op.in[0] == result && !is_needed_after(ctx.step.plan, sum->op, result)) {
        product.out = sum->out[0];
        epilogue.accumulates = true;
        ctx.absorb(*sum);
    }
    return epilogue;
}

void launch_matmul(Call &ctx, Call *norm) {
    std::vector<Product> products;
    add_products(products, ctx);
    Epilogue epilogue = {};
    epilogue.accumulates = updates_in_place(&ctx.op);
    if (!epilogue.accumulates && ctx.may_fuse()) {
        absorb_siblings(ctx, products);
        absorb_biases(ctx, products);
        if (products.size() == 1) epilogue = absorb_gate_and_sum(ctx, products[0]);
    }
    dense_matmul(ctx, norm).launch(products, epilogue);
}

void launch_glu(Call &ctx, Call *norm) {
    Matmul matmul = dense_matmul(ctx, norm);
    matmul.launch_gated(ctx.op, output_of(ctx));
}

} // namespace

void matmul(Call &ctx) { launch_matmul(ctx, nullptr); }
void glu(Call &ctx) { launch_glu(ctx, nullptr); }

bool fuse_norm_into_matmul(Call &ctx) {
    if (ctx.op.kind != LB_RMS_NORM || ctx.columns(0) != ctx.in[0].width) return false;
    auto next = ctx.next();
    if (!next || next->op.in[0] != ctx.op.out[0]) return false;
    if (next->op.kind != LB_MATMUL && next->op.kind != LB_GLU) return false;
    ctx.absorb(*next);
    if (next->op.kind == LB_GLU) launch_glu(*next, &ctx);
    else launch_matmul(*next, &ctx);
    return true;
}
