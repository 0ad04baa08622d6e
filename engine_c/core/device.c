/* What all devices share, and the loading of the CUDA back end. */
#include <dlfcn.h>

#include "core/backend.h"

lb_device *lb_cuda_open(const char *library, int32_t index, lb_gpu_info *info) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    cuda_entry *entry = handle ? (cuda_entry *)dlsym(handle, "lb_cuda_entry") : NULL;
    if (entry) return entry(index, info, fail_with);
    fail_with(LB_DEVICE_FAILED, "cannot load the CUDA back end: %s", dlerror());
    return NULL;
}

bool lb_device_is_healthy(const lb_device *device) {
    const char *fault = __atomic_load_n(&device->fault, __ATOMIC_ACQUIRE);
    if (fault) return fail_with(LB_DEVICE_FAILED, "the GPU has failed: %s", fault);
    return true;
}

int32_t lb_device_candidates(const lb_device *device, int32_t knob) {
    return in_range(knob, LB_KNOB_COUNT) ? device->candidates[knob] : 0;
}

bool lb_device_tune(lb_device *device, int32_t knob, int32_t candidate) {
    REQUIRE(in_range(candidate, lb_device_candidates(device, knob)), "knob %d has no candidate %d",
            knob, candidate);
    device->chosen[knob] = candidate;
    return true;
}

void lb_device_close(lb_device *device) {
    if (!device) return;
    const bool is_last = __atomic_fetch_sub(&device->dependants, 1, __ATOMIC_SEQ_CST) == 0;
    if (is_last) device->backend->close(device);
}
