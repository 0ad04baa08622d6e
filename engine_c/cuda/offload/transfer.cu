/* Copies experts from the host to a pool. A kernel does it, since only the device knows which. */
#include "cuda/call.cuh"

namespace {

/* A block keeps a span of 16 kB in flight. PCIe 5 x16 needs about 100 kB to stay busy. */
constexpr int THREADS = 256;
constexpr int LOADS_IN_FLIGHT = 4;
constexpr int SPAN_VECTORS = THREADS * LOADS_IN_FLIGHT;
constexpr int BLOCKS = 32;
constexpr int BLOCKS_ASIDE = 8;

/* A whole span has no bounds to check, with which the compiler would issue one load at a time. */
DEVICE void copy_span(uint4 *to, const uint4 *from, int vectors) {
    if (vectors < SPAN_VECTORS) {
        KEEP_LOOP
        for (int i = thread_id(); i < vectors; i += THREADS) to[i] = load_from_host(from + i);
        return;
    }
    uint4 loaded[LOADS_IN_FLIGHT];
    UNROLL
    for (int i = 0; i < LOADS_IN_FLIGHT; i++)
        loaded[i] = load_from_host(from + i * THREADS + thread_id());
    UNROLL
    for (int i = 0; i < LOADS_IN_FLIGHT; i++) to[i * THREADS + thread_id()] = loaded[i];
}

/* The blocks take the spans in turn, through all the parts of all the experts. */
__global__ void __launch_bounds__(THREADS, 1)
    fetch_experts(const __grid_constant__ Transfer transfer, const Fetch *fetch) {
    int span = block_id();
    for (; fetch->expert != LB_NONE; fetch++)
        for (int i = 0; i < transfer.part_count; i++) {
            const auto [from, to, vectors] = transfer.parts[i];
            const int spans = ceil_div((int)vectors, SPAN_VECTORS);
            KEEP_LOOP
            for (; span < spans; span += gridDim.x) {
                const int at = span * SPAN_VECTORS;
                copy_span(to + fetch->slot * vectors + at, from + fetch->expert * vectors + at,
                          (int)vectors - at);
            }
            span -= spans;
        }
}

Grid grid_of(const Gpu &gpu, int blocks) {
    return {(unsigned)imin(blocks, gpu.multiprocessors), THREADS};
}

} // namespace

Transfer::Transfer(const lb_op &layer, const lb_op &pool) : parts() {
    const auto add = [&](const void *from, const void *to, size_t bytes) {
        if (from) parts[part_count++] = {(const uint4 *)from, (uint4 *)to, bytes / sizeof(uint4)};
    };
    for (const int weight : {GATE, UP, DOWN}) {
        const Matrix from(*layer.weights[weight]), to(*pool.weights[weight]);
        const size_t rows = layer.weights[weight]->shape.rows / expert_count(&layer);
        add(from.data, to.data, rows / TILE_ROWS * from.tiles * from.tile_bytes);
        add(from.row_scales, to.row_scales, rows * sizeof(float));
        add(expert_biases(&layer, weight), expert_biases(&pool, weight), rows * sizeof(float));
    }
}

size_t Transfer::expert_bytes() const {
    size_t vectors = 0;
    for (int i = 0; i < part_count; i++) vectors += parts[i].vectors;
    return vectors * sizeof(uint4);
}

void Transfer::fetch(Call &ctx, const Fetch *fetches) const {
    ctx.launch("fetch_experts", fetch_experts, grid_of(ctx.program.gpu, BLOCKS), *this, fetches);
}

void Transfer::fetch_aside(const Gpu &gpu, cudaStream_t stream, const Fetch *fetches) const {
    gpu.launch_on(stream, fetch_experts, grid_of(gpu, BLOCKS_ASIDE), *this, fetches);
}

void Transfer::fetch_unpinned(const Gpu &gpu, const Fetch *fetches, int experts) const {
    std::vector<Fetch> list(experts + 1);
    gpu.copy(list.data(), fetches, list.size() * sizeof(Fetch), cudaMemcpyDeviceToHost);
    gpu.wait();
    for (const Fetch *fetch = list.data(); fetch->expert != LB_NONE; fetch++)
        for (int i = 0; i < part_count; i++) {
            const auto [from, to, vectors] = parts[i];
            gpu.copy(to + fetch->slot * vectors, from + fetch->expert * vectors,
                     vectors * sizeof(uint4), cudaMemcpyDefault); /* Biases lie on the device. */
        }
}
