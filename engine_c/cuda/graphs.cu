/* A capture costs about as much as a step, so a shape gets a graph only once it has recurred. */
#include "cuda/graphs.cuh"

#include <algorithm>

#include "cuda/call.cuh"

namespace {

/* A shape is in use if it was seen within this many steps. Only such a shape is captured, which
 * leaves out the tails of prompts. Its graph is never evicted, or else more shapes than fit would
 * push each other out, and pay for a capture every few steps. */
constexpr uint64_t RECENT_STEPS = 256;

/* Before CUDA 12.4, a driver takes 64 kB of device memory for each launch in a graph. The figure
 * for later ones is a guess, which has room for the largest parameters that a kernel may have. */
constexpr int LEAN_GRAPHS_DRIVER = 12040;
constexpr size_t OLD_NODE_BYTES = 64 << 10;
constexpr size_t LEAN_NODE_BYTES = 8 << 10;
constexpr size_t MIN_GRAPH_BYTES = 256 << 10; /* This bounds the number of graphs. */
constexpr size_t SPARE_BYTES = 16 << 20;      /* Graphs leave this for kernels yet to be loaded. */

using Recording = Owned<cudaGraph_t, cudaGraphDestroy>;

StepShape shape_of(const Step &step) {
    const step_plan &plan = step.plan;
    return {plan.first_op,
            plan.end_op,
            plan.row_count,
            plan.output_count,
            step.sequence_count,
            step.has_drafts,
            step.draft_indices != nullptr};
}

Recording record(Program &program, const Step &step, Timeline *timeline = nullptr) {
    const cudaStream_t stream = program.gpu.stream();
    const auto end_capture = [=] {
        cudaGraph_t graph;
        must(cudaStreamEndCapture(stream, &graph));
        return Recording(graph);
    };
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    try {
        if (timeline) timeline->mark(program.gpu);
        Progress progress;
        progress.timeline = timeline;
        launch_ops(program, step, progress);
    } catch (const std::exception &) {
        end_capture();
        throw;
    }
    return end_capture();
}

/* Returns null if there is no memory. After the upload, a launch of the graph needs no more. */
GraphExec instantiate(const Gpu &gpu, const Recording &recording) {
    try {
        cudaGraphExec_t created;
        must(cudaGraphInstantiateWithFlags(&created, recording.get(), 0));
        GraphExec graph(created);
        must(cudaGraphUpload(graph.get(), gpu.stream()));
        return graph;
    } catch (const Refusal &) {
        return nullptr;
    }
}

size_t device_bytes(const Recording &recording) {
    size_t nodes = 0;
    must(cudaGraphGetNodes(recording.get(), nullptr, &nodes));
    int driver;
    must(cudaDriverGetVersion(&driver));
    const size_t node_bytes = driver < LEAN_GRAPHS_DRIVER ? OLD_NODE_BYTES : LEAN_NODE_BYTES;
    return std::max(nodes * node_bytes, MIN_GRAPH_BYTES);
}

/* Other processes may have taken the memory that the plan set aside. */
bool has_room_for(const Gpu &gpu, size_t bytes) {
    if (gpu.graphs.bytes + bytes > LB_GRAPH_BYTES) return false;
    size_t free_bytes, total_bytes;
    must(cudaMemGetInfo(&free_bytes, &total_bytes));
    return bytes + SPARE_BYTES <= free_bytes;
}

std::vector<WeightsAddress> weights_of(const step_plan &plan) {
    std::vector<WeightsAddress> weights;
    std::set<const lb_weights *> owners;
    for (const lb_op *op = plan.first_op; op < plan.end_op; op++)
        for (const lb_tensor *tensor : op->weights)
            if (tensor && !tensor->shape.is_offloaded && owners.insert(tensor->owner).second)
                weights.push_back({tensor, tensor->data});
    return weights;
}

/* Weights that were unloaded have moved too, unless they have come back to the same address. */
bool have_moved(const std::vector<WeightsAddress> &weights) {
    return std::any_of(weights.begin(), weights.end(),
                       [](WeightsAddress was) { return was.tensor->data != was.data; });
}

} // namespace

