/* All the PTX that the kernels use. emulator/twins.h says what each instruction does. */
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__

#ifndef __CUDACC__
#include "emulator/instructions.h"
#else

#if __CUDA_ARCH__ >= 800
#define SINCE_AMPERE(...) __VA_ARGS__
DEVICE constexpr bool is_turing() { return false; }
#else
#define SINCE_AMPERE(...) __trap()
DEVICE constexpr bool is_turing() { return true; }
#endif

DEVICE void mma_m8n8k16(int *c, const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(c[0]), "+r"(c[1])
        : "r"(a[0]), "r"(b[0]));
}

DEVICE void mma_m16n8k16(int *c, const uint32_t *a, const uint32_t *b) {
    SINCE_AMPERE(asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
                     "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" : "+r"(c[0]),
                     "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0])));
}

DEVICE void mma_m16n8k32(int *c, const uint32_t *a, const uint32_t *b) {
    SINCE_AMPERE(asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+r"(c[0]),
                     "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]),
                     "r"(a[3]), "r"(b[0]), "r"(b[1])));
}

DEVICE void mma_m16n8k8(float *c, const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

DEVICE void mma_m16n8k16(float *c, const uint32_t *a, const uint32_t *b) {
    SINCE_AMPERE(asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(c[0]),
                     "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]),
                     "r"(a[3]), "r"(b[0]), "r"(b[1])));
}

DEVICE uint32_t pack_halves(float low, float high) {
    uint32_t pair;
    asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
    return pair;
}

DEVICE float low_half(uint32_t pair) {
    float value;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
    return value;
}

DEVICE uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t pair;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

/* Loads four matrices of 8 x 8 halves from shared memory. Each lane names one of their rows. */
DEVICE void load_matrices(uint32_t *m, const uint4 *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"((uint32_t)__cvta_generic_to_shared(row))
                 : "memory");
}

DEVICE void load_transposed_matrices(uint32_t *m, const uint4 *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"((uint32_t)__cvta_generic_to_shared(row))
                 : "memory");
}

/* This is exp2f, but for a result too small to be a normal float, which is zero. */
DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE bool in_any_lane(bool condition) { return __any_sync(~0u, condition); }

/* Loads what is read only once, and leaves L1 to what is read often. */
DEVICE uint4 load_once(const uint4 *from) {
    uint4 v;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
        : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
        : "l"(__cvta_generic_to_global(from)));
    return v;
}

/* Pinned memory is read as the device's own is, across the bus. */
DEVICE uint4 load_from_host(const uint4 *from) { return load_once(from); }

DEVICE void cp_async(uint4 *to, const uint4 *from) {
    SINCE_AMPERE(asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16;" : : "r"((uint32_t)__cvta_generic_to_shared(to)),
        "l"(__cvta_generic_to_global(from)) : "memory"));
}

DEVICE void cp_async(uint32_t *to, const uint32_t *from) {
    SINCE_AMPERE(asm volatile(
        "cp.async.ca.shared.global [%0], [%1], 4;" : : "r"((uint32_t)__cvta_generic_to_shared(to)),
        "l"(__cvta_generic_to_global(from)) : "memory"));
}

DEVICE void cp_async_commit() {
    SINCE_AMPERE(asm volatile("cp.async.commit_group;" : : : "memory"));
}

template <int PENDING> DEVICE void cp_async_wait() {
    SINCE_AMPERE(asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory"));
}

/* Asks for the 32 bytes at an address to be brought to the L2 cache. */
DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

/* Ends the kernel with a fault unless the condition holds. Only the emulator can say why. */
DEVICE void insist(bool condition, const char *) {
    if (!condition) __trap();
}

DEVICE void *shared_bytes() {
    extern __shared__ uint4 dynamic[];
    return dynamic;
}

#endif

/* The rest makes up for what Turing lacks. In an mma, C is 16 x 8, and lane 4g + t holds its
 * columns 2t and 2t + 1, first of row g, then of row g + 8. */

DEVICE void mma_s8_k16(int *c, const uint32_t *a, const uint32_t *b) {
    if (!is_turing()) return mma_m16n8k16(c, a, b);
    mma_m8n8k16(c, a, b);
    mma_m8n8k16(c + 2, a + 1, b);
}

DEVICE void mma_s8_k32(int *c, const uint32_t *a, const uint32_t *b) {
    if (!is_turing()) return mma_m16n8k32(c, a, b);
    mma_s8_k16(c, a, b);
    mma_s8_k16(c, a + 2, b + 1);
}

DEVICE void mma_f16_k16(float *c, const uint32_t *a, const uint32_t *b) {
    if (!is_turing()) return mma_m16n8k16(c, a, b);
    mma_m16n8k8(c, a, b);
    mma_m16n8k8(c, a + 2, b + 1);
}

/* Copies from global to shared memory. On a Turing, the thread waits for it. */
template <class T> DEVICE void start_copy(T *to, const T *from) {
    if (is_turing()) *to = *from;
    else cp_async(to, from);
}

/* Makes a group of the copies that this thread has started since its last group, even of none. */
DEVICE void group_copies() {
    if (!is_turing()) cp_async_commit();
}

constexpr int MAX_PENDING_GROUPS = 6;

/* Waits for all of this thread's groups but the newest `pending`. The instruction takes only a
 * constant. */
template <int AT_LEAST = 0> DEVICE void await_groups(int pending) {
    if constexpr (AT_LEAST < MAX_PENDING_GROUPS)
        if (pending > AT_LEAST) return await_groups<AT_LEAST + 1>(pending);
    if (!is_turing()) cp_async_wait<AT_LEAST>();
}
