#include <algorithm>
#include <functional>
#include <utility>

#include "cuda/call.cuh"

namespace {

/* A prefill is bound by the bus, so it fetches ahead only the experts that it is nearly sure of:
 * those that so many of its rows are expected to choose. The others come once they are chosen. */
constexpr float LIKELY_USES = 2;

/* Smaller steps are CUDA graphs, and choose too few experts to guess at. */
bool is_large(int rows) { return rows > MAX_GRAPH_ROWS; }

template <class T> T *take(uint8_t *&memory, size_t count) {
    return (T *)std::exchange(memory, memory + count * sizeof(T));
}

template <class T> void upload_array(const Gpu &gpu, T *to, const std::vector<T> &values) {
    gpu.copy(to, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
    gpu.wait();
}

/* Returns the highest count that does not earn one of `slots`, or -1 if all do. */
float highest_left_out(std::vector<float> counts, size_t slots) {
    if (slots == counts.size()) return -1;
    std::nth_element(counts.begin(), counts.begin() + slots, counts.end(), std::greater<>());
    return counts[slots];
}

} // namespace

void ExpertCache::open(Program &program, lb_program &counted_in) {
    const lb_program_spec &spec = program.spec;
    for (const lb_op *op = spec.ops; op < spec.ops + spec.op_count; op++)
        if (cuda_pool_owner(&spec, op) == op) add_pool(program, counted_in, *op);
    if (pools.empty()) return;

    published_stats = &counted_in.expert_stats;
    stats_on_device = program.reserve<lb_expert_stats>(counted_in, cuda_expert_stats_region());
    reset_stats(program.gpu);
    stats_on_host = pinned_memory(sizeof(lb_expert_stats));
    prefetch_stream = urgent_stream();
    placed = sync_event();
    prefetched = sync_event();
}

void ExpertCache::add_pool(Program &program, lb_program &counted_in, const lb_op &owner) {
    Pool &pool = pools.emplace_back();
    pool.experts = cuda_pool_experts(&program.spec, &owner);
    require_at_most(pool.experts, MAX_WIDTH, "the offloaded experts of one shape");
    const int slots = count_expert_pool(&counted_in, &owner);
    pool.memory = device_memory(cuda_pool_bytes(&owner, slots));
    pool.op = owner;
    uint8_t *memory = pool.memory.get();
    for (int i = 0; i < LB_OPERANDS && owner.weights[i]; i++) {
        pool.stacks[i].shape = cuda_pool_shape(&owner, i, slots);
        pool.stacks[i].data = take<uint8_t>(memory, cuda_tensor_bytes(&pool.stacks[i].shape));
        pool.op.weights[i] = &pool.stacks[i];
    }

    const region_size tables = cuda_pool_tables_region(&program.spec, &owner);
    memory = program.reserve<uint8_t>(counted_in, tables);
    pool.tables = {slots, take<int>(memory, 1), take<float>(memory, pool.experts),
                   take<int>(memory, pool.experts), take<int>(memory, pool.experts)};
    pool.fetches = take<Fetch>(memory, expert_count(&owner) + 1);
    pool.prefetches = take<Fetch>(memory, expert_count(&owner) + 1);

    /* Until more is known, all experts are as likely. */
    const int top_k = buffer_width(&program.spec, owner.in[1]) / 2;
    const float even_count = (float)top_k / (float)expert_count(&owner);
    upload_array(program.gpu, pool.tables.filled, {0});
    upload_array(program.gpu, pool.tables.counts, std::vector(pool.experts, even_count));
    upload_array(program.gpu, pool.tables.slot_of, std::vector<int>(pool.experts, LB_NONE));
    add_layers(program, owner, pool);
}

void ExpertCache::add_layers(Program &program, const lb_op &owner, const Pool &pool) {
    const lb_program_spec &spec = program.spec;
    int first = 0;
    for (const lb_op *op = &owner; op < spec.ops + spec.op_count; op++) {
        if (cuda_pool_owner(&spec, op) != &owner) continue;
        if (const lb_op *earlier = cuda_layer_owner(&spec, op); earlier != op) {
            layers[op] = layers.at(earlier);
            continue;
        }
        const bool is_pinned = std::all_of(op->weights, op->weights + EXPERT_BIASES,
                                           [](const lb_tensor *stack) { return stack->is_pinned; });
        layers[op] = {op, &pool, {first, expert_count(op)}, is_pinned};
        first += expert_count(op);
    }
}

bool ExpertCache::needs_host(const step_plan &plan) const {
    return std::any_of(layers.lower_bound(plan.first_op), layers.lower_bound(plan.end_op),
                       [](const auto &entry) { return !entry.second.is_pinned; });
}

ExpertSource ExpertCache::bring(Call &ctx) {
    if (!has_offloaded_experts(&ctx.op) || ctx.progress.is_dry_run) return {ctx.op, nullptr};
    const Layer &layer = layers.at(&ctx.op);
    await_prefetch(ctx.program.gpu);
    place_chosen(ctx, placement_of(layer, layer.pool->fetches), !is_large(ctx.step.plan.row_count));
    fetch(ctx, layer);
    prefetch_next(ctx, layer);
    return {layer.pool->op, layer.pool->tables.slot_of + layer.range.first};
}

Placement ExpertCache::placement_of(const Layer &layer, Fetch *fetches) const {
    const size_t expert_bytes = layer.transfer().expert_bytes();
    return {layer.pool->tables, layer.range, fetches, stats_on_device, expert_bytes};
}

void ExpertCache::fetch(Call &ctx, const Layer &layer) const {
    const Fetch *fetches = layer.pool->fetches;
    if (layer.is_pinned) layer.transfer().fetch(ctx, fetches);
    else layer.transfer().fetch_unpinned(ctx.program.gpu, fetches, layer.range.count);
}

/* The copy starts once the current layer has its experts, and all earlier matmuls have ended. */
void ExpertCache::prefetch_next(Call &ctx, const Layer &current) {
    const auto found = layers.upper_bound(&ctx.op);
    if (found == layers.end() || found->first >= ctx.step.plan.end_op) return;
    const auto &[op, next] = *found;
    const int rows = Call(ctx.program, *op, ctx.step, ctx.progress).rows;
    if (!is_large(rows) || !next.is_pinned || ctx.progress.timeline) return;

    const ExpertRange busy = next.pool == current.pool ? current.range : ExpertRange{};
    place_likely(ctx, placement_of(next, next.pool->prefetches),
                 {LIKELY_USES / (float)rows, INFINITY, busy});
    const Gpu &gpu = ctx.program.gpu;
    must(cudaEventRecord(placed.get(), gpu.stream()));
    must(cudaStreamWaitEvent(prefetch_stream.get(), placed.get(), 0));
    next.transfer().fetch_aside(gpu, prefetch_stream.get(), next.pool->prefetches);
    must(cudaEventRecord(prefetched.get(), prefetch_stream.get()));
    is_prefetching = true;
}

void ExpertCache::await_prefetch(const Gpu &gpu) {
    if (std::exchange(is_prefetching, false))
        must(cudaStreamWaitEvent(gpu.stream(), prefetched.get(), 0));
}

void ExpertCache::reset_stats(const Gpu &gpu) const {
    const lb_expert_stats sizes = {published_stats->experts, published_stats->capacity};
    upload_array(gpu, stats_on_device, {sizes});
}

void ExpertCache::start_stats_download(const Gpu &gpu) const {
    if (pools.empty()) return;
    gpu.copy(stats_on_host.get(), stats_on_device, sizeof(lb_expert_stats), cudaMemcpyDeviceToHost);
}

void ExpertCache::publish_stats() const {
    if (!pools.empty()) memcpy(published_stats, stats_on_host.get(), sizeof(lb_expert_stats));
}

void ExpertCache::read_counts(const Gpu &gpu, float *counts) const {
    for (const Pool &pool : pools) {
        gpu.copy(counts, pool.tables.counts, pool.experts * sizeof(float), cudaMemcpyDeviceToHost);
        counts += pool.experts;
    }
    gpu.wait();
}

void ExpertCache::write_counts(Program &program, const float *counts) {
    const Step no_step = {};
    Progress progress;
    await_prefetch(program.gpu);
    reset_stats(program.gpu);
    for (const Pool &pool : pools) {
        const std::vector<float> own(counts, counts + pool.experts);
        counts += pool.experts;
        upload_array(program.gpu, pool.tables.counts, own);
        const float cutoff = highest_left_out(own, pool.tables.slots);
        for (const auto &[op, layer] : layers) {
            if (layer.pool != &pool) continue;
            Call ctx(program, *op, no_step, progress);
            place_likely(ctx, placement_of(layer, pool.fetches), {cutoff, cutoff, {}});
            fetch(ctx, layer);
        }
    }
    start_stats_download(program.gpu);
    program.gpu.wait();
    publish_stats();
}
