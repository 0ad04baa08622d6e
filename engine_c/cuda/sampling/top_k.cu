/* Finds the largest values of each row, for the drafters. */
#include "cuda/call.cuh"
#include "cuda/sampling/ranks.cuh"

namespace {

/* Each block lists the best of one slice, and a row's last block merges the lists. */
__global__ __launch_bounds__(SLICE_THREADS) void take_largest(Rows in, Rows out, sort_key *lists,
                                                              int *counters) {
    const int row = (int)blockIdx.y;
    const int k = out.width / 2;
    shortlist().select_in(Slice(in.width, block_id()), in[row], k);
    if (slice_count() > 1) {
        sort_key *row_lists = lists + row * slice_count() * k;
        shortlist().copy_to(row_lists + block_id() * k, k);
        if (!is_last_to_arrive(counters + row, slice_count())) return;
        shortlist().merge(row_lists, k, k);
    }
    for (int i = thread_id(); i < k; i += thread_count()) {
        out[row][i] = (float)index_in(shortlist().best[i]);
        out[row][k + i] = value_in(shortlist().best[i]);
    }
}

} // namespace

/* Rows have several slices only while they are few, so the counters suffice. */
void top_k(Call &c) {
    const int width = c.in[0].width;
    const int k = c.out[0].width / 2;
    sort_key *lists = c.take<sort_key>((size_t)c.rows * cuda_max_slices(width) * k);
    c.launch("take_largest", take_largest,
             slice_grid(c.program.gpu, c.rows, width, sizeof(Shortlist)), c.in[0], c.out[0], lists,
             c.program.counters);
}
