#include "cuda/matmul/gemm.cuh"

#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/panel.cuh"

namespace {

constexpr int THREADS_PER_RECORD = 4;

/* The threads numbered 0 to THREADS - 1 start to copy these bytes to shared memory. */
template <int SIZE, int THREADS>
DEVICE void start_copies(uint8_t *to, const uint8_t *from, unsigned thread) {
    constexpr int VECTORS = SIZE / sizeof(uint4);
    uint4 *own_to = (uint4 *)to + thread;
    const uint4 *own_from = (const uint4 *)from + thread;
    UNROLL
    for (int i = 0; i < VECTORS; i += THREADS)
        if (i + THREADS <= VECTORS || i + thread < VECTORS) start_copy(own_to + i, own_from + i);
}

template <int TYPE, int M, int N> class GemmWarp {
  public:
    DEVICE explicit GemmWarp(const BlockWork &block_work) : work(block_work), args(work.args) {
        const int team_warps = args.panel_strips / M;
        first_slot = warp_id() % team_warps * M;
        first_row = warp_id() / team_warps * 8 * N;
    }

    DEVICE void run() {
        Strips strips = strips_in(work.first_strip);
        KEEP_LOOP
        for (int tile = 0; tile + 1 < args.ring.stages; tile++) {
            fill_stage(tile * args.ring.stage_bytes, tile, strips);
            group_copies();
        }
        stage = (args.ring.stages - 1) * args.ring.stage_bytes;
        KEEP_LOOP
        for (int panel = work.first_strip; panel < work.end_strip; panel += args.panel_strips) {
            const Strips next = strips_in(panel + args.panel_strips);
            Sums totals = {};
            KEEP_LOOP
            for (int first = 0; first < args.inputs.tiles; first += args.tiles_per_split())
                add_split(first, strips, next, totals);
            finish(panel, totals);
            strips = next;
        }
    }

  private:
    static constexpr Form FORM = FORM_FOR<TYPE>;
    using Sums = float[M][N][4];

    /* The warp's strips of one panel. */
    struct Strips {
        const uint8_t *tiles[M];
        bool has_panel; /* The block has the panel. */
        bool exist;     /* A last panel may be too narrow to give each warp some. */
    };

    const BlockWork &work;
    const MatmulArgs &args;
    int first_slot; /* among a panel's strips */
    int first_row;
    int stage; /* the offset of the one that was last multiplied */

    DEVICE static uint8_t *ring() { return (uint8_t *)(shared<RowSources>() + 1); }

    DEVICE uint8_t *staged_tile(int in_stage, int m) const {
        return ring() + in_stage + args.ring.weights_at + (first_slot + m) * TILE_BYTES<TYPE>;
    }

    DEVICE Strips strips_in(int panel) const {
        Strips strips = {{}, panel < work.end_strip, panel + first_slot < work.end_strip};
        UNROLL
        for (int m = 0; m < M; m++) strips.tiles[m] = work.tiles<TYPE>(panel + first_slot + m);
        return strips;
    }

    /* The records of rows past the group's last hold anything, and their sums are dropped. */
    DEVICE void fill_stage(int to_stage, int tile, Strips strips) const {
        if (!strips.has_panel) return;
        UNROLL
        for (int m = 0; m < M && first_row == 0 && strips.exist; m++) {
            const uint8_t *weights = strips.tiles[m] + tile * TILE_BYTES<TYPE>;
            if (stages_weights(FORM, is_turing()))
                start_copies<TILE_BYTES<TYPE>, WARP>(staged_tile(to_stage, m), weights, lane_id());
            else if (args.ring.prefetches)
                prefetch_bytes(weights, TILE_BYTES<TYPE>, lane_id(), WARP);
        }
        KEEP_LOOP
        for (int row = thread_id() / THREADS_PER_RECORD; row < work.group.count;
             row += thread_count() / THREADS_PER_RECORD)
            start_copies<record_bytes(FORM), THREADS_PER_RECORD>(
                ring() + to_stage + record_at(FORM, row),
                shared<RowSources>()->records[row] + tile * record_bytes(FORM),
                thread_id() % THREADS_PER_RECORD);
    }

    /* Waits for the stage of this tile, and refills the one before, perhaps for the next panel. */
    DEVICE void advance_ring(int tile, const Strips &strips, const Strips &next) {
        await_groups(args.ring.stages - 2);
        __syncthreads();
        const int ahead = tile + args.ring.stages - 1;
        const bool is_in_panel = ahead < args.inputs.tiles;
        Strips source = next;
        if (is_in_panel) source = strips;
        fill_stage(stage, is_in_panel ? ahead : ahead - args.inputs.tiles, source);
        group_copies();
        stage += args.ring.stage_bytes;
        if (stage == args.ring.stages * args.ring.stage_bytes) stage = 0;
    }

    DEVICE void add_split(int first, const Strips &strips, const Strips &next, Sums &totals) {
        const int end = imin(first + args.tiles_per_split(), args.inputs.tiles);
        Sums sums = {};
        KEEP_LOOP
        for (int tile = first; tile < end; tile++) {
            advance_ring(tile, strips, next);
            if (!strips.exist || first_row >= work.group.count) continue;
            Tile<TYPE> tiles[M];
            UNROLL
            for (int m = 0; m < M; m++) {
                if (stages_weights(FORM, is_turing()))
                    tiles[m].load(staged_tile(stage, m), SHARED_MEMORY);
                else tiles[m].load(strips.tiles[m] + tile * TILE_BYTES<TYPE>);
            }
            const auto record = [&](int n, int role) {
                return ring() + stage + record_at(FORM, first_row + row_for(role)) +
                       record_at(FORM, 8 * n);
            };
            multiply_tiles(tiles, record, sums);
        }
        UNROLL
        for (int i = 0; i < M * N * 4; i++)
            totals[i / 4 / N][i / 4 % N][i % 4] += sums[i / 4 / N][i / 4 % N][i % 4];
    }

    /* The sums take the place of the last stage, which is not refilled before the next barrier. */
    DEVICE void finish(int panel, const Sums &totals) const {
        const PanelSums sums(work, ring() + stage, 1);
        __syncthreads();
        UNROLL
        for (int i = 0; i < M * N; i++)
            sums.put(0, first_slot + i / N, first_row + i % N * 8, totals[i / N][i % N]);
        sums.finish(panel);
    }
};

/* Told that one block is enough, ptxas plans the largest warps to their last register, and spills.
 * Told nothing, it spills the others, to make room for more blocks. */
template <int TYPE, int M, int N, int MAX_WARPS>
__global__ __launch_bounds__(MAX_WARPS *WARP,
                             M *N < 8 ? 1 : 0) void gemm(const __grid_constant__ MatmulArgs args) {
    const BlockWork work(args, block_id());
    if (!work.group.count) return;
    KEEP_LOOP
    for (int row = thread_id(); row < work.group.count; row += thread_count())
        shared<RowSources>()->records[row] =
            args.inputs.record(FORM_FOR<TYPE>, work.input_row(row), 0);
    __syncthreads();
    GemmWarp<TYPE, M, N>(work).run();
}

template <int TYPE, int M, int N, int MAX_WARPS> GemmInstance instance() {
    return {gemm<TYPE, M, N, MAX_WARPS>, M, 8 * N, MAX_WARPS};
}

/* A tree is bound by memory, and many small warps fit any grid. In a prefill, a warp with two
 * strips reads half as much shared memory for each mma, but decodes each weight for half as many
 * rows. That pays unless the type has finer groups or a grid, which make instructions the limit. */
template <int TYPE> GemmInstance instance_for(bool is_large) {
    if constexpr (IS_FLOAT<TYPE>)
        return is_large ? instance<TYPE, 1, 4, 8>() : instance<TYPE, 1, 2, 8>();
    else if constexpr (IS_GRID<TYPE> || FORMATS[TYPE].group_size < BLOCK)
        return is_large ? instance<TYPE, 1, 8, 8>() : instance<TYPE, 1, 2, 16>();
    else return is_large ? instance<TYPE, 2, 4, 8>() : instance<TYPE, 1, 2, 16>();
}

} // namespace

GemmInstance gemm_instance(int type, bool is_large) {
    return for_type(type,
                    [=](auto known) { return instance_for<decltype(known)::value>(is_large); });
}
