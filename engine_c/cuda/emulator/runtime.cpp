/* Emulates streams, events and graphs. Work is done as late as CUDA allows, so that a host or a
 * stream that does not wait reads stale data. A misuse of the API ends the process.
 *
 * A stream of high priority is for copies from the host, which take long. Its kernels are also
 * rehearsed as early as CUDA allows, so that what they overwrite is unusable all that time. */
#include <stdio.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "state.h"

using namespace emulator;
using Work = std::function<void()>;

__attribute__((visibility("default"))) Counts lb_emulator_counts;

struct Graph {
    std::vector<Work> work;
    size_t kernels = 0;
    std::shared_ptr<DriverMemory> memory; /* once it is ready to launch */
};

using Stream = CUstream_st;
using Event = CUevent_st;

/* A point is reached once its stream has done so much work. */
struct Point {
    Stream *stream = nullptr;
    size_t after = 0;
};

struct CUstream_st {
    int device;
    bool is_urgent;
    std::deque<Work> queue;
    size_t done = 0; /* pieces of work, since it was created */
    Graph *capture = nullptr;
    Point awaited;                          /* the last in another stream */
    std::multimap<size_t, Work> rehearsals; /* of other streams' kernels, by their points here */
};

struct CUevent_st {
    int device;
    bool is_timed;
    Point point;
    std::optional<std::chrono::steady_clock::time_point> reached;
};

namespace {

constexpr unsigned MAX_GRID_X = (1u << 31) - 1;
constexpr unsigned MAX_GRID_YZ = 65535;
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;

/* A graph takes device memory for each of its kernels, and far more before CUDA 12.4. */
constexpr int LEAN_GRAPHS_DRIVER = 12040;
constexpr size_t OLD_NODE_BYTES = 64 << 10, LEAN_NODE_BYTES = 4 << 10;

auto &shared_limits = *new std::map<std::pair<int, const void *>, int>; /* by device and kernel */
auto &streams = *new std::vector<Stream *>;
std::optional<int> running; /* the device whose work is being done */
int running_ptx;

void note_copy(const char *what, int device, bool is_to_host, size_t bytes) {
    const char *path = getenv("EMULATED_GPU_JOURNAL");
    FILE *file = path ? fopen(path, "a") : nullptr;
    if (!file) return;
    fprintf(file, "%s %d %s %zu\n", what, device, is_to_host ? "out" : "in", bytes);
    fclose(file);
}

/* Work may wait for another stream's, and so these nest. */
class Running {
  public:
    explicit Running(int device) {
        if (!outer) set_memory_poisoned(false);
        enter(device);
    }

    ~Running() {
        enter(outer);
        if (!outer) set_memory_poisoned(true);
    }

  private:
    static void enter(std::optional<int> device) {
        running = device;
        if (device) running_ptx = ptx_version_on(*device);
    }

    const std::optional<int> outer = running;
};

void run_due_rehearsals(Stream &stream) {
    auto &rehearsals = stream.rehearsals;
    while (!rehearsals.empty() && rehearsals.begin()->first <= stream.done)
        rehearsals.extract(rehearsals.begin()).mapped()();
}

void rehearse_early(const Stream &stream, const Work &kernel) {
    const Work rehearsal = [device = stream.device, kernel] {
        const Running on(device);
        is_rehearsal = true;
        kernel();
        is_rehearsal = false;
    };
    const auto [other, after] = stream.awaited;
    if (other && other->done < after) other->rehearsals.emplace(after, rehearsal);
    else rehearsal();
}

cudaError_t drain(Stream &stream, size_t until = SIZE_MAX) {
    const Lock lock(mutex);
    if (stream.capture) die("a stream was waited for while it was captured");
    if (has_failed(stream.device)) {
        stream.queue.clear();
        return cudaErrorIllegalAddress;
    }
    if (stream.queue.empty() || stream.done >= until) return cudaSuccess;
    const Running on(stream.device);
    while (!stream.queue.empty() && stream.done < until) {
        stream.queue.front()();
        stream.queue.pop_front();
        stream.done++;
        run_due_rehearsals(stream);
    }
    return cudaSuccess;
}

cudaError_t reach(Point point) {
    return point.stream ? drain(*point.stream, point.after) : cudaSuccess;
}

cudaError_t enqueue(Stream *stream, Work work) {
    const Lock lock(mutex);
    if (stream->device != current) die("a stream was used while another GPU was current");
    if (stream->capture) stream->capture->work.push_back(std::move(work));
    else stream->queue.push_back(std::move(work));
    return cudaSuccess;
}

/* Queues work on the device's memory, which a dry run leaves out. */
cudaError_t enqueue_unless_dry(Stream *stream, Work work) {
    return enqueue(stream, is_dry_run() ? Work([] {}) : std::move(work));
}

} // namespace

void emulator::drain_streams() {
    for (Stream *stream : streams)
        if (!stream->capture) drain(*stream);
}

int emulator::running_device() { return *running; }
int emulator::ptx_version() { return running_ptx; }

