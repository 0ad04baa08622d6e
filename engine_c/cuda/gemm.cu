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
constexpr size_t RESERVED_SHARED_BYTES = 1024; /* CUDA takes these for each block. */

/* Float tiles are too large for the ring, and a Turing cannot fill it in the background. Such
 * weights are only brought to the L2 cache ahead of their turn. */
__host__ __device__ constexpr bool stages_weights(Form form, bool on_turing) {
    return form == BYTES && !on_turing;
}

/* A stage holds a record of each row, and then a tile of each strip. Returns a record's place in
 * 16-byte vectors. The gap after each pair puts the scales of even rows in different banks. */
__host__ __device__ constexpr int record_at(Form form, int row) {
    return row * record_bytes(form) / 16 + row / 2;
}

struct SharedMemory {
    const uint4 *records[MAX_GROUP_ROWS]; /* of each row, in global memory */

    DEVICE uint4 *stage(const MatmulArgs &args, int index) {
        return (uint4 *)((uint8_t *)(this + 1) + index * args.stage_bytes);
    }
};

/* A warp's place in its block. */
template <int M, int N> struct WarpPlace {
    int first_slot; /* among the panel's strips */
    int first_row;

    DEVICE explicit WarpPlace(const MatmulArgs &args) {
        const int team_warps = args.panel_strips / M;
        first_slot = warp_id() % team_warps * M;
        first_row = warp_id() / team_warps * 8 * N;
    }
};

/* Fills the ring's stages in turn. It runs ahead of the sums, and on into the next panel. */
template <int TYPE, int M, int N> class Loader {
  public:
    DEVICE Loader(const BlockWork &block_work, WarpPlace<M, N> own_place)
        : work(block_work), place(own_place), panel(work.first_strip) {}

    DEVICE void fill_next_stage() {
        const MatmulArgs &args = work.args;
        if (panel < work.end_strip) {
            uint4 *stage = shared<SharedMemory>()->stage(args, next_stage);
            if (place.first_row == 0) copy_weights(stage + weights_at(args));
            copy_inputs(stage);
            next_stage = next_stage + 1 < args.stages ? next_stage + 1 : 0;
            if (++tile == args.inputs.tiles) {
                tile = 0;
                panel += args.panel_strips;
            }
        }
        group_copies();
    }

    DEVICE int weights_at(const MatmulArgs &args) const {
        const int rows = ceil_div(args.group_rows, 8 * N) * 8 * N;
        return record_at(FORM, rows) + place.first_slot * TILE_VECTORS;
    }

  private:
    static constexpr Form FORM = FORM_FOR<TYPE>;
    static constexpr int TILE_VECTORS = TILE_BYTES<TYPE> / 16;
    static constexpr int RECORD_VECTORS = record_bytes(FORM) / 16;

    const BlockWork &work;
    const WarpPlace<M, N> place;
    int panel, tile = 0, next_stage = 0;
    const uint4 *weights[M] = {};

    DEVICE void copy_weights(uint4 *to) {
        UNROLL
        for (int m = 0; m < M; m++) {
            const int strip = panel + place.first_slot + m;
            weights[m] = tile ? weights[m] + TILE_VECTORS : (const uint4 *)work.tiles(strip);
            if (strip >= work.end_strip) continue;
            if (!stages_weights(FORM, is_turing())) {
                prefetch_bytes(weights[m], TILE_BYTES<TYPE>, lane_id(), WARP);
                continue;
            }
            UNROLL
            for (int i = 0; i < TILE_VECTORS; i += WARP)
                if (i + WARP <= TILE_VECTORS || i + lane_id() < TILE_VECTORS)
                    start_copy(to + m * TILE_VECTORS + lane_id() + i, weights[m] + lane_id() + i);
        }
    }

    /* The records of rows past the group's last hold anything, and their sums are dropped. */
    DEVICE void copy_inputs(uint4 *stage) const {
        const int part = thread_id() % THREADS_PER_RECORD;
        KEEP_LOOP
        for (int row = thread_id() / THREADS_PER_RECORD; row < work.group.count;
             row += thread_count() / THREADS_PER_RECORD) {
            const uint4 *from = shared<SharedMemory>()->records[row] + tile * RECORD_VECTORS + part;
            uint4 *to = stage + record_at(FORM, row) + part;
            UNROLL
            for (int i = 0; i < RECORD_VECTORS; i += THREADS_PER_RECORD)
                start_copy(to + i, from + i);
        }
    }
};

