/* Times what bounds a decode step, and prints it as JSON: a kernel that only reads memory, a
 * graph of kernels that do nothing, and a plain copy of pinned memory across the bus.
 *
 * Usage: ceilings GPU BYTES LAUNCHES */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <vector>

#include "cuda/device.cuh"

namespace {

constexpr int RUNS = 11, THREADS = 256;
constexpr int LOADS = 4; /* in flight in each thread */
constexpr size_t BLOCK_BYTES = sizeof(uint4) * LOADS * THREADS;
constexpr size_t MAX_COPY_BYTES = 256 << 20; /* WSL may pin little more. */

/* The compiler cannot know that the store is never reached, and so has to keep the loads. */
__global__ void read_only(const uint4 *memory, uint32_t *sink) {
    const uint4 *from = memory + (size_t)block_id() * LOADS * THREADS + thread_id();
    uint32_t checksum = 0;
    UNROLL
    for (int i = 0; i < LOADS; i++) {
        const uint4 words = load_once(from + i * THREADS);
        checksum ^= words.x ^ words.y ^ words.z ^ words.w;
    }
    if (checksum == 1) *sink = checksum;
}

__global__ void do_nothing(int) {}

template <class F> float median_seconds(Gpu &gpu, F enqueue) {
    const Event start = timing_event();
    const Event end = timing_event();
    std::vector<float> times;
    for (int run = 0; run < RUNS; run++) {
        must(cudaEventRecord(start.get(), gpu.stream()));
        enqueue();
        must(cudaEventRecord(end.get(), gpu.stream()));
        gpu.wait();
        times.push_back(seconds_between(start, end));
    }
    std::sort(times.begin(), times.end());
    return times[RUNS / 2];
}

double bytes_per_second(Gpu &gpu, size_t wanted_bytes) {
    const size_t blocks = std::max<size_t>(1, wanted_bytes / BLOCK_BYTES);
    const Memory memory = device_memory(blocks * BLOCK_BYTES);
    const Memory sink = device_memory(4);
    must(cudaMemsetAsync(memory.get(), 0x5a, blocks * BLOCK_BYTES, gpu.stream()));
    return (double)(blocks * BLOCK_BYTES) / median_seconds(gpu, [&] {
               gpu.launch(read_only, {(unsigned)blocks, THREADS}, (const uint4 *)memory.get(),
                          (uint32_t *)sink.get());
           });
}

double copied_bytes_per_second(Gpu &gpu, size_t bytes) {
    const PinnedMemory from = pinned_memory(bytes);
    const Memory to = device_memory(bytes);
    memset(from.get(), 0x5a, bytes);
    const auto copy = [&] { gpu.copy(to.get(), from.get(), bytes, cudaMemcpyHostToDevice); };
    return (double)bytes / median_seconds(gpu, copy);
}

double empty_graph_seconds(Gpu &gpu, int launches) {
    must(cudaStreamBeginCapture(gpu.stream(), cudaStreamCaptureModeThreadLocal));
    for (int i = 0; i < launches; i++) gpu.launch(do_nothing, {1, WARP}, i);
    cudaGraph_t captured;
    must(cudaStreamEndCapture(gpu.stream(), &captured));
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    cudaGraphExec_t instance;
    must(cudaGraphInstantiateWithFlags(&instance, graph.get(), 0));
    const Owned<cudaGraphExec_t, cudaGraphExecDestroy> ready(instance);
    return median_seconds(gpu, [&] { must(cudaGraphLaunch(ready.get(), gpu.stream())); });
}

} // namespace

int main(int argc, char **argv) try {
    if (argc != 4) throw Refusal("usage: ceilings GPU BYTES LAUNCHES");
    Gpu gpu = {};
    gpu.open_stream(atoi(argv[1]));
    cudaDeviceProp properties;
    must(cudaGetDeviceProperties(&properties, gpu.index));
    int kilohertz;
    must(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, gpu.index));
    const size_t bytes = strtoull(argv[2], nullptr, 10);
    const double read = bytes_per_second(gpu, bytes);
    const double copy = copied_bytes_per_second(gpu, std::min(bytes, MAX_COPY_BYTES));
    const double empty = empty_graph_seconds(gpu, atoi(argv[3]));
    printf("{\"multiprocessors\": %d, \"clock_mhz\": %d, \"read_gb_per_s\": %g, "
           "\"copy_gb_per_s\": %g, \"empty_graph_ms\": %g}\n",
           properties.multiProcessorCount, kilohertz / 1000, read / 1e9, copy / 1e9, empty * 1000);
    return 0;
} catch (const Fault &fault) {
    fprintf(stderr, "cannot use the GPU: %s\n", cudaGetErrorString(fault.error));
    return 2;
} catch (const Refusal &refusal) {
    fprintf(stderr, "%s\n", refusal.what());
    return 2;
}
