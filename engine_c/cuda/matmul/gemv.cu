/* The matmul for up to eight rows. Memory is the limit, so warps split the columns, and each
 * streams its own tiles to its registers. */
#include "cuda/matmul/matmul.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/panel.cuh"

namespace {

constexpr int MAX_ROWS_IN_GROUP = 8; /* one n-tile */
constexpr int PANEL_STRIPS = 4;
constexpr int RESIDENT_WARPS = 16; /* on a multiprocessor */

/* Blocks that need not encode their input stay this short, so that the GPU can even them out. */
constexpr int SHORT_BLOCK_STRIPS = 2 * PANEL_STRIPS;

/* The whole block encodes one row, and writes it to `normalized` too if that is not null. This has
 * two callers in each type's kernel, so it is not inlined. */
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

/* A load from the L1 cache queues behind the weights in flight, so inputs are read from shared
 * memory. Halves are too large for that, and are loaded side by side with their weights anyway. */
__host__ __device__ bool stages_inputs(Form form, const MatmulArgs &args) {
    return form == BYTES || args.raw.floats.data;
}

/* Starts to bring the group's rows to shared memory, where they follow the sums. */
DEVICE EncodedInput stage_inputs(const BlockWork &work, Form form) {
    const MatmulArgs &args = work.args;
    const RawInput &raw = args.raw;
    EncodedInput staged = {{}, args.inputs.tiles};
    staged.forms[form] =
        shared<uint8_t>() + PanelSums::bytes(args.group_rows, PANEL_STRIPS, warp_count());
    const int vectors = staged.tiles * record_bytes(form) / (int)sizeof(uint4);
    KEEP_LOOP
    for (int row = 0; row < work.group.count; row++) {
        const int source = work.input_row(row);
        if (raw.floats.data) {
            encode_row(raw.floats[source], raw.floats.width, raw.norm, nullptr, staged, row);
            continue;
        }
        KEEP_LOOP
        for (int i = thread_id(); i < vectors; i += thread_count())
            start_copy((uint4 *)staged.record(form, row, 0) + i,
                       (const uint4 *)args.inputs.record(form, source, 0) + i);
    }
    group_copies();
    return staged;
}

/* The bound leaves registers for RESIDENT_WARPS, which belong to two blocks or more. */
template <int TYPE>
__global__ __launch_bounds__(WARP *K_SPLITS,
                             RESIDENT_WARPS /
                                 K_SPLITS) void gemv(const __grid_constant__ MatmulArgs args) {
    constexpr Form FORM = FORM_FOR<TYPE>;
    const int block = block_id() - (args.raw.norm.weights ? 1 : 0);
    if (block < 0) return publish_normalized_rows(args);
    const BlockWork work(args, block);
    if (!work.group.count) return;

    const int first = warp_id() * args.tiles_per_split();
    const int end = imin(first + args.tiles_per_split(), args.inputs.tiles);
    const unsigned split_at = first * TILE_BYTES<TYPE>; /* within a strip */
    const uint8_t *weights = work.tiles<TYPE>(work.first_strip) + split_at;
    /* Memory stays busy while the input is encoded. */
    if (args.raw.floats.data) prefetch_bytes(weights, TILE_BYTES<TYPE>, lane_id(), WARP);
    const bool is_staged = stages_inputs(FORM, args);
    const EncodedInput inputs = is_staged ? stage_inputs(work, FORM) : args.inputs;
    Tile<TYPE> tile[1];
    tile[0].load(weights);
    await_groups(0);
    __syncthreads();

    const uint8_t *records[ROLES];
    UNROLL
    for (int role = 0; role < ROLES; role++) {
        const int row = imin(row_for(role), work.group.count - 1);
        records[role] = inputs.record(FORM, is_staged ? row : work.input_row(row), 0);
    }
    const PanelSums panel(work, shared<float>(), warp_count());
    KEEP_LOOP
    for (int strip = work.first_strip; strip < work.end_strip; strip++) {
        const bool is_last = strip + 1 == work.end_strip;
        const uint8_t *next_strip = work.tiles<TYPE>(strip + 1) + split_at;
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

int splits_of(int tiles) { return ceil_div(tiles, ceil_div(tiles, K_SPLITS)); }

size_t shared_bytes_for(Form form, int rows, int tiles, bool is_staged) {
    const size_t sums = PanelSums::bytes(rows, PANEL_STRIPS, splits_of(tiles));
    return sums + (is_staged ? encoded_bytes(form, rows, tiles) : 0);
}

Grid lay_out(const Gpu &gpu, Form form, MatmulArgs &args, int unit_strips) {
    const int splits = splits_of(args.inputs.tiles);
    const int extra_blocks = args.raw.norm.weights ? 1 : 0;
    const int at_once = gpu.multiprocessors * (RESIDENT_WARPS / splits);
    const int blocks = at_once * GEMV_WAVES[gpu.chosen[LB_KNOB_GEMV]] - extra_blocks;
    const int blocks_per_group = imax(1, blocks / args.group_count);
    args.panel_strips = PANEL_STRIPS;
    args.block_strips = (int)round_up(ceil_div(args.strips, blocks_per_group), unit_strips);
    if (!args.raw.floats.data) args.block_strips = imin(args.block_strips, SHORT_BLOCK_STRIPS);
    return {block_count(args) + extra_blocks, splits * WARP,
            shared_bytes_for(form, args.group_rows, args.inputs.tiles, stages_inputs(form, args))};
}

} // namespace

MatmulKernel gemv_kernel(const Gpu &gpu, int type, int tiles) {
    const Form form = form_for(type);
    const size_t room = gpu.shared_bytes_per_block(RESIDENT_WARPS / splits_of(tiles));
    const int rows_that_fit =
        imin(MAX_ROWS_IN_GROUP, (int)(room / shared_bytes_for(form, 1, tiles, true)));
    MatmulKernel kernel = {"gemv"};
    kernel.function = for_type(type, [](auto known) { return &gemv<decltype(known)::value>; });
    kernel.group_rows = form == BYTES ? rows_that_fit : MAX_ROWS_IN_GROUP;
    kernel.max_raw_rows = rows_that_fit;
    kernel.max_panel_strips = PANEL_STRIPS;
    kernel.lay_out = [&gpu, form](MatmulArgs &args, int unit_strips) {
        return lay_out(gpu, form, args, unit_strips);
    };
    return kernel;
}
