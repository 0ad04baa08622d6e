/* What kernels share: a thread's indices, reductions in a fixed order, and small arithmetic. */
#pragma once

#include "cuda/ptx.cuh"

extern "C" {
#include "core/backend.h"
#include "core/cuda_sizes.h"
#include "core/half.h"
}

#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define KEEP_LOOP _Pragma("unroll 1")

constexpr int WARP = 32;

DEVICE int thread_id() { return (int)threadIdx.x; }
DEVICE int thread_count() { return (int)blockDim.x; }
DEVICE int block_id() { return (int)blockIdx.x; }
DEVICE int lane_id() { return thread_id() % WARP; }
DEVICE int warp_id() { return thread_id() / WARP; }
DEVICE int warp_count() { return thread_count() / WARP; }

/* The PTX manual's mma fragments number a lane 4g + t. These return g and t. */
DEVICE int quad_id() { return lane_id() / 4; }
DEVICE int in_quad() { return lane_id() % 4; }

template <class T> DEVICE T *shared() { return (T *)shared_bytes(); }

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

/* Reduces over each LANES neighbouring lanes, which all get the result. */
template <int LANES, class T, class F> DEVICE T warp_reduce(T x, F combine) {
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2)
        x = combine(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}

/* Reduces over the block. `scratch` is shared memory with room for a value from each warp. */
template <class T, class F> DEVICE T block_reduce(T x, F combine, T *scratch) {
    x = warp_reduce<WARP>(x, combine);
    if (lane_id() == 0) scratch[warp_id()] = x;
    __syncthreads();
    x = scratch[0];
    for (int warp = 1; warp < warp_count(); warp++) x = combine(x, scratch[warp]);
    __syncthreads();
    return x;
}

/* Returns true in the last of `count` blocks to arrive at this counter, which is then zero again.
 * That block sees what the others have written, if it reads with __ldcg. One thread calls this for
 * its block, after a barrier. */
DEVICE bool arrives_last(int *counter, int count) {
    __threadfence();
    const bool is_last = atomicAdd(counter, 1) == count - 1;
    if (is_last) *counter = 0;
    __threadfence();
    return is_last;
}

/* A whole block calls this form. */
DEVICE bool is_last_to_arrive(int *counter, int count) {
    __syncthreads();
    return __syncthreads_or(thread_id() == 0 && arrives_last(counter, count));
}

/* Added to an integer of up to 22 bits, this gives the bits of a float that is 1.5 * 2^23 above it.
 * Taking that off is several times faster than a conversion. */
constexpr int FLOAT_BIAS = 0x4b400000;
constexpr float BIAS_AS_FLOAT = 0x1.8p23f;

DEVICE float unbiased(int biased) { return float_from_bits((uint32_t)biased) - BIAS_AS_FLOAT; }
DEVICE float small_float(int n) { return unbiased(FLOAT_BIAS + n); }
DEVICE float high_half(uint32_t pair) { return low_half(pair >> 16); }

/* Takes the bias off an integer and scales it, in one instruction. The scale must have at most 22
 * significant bits, as those of weights do, so that its product with the bias is exact. */
struct BiasedScale {
    float scale, offset;

    BiasedScale() = default;
    DEVICE explicit BiasedScale(float factor) : scale(factor), offset(factor * -BIAS_AS_FLOAT) {}
    DEVICE float times(int biased) const {
        return fmaf(float_from_bits((uint32_t)biased), scale, offset);
    }
};

/* The threads numbered 0 to `threads` - 1 bring these bytes to the L2 cache. */
DEVICE void prefetch_bytes(const void *start, int bytes, int thread, int threads) {
    constexpr int SECTOR = 32;
    KEEP_LOOP
    for (int at = thread * SECTOR; at < bytes; at += threads * SECTOR)
        prefetch((const uint8_t *)start + at);
}

/* Returns |x| as an integer, under which a NaN is larger than any number, and so is not lost in a
 * maximum. */
DEVICE uint32_t magnitude(float x) { return bits_of_float(x) & 0x7fffffff; }

/* A rank is a sort key of a value and its index. Of equal values the lower index ranks higher, so
 * no two ranks are equal. */
using sort_key = unsigned long long;
constexpr int INDEX_BITS = 22;
static_assert(MAX_WIDTH == 1 << INDEX_BITS);

DEVICE sort_key sort_key_of(float value, int index) {
    /* A NaN ranks with infinity, and adding zero turns -0 into 0. */
    const uint32_t bits = bits_of_float(value != value ? INFINITY : value + 0.0f);
    const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
    return (sort_key)ordered << INDEX_BITS | (sort_key)(MAX_WIDTH - 1 - index);
}

DEVICE int index_in(sort_key rank) { return MAX_WIDTH - 1 - (int)(rank % MAX_WIDTH); }

DEVICE float value_in(sort_key rank) {
    const uint32_t bits = (uint32_t)(rank >> INDEX_BITS);
    return float_from_bits(bits >> 31 ? bits & 0x7fffffff : ~bits);
}

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* The tanh form of GELU is x * sigmoid(2 sqrt(2 / pi) * (x + 0.044715 x^3)). */
DEVICE float apply_activation(float x, int activation) {
    switch ((lb_activation)activation) {
    case LB_SILU: return x * sigmoid(x);
    case LB_GELU: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    case LB_EXACT_GELU: return 0.5f * x * (1 + erff(0.70710678f * x));
    case LB_QUICK_GELU: return x * sigmoid(1.702f * x);
    case LB_SIGMOID: return sigmoid(x);
    case LB_TANH: return tanhf(x);
    case LB_SOFTPLUS: return softplus(x);
    case LB_IDENTITY:
    case LB_SOFTMAX: break;
    }
    return x;
}

/* A buffer, as a kernel sees it. */
struct Rows {
    float *data;
    int width;

    __host__ __device__ float *operator[](int row) const { return data + (size_t)row * width; }
};
