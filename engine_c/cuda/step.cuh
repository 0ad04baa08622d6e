/* A step as kernels see it. All that varies between steps of one shape lies in device memory, at
 * addresses that depend on the shape alone, so that a graph of its launches can be replayed. */
#pragma once

#include <vector>

#include "cuda/device.cuh"

/* Filled on the host, and sent in one copy. */
class Arena {
  public:
    template <class T> struct Array {
        T *host, *device;
    };

    void reserve(size_t bytes) {
        host = pinned_memory(capacity = bytes);
        device = device_memory(bytes);
    }
    void clear() { used = 0; }
    void send(const Gpu &gpu) const {
        gpu.copy(device.get(), host.get(), used, cudaMemcpyHostToDevice);
    }

    template <class T> Array<T> take(size_t count) {
        const size_t start = used;
        used = round_up(start + count * sizeof(T), 16);
        if (used > capacity) throw Refusal("the step's histories and biases are too long");
        return {(T *)(host.get() + start), (T *)(device.get() + start)};
    }

    template <class T> T *put(const T *values, int count) {
        if (!values || count <= 0) return nullptr;
        const Array<T> array = take<T>(count);
        memcpy(array.host, values, count * sizeof(T));
        return array.device;
    }

  private:
    PinnedMemory host;
    Memory device;
    size_t capacity = 0, used = 0;
};

/* A state on chip has no room for a tree, so a recurrence walks from the last plain row to each
 * leaf in turn. */
struct Stop {
    int row;
    bool is_plain, from_trunk, from_nothing;
};

struct Walk {
    const Stop *stops;
    int length;
    int plain_end; /* the position after the sequence's last plain row, or 0 */
    int last_position;
};

struct Schedule;

struct Step {
    step_plan plan;            /* its arrays are the device's, and all its sequences have rows */
    const Walk *walks;         /* by sequence */
    const Schedule *schedules; /* by kind of attention */
    const int *draft_slots;    /* by row, in a commit */
    int sequence_count;
    bool has_drafts;
};

struct Program;

size_t arena_bytes(const lb_program &program, const Program &own);
Step stage(Program &own, const step_plan &s, const int *draft_slots);
