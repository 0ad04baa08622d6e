/* Carries a step's arrays to the device. */
#pragma once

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
        host_start = 0;
        used = 0;
    }

    /* Starts behind the last step's arrays on the host, so that the next is queued with no wait. */
    void start_behind() {
        host_start += used;
        used = 0;
    }

    void send(const Gpu &gpu) const {
        gpu.copy(device, host.get() + host_start, used, cudaMemcpyHostToDevice);
        must(cudaEventRecord(sent.get(), gpu.stream()));
    }

    template <class T> Array<T> take(size_t count) {
        const size_t start = used;
        const size_t end = round_up(start + count * sizeof(T), ALIGNMENT);
        if (host_start + end > capacity)
            throw Refusal("the step's histories and biases are too long");
        used = end;
        return {(T *)(host.get() + host_start + start), (T *)(device + start)};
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
    Event sent;
    size_t capacity = 0;
    size_t host_start = 0;
    size_t used = 0;
};
