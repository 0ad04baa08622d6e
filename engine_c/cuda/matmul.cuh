/* Launches matmuls, for the ops that multiply by weights. */
#pragma once

#include <functional>

#include "cuda/call.cuh"
#include "cuda/mma.cuh"

/* How a matmul's rows fall into groups. */
struct RowGrouping {
    int typical_rows; /* for one matrix, which decides the kernel */
    std::function<void(MatmulArgs &, int max_rows)> assign; /* sets the arguments' groups */
};

/* Fills `outs` from the op's weights, starting with the one at `first`. */
void launch_matmuls(Call &ctx, MatmulArgs args, const RowGrouping &grouping, int first,
                    std::vector<Rows> outs);
