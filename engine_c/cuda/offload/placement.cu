/* Decides on the device which experts lie in a pool. A miss has to land in some slot, so it takes
 * that of the least used expert and stays there. A rare expert is thus the next to go, and a common
 * one never crosses the bus a second time to be promoted. */
#include "cuda/call.cuh"

namespace {

constexpr int MAX_THREADS = 256;
constexpr int SLOTS_PER_THREAD = 4;

/* A use counts half after this many tokens. benchmarks/expert_cache.py models the rule. */
constexpr double HALF_LIFE = 64;

/* The block's shared memory. */
struct Wishes {
    static constexpr int WARPS = MAX_THREADS / WARP;

    sort_key *scratch; /* [WARPS] */
    int *missing_count;
    int *uses;    /* by expert of the layer; above 0 if it is wanted */
    int *missing; /* those that are wanted and have no slot */

    static size_t bytes(int experts) {
        return WARPS * sizeof(sort_key) + (1 + 2 * (size_t)experts) * sizeof(int);
    }

    DEVICE explicit Wishes(int experts)
        : scratch(shared<sort_key>()), missing_count((int *)(scratch + WARPS)),
          uses(missing_count + 1), missing(uses + experts) {
        for (int i = thread_id(); i < 1 + experts; i += thread_count()) missing_count[i] = 0;
        __syncthreads();
    }
};

/* Returns the least used expert that may go, or LB_NONE. */
DEVICE int choose_victim(const Placement &placement, const Wishes &wishes, Forecast forecast) {
    const PoolTables &pool = placement.pool;
    sort_key best = 0;
    UNROLL_4
    for (int slot = thread_id(); slot < pool.slots; slot += thread_count()) {
        const int expert = pool.expert_in[slot];
        const float count = pool.counts[expert];
        const bool is_wanted =
            placement.layer.has(expert) && wishes.uses[expert - placement.layer.first];
        const bool stays = is_wanted || forecast.busy.has(expert) || count > forecast.evicts_up_to;
        best = Max()(best, stays ? 0 : sort_key_of(-count, expert));
    }
    best = block_reduce(best, Max(), wishes.scratch);
    return best ? index_in(best) : LB_NONE;
}

/* Finds slots for the wanted experts that have none, and returns for how many it has. */
DEVICE int place(const Placement &placement, const Wishes &wishes, Forecast forecast) {
    const PoolTables &pool = placement.pool;
    const ExpertRange layer = placement.layer;
    for (int i = thread_id(); i < layer.count; i += thread_count())
        if (wishes.uses[i] && pool.slot_of[layer.first + i] == LB_NONE)
            wishes.missing[atomicAdd(wishes.missing_count, 1)] = i;
    int filled = *pool.filled;
    __syncthreads();

    int placed = 0;
    for (; placed < *wishes.missing_count; placed++) {
        const bool is_full = filled == pool.slots;
        const int victim = is_full ? choose_victim(placement, wishes, forecast) : LB_NONE;
        if (is_full && victim == LB_NONE) break;
        if (thread_id() == 0) {
            const Fetch fetch = {wishes.missing[placed], is_full ? pool.slot_of[victim] : filled};
            if (is_full) pool.slot_of[victim] = LB_NONE;
            pool.slot_of[layer.first + fetch.expert] = fetch.slot;
            pool.expert_in[fetch.slot] = layer.first + fetch.expert;
            placement.fetches[placed] = fetch;
        }
        if (!is_full) filled++;
        __syncthreads();
    }
    if (thread_id() == 0) {
        *pool.filled = filled;
        placement.fetches[placed] = {LB_NONE, LB_NONE};
        placement.stats->fetched_bytes += placed * placement.expert_bytes;
    }
    return placed;
}

/* A pool has room for a whole layer, so every chosen expert gets a slot. `gain` is the weight of
 * the step's rows in the moving averages. */
__global__ void place_chosen_experts(Placement placement, Rows routes, int rows, float gain,
                                     bool counts_hits) {
    const ExpertRange layer = placement.layer;
    const Wishes wishes(layer.count);
    const int top_k = routes.width / 2;
    for (int pair = thread_id(); pair < rows * top_k; pair += thread_count())
        atomicAdd(wishes.uses + expert_at(routes[pair / top_k], pair % top_k, layer.count), 1);
    __syncthreads();

    int chosen = 0;
    for (int i = thread_id(); i < layer.count; i += thread_count()) {
        float &count = placement.pool.counts[layer.first + i];
        count += gain * ((float)wishes.uses[i] / (float)rows - count);
        if (wishes.uses[i]) chosen++;
    }
    chosen = block_reduce(chosen, Sum(), (int *)wishes.scratch);
    const int misses = place(placement, wishes, {0, INFINITY, {}});
    if (thread_id() != 0 || !counts_hits) return;
    placement.stats->hits += chosen - misses;
    placement.stats->misses += misses;
}

__global__ void place_likely_experts(Placement placement, Forecast forecast) {
    const ExpertRange layer = placement.layer;
    const Wishes wishes(layer.count);
    for (int i = thread_id(); i < layer.count; i += thread_count())
        wishes.uses[i] = placement.pool.counts[layer.first + i] > forecast.wants_above;
    place(placement, wishes, forecast);
}

Grid grid_for(const Placement &placement) {
    const int warps = ceil_div(placement.pool.slots, SLOTS_PER_THREAD * WARP);
    return {1, imin(MAX_THREADS, warps * WARP), Wishes::bytes(placement.layer.count)};
}

} // namespace

void place_chosen(Call &ctx, const Placement &placement, bool counts_hits) {
    const float gain = (float)(1 - exp2(-ctx.rows / HALF_LIFE));
    ctx.launch("place_chosen_experts", place_chosen_experts, grid_for(placement), placement,
               ctx.in[1], ctx.rows, gain, counts_hits);
}

void place_likely(Call &ctx, const Placement &placement, Forecast forecast) {
    ctx.launch("place_likely_experts", place_likely_experts, grid_for(placement), placement,
               forecast);
}
