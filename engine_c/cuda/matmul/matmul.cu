/* Chooses a matmul's kernel, and which kernel encodes its input and its result. */
#include "cuda/matmul/matmul.cuh"

#include <utility>

namespace {

/* Every block of the GEMV kernel encodes its rows itself, so that pays only for very few. */
constexpr int MAX_RAW_ROWS = 2;

/* In a draft tree's step, the GEMV kernel also takes the matrices that are too small to fill a GPU
 * without splitting their columns. Its groups then run at once, and share them in the L2 cache. */
bool suits_gemv(const Gpu &gpu, int group_rows, const RowGrouping &grouping,
                const MatmulArgs &args) {
    if (grouping.typical_rows <= group_rows) return true;
    if (!group_rows || args.rows > MAX_VERIFY_ROWS) return false;
    const int limit = VERIFY_CHOICES[gpu.chosen[LB_KNOB_VERIFY]].small_strips_per_sm;
    return args.strips * ceil_div(args.rows, group_rows) <= limit * gpu.multiprocessors;
}

bool overwrites(const MatmulArgs &args, Rows rows) {
    const auto is_it = [&](const MatmulTarget &target) { return target.out.data == rows.data; };
    return std::any_of(std::begin(args.targets), std::end(args.targets), is_it);
}

} // namespace

void Matmul::launch(std::vector<Product> products, Epilogue epilogue) {
    while (!products.empty()) {
        const int type = products[0].matrix->shape.type;
        const auto others =
            std::stable_partition(products.begin(), products.end(), [&](const Product &product) {
                return product.matrix->shape.type == type;
            });
        launch_one_type({products.begin(), others}, epilogue);
        products.erase(products.begin(), others);
    }
}

void Matmul::launch_gated(const lb_op &source, const Operand &out) {
    const Product gate = {source.weights[GATE], out.floats, expert_biases(&source, GATE)};
    const Product up = {source.weights[UP], out.floats, expert_biases(&source, UP)};
    Epilogue epilogue = {};
    epilogue.is_gated = true;
    epilogue.activation = ctx.op.activation;
    epilogue.limit = ctx.op.flags & LB_CLAMPED ? ctx.op.scalar : 0;
    if (ctx.may_fuse() && gate.matrix->shape.type == up.matrix->shape.type)
        return launch_one_type({gate, up}, epilogue, &out);
    launch_one_type({gate}, {});
    epilogue.gates = out.floats;
    launch_one_type({up}, epilogue, &out);
}

void Matmul::launch_one_type(const std::vector<Product> &products, Epilogue epilogue,
                             const Operand *out) {
    const Gpu &gpu = ctx.program.gpu;
    const int type = products[0].matrix->shape.type;
    MatmulArgs args = {};
    for (size_t i = 0; i < products.size(); i++) {
        args.targets[i] = {Matrix(*products[i].matrix), products[i].out, products[i].biases};
        args.strips += args.targets[i].strips();
    }
    args.epilogue = epilogue;
    args.rows = input.rows * pairs_per_input;
    args.pairs_per_input = pairs_per_input;

    MatmulKernel kernel = gemv_kernel(gpu, type, input.tiles());
    if (!suits_gemv(gpu, kernel.group_rows, grouping, args))
        kernel = gemm_kernel(gpu, type, grouping.typical_rows);
    args.group_rows = imin(kernel.group_rows, grouping.max_rows);
    grouping.assign(args);
    supply_input(args, form_for(type), kernel);

    /* To encode its results a panel needs 32 of them, which must not leave the GPU half empty. */
    int unit_strips = epilogue.strips_per_result();
    const int block_strips = unit_strips * BLOCK / TILE_ROWS;
    const bool has_blocks_enough =
        (int64_t)args.strips / block_strips * args.group_count >= 2 * gpu.multiprocessors;
    if (out && out->takes_blocks() && ctx.may_fuse() && has_blocks_enough &&
        kernel.max_panel_strips % block_strips == 0) {
        args.epilogue.encoded = out->room_to_fill({BYTES});
        unit_strips = block_strips;
    }
    const Grid grid = kernel.lay_out(args, unit_strips);
    ctx.launch(kernel.name, kernel.function, grid, args);
}

/* Gives the launch its input: encoded already, encoded now, or raw for its blocks to encode. */
void Matmul::supply_input(MatmulArgs &args, Form form, const MatmulKernel &kernel) {
    const bool takes_raw = args.group_rows <= kernel.max_raw_rows && ctx.may_fuse() &&
                           ctx.program.gpu.chosen[LB_KNOB_FUSION] == FUSE_ALL &&
                           grouping.typical_rows <= MAX_RAW_ROWS;
    if (Call *pending = std::exchange(norm, nullptr)) {
        /* One block writes the norm's result, so no other may write it, or read it as gates. */
        const bool uses_result =
            overwrites(args, input.floats) || args.epilogue.gates.data == input.floats.data;
        if (takes_raw && !uses_result && !overwrites(args, pending->in[0])) {
            args.raw = {pending->in[0], norm_of(pending->op), pending->out[0]};
            args.inputs = input.room_to_fill();
            return;
        }
        launch_alone(*pending);
    }
    args.inputs.tiles = input.tiles();
    if (input.lacks(form) && takes_raw && !overwrites(args, input.floats)) {
        args.raw.floats = input.floats;
        return;
    }
    if (input.lacks(form)) input.encode(ctx);
    args.inputs.forms[form] = input.forms[form]->data;
}
