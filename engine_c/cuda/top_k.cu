/* Finds the largest values of each row, for the drafters. */
#include "cuda/call.cuh"

namespace {

constexpr int TOP_K_THREADS = 1024; /* the most in a block */

/* Each block takes one row. A thread holds the best of its values that is not yet taken, so each
 * round has only its winner look through them again. */
__global__ __launch_bounds__(TOP_K_THREADS) void take_largest(Rows in, Rows out) {
    const float *x = in[block_id()];
    const auto best_below = [&](sort_key limit) {
        sort_key best = 0;
        UNROLL_4
        for (int i = thread_id(); i < in.width; i += thread_count()) {
            const sort_key key = sort_key_of(x[i], i);
            if (key < limit) best = Max()(best, key);
        }
        return best;
    };
    const int k = out.width / 2;
    sort_key own = best_below(~sort_key());
    for (int rank = 0; rank < k; rank++) {
        if (block_reduce(own, Max(), shared<sort_key>()) != own) continue;
        out[block_id()][rank] = (float)index_in(own);
        out[block_id()][k + rank] = value_in(own);
        own = best_below(own);
    }
}

} // namespace

void top_k(Call &c) {
    const int warps = ceil_div(imin(c.in[0].width, TOP_K_THREADS), WARP);
    c.launch("take_largest", take_largest,
             {(unsigned)c.rows, warps * WARP, warps * sizeof(sort_key)}, c.in[0], c.out[0]);
}
