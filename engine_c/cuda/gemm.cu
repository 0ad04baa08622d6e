/* The matmul for draft trees and prefill. All the warps of a block work on the same columns, so
 * that they share the inputs. Those reach shared memory through a ring, and so do the weights.
 *
 * A warp multiplies M strips by N n-tiles. A team is the warps that have the same n-tiles. */
#include "cuda/matmul.cuh"
#include "cuda/mma.cuh"
#include "cuda/panel.cuh"

namespace {

constexpr int MAX_GROUP_ROWS = 64;
constexpr int MAX_STAGES = MAX_PENDING_GROUPS + 2;
constexpr int THREADS_PER_RECORD = 4;

/* A wider panel has loads enough in flight by itself, and all of them would overflow the L2 cache.
 */
constexpr int MAX_PREFETCHED_BYTES = 32 << 10;

/* Float tiles are too large for the ring, and a Turing cannot fill it in the background. Such
 * weights are only brought to the L2 cache ahead of their turn. */
__host__ __device__ constexpr bool stages_weights(Form form, bool on_turing) {
    return form == BYTES && !on_turing;
}

/* A stage holds a record of each row, and then a tile of each strip. Returns a record's offset. The
 * gap after each pair puts the scales of even rows in different banks. */
__host__ __device__ constexpr int record_at(Form form, unsigned row) {
    return row * record_bytes(form) + row / 2 * sizeof(uint4);
}

/* The ring follows this in shared memory. */
struct SharedMemory {
    const uint8_t *records[MAX_GROUP_ROWS]; /* of each row, in global memory */
};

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

    DEVICE static uint8_t *ring() { return (uint8_t *)(shared<SharedMemory>() + 1); }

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
                shared<SharedMemory>()->records[row] + tile * record_bytes(FORM),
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

template <int TYPE, int M, int N, int MAX_WARPS>
__global__ __launch_bounds__(MAX_WARPS *WARP) void gemm(const __grid_constant__ MatmulArgs args) {
    const BlockWork work(args, block_id());
    if (!work.group.count) return;
    KEEP_LOOP
    for (int row = thread_id(); row < work.group.count; row += thread_count())
        shared<SharedMemory>()->records[row] =
            args.inputs.record(FORM_FOR<TYPE>, work.input_row(row), 0);
    __syncthreads();
    GemmWarp<TYPE, M, N>(work).run();
}

/* One form of the kernel, and the limits under which it is launched. */
struct Blocking {
    void (*function)(MatmulArgs);
    int warp_strips, warp_rows, max_warps;
    int type = 0;
    int teams = 1, blocks_per_sm = 1;
    bool on_turing = false;
    size_t ring_bytes = 0;

    int stage_bytes(int panel_strips) const {
        const Form form = form_for(type);
        const int tile_bytes = stages_weights(form, on_turing) ? tile_layout(type).bytes() : 0;
        const int operands = record_at(form, teams * warp_rows) + panel_strips * tile_bytes;
        return imax(operands, PanelSums::bytes(teams * warp_rows, panel_strips, 1));
    }

    /* A panel has an even number of strips, for gates. Returns 0 if none fits twice in the ring. */
    int max_panel_strips() const {
        int strips = max_warps / blocks_per_sm / teams * warp_strips / 2 * 2;
        while (strips && 2 * (size_t)stage_bytes(strips) > ring_bytes) strips -= 2;
        return strips;
    }