cudaError_t emulator::allow_shared_bytes(const void *function, int bytes) {
    const Lock lock(mutex);
    if ((size_t)bytes > max_shared_bytes(current))
        die("a kernel asks for more shared memory than a GPU has");
    shared_limits[{current, function}] = bytes;
    return cudaSuccess;
}

cudaError_t emulator::launch(const cudaLaunchConfig_t &c, const void *function, Work kernel) {
    const Lock lock(mutex);
    const size_t shared_limit =
        shared_limits.try_emplace({current, function}, DEFAULT_SHARED_BYTES).first->second;
    const auto fits = [](unsigned size, unsigned limit) { return size >= 1 && size <= limit; };
    const bool grid_fits = fits(c.gridDim.x, MAX_GRID_X) && fits(c.gridDim.y, MAX_GRID_YZ) &&
                           fits(c.gridDim.z, MAX_GRID_YZ);
    const bool block_fits = fits(c.blockDim.x, MAX_THREADS) && c.blockDim.x % LANES == 0;
    if (!grid_fits || !block_fits || c.dynamicSmemBytes > shared_limit)
        die("a launch is outside a GPU's limits");
    if (c.stream->capture) c.stream->capture->kernels++;
    else lb_emulator_counts.launches++;
    const Work grid = [=] { run_grid(c.gridDim, c.blockDim, c.dynamicSmemBytes, kernel); };
    if (c.stream->is_urgent && !is_dry_run()) rehearse_early(*c.stream, grid);
    return enqueue_unless_dry(c.stream, grid);
}

cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream) {
    return enqueue_unless_dry(stream, [=] { memset(memory, byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const Lock lock(mutex);
    const bool is_to_host = !lies_on(current, to, bytes);
    const bool is_from_host = !lies_on(current, from, bytes);
    const bool is_as_said = is_to_host == (kind == cudaMemcpyDeviceToHost) &&
                            is_from_host == (kind == cudaMemcpyHostToDevice);
    if (kind == cudaMemcpyDefault ? is_to_host && is_from_host : !is_as_said)
        die("a copy does not go the way that it says, or leaves its allocation");
    const bool crosses_bus = is_to_host || is_from_host;
    if (crosses_bus) note_copy("queued", current, is_to_host, bytes);
    /* The bytes count when they move, since a graph repeats its copies. */
    return enqueue(stream, [=, is_dry = is_dry_run()] {
        if (!is_dry) memcpy(to, from, bytes);
        else if (is_to_host) memset(to, 0, bytes);
        if (is_to_host) lb_emulator_counts.bytes_to_host += bytes;
        if (is_from_host) lb_emulator_counts.bytes_to_device += bytes;
        if (crosses_bus) note_copy("done", running_device(), is_to_host, bytes);
    });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, int, int priority) {
    const Lock lock(mutex);
    *stream = new Stream{current, priority < 0};
    streams.push_back(*stream);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, int flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int) {
    const Lock lock(mutex);
    if (stream->capture) die("a stream waited for an event while it was captured");
    stream->awaited = event->point;
    return enqueue(stream, [point = event->point] { reach(point); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return drain(*stream); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const Lock lock(mutex);
    drain_streams(); /* Others may still have to wait for it. */
    streams.erase(std::find(streams.begin(), streams.end(), stream));
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, int flags) {
    *event = new Event{current, flags != cudaEventDisableTiming};
    return cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, int flags) {
    const Lock lock(mutex);
    if ((flags == cudaEventRecordExternal) != (stream->capture != nullptr))
        die("an event must be external if it is captured, and only then");
    if (event->device != stream->device) die("an event was recorded on another GPU than its own");
    if (event->is_timed)
        enqueue(stream, [=] { event->reached = std::chrono::steady_clock::now(); });
    *event = {event->device, event->is_timed, {stream, stream->done + stream->queue.size()}};
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start->reached || !end->reached) die("an event was timed before it was reached");
    *milliseconds =
        std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return reach(event->point); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    const Lock lock(mutex);
    stream->capture = new Graph;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    const Lock lock(mutex);
    *graph = stream->capture;
    stream->capture = nullptr;
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
    *count = graph->work.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, int) {
    const Lock lock(mutex);
    const bool is_lean = driver_version() >= LEAN_GRAPHS_DRIVER;
    const size_t bytes = graph->kernels * (is_lean ? LEAN_NODE_BYTES : OLD_NODE_BYTES);
    if (!has_room_for(bytes)) return cudaErrorMemoryAllocation;
    *ready = new Graph{graph->work, graph->kernels, std::make_shared<DriverMemory>(bytes)};
    lb_emulator_counts.captures++;
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

/* A graph that is destroyed in flight keeps its memory until it has run. */
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    const Lock lock(mutex);
    lb_emulator_counts.launches += graph->kernels;
    lb_emulator_counts.replays++;
    for (const Work &work : graph->work) enqueue(stream, work);
    return enqueue(stream, [memory = graph->memory] {});
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
