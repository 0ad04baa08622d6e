/* Declares as much of CUDA as the back end uses, for a host compiler. With this folder on the
 * include path, the kernels and their launches build unchanged. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <functional>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

/* These are aligned as on a GPU, so that UBSan finds the loads that would fault there. */
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned a = 1, unsigned b = 1, unsigned c = 1) : x(a), y(b), z(c) {}
};

/* Threads: fibers.cpp ------------------------------------------------------------------------- */

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int LANES = 32;
constexpr int MAX_THREADS = 1024; /* in a block */

/* Waits for the whole warp, and then runs `work` once on the operands of all its lanes. */
void warp_collective(void *own, void (*work)(void *const *lanes));
void *shared_memory();
void end_copies(); /* checks that a thread has awaited all its asynchronous copies */
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &kernel);
[[noreturn]] void die(const char *why);

} // namespace emulator

int __syncthreads_or(int vote);
inline void __syncthreads() { __syncthreads_or(0); }
inline void __syncwarp() {
    emulator::warp_collective(nullptr, [](void *const *) {});
}

uint64_t exchange_bits(uint64_t bits, int lane_mask);

template <class T> T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = exchange_bits(bits, lane_mask);
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Fibers never run at once. There are no float atomics, whose order would show. */
template <class T> std::enable_if_t<std::is_integral_v<T>, T> atomicAdd(T *at, T x) {
    const T before = *at;
    *at += x;
    return before;
}
inline void atomicOr(int *at, int x) { *at |= x; }

inline void __threadfence() {}

template <class T> T __ldg(const T *at) { return *at; }
template <class T> T __ldcg(const T *at) { return *at; }
uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors);
int __float2int_rn(float x);

/* The host's calls: runtime.cpp and memory.cpp ------------------------------------------------ */

enum cudaError_t {
    cudaSuccess,
    cudaErrorMemoryAllocation,
    cudaErrorInvalidDevice,
    cudaErrorIllegalAddress
};
enum cudaMemcpyKind {
    cudaMemcpyHostToDevice,
    cudaMemcpyDeviceToHost,
    cudaMemcpyDeviceToDevice,
    cudaMemcpyDefault
};
enum { cudaStreamNonBlocking, cudaStreamCaptureModeThreadLocal };
enum { cudaEventDefault, cudaEventDisableTiming };
enum { cudaEventRecordDefault, cudaEventRecordExternal };
enum cudaDeviceAttr { cudaDevAttrClockRate };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

using cudaStream_t = struct CUstream_st *;
using cudaEvent_t = struct CUevent_st *;
using cudaGraph_t = struct Graph *;
using cudaGraphExec_t = struct Graph *;
using cudaGraphNode_t = struct GraphNode *;

struct cudaDeviceProp {
    char name[256];
    int major, minor, multiProcessorCount;
    size_t sharedMemPerBlockOptin;
};

struct cudaFuncAttributes {
    int ptxVersion;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
};

const char *cudaGetErrorString(cudaError_t);
cudaError_t cudaGetLastError();
cudaError_t cudaSetDevice(int index);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *, int index);
cudaError_t cudaDeviceGetAttribute(int *, cudaDeviceAttr, int index);
cudaError_t cudaDriverGetVersion(int *);
cudaError_t cudaMemGetInfo(size_t *free, size_t *total);

cudaError_t cudaMalloc(void **, size_t);
cudaError_t cudaMallocHost(void **, size_t);
cudaError_t cudaFree(void *);
cudaError_t cudaFreeHost(void *);
cudaError_t cudaMemsetAsync(void *, int, size_t, cudaStream_t);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t, cudaMemcpyKind, cudaStream_t);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *, int);
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *, int flags, int priority);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, int flags);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *, int);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, int);
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t cudaEventSynchronize(cudaEvent_t);
cudaError_t cudaEventDestroy(cudaEvent_t);

cudaError_t cudaStreamBeginCapture(cudaStream_t, int);
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *);
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *, cudaGraph_t, int);
cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
cudaError_t cudaGraphDestroy(cudaGraph_t);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t);

namespace emulator {

int ptx_version(); /* of the kernel that is running */
cudaError_t describe_kernels(cudaFuncAttributes *);
cudaError_t allow_shared_bytes(const void *function, int bytes);
cudaError_t launch(const cudaLaunchConfig_t &, const void *function, std::function<void()> kernel);

} // namespace emulator

template <class Kernel> cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, Kernel *) {
    return emulator::describe_kernels(found);
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel *kernel, cudaFuncAttribute, int value) {
    return emulator::allow_shared_bytes((const void *)kernel, value);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments &&...arguments) {
    static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters are limited");
    return emulator::launch(*config, (const void *)kernel, [=] { kernel(arguments...); });
}
