/* Emulates two GPUs: 0 is an Ampere and 1 is a Turing. Work is done as late as CUDA allows, so that
 * a host that does not wait reads stale data. A misuse of the API ends the process.
 *
 * EMULATED_GPU_BYTES   the memory that each says it has
 * EMULATED_GPU_SMS     the multiprocessors that each says it has; 3 by default
 * EMULATED_GPU_TAKEN   how much of that is not there after all
 * EMULATED_GPU_FAULT   a file; once it exists, all work fails */
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda_runtime.h"

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

using emulator::die;
using Work = std::function<void()>;

struct Graph {
    std::vector<Work> work;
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
constexpr int PINNED = -1; /* stands for the device of pinned host memory */
constexpr size_t POISONED_BYTES = 512;
constexpr unsigned MAX_GRID_X = (1u << 31) - 1;
constexpr unsigned MAX_GRID_YZ = 65535;
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;
constexpr size_t MAX_SHARED_BYTES[] = {99 << 10, 64 << 10}; /* that a kernel may ask for */

struct Allocation {
    size_t bytes;
    int device;
};

/* These are never destroyed, since Python may free handles while the process exits. */
auto &allocations = *new std::map<char *, Allocation>;
auto &shared_limits = *new std::map<std::pair<int, const void *>, int>; /* by device and kernel */
auto &mutex = *new std::recursive_mutex;
thread_local int current; /* the device of this thread's calls */
int running;              /* the device whose work is being done */

using Lock = std::lock_guard<std::recursive_mutex>;

size_t number_from_environment(const char *name, size_t otherwise) {
    return getenv(name) ? strtoull(getenv(name), nullptr, 10) : otherwise;
}

size_t total_bytes() { return number_from_environment("EMULATED_GPU_BYTES", 1'000'000'000); }

size_t used_bytes() {
    size_t used = 0;
    for (const auto &[start, a] : allocations)
        if (a.device == current) used += a.bytes;
    return used;
}

bool lies_on(int device, const void *memory, size_t bytes) {
    auto found = allocations.upper_bound((char *)memory);
    if (found == allocations.begin()) return false;
    --found;
    return found->second.device == device &&
           (char *)memory + bytes <= found->first + found->second.bytes;
}

/* Between kernels, ASan stops a host that follows a device's pointer. The start is enough. */
void set_poisoned(char *start, Allocation a, bool poisoned) {
    if (!__asan_poison_memory_region || a.device == PINNED) return;
    const size_t bytes = std::min(a.bytes, POISONED_BYTES);
    if (poisoned) __asan_poison_memory_region(start, bytes);
    else __asan_unpoison_memory_region(start, bytes);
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
    running = stream.device;
    for (const auto &[start, a] : allocations) set_poisoned(start, a, false);
    while (!stream.queue.empty() && stream.done < until) {
        stream.queue.front()();
        stream.queue.pop_front();
        stream.done++;
    }
    for (const auto &[start, a] : allocations) set_poisoned(start, a, true);
    return cudaSuccess;
}

auto &streams = *new std::vector<Stream *>;

cudaError_t enqueue(Stream *stream, Work work) {
    const Lock lock(mutex);
    if (stream->device != current) die("a stream was used while another GPU was current");
    if (stream->capture) stream->capture->work.push_back(std::move(work));
    else stream->queue.push_back(std::move(work));
    return cudaSuccess;
}

/* New memory holds NaNs, or indices of -1. */
cudaError_t allocate(void **memory, size_t bytes, int device) {
    const Lock lock(mutex);
    if (device != PINNED &&
        used_bytes() + bytes + number_from_environment("EMULATED_GPU_TAKEN", 0) > total_bytes())
        return cudaErrorMemoryAllocation;
    if (posix_memalign(memory, 256, bytes)) return cudaErrorMemoryAllocation;
    if (device != PINNED) memset(*memory, 0xff, bytes);
    const Allocation allocation = {bytes, device};
    allocations[(char *)*memory] = allocation;
    set_poisoned((char *)*memory, allocation, true);
    return cudaSuccess;
}

} // namespace

int emulator::capability() { return CAPABILITIES[running]; }

cudaError_t emulator::allow_shared_bytes(const void *function, int bytes) {
    const Lock lock(mutex);
    if ((size_t)bytes > MAX_SHARED_BYTES[current])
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
    return enqueue(c.stream, [=] { run_grid(c.gridDim, c.blockDim, c.dynamicSmemBytes, kernel); });
}

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const MESSAGES[] = {"no error", "out of memory", "invalid device ordinal",
                                           "an illegal memory access was encountered"};
    return MESSAGES[error];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) {
    *version = 0;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    if ((size_t)index >= std::size(CAPABILITIES)) return cudaErrorInvalidDevice;
    current = index;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int index) {
    *p = {"Emulated GPU", CAPABILITIES[index] / 10, CAPABILITIES[index] % 10,
          (int)number_from_environment("EMULATED_GPU_SMS", 3), MAX_SHARED_BYTES[index]};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *kilohertz, cudaDeviceAttr, int) {
    *kilohertz = 1'000'000;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    const Lock lock(mutex);
    *total = total_bytes();
    *free = *total - used_bytes();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) { return allocate(memory, bytes, current); }
cudaError_t cudaMallocHost(void **memory, size_t bytes) { return allocate(memory, bytes, PINNED); }
cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }

cudaError_t cudaFree(void *memory) {
    const Lock lock(mutex);
    for (Stream *stream : streams)
        if (!stream->capture) drain(*stream);
    const auto found = allocations.find((char *)memory);
    if (found == allocations.end()) die("memory was freed that was not allocated");
    set_poisoned(found->first, found->second, false);
    allocations.erase(found);
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream) {
    return enqueue(stream, [=] { memset(memory, byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const Lock lock(mutex);
    if (lies_on(current, to, bytes) == (kind == cudaMemcpyDeviceToHost) ||
        lies_on(current, from, bytes) == (kind == cudaMemcpyHostToDevice))
        die("a copy does not go the way that it says, or leaves its allocation");
    return enqueue(stream, [=] { memcpy(to, from, bytes); });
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

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, int) {
    *ready = new Graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    for (const Work &work : graph->work) enqueue(stream, work);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
