/* Emulates two GPUs: 0 is an Ampere and 1 is a Turing. Work is done as late as CUDA allows, so that
 * a host that does not wait reads stale data. A misuse of the API ends the process. */
#include <unistd.h>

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

/* Both GPUs add to these counts, which benchmarks/emulator.py reads. */
struct Counts {
    uint64_t launches; /* of kernels, alone or in a graph */
    uint64_t captures; /* graphs that were made ready to launch */
    uint64_t replays;  /* launches of a graph */
};

__attribute__((visibility("default"))) Counts lb_emulator_counts;

struct Graph {
    std::vector<Work> work;
    size_t kernels = 0;
    std::shared_ptr<DriverMemory> memory; /* once it is ready to launch */
};

struct Stream {
    int device;
    std::deque<Work> queue;
    size_t done = 0; /* pieces of work, since it was created */
    Graph *capture = nullptr;
};

struct Event {
    bool is_timed;
    Stream *stream = nullptr;
    size_t after = 0; /* it is reached once its stream has done this much work */
    std::optional<std::chrono::steady_clock::time_point> reached;
};

namespace {

constexpr int CAPABILITIES[] = {86, 75};
constexpr unsigned MAX_GRID_X = (1u << 31) - 1;
constexpr unsigned MAX_GRID_YZ = 65535;
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;
constexpr size_t MAX_SHARED_BYTES[] = {99 << 10, 64 << 10}; /* that a kernel may ask for */

/* A graph takes device memory for each of its kernels, and far more before CUDA 12.4. */
constexpr int LEAN_GRAPHS_DRIVER = 12040;
constexpr size_t OLD_NODE_BYTES = 64 << 10, LEAN_NODE_BYTES = 4 << 10;

auto &shared_limits = *new std::map<std::pair<int, const void *>, int>; /* by device and kernel */
auto &streams = *new std::vector<Stream *>;
int running_ptx; /* of the device whose work is being done */

int driver_version() { return (int)number_from_environment("EMULATED_GPU_DRIVER", 12000); }

int ptx_version_on(int device) {
    return (int)number_from_environment("EMULATED_GPU_PTX", CAPABILITIES[device]);
}

size_t max_shared_bytes(int device) {
    return number_from_environment("EMULATED_GPU_SHARED", MAX_SHARED_BYTES[device]);
}

cudaError_t drain(Stream &stream, size_t until = SIZE_MAX) {
    const Lock lock(mutex);
    if (stream.capture) die("a stream was waited for while it was captured");
    const char *fault = getenv("EMULATED_GPU_FAULT");
    if (fault && access(fault, F_OK) == 0) {
        stream.queue.clear();
        return cudaErrorIllegalAddress;
    }
    if (stream.queue.empty() || stream.done >= until) return cudaSuccess;
    running_ptx = ptx_version_on(stream.device);
    set_memory_poisoned(false);
    while (!stream.queue.empty() && stream.done < until) {
        stream.queue.front()();
        stream.queue.pop_front();
        stream.done++;
    }
    set_memory_poisoned(true);
    return cudaSuccess;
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

int emulator::ptx_version() { return running_ptx; }

cudaError_t emulator::describe_kernels(cudaFuncAttributes *attributes) {
    *attributes = {ptx_version_on(current)};
    return cudaSuccess;
}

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
    return enqueue_unless_dry(c.stream,
                              [=] { run_grid(c.gridDim, c.blockDim, c.dynamicSmemBytes, kernel); });
}

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const MESSAGES[] = {"no error", "out of memory", "invalid device ordinal",
                                           "an illegal memory access was encountered"};
    return MESSAGES[error];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) {
    *version = driver_version();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    if ((size_t)index >= std::size(CAPABILITIES)) return cudaErrorInvalidDevice;
    current = index;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int index) {
    *p = {"Emulated GPU", CAPABILITIES[index] / 10, CAPABILITIES[index] % 10,
          (int)number_from_environment("EMULATED_GPU_SMS", 3), max_shared_bytes(index)};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *kilohertz, cudaDeviceAttr, int) {
    *kilohertz = 1'000'000;
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream) {
    return enqueue_unless_dry(stream, [=] { memset(memory, byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const Lock lock(mutex);
    if (lies_on(current, to, bytes) == (kind == cudaMemcpyDeviceToHost) ||
        lies_on(current, from, bytes) == (kind == cudaMemcpyHostToDevice))
        die("a copy does not go the way that it says, or leaves its allocation");
    if (is_dry_run() && kind == cudaMemcpyDeviceToHost)
        return enqueue(stream, [=] { memset(to, 0, bytes); });
    return enqueue_unless_dry(stream, [=] { memcpy(to, from, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, int) {
    const Lock lock(mutex);
    *stream = new Stream{current};
    streams.push_back(*stream);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return drain(*stream); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    const Lock lock(mutex);
    drain(*stream);
    streams.erase(std::find(streams.begin(), streams.end(), stream));
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, int flags) {
    *event = new Event{flags != cudaEventDisableTiming};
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
    if (event->is_timed)
        enqueue(stream, [=] { event->reached = std::chrono::steady_clock::now(); });
    *event = {event->is_timed, stream, stream->done + stream->queue.size()};
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start->reached || !end->reached) die("an event was timed before it was reached");
    *milliseconds =
        std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return event->stream ? drain(*event->stream, event->after) : cudaSuccess;
}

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