GraphExec capture(Program &program, const Step &step, Timeline *timeline) {
    return instantiate(program.gpu, record(program, step, timeline));
}

GraphCache::~GraphCache() {
    if (!gpu) return;
    for (const auto &[shape, entry] : entries) gpu->graphs.bytes -= entry.bytes;
    gpu->graphs.caches.erase(this);
}

void GraphCache::launch(Program &program, const Step &step) {
    const bool is_one_op = step.plan.end_op - step.plan.first_op == 1;
    const bool is_large = step.plan.row_count > MAX_GRAPH_ROWS || step.plan.is_piece;
    if (is_large || is_one_op || program.experts.needs_host(step.plan))
        return launch_ops(program, step);
    if (!gpu) {
        program.gpu.graphs.caches.insert(this);
        gpu = &program.gpu;
    }
    follow_knobs();

    const uint64_t now = ++gpu->graphs.steps;
    const auto [found, is_new] = entries.try_emplace(shape_of(step));
    Entry &entry = found->second;
    const bool has_recurred = !is_new && is_recent(entry);
    entry.last_seen = now;
    if (is_new) forget_old_shapes();
    if (have_moved(entry.weights)) drop(entry);
    if (!entry.graph && has_recurred && now >= entry.retry_at) try_capture(program, step, entry);

    if (entry.graph) must(cudaGraphLaunch(entry.graph.get(), gpu->stream()));
    else launch_ops(program, step);
}

bool GraphCache::is_recent(const Entry &entry) const {
    return gpu->graphs.steps - entry.last_seen <= RECENT_STEPS;
}

void GraphCache::forget_old_shapes() {
    for (auto at = entries.begin(); at != entries.end();) {
        if (at->second.graph || is_recent(at->second)) ++at;
        else at = entries.erase(at);
    }
}

/* The shapes stay known, so each is captured again when it is next seen. */
void GraphCache::follow_knobs() {
    if (std::equal(knobs.begin(), knobs.end(), gpu->chosen)) return;
    for (auto &[shape, entry] : entries) {
        drop(entry);
        entry.retry_at = 0;
    }
    std::copy_n(gpu->chosen, knobs.size(), knobs.begin());
}

void GraphCache::try_capture(Program &program, const Step &step, Entry &entry) {
    const Recording recording = record(program, step);
    const size_t bytes = device_bytes(recording);
    std::vector<WeightsAddress> weights = weights_of(step.plan);
    if (make_room(bytes)) entry.graph = instantiate(*gpu, recording);
    if (!entry.graph) {
        entry.retry_at = gpu->graphs.steps + RECENT_STEPS;
        return;
    }
    entry.weights = std::move(weights);
    entry.bytes = bytes;
    gpu->graphs.bytes += bytes;
}

bool GraphCache::make_room(size_t bytes) {
    if (bytes > LB_GRAPH_BYTES) return false;
    while (!has_room_for(*gpu, bytes)) {
        Entry *oldest = least_recently_used();
        if (!oldest || is_recent(*oldest)) return false;
        drop(*oldest);
    }
    return true;
}

GraphCache::Entry *GraphCache::least_recently_used() const {
    Entry *oldest = nullptr;
    for (GraphCache *cache : gpu->graphs.caches)
        for (auto &[shape, entry] : cache->entries)
            if (entry.graph && (!oldest || entry.last_seen < oldest->last_seen)) oldest = &entry;
    return oldest;
}

void GraphCache::drop(Entry &entry) {
    if (!entry.graph) return;
    gpu->wait(); /* A graph that is still running would keep its memory. */
    gpu->graphs.bytes -= entry.bytes;
    entry.bytes = 0;
    entry.weights.clear();
    entry.graph.reset();
}
