/* Two emulated GPUs: 0 is an Ampere and 1 is a Turing. Work is done as late as CUDA allows, so that
 * a host that does not wait reads stale data. A misuse of the API ends the process.
 *
 * EMULATED_GPU_BYTES   the memory that each says it has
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
    size_t done = 0;
    Graph *capture = nullptr;
};

struct Event {
    bool is_timed;
    Stream *stream = nullptr;
    size_t after = 0;
    std::optional<std::chrono::steady_clock::time_point> reached;
};

namespace {

constexpr int CAPABILITIES[] = {86, 75}, PINNED = -1;

struct Allocation {
    size_t bytes;
    int device;
};

/* Never destroyed: Python may free handles while the process exits. */
auto &allocations = *new std::map<char *, Allocation>;
auto &everything = *new std::recursive_mutex;
thread_local int current;
int running;

#define ALONE const std::lock_guard<std::recursive_mutex> alone(everything)

size_t setting(const char *name, size_t otherwise) {
    return getenv(name) ? strtoull(getenv(name), nullptr, 10) : otherwise;
}

size_t total_bytes() { return setting("EMULATED_GPU_BYTES", 1'000'000'000); }

size_t used_bytes() {
    size_t used = 0;
    for (const auto &[start, a] : allocations) used += a.device == current ? a.bytes : 0;
    return used;
}

bool lies_on(int device, const void *memory, size_t bytes) {
    auto found = allocations.upper_bound((char *)memory);
    if (found-- == allocations.begin()) return false;
    return found->second.device == device &&
           (char *)memory + bytes <= found->first + found->second.bytes;
}

/* Between kernels, ASan stops a host that follows a device's pointer. The start is enough. */
void fence(char *start, Allocation a, bool closed) {
    if (!__asan_poison_memory_region || a.device == PINNED) return;
    (closed ? __asan_poison_memory_region
            : __asan_unpoison_memory_region)(start, std::min<size_t>(a.bytes, 512));
}

cudaError_t drain(Stream &stream, size_t until = SIZE_MAX) {
    ALONE;
    if (stream.capture) die("a stream was waited for while it was captured");
    const char *fault = getenv("EMULATED_GPU_FAULT");
    if (fault && access(fault, F_OK) == 0) return stream.queue.clear(), cudaErrorIllegalAddress;
    if (stream.queue.empty() || stream.done >= until) return cudaSuccess;
    running = stream.device;
    for (const auto &[start, a] : allocations) fence(start, a, false);
    for (; !stream.queue.empty() && stream.done < until; stream.done++, stream.queue.pop_front())
        stream.queue.front()();
    for (const auto &[start, a] : allocations) fence(start, a, true);
    return cudaSuccess;
}

auto &streams = *new std::vector<Stream *>;

cudaError_t enqueue(Stream *stream, Work work) {
    ALONE;
    if (stream->device != current) die("a stream was used while another GPU was current");
    if (stream->capture) stream->capture->work.push_back(std::move(work));
    else stream->queue.push_back(std::move(work));
    return cudaSuccess;
}

/* New memory holds NaNs, or indices of -1. */
cudaError_t allocate(void **memory, size_t bytes, int device) {
    ALONE;
    if (device != PINNED && used_bytes() + bytes + setting("EMULATED_GPU_TAKEN", 0) > total_bytes())
        return cudaErrorMemoryAllocation;
    if (posix_memalign(memory, 256, bytes)) return cudaErrorMemoryAllocation;
    if (device != PINNED) memset(*memory, 0xff, bytes);
    fence((char *)*memory, allocations[(char *)*memory] = {bytes, device}, true);
    return cudaSuccess;
}

} // namespace

int emulator::capability() { return CAPABILITIES[running]; }

cudaError_t emulator::launch(const cudaLaunchConfig_t &c, Work kernel) {
    if (!c.gridDim.x || c.gridDim.x >> 31 || c.gridDim.y - 1 >= 65535 || c.gridDim.z - 1 >= 65535 ||
        c.blockDim.x - 1 >= 1024 || c.blockDim.x % LANES || c.dynamicSmemBytes > 48 << 10)
        die("a launch is outside a GPU's limits");
    return enqueue(c.stream, [=] { run_grid(c.gridDim, c.blockDim, c.dynamicSmemBytes, kernel); });
}

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const WORDS[] = {"no error", "out of memory", "invalid device ordinal",
                                        "an illegal memory access was encountered"};
    return WORDS[error];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = 0, cudaSuccess; }

cudaError_t cudaSetDevice(int index) {
    if ((size_t)index >= std::size(CAPABILITIES)) return cudaErrorInvalidDevice;
    return current = index, cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int index) {
    return *p = {"Emulated GPU", CAPABILITIES[index] / 10, CAPABILITIES[index] % 10, 1},
           cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *kilohertz, cudaDeviceAttr, int) {
    return *kilohertz = 1'000'000, cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    ALONE;
    return *total = total_bytes(), *free = *total - used_bytes(), cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) { return allocate(memory, bytes, current); }
cudaError_t cudaMallocHost(void **memory, size_t bytes) { return allocate(memory, bytes, PINNED); }
cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }

cudaError_t cudaFree(void *memory) {
    ALONE;
    for (Stream *stream : streams)
        if (!stream->capture) drain(*stream);
    const auto found = allocations.find((char *)memory);
    if (found == allocations.end()) die("memory was freed that was not allocated");
    fence(found->first, found->second, false);
    allocations.erase(found);
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t stream) {
    return enqueue(stream, [=] { memset(memory, byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    ALONE;
    if (lies_on(current, to, bytes) == (kind == cudaMemcpyDeviceToHost) ||
        lies_on(current, from, bytes) == (kind == cudaMemcpyHostToDevice))
        die("a copy does not go the way that it says, or leaves its allocation");
    return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, int) {
    ALONE;
    return streams.push_back(*stream = new Stream{current}), cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return drain(*stream); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    ALONE;
    drain(*stream);
    streams.erase(std::find(streams.begin(), streams.end(), stream));
    return delete stream, cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, int flags) {
    return *event = new Event{flags != cudaEventDisableTiming}, cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, int flags) {
    ALONE;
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
    ALONE;
    return stream->capture = new Graph, cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    ALONE;
    return *graph = stream->capture, stream->capture = nullptr, cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, int) {
    return *ready = new Graph(*graph), cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    for (const Work &work : graph->work) enqueue(stream, work);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return cudaGraphDestroy(graph); }
