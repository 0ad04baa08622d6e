/* Cuts a long row into slices for several blocks, and finds the best ranks of one. */
#pragma once

#include <algorithm>

#include "cuda/device.cuh"

constexpr int SLICE_THREADS = 256; /* the most in a block */
constexpr int SLICES_PER_SM = 4;

/* The grid is slices by rows. No result may depend on the number of slices. */
inline Grid slice_grid(const Gpu &gpu, int rows, int width, size_t shared_bytes) {
    constexpr int VALUES_PER_THREAD = CUDA_SHORT_SLICE / SLICE_THREADS;
    const int slices =
        std::clamp(SLICES_PER_SM * gpu.multiprocessors / rows, 1, cuda_max_slices(width));
    const int threads = imin(SLICE_THREADS, ceil_div(width, VALUES_PER_THREAD * WARP) * WARP);
    return {dim3(slices, rows), threads, shared_bytes};
}

DEVICE int slice_count() { return (int)gridDim.x; }

struct Slice {
    int begin, end;

    DEVICE Slice(int width, int index) {
        const int length = ceil_div(width, slice_count() * WARP) * WARP;
        begin = imin(width, index * length);
        end = imin(width, begin + length);
    }

    DEVICE bool holds(int index) const { return index >= begin && index < end; }
};

constexpr int LOADS_IN_FLIGHT = 8; /* for each thread */

/* Calls use(i, load(i)) for this thread's share of the indices from `begin` to `end`. */
template <class L, class F> DEVICE void for_share(int begin, int end, L load, F use) {
    KEEP_LOOP
    for (int first = begin + thread_id(); first < end; first += LOADS_IN_FLIGHT * thread_count()) {
        const auto index = [&](int i) { return first + i * thread_count(); };
        decltype(load(0)) loaded[LOADS_IN_FLIGHT];
        UNROLL
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) loaded[i] = load(imin(index(i), end - 1));
        UNROLL
        for (int i = 0; i < LOADS_IN_FLIGHT; i++)
            if (index(i) < end) use(index(i), loaded[i]);
    }
}

/* Calls use(i, values[i]) for this thread's share of a slice. */
template <class F> DEVICE void for_share(Slice slice, const float *values, F use) {
    for_share(slice.begin, slice.end, [=](int i) { return values[i]; }, use);
}

constexpr sort_key NO_RANK = 0; /* It is worse than any value's. */

/* This lies at the start of shared memory. Its functions are for a whole block. */
struct Shortlist {
    static constexpr int CAPACITY = 2 * MAX_TOP_K;

    sort_key partials[WARP]; /* for block_reduce */
    sort_key listed[CAPACITY];
    sort_key best[MAX_TOP_K]; /* in order, and then NO_RANK if there are too few */
    int count;

    /* Finds the k best of the ranks that the threads' calls of visit(f) pass to f. The k-th of any
     * ranks is a bound on them, and that of the threads' own best is seldom far off. */
    template <class V> DEVICE void select(int k, V visit) {
        sort_key own = NO_RANK;
        visit([&](sort_key rank) { own = Max()(own, rank); });
        __syncthreads();
        if (k == 1) {
            own = block_reduce(own, Max(), partials);
            if (thread_id() == 0) best[0] = own;
            __syncthreads();
            return;
        }
        listed[thread_id()] = own;
        sort(k, thread_count());
        for (int found = CAPACITY + 1; found > CAPACITY;) {
            const sort_key bound = Max()(best[k - 1], NO_RANK + 1);
            if (thread_id() == 0) count = 0;
            __syncthreads();
            if (own >= bound)
                visit([&](sort_key rank) {
                    const int place = rank >= bound ? atomicAdd(&count, 1) : CAPACITY;
                    if (place < CAPACITY) listed[place] = rank;
                });
            __syncthreads();
            found = count;
            sort(k, imin(found, CAPACITY));
        }
    }

    DEVICE void select_in(Slice slice, const float *values, int k) {
        select(k, [&](auto take) {
            for_share(slice, values, [&](int i, float x) { take(sort_key_of(x, i)); });
        });
    }

    /* Merges the slices' lists, which lie `stride` ranks apart. */
    DEVICE void merge(const sort_key *lists, int stride, int k) {
        const auto load = [=](int i) { return __ldcg(lists + i / k * stride + i % k); };
        select(k, [&](auto take) {
            for_share(0, slice_count() * k, load, [&](int, sort_key rank) { take(rank); });
        });
    }

    DEVICE void copy_to(sort_key *list, int k) const {
        for (int i = thread_id(); i < k; i += thread_count()) list[i] = best[i];
    }

  private:
    /* A rank's place is the number of better ones. */
    DEVICE void sort(int k, int length) {
        for (int i = thread_id(); i < k; i += thread_count()) best[i] = NO_RANK;
        __syncthreads();
        for (int i = thread_id(); i < length; i += thread_count()) {
            const sort_key rank = listed[i];
            int place = 0;
            UNROLL_4
            for (int other = 0; other < length; other++)
                if (listed[other] > rank) place++;
            if (place < k && rank != NO_RANK) best[place] = rank;
        }
        __syncthreads();
    }
};

DEVICE Shortlist &shortlist() { return *shared<Shortlist>(); }
