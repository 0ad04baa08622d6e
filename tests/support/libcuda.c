/* This stands in for NVIDIA's driver, under NVIDIA's own header. It has an RTX 3090 and a DGX
 * Spark's GB10. */
#include <cuda.h>
#include <stdio.h>
#include <string.h>

#undef cuDeviceGetUuid /* drivers export its first version too */

static const struct {
    const char *name;
    int major, minor, integrated;
    size_t gibibytes;
} GPUS[] = {{"NVIDIA GeForce RTX 3090", 8, 6, 0, 24}, {"NVIDIA GB10", 12, 1, 1, 120}};

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
    *version = 12080;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = sizeof GPUS / sizeof *GPUS;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = index;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "%s", GPUS[device].name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid->bytes, 0xa0 + device, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    *bytes = GPUS[device].gibibytes << 30;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = GPUS[device].major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = GPUS[device].minor; break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = GPUS[device].integrated; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}
