/* What devices.cpp, memory.cpp and runtime.cpp share. These variables describe the emulated GPUs:
 *
 * EMULATED_GPUS         their capabilities; by default 86,75, which are an Ampere and a Turing
 * EMULATED_GPU_BYTES    the memory that each says it has; in a list, the last stands for the rest
 * EMULATED_GPU_TAKEN    how much of that is not there after all; it may be a list too
 * EMULATED_GPU_PINNED   the bytes of the host's memory that may be pinned
 * EMULATED_GPU_SMS      the multiprocessors that each says it has; 3 by default
 * EMULATED_GPU_SHARED   the bytes of shared memory that a block may ask for
 * EMULATED_GPU_PTX      if 75, an Ampere runs the kernels that were built for a Turing
 * EMULATED_GPU_DRIVER   the CUDA version of its driver, such as 13000; by default the oldest
 * EMULATED_GPU_FAULT    a file; once it exists, all GPUs fail, or the one whose index it holds
 * EMULATED_GPU_JOURNAL  a file that gets a line when a copy across the bus is queued, and when done
 * EMULATED_GPU_DRY_RUN  if 1, launches are only counted, and memory is only addresses */
#pragma once

#include <stdlib.h>

#include <mutex>
#include <vector>

#include "cuda_runtime.h"

/* All GPUs add to these counts, which benchmarks/emulator.py reads. */
struct Counts {
    uint64_t launches;                       /* of kernels, alone or in a graph */
    uint64_t captures;                       /* graphs that were made ready to launch */
    uint64_t replays;                        /* launches of a graph */
    uint64_t bytes_to_device, bytes_to_host; /* across the bus, by copies and by kernels' loads */
    uint64_t bytes_aside;  /* of those to a device, the ones that crossed beside its other work */
    uint64_t pinned_bytes; /* at present */
};

extern Counts lb_emulator_counts;

namespace emulator {

/* The state is never destroyed, since Python may free handles while the process exits. */
inline auto &mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

inline thread_local int current; /* the device of this thread's calls */

inline bool is_rehearsal; /* The running kernel only shows what it will overwrite. */

inline size_t number_from_environment(const char *name, size_t otherwise) {
    return getenv(name) ? strtoull(getenv(name), nullptr, 10) : otherwise;
}

inline std::vector<size_t> list_from_environment(const char *name, std::vector<size_t> otherwise) {
    char *text = getenv(name);
    if (!text) return otherwise;
    std::vector<size_t> numbers = {strtoull(text, &text, 10)};
    while (*text == ',') numbers.push_back(strtoull(text + 1, &text, 10));
    return numbers;
}

inline size_t number_for_gpu(size_t device, const char *name, size_t otherwise) {
    const std::vector<size_t> numbers = list_from_environment(name, {otherwise});
    return device < numbers.size() ? numbers[device] : numbers.back();
}

inline bool is_dry_run() { return number_from_environment("EMULATED_GPU_DRY_RUN", 0); }

int driver_version();
int ptx_version_on(int device);
size_t max_shared_bytes(int device);
bool has_failed(int device);

/* Memory that the driver holds for itself on the current device, until this is destroyed. */
class DriverMemory {
  public:
    explicit DriverMemory(size_t size);
    DriverMemory(const DriverMemory &) = delete;
    ~DriverMemory();

  private:
    const int device = current;
    const size_t bytes;
};

bool has_room_for(size_t bytes);
bool lies_on(int device, const void *memory, size_t bytes);

/* Between kernels, ASan stops a host that follows a device's pointer. */
void set_memory_poisoned(bool poisoned);

int running_device(); /* whose work is being done */
void drain_streams();

} // namespace emulator
