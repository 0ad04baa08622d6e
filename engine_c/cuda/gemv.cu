/* The matmul for up to eight rows. Memory is the limit, so warps split the columns, and each
 * streams its own tiles. */
#include "cuda/matmul.cuh"
#include "cuda/mma.cuh"
#include "cuda/panel.cuh"

namespace {

constexpr int PANEL_STRIPS = 4;

/* Blocks that need not encode their input stay this short, so that the GPU can even them out. */
constexpr int SHORT_BLOCK_STRIPS = 2 * PANEL_STRIPS;

/* The whole block encodes one row, and writes it to `normalized` too if that is not null. This is
 * compiled once for all the types. */
__device__ __attribute__((noinline)) void encode_row(const float *x, int width, Norm norm,
                                                     float *normalized, EncodedInput to, int row) {
    const auto raw = [&](int i) { return __ldg(x + i); };
    float scale = 1;
    if (norm.weights) {
        prefetch_bytes(norm.weights, width * (int)sizeof(float), thread_id(), thread_count());
        scale = norm.scale_in_block(raw, shared<float>());
    }
    KEEP_LOOP
    for (int tile = warp_id(); tile < to.tiles; tile += warp_count())
        encode_tile(to, row, tile, width, [&](int i) {
            const float value = norm.weights ? norm.normalized(raw(i), scale, i) : raw(i);
            if (normalized) normalized[i] = value;
            return value;
        });
}

DEVICE void publish_normalized_rows(const MatmulArgs &args) {
    const RawInput &raw = args.raw;
    KEEP_LOOP
    for (int row = 0; row < args.rows; row++)
        encode_row(raw.floats[row], raw.floats.width, raw.norm, raw.normalized[row], args.inputs,
                   row);
}

/* Encodes the group's rows into shared memory, where they follow the sums. */
DEVICE EncodedInput encode_own_rows(const BlockWork &work, Form form) {
    const MatmulArgs &args = work.args;
    EncodedInput own = {{}, args.inputs.tiles};
    own.forms[form] =
        shared<uint8_t>() + PanelSums::bytes(args.group_rows, PANEL_STRIPS, warp_count());
    KEEP_LOOP
    for (int row = 0; row < work.group.count; row++)
        encode_row(args.raw.floats[work.input_row(row)], args.raw.floats.width, args.raw.norm,
                   nullptr, own, row);
    __syncthreads();
    return own;
}

template <int TYPE>
__global__ __launch_bounds__(WARP *K_SPLITS, 2) void gemv(const __grid_constant__ MatmulArgs args) {
    constexpr Form FORM = FORM_FOR<TYPE>;
    const int block = block_id() - (args.raw.norm.weights ? 1 : 0);
    if (block < 0) return publish_normalized_rows(args);
    const BlockWork work(args, block);
    if (!work.group.count) return;

    const int first = warp_id() * args.tiles_per_split();
    const int end = imin(first + args.tiles_per_split(), args.inputs.tiles);
    const uint8_t *weights = work.tiles(work.first_strip) + first * TILE_BYTES<TYPE>;
    const bool is_raw = args.raw.floats.data;
    /* Memory stays busy while the input is encoded. */
    if (is_raw) prefetch_bytes(weights, TILE_BYTES<TYPE>, lane_id(), WARP);
    const EncodedInput inputs = is_raw ? encode_own_rows(work, FORM) : args.inputs;

    Tile<TYPE> tile[1];
    tile[0].load(weights);
    const uint8_t *records[ROLES];
    UNROLL
    for (int role = 0; role < ROLES; role++) {
        const int row = imin(row_for(role), work.group.count - 1);
        records[role] = inputs.record(FORM, is_raw ? row : work.input_row(row), 0);
    }

    const PanelSums panel(work, shared<float>(), warp_count());
    KEEP_LOOP
    for (int strip = work.first_strip; strip < work.end_strip; strip++) {
        const bool is_last = strip + 1 == work.end_strip;
        const uint8_t *next_strip = work.tiles(strip + 1) + first * TILE_BYTES<TYPE>;
        float sums[1][1][4] = {};
        KEEP_LOOP
        for (int at = first; at < end; at++) {
            multiply_tiles(
                tile, [&](int, int role) { return records[role] + at * record_bytes(FORM); }, sums);
            /* The next strip's first tile is in flight while a panel is finished. */
            weights = at + 1 < end ? weights + TILE_BYTES<TYPE> : next_strip;
            if (at + 1 < end || !is_last) tile[0].load(weights);
        }
        const int slot = (strip - work.first_strip) % PANEL_STRIPS;
        panel.put(warp_id(), slot, 0, sums[0][0]);
        if (slot + 1 < PANEL_STRIPS && !is_last) continue;
        panel.finish(strip - slot);
        __syncthreads();
    }
}

} // namespace

MatmulKernel gemv_kernel(int type) {
    MatmulKernel kernel = {"gemv"};
    kernel.function = for_type(type, [](auto known) { return &gemv<decltype(known)::value>; });
    kernel.group_rows = GEMV_ROWS;
    kernel.max_panel_strips = PANEL_STRIPS;
    kernel.lay_out = [type](const Gpu &gpu, MatmulArgs &args, int unit_strips) {
        const int splits = ceil_div(args.inputs.tiles, args.tiles_per_split());
        const int extra_blocks = args.raw.norm.weights ? 1 : 0;
        const int warps = gpu.multiprocessors * GEMV_WARPS_PER_SM[gpu.chosen[LB_KNOB_GEMV]];
        const int blocks_per_group = imax(1, (warps / splits - extra_blocks) / args.group_count);
        args.panel_strips = PANEL_STRIPS;
        args.block_strips = (int)round_up(ceil_div(args.strips, blocks_per_group), unit_strips);

        size_t shared_bytes = PanelSums::bytes(args.group_rows, PANEL_STRIPS, splits);
        if (args.raw.floats.data)
            shared_bytes += encoded_bytes(form_for(type), args.group_rows, args.inputs.tiles);
        else args.block_strips = imin(args.block_strips, SHORT_BLOCK_STRIPS);
        return Grid{block_count(args) + extra_blocks, splits * WARP, shared_bytes};
    };
    return kernel;
}
