/* Fits the GEMM kernel's blocks, panels and ring to a matmul and a GPU. */
#include "cuda/matmul/gemm.cuh"
#include "cuda/matmul/panel.cuh"

namespace {

constexpr int MAX_STAGES = MAX_PENDING_GROUPS + 2;

/* A wider panel has loads enough in flight by itself, and all of them would overflow the L2 cache.
 */
constexpr int MAX_PREFETCHED_BYTES = 32 << 10;

constexpr int MAX_WAVES = 8; /* of blocks, in the grids that are tried */

/* Starting a block, or reading the inputs again for a panel, is taken to cost this many strips. */
constexpr int OVERHEAD_STRIPS = 2;

struct Blocking {
    const Gpu &gpu;
    int type;
    GemmInstance instance;
    int teams, blocks_per_sm;

    int rows() const { return teams * instance.warp_rows; }
    int tile_bytes() const { return tile_layout(type).bytes(); }
    int weights_at() const { return record_at(form_for(type), rows()); }
    bool holds_weights() const { return stages_weights(form_for(type), gpu.is_turing()); }

    int stage_bytes(int panel_strips) const {
        const int operands = weights_at() + (holds_weights() ? panel_strips * tile_bytes() : 0);
        return imax(operands, PanelSums::bytes(rows(), panel_strips, 1));
    }

    int stages_that_fit(int panel_strips) const {
        const size_t room = gpu.shared_bytes_per_block(blocks_per_sm) - sizeof(RowSources);
        return (int)(room / stage_bytes(panel_strips));
    }

    /* A panel has an even number of strips, for gates. Returns 0 if none leaves two stages. */
    int max_panel_strips() const {
        const int team_warps = instance.max_warps / blocks_per_sm / teams;
        int strips = team_warps * instance.warp_strips / 2 * 2;
        while (strips && stages_that_fit(strips) < 2) strips -= 2;
        return strips;
    }

    /* Takes the grid that should end first. */
    void share_out_strips(MatmulArgs &args, int unit_strips) const {
        const int at_once = gpu.multiprocessors * blocks_per_sm;
        const int step = imax(unit_strips, instance.warp_strips);
        const int widest = max_panel_strips();
        int64_t least_cost = INT64_MAX;
        for (int waves = 1; waves <= MAX_WAVES; waves++) {
            MatmulArgs tried = args;
            const int blocks_per_group = imax(1, waves * at_once / args.group_count);
            tried.block_strips = (int)round_up(ceil_div(args.strips, blocks_per_group), step);
            const int panels = ceil_div(tried.block_strips, widest);
            tried.panel_strips = (int)round_up(ceil_div(tried.block_strips, panels), step);
            const int block_cost = tried.block_strips + (panels + 1) * OVERHEAD_STRIPS;
            const int64_t cost = (int64_t)ceil_div(block_count(tried), at_once) * block_cost;
            if (cost >= least_cost) continue;
            least_cost = cost;
            args = tried;
        }
    }

    RingLayout ring_for(const MatmulArgs &args) const {
        RingLayout ring = {2, stage_bytes(args.panel_strips), weights_at(), false};
        /* The ring reaches no further than into the next panel. */
        const int longest = imin(args.inputs.tiles + 1, MAX_STAGES);
        if (holds_weights()) ring.stages = imin(stages_that_fit(args.panel_strips), longest);
        else ring.prefetches = args.panel_strips * tile_bytes() <= MAX_PREFETCHED_BYTES;
        return ring;
    }

    Grid operator()(MatmulArgs &args, int unit_strips) const {
        share_out_strips(args, unit_strips);
        args.ring = ring_for(args);
        const int warps = args.panel_strips / instance.warp_strips * teams;
        const size_t ring_bytes = (size_t)args.ring.stages * args.ring.stage_bytes;
        return {block_count(args), warps * WARP, sizeof(RowSources) + ring_bytes};
    }
};

/* Float weights are not staged, so a second team would read them from the L2 cache again. A large
 * warp's halves do not fit twice in a Turing's shared memory. */
Blocking blocking_for_floats(const Gpu &gpu, int type, int rows) {
    const bool is_large = rows > gemm_instance(type, false).warp_rows && !gpu.is_turing();
    return {gpu, type, gemm_instance(type, is_large), 1, 1};
}

Blocking blocking_for_integers(const Gpu &gpu, int type, int rows) {
    const bool is_large = rows > MAX_VERIFY_ROWS;
    const VerifyChoice verify = VERIFY_CHOICES[gpu.chosen[LB_KNOB_VERIFY]];
    const PrefillChoice prefill = PREFILL_CHOICES[gpu.chosen[LB_KNOB_PREFILL]];
    const GemmInstance instance = gemm_instance(type, is_large);
    const int teams = ceil_div(is_large ? imin(rows, prefill.rows) : rows, instance.warp_rows);
    const int blocks_per_sm = is_large ? prefill.blocks_per_sm : verify.blocks_per_sm;
    Blocking blocking = {gpu, type, instance, teams, blocks_per_sm};
    if (!blocking.max_panel_strips()) blocking.blocks_per_sm = 1;
    return blocking;
}

} // namespace

MatmulKernel gemm_kernel(const Gpu &gpu, int type, int rows) {
    const Blocking blocking = is_float(type) ? blocking_for_floats(gpu, type, rows)
                                             : blocking_for_integers(gpu, type, rows);
    MatmulKernel kernel = {"gemm", blocking.instance.function};
    kernel.group_rows = blocking.rows();
    kernel.max_panel_strips = blocking.max_panel_strips();
    kernel.lay_out = blocking;
    return kernel;
}
