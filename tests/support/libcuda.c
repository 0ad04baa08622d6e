/* Stands in for NVIDIA's driver, under NVIDIA's own header: an RTX 3090, and a DGX Spark's GB10. */
#include <cuda.h>
#include <stdio.h>
#include <string.h>

#undef cuDeviceGetUuid /* drivers export its first version too */

static const struct {
    const char *name;
    int major, minor, integrated;
    size_t gibibytes;
} CARDS[] = {{"NVIDIA GeForce RTX 3090", 8, 6, 0, 24}, {"NVIDIA GB10", 12, 1, 1, 120}};

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = 12080, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 2, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, "%s", CARDS[device].name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memset(uuid->bytes, 0xa0 + device, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    return *bytes = CARDS[device].gibibytes << 30, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = CARDS[device].major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = CARDS[device].minor; break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = CARDS[device].integrated; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}
