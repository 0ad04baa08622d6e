/* Provides the instructions of ptx.cuh on the host. */
#pragma once

#include "cuda_runtime.h"

inline bool is_turing() { return emulator::ptx_version() < 80; }
inline void *shared_bytes() { return emulator::shared_memory(); }
inline void prefetch(const void *address) { *(const volatile char *)address; }

inline void insist(bool condition, const char *otherwise) {
    if (!condition) emulator::die(otherwise);
}

/* What a copy from the host writes over its destination, from when it may start until it must end.
 */
constexpr uint4 IN_TRANSIT = {0x7fc0b005, 0x7fc1b005, 0x7fc2b005, 0x7fc3b005};

uint4 load_from_host(const uint4 *from);

inline uint4 load_once(const uint4 *from) {
    if (from->x == IN_TRANSIT.x && !memcmp(from, &IN_TRANSIT, sizeof *from))
        emulator::die("weights were in use while a copy from the host overwrote them");
    return *from;
}

void mma_m8n8k16(int *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k16(int *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k32(int *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k8(float *c, const uint32_t *a, const uint32_t *b);
void mma_m16n8k16(float *c, const uint32_t *a, const uint32_t *b);

uint32_t pack_halves(float low, float high);
float low_half(uint32_t pair);
uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c);

void ldmatrix(uint32_t *m, uint4 row, bool is_transposed);
inline void load_matrices(uint32_t *m, const uint4 *row) { ldmatrix(m, *row, false); }
inline void load_transposed_matrices(uint32_t *m, const uint4 *row) { ldmatrix(m, *row, true); }
bool in_any_lane(bool condition);
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

void defer_store(void *to, uint4 value, size_t bytes);
void await_stores(size_t pending_groups);

void cp_async_commit();
template <int PENDING> void cp_async_wait() { await_stores(PENDING); }

/* Until the wait, the destination holds neither the old bytes nor the new. */
inline void cp_async(uint4 *to, const uint4 *from) {
    *to = {~0u, ~0u, ~0u, ~0u};
    defer_store(to, load_once(from), sizeof *to);
}

inline void cp_async(uint32_t *to, const uint32_t *from) {
    *to = ~0u;
    defer_store(to, {*from}, sizeof *to);
}
