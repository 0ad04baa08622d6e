/* Launches matmuls, for the ops that multiply by weights. */
#pragma once

#include <functional>

#include "cuda/matmul/args.cuh"
#include "cuda/matmul/operand.cuh"
#include "cuda/tuning.cuh"

struct MatmulKernel {
    const char *name;
    void (*function)(MatmulArgs);
    int group_rows; /* the most that a block takes; 0 if not even one fits */
    int max_panel_strips;
    int max_raw_rows; /* that a block can encode for itself */
    /* Shares the strips out among blocks and panels, in multiples of `unit_strips`. */
    std::function<Grid(MatmulArgs &, int unit_strips)> lay_out;
};

MatmulKernel gemv_kernel(const Gpu &gpu, int type, int tiles);
MatmulKernel gemm_kernel(const Gpu &gpu, int type, int rows);

inline unsigned block_count(const MatmulArgs &args) {
    return (unsigned)ceil_div(args.strips, args.block_strips) * args.group_count;
}

/* How a matmul's rows fall into groups. */
struct RowGrouping {
    int typical_rows; /* for one matrix, which decides the kernel */
    int max_rows;
    std::function<void(MatmulArgs &)> assign; /* sets the groups, of up to `group_rows` each */
};

struct Product {
    const lb_tensor *matrix;
    Rows out;
    const float *biases = nullptr;
};

/* Multiplies matrices by one input. Those of one type go in one launch. */
struct Matmul {
    Call &ctx;
    Operand input;
    RowGrouping grouping;
    int pairs_per_input = 1;
    Call *norm = nullptr; /* an op that is yet to run, and makes the input */

    /* Only a single product may have an epilogue with gates. */
    void launch(std::vector<Product> products, Epilogue epilogue = {});

    /* Writes f(gate) * up to the floats of `out`, and encodes it too where that costs nothing.
     * The weights and their biases are those of `source`. */
    void launch_gated(const lb_op &source, const Operand &out);

  private:
    void launch_one_type(const std::vector<Product> &products, Epilogue epilogue,
                         const Operand *out = nullptr);
    void supply_input(MatmulArgs &args, Form form, const MatmulKernel &kernel);
};
