/* The product for decoding and verifying. Memory is the limit, so warps split the columns, and
 * each streams its own run of tiles. */
#include "cuda/product.cuh"

namespace {

template <int TYPE, int M, int N>
__global__ __launch_bounds__(WARP *PARTS,
                             M == 1 ? 2 : 1) void deep(const __grid_constant__ Product p) {
    constexpr Form FORM = IS_FLOAT<TYPE> ? HALVES : BYTES;
    constexpr int RESULTS = M * N * 4;
    const Share share(p, M * TILE_ROWS, 8 * N);
    if (!share.batch.count) return;

    const uint8_t *strips[M], *records[N][ROLES];
    UNROLL
    for (int m = 0; m < M; m++) strips[m] = share.tiles(m);
    UNROLL
    for (int i = 0; i < N * ROLES; i++)
        records[i / ROLES][i % ROLES] = share.records(FORM, i / ROLES * 8 + row_for(i % ROLES));

    float sums[M][N][4] = {};
    const int first = warp_id() * p.run_length();
    const int end = imin(first + p.run_length(), p.inputs.tiles);
    KEEP_LOOP
    for (int at = first; at < end; at++) {
        Tile<TYPE> tiles[M];
        UNROLL
        for (int m = 0; m < M; m++) tiles[m].load(strips[m] + at * share.target->matrix.tile_bytes);
        const auto record = [&](int n, int role) {
            return records[n][role] + at * record_bytes(FORM);
        };
        multiply(tiles, record, sums);
    }

    float (*runs)[RESULTS][WARP] = shared<float[RESULTS][WARP]>();
    UNROLL
    for (int i = 0; i < RESULTS; i++)
        runs[warp_id()][i][lane_id()] = sums[i / 4 / N][i / 4 % N][i % 4];
    __syncthreads();
    const int parts = thread_count() / WARP;
    for (int i = warp_id(); i < RESULTS; i += parts) {
        float total = 0;
        for (int part = 0; part < parts; part++) total += runs[part][i][lane_id()];
        share.finish(i / 4 / N, i / 4 % N, i % 4, total);
    }
}

template <int TYPE, int M, int N> ProductKernel describe(int parts) {
    return {"deep", deep<TYPE, M, N>, M * TILE_ROWS,
            8 * N,  parts * WARP,     parts * sizeof(float[M * N * 4][WARP])};
}

} // namespace

/* With more rows a warp takes two strips, or it would read more of inputs than of weights. */
ProductKernel deep_kernel(int type, int parts, bool few_rows) {
    return for_type(type, [=](auto known) {
        constexpr int TYPE = decltype(known)::value;
        return few_rows ? describe<TYPE, 1, 1>(parts) : describe<TYPE, 2, 2>(parts);
    });
}
