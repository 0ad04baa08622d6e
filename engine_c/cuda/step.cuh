/* Describes a step as kernels see it. All that varies between steps of one shape lies in device
 * memory, at addresses that depend on the shape alone, so that a CUDA graph of its launches can be
 * replayed.
 */
#pragma once

#include <vector>

#include "cuda/device.cuh"

/* An arena is filled in pinned host memory, and sent to the device in one copy. */
class Arena {
  public:
    template <class T> struct Array {
        T *host, *device;
    };

    void open(uint8_t *memory_on_device, size_t bytes) {
        host = pinned_memory(bytes);
        device = memory_on_device;
        capacity = bytes;
        sent = sync_event();
    }

    /* Only the last copy must have left the host. The stream itself keeps the next copy behind the
     * kernels that still read the device's side. */
    void clear() {
        must(cudaEventSynchronize(sent.get()));
        used = 0;
    }

    void send(const Gpu &gpu) const {
        gpu.copy(device, host.get(), used, cudaMemcpyHostToDevice);
        must(cudaEventRecord(sent.get(), gpu.stream()));
    }

    template <class T> Array<T> take(size_t count) {
        const size_t start = used;
        used = round_up(start + count * sizeof(T), ALIGNMENT);
        if (used > capacity) throw Refusal("the step's histories and biases are too long");
        return {(T *)(host.get() + start), (T *)(device + start)};
    }

    /* Returns the address that the values will have on the device, or null if there are none. */
    template <class T> T *put(const T *values, int64_t count) {
        if (!values || count <= 0) return nullptr;
        const Array<T> array = take<T>(count);
        memcpy(array.host, values, count * sizeof(T));
        return array.device;
    }

  private:
    static constexpr size_t ALIGNMENT = 16;

    PinnedMemory host;
    uint8_t *device = nullptr;
    Owned<cudaEvent_t, cudaEventDestroy> sent;
    size_t capacity = 0;
    size_t used = 0;
};

/* A state on chip has no room for a tree, so a recurrence runs from the last plain row to each
 * leaf in turn. */
struct ScanRow {
    int row;
    bool is_plain;
    bool from_committed; /* its parent is no draft row, so it starts from the last plain state */
    bool from_zero;      /* it is at position 0, so it starts from zeros */
};

struct Scan {
    const ScanRow *scan_rows;
    int length;
    int plain_end; /* the position after the sequence's last plain row, or 0 */
    int last_position;
};

struct Schedule;

struct Step {
    step_plan plan;             /* its arrays are the device's, and all its sequences have rows */
    const Scan *scans;          /* by sequence */
    const Schedule *schedules;  /* by kind of attention */
    const int *draft_indices;   /* by row, in a commit; else null */
    const float *const *inputs; /* where the address of the input vectors lies */
    int sequence_count;
    bool has_drafts;
};

struct Program;

Step upload_step(Program &program, const step_plan &plan, const int *draft_indices);
