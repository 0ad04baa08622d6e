/* The CUDA back end's table, and the one function that the library exports. */
#include <stdio.h>

#include <algorithm>

#include "cuda/program.cuh"

namespace {

Gpu &gpu_of(const lb_device *device) { return *(Gpu *)device; }
Program &own(const lb_program *program) { return *(Program *)program->state; }

/* Every call comes in through here, and no exception goes out. */
template <class F> bool guarded(const lb_device *device, F work) {
    Gpu &gpu = gpu_of(device);
    const std::lock_guard<std::mutex> lock(gpu.busy);
    try {
        if (!gpu.fault) {
            must(cudaSetDevice(gpu.index));
            work(gpu);
            return true;
        }
    } catch (const Fault &fault) {
        __atomic_store_n(&gpu.fault, cudaGetErrorString(fault.error), __ATOMIC_RELEASE);
    } catch (const std::exception &refusal) {
        return gpu.report("%s", refusal.what());
    }
    return gpu.report("the GPU has failed: %s", gpu.fault);
}

void close_device(lb_device *device) { delete &gpu_of(device); }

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
        gpu.moves++;
        gpu.wait();
        must(cudaFree(memory));
    });
}

size_t bytes_of(const lb_device *, const lb_shape *shape) { return tensor_bytes(*shape); }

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
        delete &own(program);
    });
}

bool run(lb_program *program, const step_plan *s) {
    return guarded(program->device, [&](Gpu &) { own(program).run(*s); });
}

bool profile(lb_program *program, const step_plan *s, lb_launch *launches, int32_t *count) {
    return guarded(program->device, [&](Gpu &) {
        const std::vector<lb_launch> timed = own(program).profile(*s);
        require_at_most((int)timed.size(), *count, "the launches in a profile");
        std::copy(timed.begin(), timed.end(), launches);
        *count = (int32_t)timed.size();
    });
}

bool resample(lb_program *program, const step_plan *s, int output) {
    return guarded(program->device, [&](Gpu &) { own(program).resample(*s, output); });
}

bool commit(lb_program *program, const step_plan *s, const int *draft_slots) {
    return guarded(program->device, [&](Gpu &) { own(program).commit(*s, draft_slots); });
}

size_t unit_bytes(const lb_program *program, int unit) { return own(program).unit_bytes(unit); }

bool copy(lb_program *program, int unit, int to, int from, void *host) {
    return guarded(program->device,
                   [&](Gpu &) { own(program).copy(unit, to, from, (uint8_t *)host); });
}

bool download(const lb_program *program, int buffer, int rows, float *out) {
    return guarded(program->device, [&](Gpu &gpu) {
        const Rows from = own(program).buffers[buffer];
        if (rows)
            gpu.copy(out, from.data, sizeof(float) * rows * from.width, cudaMemcpyDeviceToHost);
        gpu.wait();
    });
}

const backend CUDA_BACKEND = {close_device, allocate,   release, nullptr,  bytes_of,
                              write_rows,   prepare,    discard, run,      resample,
                              commit,       unit_bytes, copy,    download, profile};

void open_device(Gpu &gpu, lb_gpu_facts &facts) {
    cudaDeviceProp properties;
    must(cudaGetDeviceProperties(&properties, gpu.index));
    snprintf(facts.name, sizeof facts.name, "%s", properties.name);
    facts.capability = 10 * properties.major + properties.minor;
    gpu.multiprocessors = properties.multiProcessorCount;
    must(cudaDriverGetVersion(&facts.driver));
    gpu.open_stream(gpu.index);
    open_ring(gpu.ring);
    size_t total;
    must(cudaMemGetInfo(&facts.free_bytes, &total));
}

} // namespace

extern "C" __attribute__((visibility("default"))) cuda_entry lb_cuda_entry;

lb_device *lb_cuda_entry(int index, lb_gpu_facts *facts, bool (*fail)(const char *, ...)) {
    std::unique_ptr<Gpu> gpu(new (std::nothrow) Gpu());
    if (!gpu) return fail("out of memory"), nullptr;
    gpu->backend = &CUDA_BACKEND;
    gpu->index = index;
    gpu->report = fail;
    if (guarded(gpu.get(), [&](Gpu &) { open_device(*gpu, *facts); })) return gpu.release();
    if (gpu->fault) fail("%s", gpu->fault);
    return nullptr;
}
