/* The CUDA back end's table, and the one function that the library exports. */
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>

#include "cuda/program.cuh"
#include "cuda/tuning.cuh"

namespace {

Gpu &gpu_of(const lb_device *device) { return *(Gpu *)device; }
Program &state_of(const lb_program *program) { return *(Program *)program->state; }

/* Runs `work` with the GPU locked and current, and turns exceptions into recorded errors. */
template <class F> bool guarded(const lb_device *device, F work) {
    Gpu &gpu = gpu_of(device);
    const std::lock_guard<std::mutex> lock(gpu.mutex);
    try {
        if (!gpu.fault) {
            must(cudaSetDevice(gpu.index));
            work(gpu);
            return true;
        }
    } catch (const Fault &fault) {
        __atomic_store_n(&gpu.fault, cudaGetErrorString(fault.error), __ATOMIC_RELEASE);
    } catch (const Refusal &refusal) {
        return gpu.report(refusal.code, "%s", refusal.what());
    } catch (const std::bad_alloc &) {
        return gpu.report(LB_OUT_OF_MEMORY, "out of memory");
    } catch (const std::exception &error) {
        return gpu.report(LB_BAD_ARGUMENT, "%s", error.what());
    }
    return gpu.report(LB_DEVICE_FAILED, "the GPU has failed: %s, on cuda:%d", gpu.fault, gpu.index);
}

/* With no GPU current, freeing would open the first one, which the process may not be using. */
void close_device(lb_device *device) {
    cudaSetDevice(gpu_of(device).index);
    delete &gpu_of(device);
}

void *allocate(lb_device *device, size_t bytes) {
    Memory memory;
    const bool done = guarded(device, [&](Gpu &gpu) {
        memory = device_memory(bytes);
        must(cudaMemsetAsync(memory.get(), 0, bytes, gpu.stream()));
    });
    return done ? memory.release() : nullptr;
}

void release(lb_device *device, void *memory, size_t) {
    guarded(device, [&](Gpu &gpu) {
        gpu.wait();
        must(cudaFree(memory));
    });
}

/* Each tensor has an allocation of its own, so that as many are pinned as may be. A program cannot
 * do without its few pinned buffers, so room for those is held back meanwhile. */
bool offload(lb_tensor *tensors, int count) {
    constexpr size_t HELD_BACK_BYTES = 256 << 20;
    return guarded(tensors->device, [&](Gpu &) {
        const PinnedMemory held_back = try_to_pin(HELD_BACK_BYTES);
        for (lb_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
            if (!tensor->shape.is_offloaded) continue;
            const size_t bytes = cuda_tensor_bytes(&tensor->shape);
            if (held_back) tensor->data = try_to_pin(bytes).release();
            tensor->is_pinned = tensor->data != nullptr;
            if (!tensor->is_pinned) tensor->data = calloc(bytes, 1);
            if (!tensor->data) throw std::bad_alloc();
        }
    });
}

void release_offloaded(lb_tensor *tensor) {
    guarded(tensor->device, [&](Gpu &gpu) {
        gpu.wait();
        if (tensor->is_pinned) must(cudaFreeHost(tensor->data));
        else free(tensor->data);
    });
}

size_t bytes_of(const lb_device *, const lb_shape *shape) { return cuda_tensor_bytes(shape); }

bool write_rows(lb_tensor *tensor, int first_row, int rows, const void *data) {
    return guarded(tensor->device,
                   [&](Gpu &gpu) { upload(gpu, *tensor, first_row, rows, (const uint8_t *)data); });
}

bool prepare(lb_program *program) {
    return guarded(program->device, [&](Gpu &gpu) { program->state = new Program(gpu, *program); });
}

void discard(lb_program *program) {
    guarded(program->device, [&](Gpu &gpu) {
        gpu.wait();
        delete &state_of(program);
    });
}

bool submit_step(lb_program *program, const step_plan *plan) {
    return guarded(program->device, [&](Gpu &) { state_of(program).submit(*plan); });
}

bool wait_for_step(lb_program *program, const step_plan *plan) {
    return guarded(program->device, [&](Gpu &) { state_of(program).wait(*plan); });
}

bool profile(lb_program *program, const step_plan *plan, lb_launch *launches, int32_t *count) {
    return guarded(program->device, [&](Gpu &) {
        const std::vector<lb_launch> timed = state_of(program).profile(*plan);
        require_at_most((int)timed.size(), *count, "the launches in a profile");
        std::copy(timed.begin(), timed.end(), launches);
        *count = (int32_t)timed.size();
    });
}

bool resample(lb_program *program, const step_plan *plan, int output) {
    return guarded(program->device, [&](Gpu &) { state_of(program).resample(*plan, output); });
}

bool commit(lb_program *program, const step_plan *plan, const int *draft_indices) {
    return guarded(program->device, [&](Gpu &) { state_of(program).commit(*plan, draft_indices); });
}

bool copy(lb_program *program, int unit, int to, int from, void *host) {
    return guarded(program->device,
                   [&](Gpu &) { state_of(program).copy(unit, to, from, (uint8_t *)host); });
}

bool download(const lb_program *program, int buffer, int rows, float *out) {
    return guarded(program->device, [&](Gpu &gpu) {
        const Rows from = state_of(program).buffers[buffer];
        if (rows)
            gpu.copy(out, from.data, sizeof(float) * rows * from.width, cudaMemcpyDeviceToHost);
        gpu.wait();
    });
}

bool read_use_counts(lb_program *program, float *counts) {
    return guarded(program->device,
                   [&](Gpu &gpu) { state_of(program).experts.read_counts(gpu, counts); });
}

bool write_use_counts(lb_program *program, const float *counts) {
    Program &state = state_of(program);
    return guarded(program->device, [&](Gpu &) { state.experts.write_counts(state, counts); });
}

/* Under unified addressing, what one GPU has pinned is pinned for all. */
void *pin(lb_device *device, size_t bytes) {
    PinnedMemory memory;
    guarded(device, [&](Gpu &) { memory = pinned_memory(bytes); });
    return memory.release();
}

void unpin(lb_device *device, void *memory) {
    guarded(device, [&](Gpu &) { must(cudaFreeHost(memory)); });
}

void *mark(lb_program *program, int micro_batch) {
    cudaEvent_t event = nullptr;
    guarded(program->device, [&](Gpu &) { event = state_of(program).mark(micro_batch); });
    return event;
}

bool await_mark(lb_program *program, void *event) {
    return guarded(program->device, [&](Gpu &) { must(cudaEventSynchronize((cudaEvent_t)event)); });
}

constexpr backend backend_table() {
    backend table = {};
    table.close = close_device;
    table.allocate = allocate;
    table.release = release;
    table.offload = offload;
    table.release_offloaded = release_offloaded;
    table.tensor_bytes = bytes_of;
    table.upload = write_rows;
    table.prepare = prepare;
    table.discard = discard;
    table.submit = submit_step;
    table.wait = wait_for_step;
    table.resample = resample;
    table.commit = commit;
    table.copy = copy;
    table.download = download;
    table.profile = profile;
    table.read_use_counts = read_use_counts;
    table.write_use_counts = write_use_counts;
    table.pin = pin;
    table.unpin = unpin;
    table.mark = mark;
    table.await_mark = await_mark;
    return table;
}

constexpr backend CUDA_BACKEND = backend_table();

__global__ void empty_kernel() {}

int ptx_version() {
    cudaFuncAttributes attributes;
    must(cudaFuncGetAttributes(&attributes, empty_kernel));
    return attributes.ptxVersion;
}

void open_device(Gpu &gpu, lb_gpu_info &info) {
    cudaDeviceProp properties;
    must(cudaGetDeviceProperties(&properties, gpu.index));
    snprintf(info.name, sizeof info.name, "%s", properties.name);
    info.capability = 10 * properties.major + properties.minor;
    gpu.multiprocessors = properties.multiProcessorCount;
    gpu.ptx_version = ptx_version();
    gpu.max_shared_bytes = properties.sharedMemPerBlockOptin;
    std::copy_n(CANDIDATES, LB_KNOB_COUNT, gpu.candidates);
    must(cudaDriverGetVersion(&info.driver));
    gpu.open_stream(gpu.index);
    open_ring(gpu.ring);
    size_t total;
    must(cudaMemGetInfo(&info.free_bytes, &total));
}

} // namespace

extern "C" __attribute__((visibility("default"))) cuda_entry lb_cuda_entry;

lb_device *lb_cuda_entry(int index, lb_gpu_info *info, error_reporter *report) {
    std::unique_ptr<Gpu> gpu(new (std::nothrow) Gpu());
    if (!gpu) {
        report(LB_OUT_OF_MEMORY, "out of memory");
        return nullptr;
    }
    gpu->backend = &CUDA_BACKEND;
    gpu->can_offload = true;
    gpu->index = index;
    gpu->report = report;
    if (guarded(gpu.get(), [&](Gpu &) { open_device(*gpu, *info); })) return gpu.release();
    /* A GPU that never opened has not "failed", so CUDA's own message stands alone. */
    if (gpu->fault) report(LB_DEVICE_FAILED, "%s", gpu->fault);
    return nullptr;
}
