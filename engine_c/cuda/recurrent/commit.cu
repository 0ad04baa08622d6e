/* Writes the accepted draft rows to the recurrent states, from the logs of the step that verified
 * them. One launch serves the rings of many layers, and one their delta states. */
#include "cuda/recurrent/delta_rule.cuh"

namespace {

constexpr int MAX_LAYERS = 56; /* that fit in a kernel's parameters */
constexpr int THREADS = 128;
constexpr int WARP_COLUMNS = 8; /* of a head's state */
static_assert(MAX_KEY_DIM == 4 * WARP);

template <class Layer> struct Layers {
    Layer at[MAX_LAYERS];
};

struct ConvState {
    Rings rings;
    Rows log;
};

int threads_for(const ConvState &layer) { return layer.rings.channels; }

__host__ __device__ int warps_per_head(const DeltaState &layer) {
    return ceil_div(layer.value_dim, WARP_COLUMNS);
}

int threads_for(const DeltaState &layer) { return layer.heads * warps_per_head(layer) * WARP; }

/* Each thread takes one channel. */
__global__ void commit_rings(const __grid_constant__ Layers<ConvState> layers, const Scan *path,
                             const int *drafts) {
    const ConvState &layer = layers.at[blockIdx.y];
    const Scan scan = *path;
    const int channel = block_id() * THREADS + thread_id();
    if (channel >= layer.rings.channels) return;
    KEEP_LOOP
    for (int i = imax(0, scan.length - layer.rings.length); i < scan.length; i++)
        layer.rings.at(scan.slot, scan.first_position + i)[channel] = layer.log[drafts[i]][channel];
}

/* Each warp takes some columns of one head, and each lane four floats of them. */
__global__ void commit_deltas(const __grid_constant__ Layers<DeltaState> layers, const Scan *path,
                              const int *drafts) {
    const DeltaState &layer = layers.at[blockIdx.y];
    const Scan scan = *path;
    const int warp = block_id() * (THREADS / WARP) + warp_id();
    const int head = warp / warps_per_head(layer);
    const int first = warp % warps_per_head(layer) * WARP_COLUMNS;
    const int count = layer.value_dim - first;
    if (head >= layer.heads || 4 * lane_id() >= layer.padded_keys) return;
    const int key_head = layer.key_head(head);
    const auto stored = [&](int i) { return layer.column(scan.slot, head, first + i) + lane_id(); };

    float4 state[WARP_COLUMNS] = {};
    UNROLL
    for (int i = 0; i < WARP_COLUMNS; i++)
        if (i < count && scan.first_position) state[i] = *stored(i);
    KEEP_LOOP
    for (int row = 0; row < scan.length; row++) {
        const float4 key = layer.logged_key(drafts[row], key_head)[lane_id()];
        const float decay = layer.logged_decays(drafts[row])[head];
        const float *updates = layer.logged_updates(drafts[row], head) + first;
        UNROLL
        for (int i = 0; i < WARP_COLUMNS; i++)
            state[i] = updated(state[i], decay, key, i < count ? updates[i] : 0);
    }
    UNROLL
    for (int i = 0; i < WARP_COLUMNS; i++)
        if (i < count) *stored(i) = state[i];
}

template <class Layer, class Kernel>
void launch_over(Call &c, const char *name, Kernel kernel, const std::vector<Layer> &all) {
    for (int first = 0; first < (int)all.size(); first += MAX_LAYERS) {
        const int count = imin(MAX_LAYERS, (int)all.size() - first);
        Layers<Layer> layers = {};
        int threads = 0;
        for (int i = 0; i < count; i++) {
            layers.at[i] = all[first + i];
            threads = imax(threads, threads_for(layers.at[i]));
        }
        c.launch(name, kernel, {dim3(ceil_div(threads, THREADS), count), THREADS}, layers,
                 c.step.scans, c.step.draft_indices);
    }
}

} // namespace

void commit_states(Program &program, const Step &step, Progress &progress) {
    std::vector<ConvState> convs;
    std::vector<DeltaState> deltas;
    for (const lb_op *op = step.plan.first_op; op < step.plan.end_op; op++) {
        if (op->kind == LB_CONV) {
            const Conv layer = conv_of(Call(program, *op, step, progress));
            convs.push_back({layer.rings, layer.log});
        } else if (op->kind == LB_GATED_DELTA_NET) {
            deltas.push_back(delta_state_of(Call(program, *op, step, progress)));
        }
    }
    Call c(program, *step.plan.first_op, step, progress);
    launch_over(c, "commit_rings", commit_rings, convs);
    launch_over(c, "commit_deltas", commit_deltas, deltas);
}
