/* Launching products, for the ops that multiply by weights. */
#pragma once

#include <functional>

#include "cuda/call.cuh"
#include "cuda/product.cuh"

/* How a product's rows fall into batches. */
struct Batching {
    int usual_rows;                               /* that meet one matrix */
    std::function<void(Product &, int most)> cut; /* into batches of at most so many rows */
};

/* Fills `outs` from the op's weights, starting with the one at `first`. */
void multiply_weights(Call &c, Product p, const Batching &batching, int first,
                      std::vector<Rows> outs);
