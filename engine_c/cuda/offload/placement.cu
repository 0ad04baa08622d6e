/* Decides on the device which experts lie in a pool. A miss has to land in some slot, so it takes
 * that of the least used expert and stays there. A rare expert is thus the next to go, and a common
 * one never crosses the bus a second time to be promoted. */
#include "cuda/call.cuh"

namespace {

constexpr int MAX_THREADS = 256;
constexpr int SLOTS_AT_ONCE = 4; /* that a thread looks at */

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

/* Gives a slot to the expert that is `index` in the list of the missing. */
DEVICE void give_slot(const Placement &placement, const Wishes &wishes, int index, int slot) {
    const int expert = wishes.missing[index];
    placement.pool.slot_of[placement.layer.first + expert] = slot;
    placement.pool.expert_in[slot] = placement.layer.first + expert;
    placement.fetches[index] = {expert, slot};
}

/* Each thread looks after some slots. This ranks their least used expert that may go, or is 0. */
DEVICE sort_key own_victim(const Placement &placement, const Wishes &wishes, Forecast forecast) {
    const PoolTables &pool = placement.pool;
    sort_key best = 0;
    KEEP_LOOP
    for (int first = thread_id(); first < pool.slots; first += SLOTS_AT_ONCE * thread_count()) {
        /* The loads come first, or each would wait for the one before. */
        int experts[SLOTS_AT_ONCE];
        float counts[SLOTS_AT_ONCE];
        UNROLL
        for (int i = 0; i < SLOTS_AT_ONCE; i++) {
            const int slot = first + i * thread_count();
            experts[i] = pool.expert_in[slot < pool.slots ? slot : first];
            counts[i] = pool.counts[experts[i]];
        }
        UNROLL
        for (int i = 0; i < SLOTS_AT_ONCE; i++) {
            const int expert = experts[i];
            const bool is_wanted =
                placement.layer.has(expert) && wishes.uses[expert - placement.layer.first];
            const bool stays =
                is_wanted || forecast.busy.has(expert) || counts[i] > forecast.evicts_up_to;
            best = Max()(best, stays ? 0 : sort_key_of(-counts[i], expert));
        }
    }
    return best;
}

/* Places the missing experts from `placed` on in a full pool, and returns how far it has got. The
 * bus is idle meanwhile, so after an eviction only the victim's own thread searches again. */
DEVICE int evict(const Placement &placement, const Wishes &wishes, Forecast forecast, int placed) {
    sort_key own = own_victim(placement, wishes, forecast);
    for (; placed < *wishes.missing_count; placed++) {
        const sort_key victim = block_reduce(own, Max(), wishes.scratch);
        if (!victim) break;
        if (victim == own) {
            int &slot = placement.pool.slot_of[index_in(victim)];
            give_slot(placement, wishes, placed, slot);
            slot = LB_NONE;
            own = own_victim(placement, wishes, forecast);
        }
    }
    return placed;
}

/* Finds slots for the wanted experts that have none, and returns for how many it has. */
DEVICE int place(const Placement &placement, const Wishes &wishes, Forecast forecast) {
    const PoolTables &pool = placement.pool;
    const ExpertRange layer = placement.layer;
    for (int i = thread_id(); i < layer.count; i += thread_count())
        if (wishes.uses[i] && pool.slot_of[layer.first + i] == LB_NONE)
            wishes.missing[atomicAdd(wishes.missing_count, 1)] = i;
    const int filled = *pool.filled;
    __syncthreads();

    const int in_free_slots = imin(*wishes.missing_count, pool.slots - filled);
    for (int i = thread_id(); i < in_free_slots; i += thread_count())
        give_slot(placement, wishes, i, filled + i);
    __syncthreads();

    int placed = in_free_slots;
    if (placed < *wishes.missing_count) placed = evict(placement, wishes, forecast, placed);
    if (thread_id() == 0) {
        *pool.filled = filled + in_free_slots;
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
    const int warps = ceil_div(placement.pool.slots, SLOTS_AT_ONCE * WARP);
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