    Grid lay_out(const Gpu &gpu, MatmulArgs &args, int unit_strips) const;
};

/* Tries grids of a few waves of blocks, and takes the one that ends first. Reading the inputs again
 * for a panel, or starting a block, costs about as much as two strips. */
Grid Blocking::lay_out(const Gpu &gpu, MatmulArgs &args, int unit_strips) const {
    constexpr int MAX_WAVES = 8;
    constexpr int OVERHEAD_STRIPS = 2;
    const int at_once = gpu.multiprocessors * blocks_per_sm;
    const int max_strips = max_panel_strips();
    const int step = imax(unit_strips, warp_strips);
    int64_t least_cost = INT64_MAX;
    for (int waves = 1; waves <= MAX_WAVES; waves++) {
        MatmulArgs tried = args;
        const int blocks_per_group = imax(1, waves * at_once / args.group_count);
        tried.block_strips = (int)round_up(ceil_div(args.strips, blocks_per_group), step);
        const int panels = ceil_div(tried.block_strips, max_strips);
        tried.panel_strips = (int)round_up(ceil_div(tried.block_strips, panels), step);
        const int64_t cost = (int64_t)ceil_div(block_count(tried), at_once) *
                             (tried.block_strips + (panels + 1) * OVERHEAD_STRIPS);
        if (cost >= least_cost) continue;
        least_cost = cost;
        args = tried;
    }
    RingLayout &ring = args.ring;
    ring.weights_at = record_at(form_for(type), teams * warp_rows);
    ring.stage_bytes = stage_bytes(args.panel_strips);
    /* The ring reaches no further than into the next panel. */
    ring.stages =
        std::min({(int)(ring_bytes / ring.stage_bytes), args.inputs.tiles + 1, MAX_STAGES});
    if (!stages_weights(form_for(type), on_turing)) {
        ring.stages = 2;
        ring.prefetches = args.panel_strips * tile_layout(type).bytes() <= MAX_PREFETCHED_BYTES;
    }
    return {block_count(args), args.panel_strips / warp_strips * teams * WARP,
            sizeof(SharedMemory) + (size_t)ring.stages * ring.stage_bytes};
}

template <int TYPE, int M, int N, int MAX_WARPS> Blocking blocking() {
    return {gemm<TYPE, M, N, MAX_WARPS>, M, 8 * N, MAX_WARPS};
}

/* A tree is bound by memory, and many small warps fit any grid. In a prefill, a warp with two
 * strips reads half as much shared memory for each mma, but decodes each weight for half as many
 * rows. That pays unless the type has finer groups or a grid, which make instructions the limit. */
template <int TYPE> Blocking blocking_for(bool is_large) {
    if constexpr (IS_FLOAT<TYPE>)
        return is_large ? blocking<TYPE, 1, 4, 8>() : blocking<TYPE, 1, 2, 8>();
    else if constexpr (IS_GRID<TYPE> || FORMATS[TYPE].group_size < BLOCK)
        return is_large ? blocking<TYPE, 1, 8, 8>() : blocking<TYPE, 1, 2, 16>();
    else return is_large ? blocking<TYPE, 2, 4, 8>() : blocking<TYPE, 1, 2, 16>();
}

} // namespace

MatmulKernel gemm_kernel(const Gpu &gpu, int type, int rows) {
    const GemmLimits limits = rows > MAX_VERIFY_ROWS ? PREFILL_LIMITS[gpu.chosen[LB_KNOB_PREFILL]]
                                                     : VERIFY_LIMITS[gpu.chosen[LB_KNOB_VERIFY]];
    /* Float weights are not staged, so a second team would read them from the L2 cache again. */
    const bool is_large = is_float(type) ? rows > 16 && !gpu.is_turing() : rows > MAX_VERIFY_ROWS;
    Blocking b =
        for_type(type, [=](auto known) { return blocking_for<decltype(known)::value>(is_large); });
    b.type = type;
    b.on_turing = gpu.is_turing();
    b.teams = is_float(type) ? 1 : ceil_div(imin(rows, limits.rows), b.warp_rows);
    for (b.blocks_per_sm = limits.blocks_per_sm;; b.blocks_per_sm--) {
        b.ring_bytes = shared_bytes_per_block(gpu, b.blocks_per_sm) - sizeof(SharedMemory);
        if (b.max_panel_strips()) break;
    }

    MatmulKernel kernel = {"gemm", b.function, b.teams * b.warp_rows, b.max_panel_strips()};
    kernel.lay_out = [b, &gpu](MatmulArgs &args, int unit_strips) {
        return b.lay_out(gpu, args, unit_strips);
    };
    return kernel;
}
