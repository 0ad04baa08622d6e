/* Dense matmuls. */
#include "cuda/matmul.cuh"

namespace {

/* Up to this many rows, the GEMM kernel has too few blocks to fill a GPU. */
constexpr int MAX_GEMV_ROWS = 64;

MatmulKernel choose_kernel(int type, const MatmulArgs &args, int rows) {
    if (rows > MAX_GEMV_ROWS) return gemm_kernel(type);
    const int splits = ceil_div(args.inputs.tiles, args.tiles_per_split());
    return gemv_kernel(type, splits, rows <= 8);
}

void matmul_input(Call &ctx, std::vector<Rows> outs) {
    MatmulArgs args = {};
    args.inputs = encoded_input(ctx);
    args.rows = ctx.rows;
    args.accumulate = ctx.op.flags & LB_ACCUMULATE;
    args.pairs_per_input = 1;
    const auto evenly = [](MatmulArgs &dense, int max_rows) {
        dense.group_count = ceil_div(dense.rows, max_rows);
    };
    launch_matmuls(ctx, args, {ctx.rows, evenly}, 0, outs);
}

} // namespace

/* Matrices of one type go in one launch. */
void launch_matmuls(Call &ctx, MatmulArgs args, const RowGrouping &grouping, int first,
                    std::vector<Rows> outs) {
    const lb_tensor *const *weights = ctx.op.weights + first;
    std::vector<bool> done(outs.size());
    for (size_t i = 0; i < outs.size(); i++) {
        if (done[i]) continue;
        const int type = weights[i]->shape.type;
        const MatmulKernel kernel = choose_kernel(type, args, grouping.typical_rows);
        unsigned blocks = 0;
        int count = 0;
        for (size_t j = i; j < outs.size(); j++) {
            if (weights[j]->shape.type != type) continue;
            args.targets[count++] = {Matrix(*weights[j]), outs[j]};
            blocks += ceil_div(outs[j].width, kernel.outputs);
            done[j] = true;
        }
        grouping.assign(args, kernel.rows);
        ctx.launch(kernel.name, kernel.function,
                   {blocks * args.group_count, kernel.threads, kernel.shared_bytes}, args);
    }
}

void matmul(Call &ctx) {
    std::vector<Rows> outs;
    for (int i = 0; i < LB_OPERANDS && ctx.op.weights[i]; i++) outs.push_back(ctx.out[i]);
    matmul_input(ctx, outs);
}

void glu(Call &ctx) {
    const Rows gate = ctx.take_rows(ctx.rows, ctx.out[0].width);
    const Rows up = ctx.take_rows(ctx.rows, gate.width);
    matmul_input(ctx, {gate, up});
    activate(ctx, ctx.rows, gate, up, ctx.out[0], encodings_ahead(ctx));
}
