/* The matmul for prefill. Arithmetic is the limit, so each warp takes a strip of its own, and all
 * share the inputs. Those reach shared memory a tile ahead, as the weights reach registers. */
#include "cuda/mma.cuh"

namespace {

constexpr int WARPS = 8;

template <int TYPE> struct Stage {
    static constexpr Form FORM = IS_FLOAT<TYPE> ? HALVES : BYTES;
    static constexpr int ROWS = FORM == BYTES ? 64 : 16; /* Two stages fit in 48 kB. */
    static constexpr int VECTORS = record_bytes(FORM) / 16;

    /* The gap after each pair puts the scales of even rows in different banks. */
    uint4 row_pairs[ROWS / 2][2 * VECTORS + 1];

    DEVICE uint4 *record(int row) { return row_pairs[row / 2] + row % 2 * VECTORS; }
};

template <int TYPE>
__global__ __launch_bounds__(WARP *WARPS, 1) void gemm(const __grid_constant__ MatmulArgs args) {
    using S = Stage<TYPE>;
    constexpr int N = S::ROWS / 8;
    constexpr int THREADS_PER_ROW = WARPS * WARP / S::ROWS;
    const BlockWork work(args, WARPS * TILE_ROWS, S::ROWS);
    if (!work.group.count) return;

    S *stages = shared<S>();
    const uint4 *source = (const uint4 *)work.records(S::FORM, thread_id() / THREADS_PER_ROW);
    const auto fetch = [&](int at) {
        uint4 *to = stages[at % 2].record(thread_id() / THREADS_PER_ROW);
        for (int i = thread_id() % THREADS_PER_ROW; i < S::VECTORS; i += THREADS_PER_ROW)
            start_copy(to + i, source + at * S::VECTORS + i);
    };

    const uint8_t *strip = work.tiles(warp_id());
    float totals[N][4] = {};
    /* There are not registers enough for two tiles of a grid type. */
    constexpr bool LOADS_AHEAD = !IS_GRID<TYPE>;
    const auto load = [&](int at) {
        Tile<TYPE> tile;
        tile.load(strip + imin(at, args.inputs.tiles - 1) * work.target->matrix.tile_bytes);
        return tile;
    };
    Tile<TYPE> next = load(0);
    fetch(0);
    KEEP_LOOP
    for (int first = 0; first < args.inputs.tiles; first += args.tiles_per_split()) {
        float sums[1][N][4] = {};
        KEEP_LOOP
        for (int at = first; at < imin(first + args.tiles_per_split(), args.inputs.tiles); at++) {
            const Tile<TYPE> tile[] = {LOADS_AHEAD ? next : load(at)};
            if (LOADS_AHEAD) next = load(at + 1);
            group_copies();
            await_groups(0);
            __syncthreads();
            if (at + 1 < args.inputs.tiles) fetch(at + 1);
            const auto record = [&](int n, int role) {
                return (const uint8_t *)(stages[at % 2].record(row_for(role)) +
                                         4 * n * (2 * S::VECTORS + 1));
            };
            multiply_tiles(tile, record, sums);
        }
        UNROLL
        for (int i = 0; i < 4 * N; i++) totals[i / 4][i % 4] += sums[0][i / 4][i % 4];
    }
    UNROLL
    for (int i = 0; i < 4 * N; i++) work.store(warp_id(), i / 4, i % 4, totals[i / 4][i % 4]);
}

} // namespace

MatmulKernel gemm_kernel(int type) {
    return for_type(type, [](auto known) {
        constexpr int TYPE = decltype(known)::value;
        MatmulKernel kernel;
        kernel.name = "gemm";
        kernel.function = gemm<TYPE>;
        kernel.outputs = WARPS * TILE_ROWS;
        kernel.rows = Stage<TYPE>::ROWS;
        kernel.threads = WARPS * WARP;
        kernel.shared_bytes = 2 * sizeof(Stage<TYPE>);
        return kernel;
    });
}
