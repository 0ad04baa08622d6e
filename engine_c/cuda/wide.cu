/* The product for prompts. Arithmetic is the limit, so each warp takes a strip of its own, and all
 * share the inputs, which reach shared memory a tile ahead, as the weights reach registers. */
#include "cuda/product.cuh"

namespace {

constexpr int WARPS = 8;

template <int TYPE> struct Stage {
    static constexpr Form FORM = IS_FLOAT<TYPE> ? HALVES : BYTES;
    static constexpr int ROWS = FORM == BYTES ? 64 : 16; /* two stages fit in 48 kB */
    static constexpr int VECTORS = record_bytes(FORM) / 16;

    /* The gap after each pair puts the scales of even rows in different banks. */
    uint4 pairs[ROWS / 2][2 * VECTORS + 1];

    DEVICE uint4 *record(int row) { return pairs[row / 2] + row % 2 * VECTORS; }
};

template <int TYPE>
__global__ __launch_bounds__(WARP *WARPS, 1) void wide(const __grid_constant__ Product p) {
    using S = Stage<TYPE>;
    constexpr int N = S::ROWS / 8, FETCHERS = WARPS * WARP / S::ROWS; /* threads for a row */
    const Share share(p, WARPS * TILE_ROWS, S::ROWS);
    if (!share.batch.count) return;

    S *stages = shared<S>();
    const uint4 *source = (const uint4 *)share.records(S::FORM, thread_id() / FETCHERS);
    const auto fetch = [&](int at) {
        uint4 *to = stages[at % 2].record(thread_id() / FETCHERS);
        for (int i = thread_id() % FETCHERS; i < S::VECTORS; i += FETCHERS)
            start_copy(to + i, source + at * S::VECTORS + i);
    };

    const uint8_t *strip = share.tiles(warp_id());
    float totals[N][4] = {};
    Tile<TYPE> next;
    next.load(strip);
    fetch(0);
    KEEP_LOOP
    for (int first = 0; first < p.inputs.tiles; first += p.run_length()) {
        float sums[1][N][4] = {};
        KEEP_LOOP
        for (int at = first; at < imin(first + p.run_length(), p.inputs.tiles); at++) {
            const Tile<TYPE> tile[] = {next};
            next.load(strip + imin(at + 1, p.inputs.tiles - 1) * share.target->matrix.tile_bytes);
            await_copies();
            __syncthreads();
            if (at + 1 < p.inputs.tiles) fetch(at + 1);
            const auto record = [&](int n, int role) {
                return (const uint8_t *)(stages[at % 2].record(row_for(role)) +
                                         4 * n * (2 * S::VECTORS + 1));
            };
            multiply(tile, record, sums);
        }
        UNROLL
        for (int i = 0; i < 4 * N; i++) totals[i / 4][i % 4] += sums[0][i / 4][i % 4];
    }
    UNROLL
    for (int i = 0; i < 4 * N; i++) share.finish(warp_id(), i / 4, i % 4, totals[i / 4][i % 4]);
}

} // namespace

ProductKernel wide_kernel(int type) {
    return for_type(type, [](auto known) {
        constexpr int TYPE = decltype(known)::value;
        return ProductKernel{"wide",
                             wide<TYPE>,
                             WARPS * TILE_ROWS,
                             Stage<TYPE>::ROWS,
                             WARPS * WARP,
                             2 * sizeof(Stage<TYPE>)};
    });
}
