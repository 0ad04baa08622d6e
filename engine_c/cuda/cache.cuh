/* How keys and values lie on the device. A page holds each head's keys, then its values. Each side
 * is the codes of its 64 positions, a position at a time, and then their scales. Threads read eight
 * dimensions at once.
 *
 * F16 and Q8_0 are in plain order. A word of Q4_0 has the even dimensions in its low half and the
 * odd in its high. TQ3_0 packs 32 dimensions in three words: the low bits of word i's nibbles are
 * the i-th eight, and their top bits are bit i of the last eight. */
#pragma once

#include <type_traits>

#include "cuda/threads.cuh"

extern "C" {
#include "core/kv_formats.h"
#include "core/paging.h"
}

constexpr int MOST_HEAD_DIM = 512;

struct Side {
    int type;
    int codes_at, position_bytes, scales_at; /* within a head */
};

/* A position in the pool: page * LB_PAGE_TOKENS + offset. */
DEVICE int cell_of(kv_slot slot) { return slot.page * LB_PAGE_TOKENS + slot.offset; }

struct Cache {
    uint8_t *data;
    kv_paging paging;
    int heads, head_dim, head_bytes;
    int padded_dim; /* in whole eights */
    Side keys, values;

    DEVICE uint8_t *head_at(int cell, int head) const {
        return data + ((size_t)((unsigned)cell / LB_PAGE_TOKENS) * heads + head) * head_bytes;
    }
    DEVICE uint8_t *codes(const Side &side, int cell, int head) const {
        return head_at(cell, head) + side.codes_at +
               (unsigned)cell % LB_PAGE_TOKENS * side.position_bytes;
    }
    DEVICE half *scales(const Side &side, int cell, int head) const {
        return (half *)(head_at(cell, head) + side.scales_at) +
               (unsigned)cell % LB_PAGE_TOKENS * (head_dim / BLOCK);
    }
};

/* All but its memory. */
Cache cache_for(const lb_program_spec &program, lb_cache_spec spec);

/* The high or the low bytes of four of TQ3_0's levels, as halves. */
DEVICE uint32_t level_bytes(int first, int shift) {
    uint32_t word = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)(to_half(kv_level(LB_KV_TQ3_0, first + i)) >> shift & 255) << 8 * i;
    return word;
}

/* As halves. A code set in the low bits of the half 1024 is added to it exactly. */
template <int TYPE> DEVICE void read_levels(const uint8_t *codes, int eight, uint32_t (&pairs)[4]) {
    if constexpr (TYPE == LB_KV_TQ3_0) {
        const uint32_t *three = (const uint32_t *)codes + eight / 4 * 3, TOPS = 0x88888888;
        const uint32_t a = three[0], b = three[1], c = three[2], own = eight % 4;
        const uint32_t last = (a & TOPS) >> 3 | (b & TOPS) >> 2 | (c & TOPS) >> 1;
        const uint32_t nibbles = (own == 0 ? a : own == 1 ? b : own == 2 ? c : last) & ~TOPS;
        UNROLL
        for (int i = 0; i < 2; i++) {
            const uint32_t low =
                __byte_perm(level_bytes(0, 0), level_bytes(4, 0), nibbles >> 16 * i);
            const uint32_t high =
                __byte_perm(level_bytes(0, 8), level_bytes(4, 8), nibbles >> 16 * i);
            pairs[2 * i] = __byte_perm(low, high, 0x5140);
            pairs[2 * i + 1] = __byte_perm(low, high, 0x7362);
        }
    } else {
        if constexpr (TYPE == LB_KV_Q8_0) {
            const uint2 v = ((const uint2 *)codes)[eight];
            UNROLL
            for (int i = 0; i < 4; i++)
                pairs[i] = __byte_perm(i < 2 ? v.x : v.y, 0x64, i % 2 ? 0x4342 : 0x4140);
        } else {
            const uint32_t v = ((const uint32_t *)codes)[eight];
            UNROLL
            for (int i = 0; i < 4; i++) pairs[i] = (v >> 4 * i & 0x000f000f) | 0x64006400;
        }
        const uint32_t one = 0x3c003c00, minus_zero_code = 0x10001u * (0xe400 + kv_zero(TYPE));
        UNROLL
        for (int i = 0; i < 4; i++) pairs[i] = fma_halves(pairs[i], one, minus_zero_code);
    }
}

/* Eight dimensions as halves: zeros for no cell, or past the head's end. There is no branch, so
 * that the loads of many calls can be in flight at once. */
template <int TYPE>
DEVICE void read_eight(const Cache &c, const Side &side, int cell, int head, int eight,
                       uint32_t (&pairs)[4]) {
    const bool exists = cell != LB_NONE && 8 * eight < c.head_dim;
    if (!exists) cell = eight = 0;
    if constexpr (TYPE == LB_KV_F16) {
        const uint4 v = ((const uint4 *)c.codes(side, cell, head))[eight];
        pairs[0] = v.x, pairs[1] = v.y, pairs[2] = v.z, pairs[3] = v.w;
    } else {
        read_levels<TYPE>(c.codes(side, cell, head), eight, pairs);
        const uint32_t scales = 0x10001u * c.scales(side, cell, head)[eight / 4];
        UNROLL
        for (int i = 0; i < 4; i++) pairs[i] = fma_halves(pairs[i], scales, 0);
    }
    UNROLL
    for (int i = 0; i < 4; i++) pairs[i] = exists ? pairs[i] : 0;
}

/* For a block with a thread for each dimension. `space` is shared, with a float for each thread. */
DEVICE float hadamard(float x, int size, float *space) {
    for (int reach = 1; reach < (size & -size); reach *= 2) {
        float other;
        if (reach < WARP) {
            other = __shfl_xor_sync(~0u, x, reach);
        } else {
            space[thread_id()] = x;
            __syncthreads();
            other = space[thread_id() ^ reach];
            __syncthreads();
        }
        x = thread_id() & reach ? other - x : x + other;
    }
    return x;
}

DEVICE float rotated(float x, int size, float *space) {
    return hadamard(x * rotation_factor(thread_id(), size), size, space);
}

DEVICE float unrotated(float x, int size, float *space) {
    return hadamard(x, size, space) * rotation_factor(thread_id(), size);
}

inline int threads_for_head(const Cache &c) { return ceil_div(c.head_dim, WARP) * WARP; }

/* Calls `f` with the type as a constant. */
template <class F> DEVICE void for_kv_type(int type, F f) {
    switch (type) {
    case LB_KV_F16: return f(std::integral_constant<int, LB_KV_F16>());
    case LB_KV_Q8_0: return f(std::integral_constant<int, LB_KV_Q8_0>());
    case LB_KV_Q4_0: return f(std::integral_constant<int, LB_KV_Q4_0>());
    default: return f(std::integral_constant<int, LB_KV_TQ3_0>());
    }
}
