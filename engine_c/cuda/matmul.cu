/* Dense products. */
#include "cuda/matmul.cuh"

namespace {

constexpr int DEEP_ROWS = 64; /* with fewer, the wide kernel has too few blocks to fill a GPU */

void multiply_input(Call &c, std::vector<Rows> outs) {
    Product p = {};
    p.inputs = encoded_input(c);
    p.rows = c.rows;
    p.accumulate = c.op.flags & LB_ACCUMULATE;
    p.visits_per_input = 1;
    const auto evenly = [](Product &even, int most) {
        even.batch_count = ceil_div(even.rows, most);
    };
    multiply_weights(c, p, {c.rows, evenly}, 0, outs);
}

} // namespace

/* Matrices of one type go in one launch. */
void multiply_weights(Call &c, Product p, const Batching &batching, int first,
                      std::vector<Rows> outs) {
    const lb_tensor *const *weights = c.op.weights + first;
    std::vector<bool> done(outs.size());
    for (size_t i = 0; i < outs.size(); i++) {
        if (done[i]) continue;
        const int type = weights[i]->shape.type, parts = ceil_div(p.inputs.tiles, p.run_length());
        const ProductKernel kernel = batching.usual_rows > DEEP_ROWS
                                         ? wide_kernel(type)
                                         : deep_kernel(type, parts, batching.usual_rows <= 8);
        unsigned blocks = 0;
        for (size_t j = i, count = 0; j < outs.size(); j++) {
            if (weights[j]->shape.type != type) continue;
            p.targets[count++] = {Matrix(*weights[j]), outs[j]};
            blocks += ceil_div(outs[j].width, kernel.outputs);
            done[j] = true;
        }
        batching.cut(p, kernel.rows);
        c.launch(kernel.name, kernel.function,
                 {blocks * p.batch_count, kernel.threads, kernel.shared_bytes}, p);
    }
}

void matmul(Call &c) {
    std::vector<Rows> outs;
    for (int i = 0; i < LB_OPERANDS && c.op.weights[i]; i++) outs.push_back(c.out[i]);
    multiply_input(c, outs);
}

void gated(Call &c) {
    const Rows gates = c.take_rows(c.rows, c.out[0].width),
               values = c.take_rows(c.rows, gates.width);
    multiply_input(c, {gates, values});
    activate(c, c.rows, gates, values, c.out[0], encodings_ahead(c));
}
