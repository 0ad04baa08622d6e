/* What all devices share, and the loading of the CUDA back end. */
#include <dlfcn.h>

#include "core/backend.h"

lb_device *lb_cuda_open(const char *library, int32_t index, lb_gpu_facts *facts) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    cuda_entry *entry = handle ? (cuda_entry *)dlsym(handle, "lb_cuda_entry") : NULL;
    if (entry) return entry(index, facts, fail);
    fail("cannot load the CUDA back end: %s", dlerror());
    return NULL;
}

bool lb_device_is_healthy(const lb_device *device) {
    const char *fault = __atomic_load_n(&device->fault, __ATOMIC_ACQUIRE);
    return !fault || fail("the GPU has failed: %s", fault);
}

void lb_device_close(lb_device *device) {
    if (device && __atomic_fetch_sub(&device->dependants, 1, __ATOMIC_SEQ_CST) == 0)
        device->backend->close(device);
}
