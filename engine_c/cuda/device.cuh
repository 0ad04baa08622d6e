/* A GPU, the resources that are held on it, and how its failures travel. */
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "cuda/threads.cuh"

/* A Refusal ends a call that cannot be done, and leaves the device as it was. */
struct Refusal : std::runtime_error {
    explicit Refusal(const std::string &message, lb_status status = LB_BAD_ARGUMENT)
        : std::runtime_error(message), code(status) {}

    lb_status code;
};

/* A Fault is any error of CUDA's but a lack of memory. It leaves the context beyond repair. */
struct Fault {
    cudaError_t error;
};

inline void must(cudaError_t error) {
    if (error == cudaSuccess) return;
    if (error != cudaErrorMemoryAllocation) throw Fault{error};
    cudaGetLastError();
    throw Refusal("out of GPU memory", LB_OUT_OF_MEMORY);
}

inline void require_at_most(int value, int limit, const char *what) {
    if (value > limit)
        throw Refusal(std::string("on a GPU, ") + what + " can be at most " +
                      std::to_string(limit) + ", not " + std::to_string(value));
}

template <auto DESTROY> struct Destroyer {
    template <class T> void operator()(T *handle) const { DESTROY(handle); }
};

template <class Handle, auto DESTROY>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<DESTROY>>;

using Memory = Owned<uint8_t *, cudaFree>;
using PinnedMemory = Owned<uint8_t *, cudaFreeHost>;

inline Memory device_memory(size_t bytes) {
    void *memory;
    must(cudaMalloc(&memory, bytes ? bytes : 1));
    return Memory((uint8_t *)memory);
}

/* Returns null if the system limits pinned memory, as Windows does. The context is unharmed. */
inline PinnedMemory try_to_pin(size_t bytes) {
    void *memory;
    if (cudaMallocHost(&memory, bytes) == cudaSuccess) return PinnedMemory((uint8_t *)memory);
    cudaGetLastError();
    return nullptr;
}

inline PinnedMemory pinned_memory(size_t bytes) {
    if (PinnedMemory memory = try_to_pin(bytes)) return memory;
    throw Refusal("the system would not pin " + std::to_string(bytes) + " bytes of its memory",
                  LB_OUT_OF_MEMORY);
}

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

/* Returns a stream whose blocks start ahead of those that other streams have waiting. */
inline Stream urgent_stream() {
    int least, greatest;
    must(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    cudaStream_t stream;
    must(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest));
    return Stream(stream);
}

/* Returns an event that can be waited for, but not timed. */
inline Event sync_event() {
    cudaEvent_t event;
    must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return Event(event);
}

inline Event timing_event() {
    cudaEvent_t event;
    must(cudaEventCreateWithFlags(&event, cudaEventDefault));
    return Event(event);
}

inline float seconds_between(const Event &start, const Event &end) {
    float milliseconds;
    must(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
    return milliseconds / 1000;
}

/* Weights pass through these buffers in turn, so the host fills one while the GPU drains others. */
struct UploadRing {
    static constexpr int SLOTS = 4;
    static constexpr size_t BYTES = 2 * sizeof(float) * MAX_COLUMNS;

    struct {
        PinnedMemory memory;
        Event drained;
    } slots[SLOTS];
    Memory landing; /* where rows wait to be repacked */
    Memory tiled;   /* where those of an offloaded tensor are repacked to */
    int next = 0;
};

constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10; /* A kernel must ask for more. */

struct Grid {
    dim3 blocks;
    int threads;
    size_t shared_bytes = 0;
};

class GraphCache;

/* What the graph caches of a GPU's programs share. */
struct GraphLedger {
    std::set<GraphCache *> caches;
    size_t bytes = 0;   /* that their graphs take */
    uint64_t steps = 0; /* so far, of those that are small enough for a graph */
};

struct Gpu : lb_device {
    int index, multiprocessors;
    int ptx_version;         /* the architecture that the kernels were compiled for, such as 86 */
    size_t max_shared_bytes; /* of a block */
    error_reporter *report;
    std::mutex mutex;
    Stream owned_stream;
    UploadRing ring;
    GraphLedger graphs;

    void open_stream(int device) {
        index = device;
        must(cudaSetDevice(index));
        cudaStream_t created;
        must(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
        owned_stream.reset(created);
    }

    /* This agrees with the kernels' is_turing(), even where a newer card runs a Turing's PTX. */
    bool is_turing() const { return ptx_version < 80; }

    /* Returns the most that a block may take if this many are to share a multiprocessor. */
    size_t shared_bytes_per_block(int blocks_per_sm) const {
        constexpr size_t RESERVED = 1024; /* CUDA takes up to these bytes for each block. */
        return (max_shared_bytes + RESERVED) / blocks_per_sm - RESERVED;
    }

    cudaStream_t stream() const { return owned_stream.get(); }
    void wait() const { must(cudaStreamSynchronize(stream())); }

    void copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) const {
        must(cudaMemcpyAsync(to, from, bytes, kind, stream()));
    }

    template <class... Parameters, class... Arguments>
    void launch(void (*kernel)(Parameters...), Grid grid, const Arguments &...arguments) const {
        launch_on(stream(), kernel, grid, arguments...);
    }

    template <class... Parameters, class... Arguments>
    void launch_on(cudaStream_t in_stream, void (*kernel)(Parameters...), Grid grid,
                   const Arguments &...arguments) const {
        if (grid.shared_bytes > DEFAULT_SHARED_BYTES)
            must(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      (int)max_shared_bytes));
        cudaLaunchConfig_t config = {};
        config.gridDim = grid.blocks;
        config.blockDim = dim3(grid.threads);
        config.dynamicSmemBytes = grid.shared_bytes;
        config.stream = in_stream;
        must(cudaLaunchKernelEx(&config, kernel, arguments...));
    }
};

void open_ring(UploadRing &ring);
void upload(Gpu &gpu, const lb_tensor &tensor, int first_row, int rows, const uint8_t *data);
