/* The memory of the emulated GPUs, and the host's pinned memory. */
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>

#include "instructions.h"
#include "state.h"

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

using namespace emulator;

namespace {

constexpr int PINNED = -1;             /* stands for the device of pinned host memory */
constexpr size_t POISONED_BYTES = 512; /* The start of an allocation is enough. */
constexpr size_t ALIGNMENT = 256;

struct Allocation {
    size_t bytes;
    int device;
    bool is_backed; /* A dry run's addresses have no memory behind them. */
};

auto &allocations = *new std::map<char *, Allocation>;
auto &used_bytes = *new std::map<int, size_t>; /* by device */

size_t total_bytes() { return number_for_gpu(current, "EMULATED_GPU_BYTES", 1'000'000'000); }

bool may_pin(size_t bytes) {
    return used_bytes[PINNED] + bytes <= number_from_environment("EMULATED_GPU_PINNED", SIZE_MAX);
}

void set_poisoned(char *start, Allocation a, bool poisoned) {
    if (!__asan_poison_memory_region || a.device == PINNED) return;
    const size_t bytes = std::min(a.bytes, POISONED_BYTES);
    if (poisoned) __asan_poison_memory_region(start, bytes);
    else __asan_unpoison_memory_region(start, bytes);
}

/* New memory holds NaNs, or indices of -1. */
cudaError_t allocate(void **memory, size_t bytes, int device) {
    const Lock lock(mutex);
    if (!(device == PINNED ? may_pin(bytes) : has_room_for(bytes)))
        return cudaErrorMemoryAllocation;
    const Allocation allocation = {bytes, device, device == PINNED || !is_dry_run()};
    if (allocation.is_backed) {
        if (posix_memalign(memory, ALIGNMENT, bytes)) return cudaErrorMemoryAllocation;
        if (device != PINNED) memset(*memory, 0xff, bytes);
    } else {
        *memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (*memory == MAP_FAILED) return cudaErrorMemoryAllocation;
    }
    allocations[(char *)*memory] = allocation;
    used_bytes[device] += bytes;
    lb_emulator_counts.pinned_bytes = used_bytes[PINNED];
    set_poisoned((char *)*memory, allocation, true);
    return cudaSuccess;
}

} // namespace

DriverMemory::DriverMemory(size_t size) : bytes(size) {
    const Lock lock(mutex);
    used_bytes[device] += bytes;
}

DriverMemory::~DriverMemory() {
    const Lock lock(mutex);
    used_bytes[device] -= bytes;
}

bool emulator::has_room_for(size_t bytes) {
    const size_t taken = number_for_gpu(current, "EMULATED_GPU_TAKEN", 0);
    return used_bytes[current] + taken + bytes <= total_bytes();
}

bool emulator::lies_on(int device, const void *memory, size_t bytes) {
    auto found = allocations.upper_bound((char *)memory);
    if (found == allocations.begin()) return false;
    --found;
    return found->second.device == device &&
           (char *)memory + bytes <= found->first + found->second.bytes;
}

void emulator::set_memory_poisoned(bool poisoned) {
    for (const auto &[start, allocation] : allocations) set_poisoned(start, allocation, poisoned);
}

uint4 load_from_host(const uint4 *from) {
    uint64_t &count =
        is_rehearsal ? lb_emulator_counts.bytes_aside : lb_emulator_counts.bytes_to_device;
    if (lies_on(PINNED, from, sizeof *from)) count += sizeof *from;
    else if (!lies_on(running_device(), from, sizeof *from))
        die("a kernel read the host's memory where it is not pinned");
    return is_rehearsal ? IN_TRANSIT : *from;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    const Lock lock(mutex);
    *total = total_bytes();
    *free = *total - std::min(*total, used_bytes[current]);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) { return allocate(memory, bytes, current); }
cudaError_t cudaMallocHost(void **memory, size_t bytes) { return allocate(memory, bytes, PINNED); }
cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }

cudaError_t cudaFree(void *memory) {
    const Lock lock(mutex);
    drain_streams();
    const auto found = allocations.find((char *)memory);
    if (found == allocations.end()) die("memory was freed that was not allocated");
    const Allocation allocation = found->second;
    set_poisoned(found->first, allocation, false);
    allocations.erase(found);
    used_bytes[allocation.device] -= allocation.bytes;
    lb_emulator_counts.pinned_bytes = used_bytes[PINNED];
    if (allocation.is_backed) free(memory);
    else munmap(memory, allocation.bytes);
    return cudaSuccess;
}
