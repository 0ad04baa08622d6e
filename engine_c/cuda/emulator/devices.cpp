/* What the emulated GPUs say of themselves, from the variables that state.h lists. */
#include <stdio.h>

#include <map>

#include "state.h"

using namespace emulator;

namespace {

constexpr int AMPERE = 86, TURING = 75;
constexpr size_t AMPERE_SHARED_BYTES = 99 << 10, TURING_SHARED_BYTES = 64 << 10; /* at most */

std::vector<size_t> capabilities() {
    return list_from_environment("EMULATED_GPUS", {AMPERE, TURING});
}

/* A test's GPUs may be freed after its variables have gone, so one that was open stays usable. */
auto &opened = *new std::map<int, int>; /* capabilities by device */

} // namespace

int emulator::driver_version() {
    return (int)number_from_environment("EMULATED_GPU_DRIVER", 12000);
}

int emulator::ptx_version_on(int device) {
    return (int)number_from_environment("EMULATED_GPU_PTX", opened.at(device));
}

size_t emulator::max_shared_bytes(int device) {
    const size_t usual = opened.at(device) == TURING ? TURING_SHARED_BYTES : AMPERE_SHARED_BYTES;
    return number_from_environment("EMULATED_GPU_SHARED", usual);
}

bool emulator::has_failed(int device) {
    const char *path = getenv("EMULATED_GPU_FAULT");
    FILE *file = path ? fopen(path, "r") : nullptr;
    if (!file) return false;
    int index;
    const bool is_meant = fscanf(file, "%d", &index) != 1 || index == device;
    fclose(file);
    return is_meant;
}

cudaError_t emulator::describe_kernels(cudaFuncAttributes *attributes) {
    *attributes = {ptx_version_on(current)};
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
    static const char *const MESSAGES[] = {"no error", "out of memory", "invalid device ordinal",
                                           "an illegal memory access was encountered"};
    return MESSAGES[error];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) {
    *version = driver_version();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    const Lock lock(mutex);
    const std::vector<size_t> listed = capabilities();
    if ((size_t)index < listed.size()) opened[index] = (int)listed[index];
    if (!opened.count(index)) return cudaErrorInvalidDevice;
    current = index;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *p, int index) {
    const std::vector<size_t> listed = capabilities();
    if ((size_t)index >= listed.size()) return cudaErrorInvalidDevice;
    *p = {"Emulated GPU", (int)listed[index] / 10, (int)listed[index] % 10,
          (int)number_from_environment("EMULATED_GPU_SMS", 3), max_shared_bytes(index)};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *kilohertz, cudaDeviceAttr, int) {
    *kilohertz = 1'000'000;
    return cudaSuccess;
}
