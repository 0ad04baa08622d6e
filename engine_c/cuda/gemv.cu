/* The matmul for decoding and verifying. Memory is the limit, so warps split the columns, and each
 * streams its own tiles. */
#include "cuda/mma.cuh"

namespace {

/* Each warp multiplies M strips by N n-tiles over its split, and then the splits are added up. */
template <int TYPE, int M, int N>
__global__ __launch_bounds__(WARP *K_SPLITS,
                             M == 1 ? 2 : 1) void gemv(const __grid_constant__ MatmulArgs args) {
    constexpr Form FORM = IS_FLOAT<TYPE> ? HALVES : BYTES;
    constexpr int RESULTS = M * N * 4;
    const BlockWork work(args, M * TILE_ROWS, 8 * N);
    if (!work.group.count) return;

    const uint8_t *strips[M];
    const uint8_t *records[N][ROLES];
    UNROLL
    for (int m = 0; m < M; m++) strips[m] = work.tiles(m);
    UNROLL
    for (int i = 0; i < N * ROLES; i++)
        records[i / ROLES][i % ROLES] = work.records(FORM, i / ROLES * 8 + row_for(i % ROLES));

    float sums[M][N][4] = {};
    const int first = warp_id() * args.tiles_per_split();
    const int end = imin(first + args.tiles_per_split(), args.inputs.tiles);
    KEEP_LOOP
    for (int at = first; at < end; at++) {
        Tile<TYPE> tiles[M];
        UNROLL
        for (int m = 0; m < M; m++) tiles[m].load(strips[m] + at * work.target->matrix.tile_bytes);
        const auto record = [&](int n, int role) {
            return records[n][role] + at * record_bytes(FORM);
        };
        multiply_tiles(tiles, record, sums);
    }

    float (*split_sums)[RESULTS][WARP] = shared<float[RESULTS][WARP]>();
    UNROLL
    for (int i = 0; i < RESULTS; i++)
        split_sums[warp_id()][i][lane_id()] = sums[i / 4 / N][i / 4 % N][i % 4];
    __syncthreads();
    const int splits = thread_count() / WARP;
    for (int i = warp_id(); i < RESULTS; i += splits) {
        float total = 0;
        for (int split = 0; split < splits; split++) total += split_sums[split][i][lane_id()];
        work.store(i / 4 / N, i / 4 % N, i % 4, total);
    }
}

template <int TYPE, int M, int N> MatmulKernel kernel_for(int splits) {
    MatmulKernel kernel;
    kernel.name = "gemv";
    kernel.function = gemv<TYPE, M, N>;
    kernel.outputs = M * TILE_ROWS;
    kernel.rows = 8 * N;
    kernel.threads = splits * WARP;
    kernel.shared_bytes = splits * sizeof(float[M * N * 4][WARP]);
    return kernel;
}

} // namespace

/* With more rows a warp takes two strips, or it would read more of inputs than of weights. */
MatmulKernel gemv_kernel(int type, int splits, bool few_rows) {
    return for_type(type, [=](auto known) {
        constexpr int TYPE = decltype(known)::value;
        return few_rows ? kernel_for<TYPE, 1, 1>(splits) : kernel_for<TYPE, 2, 2>(splits);
    });
}
