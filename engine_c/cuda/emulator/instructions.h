/* Provides the instructions of ptx.cuh on the host. */
#pragma once

#include "cuda_runtime.h"

inline bool is_turing() { return emulator::capability() < 80; }
inline void *shared_bytes() { return emulator::shared_memory(); }
inline uint4 load_once(const uint4 *from) { return *from; }
inline void prefetch(const void *address) { *(const volatile char *)address; }

void mma_m8n8k16(int *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k16(int *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k32(int *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k8(float *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k16(float *c, const uint32_t *a, const uint32_t *b);

uint32_t pack_halves(float low, float high);
float low_half(uint32_t pair);
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c);

void defer_store(uint4 *to, uint4 value);
void await_stores(size_t pending_groups);

void cp_async_commit();
template <int PENDING> void cp_async_wait() { await_stores(PENDING); }

/* Until the wait, the destination holds neither the old bytes nor the new. */
inline void cp_async(uint4 *to, const uint4 *from) {
    *to = {~0u, ~0u, ~0u, ~0u};
    defer_store(to, *from);
}