template <int TYPE, int M, int N, int MAX_WARPS>
__global__ __launch_bounds__(MAX_WARPS *WARP,
                             1) void gemm(const __grid_constant__ MatmulArgs args) {
    constexpr Form FORM = FORM_FOR<TYPE>;
    const BlockWork work(args, block_id());
    if (!work.group.count) return;
    SharedMemory &smem = *shared<SharedMemory>();
    for (int row = thread_id(); row < work.group.count; row += thread_count())
        smem.records[row] = (const uint4 *)args.inputs.record(FORM, work.input_row(row), 0);
    __syncthreads();

    const WarpPlace<M, N> place(args);
    Loader<TYPE, M, N> loader(work, place);
    KEEP_LOOP
    for (int i = 1; i < args.stages; i++) loader.fill_next_stage();

    int turn = -1;
    KEEP_LOOP
    for (int panel = work.first_strip; panel < work.end_strip; panel += args.panel_strips) {
        const int first_strip = panel + place.first_slot;
        const bool has_work = first_strip < work.end_strip && place.first_row < work.group.count;
        const uint8_t *strips[M];
        UNROLL
        for (int m = 0; m < M; m++) strips[m] = work.tiles(first_strip + m);

        float totals[M][N][4] = {};
        KEEP_LOOP
        for (int first = 0; first < args.inputs.tiles; first += args.tiles_per_split()) {
            const int end = imin(first + args.tiles_per_split(), args.inputs.tiles);
            float sums[M][N][4] = {};
            KEEP_LOOP
            for (int at = first; at < end; at++) {
                await_groups(args.stages - 2);
                __syncthreads(); /* This stage is full, and the one before it is free. */
                loader.fill_next_stage();
                turn = turn + 1 < args.stages ? turn + 1 : 0;
                if (!has_work) continue;

                const uint4 *stage = smem.stage(args, turn);
                const uint8_t *staged = (const uint8_t *)(stage + loader.weights_at(args));
                Tile<TYPE> tiles[M];
                UNROLL
                for (int m = 0; m < M; m++) {
                    if (stages_weights(FORM, is_turing()))
                        tiles[m].load(staged + m * TILE_BYTES<TYPE>, SHARED_MEMORY);
                    else tiles[m].load(strips[m] + at * TILE_BYTES<TYPE>);
                }
                const auto record = [&](int n, int role) {
                    const int own = record_at(FORM, place.first_row + row_for(role));
                    return (const uint8_t *)(stage + own + record_at(FORM, 8 * n));
                };
                multiply_tiles(tiles, record, sums);
            }
            UNROLL
            for (int i = 0; i < M * N * 4; i++)
                totals[i / 4 / N][i / 4 % N][i % 4] += sums[i / 4 / N][i / 4 % N][i % 4];
        }

        /* The sums take the place of the last stage, which is not refilled before the next turn. */
        const PanelSums sums(work, smem.stage(args, turn), 1);
        __syncthreads();
        UNROLL
        for (int i = 0; i < M * N; i++)
            sums.put(0, place.first_slot + i / N, place.first_row + i % N * 8,
                     totals[i / N][i % N]);
        sums.finish(panel);
    }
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
        const int operands = 16 * record_at(form, teams * warp_rows) + panel_strips * tile_bytes;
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
    args.stage_bytes = stage_bytes(args.panel_strips);
    args.stages = imin((int)(ring_bytes / args.stage_bytes), MAX_STAGES);
    return {block_count(args), args.panel_strips / warp_strips * teams * WARP,
            sizeof(SharedMemory) + (size_t)args.stages * args.stage_bytes};
}

template <int TYPE, int M, int N, int MAX_WARPS> Blocking blocking() {
    return {gemm<TYPE, M, N, MAX_WARPS>, M, 8 * N, MAX_WARPS};
}

/* A tree is bound by memory, and many small warps fit any grid. A prefill is bound by instructions,
 * and a large warp decodes fewer weights and loads fewer inputs for each mma. */
Blocking blocking_for(int type, bool is_large) {
    return for_type(type, [=](auto known) {
        constexpr int TYPE = decltype(known)::value;
        constexpr int LARGE_M = IS_FLOAT<TYPE> ? 1 : 2;
        return is_large ? blocking<TYPE, LARGE_M, 4, 8>() : blocking<TYPE, 1, 2, 16>();
    });
}

} // namespace

MatmulKernel gemm_kernel(const Gpu &gpu, int type, int rows) {
    const GemmLimits limits = rows > MAX_VERIFY_ROWS ? PREFILL_LIMITS[gpu.chosen[LB_KNOB_PREFILL]]
                                                     : VERIFY_LIMITS[gpu.chosen[LB_KNOB_VERIFY]];
    /* Float weights are not staged, so a second team would read them from the L2 cache again. */
    const bool is_large = is_float(type) ? rows > 16 && !gpu.is_turing() : rows > MAX_VERIFY_ROWS;
    Blocking b = blocking_for(type, is_large);
    b.type = type;
    b.on_turing = gpu.is_turing();
    b.teams = is_float(type) ? 1 : ceil_div(imin(rows, limits.rows), b.warp_rows);
    for (b.blocks_per_sm = limits.blocks_per_sm;; b.blocks_per_sm--) {
        const size_t share = (gpu.max_shared_bytes + RESERVED_SHARED_BYTES) / b.blocks_per_sm;
        b.ring_bytes = share - RESERVED_SHARED_BYTES - sizeof(SharedMemory);
        if (b.max_panel_strips()) break;
    }

    MatmulKernel kernel = {"gemm", b.function, b.teams * b.warp_rows, b.max_panel_strips()};
    kernel.lay_out = [b](const Gpu &on, MatmulArgs &args, int unit_strips) {
        return b.lay_out(on, args, unit_strips);
    };
    return kernel;
}
