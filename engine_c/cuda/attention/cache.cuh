/* How keys and values lie on the device. A page holds each head's keys, then its values. Either is
 * the codes of its 64 positions, a position at a time, and then their scales. A thread reads a
 * vector of eight dimensions at once. A latent cache holds only keys, which are its values too.
 *
 * F16 and Q8_0 are in plain order. A word of Q4_0 has the even dimensions in its low half and the
 * odd in its high. TQ3_0 packs 32 dimensions in three words: the low bits of word i's nibbles are
 * vector i, and their top bits are bit i of the last vector. */
#pragma once

#include <type_traits>

#include "cuda/threads.cuh"

extern "C" {
#include "core/kv_formats.h"
#include "core/paging.h"
}

constexpr int MAX_CUDA_HEAD_DIM = 512;
constexpr int MAX_CUDA_LATENT_HEAD_DIM = 576; /* Its tiles fit the shared memory of every GPU. */

/* Where the keys, or the values, lie within one head's part of a page. */
struct KvLayout {
    int type;
    int codes_at, scales_at;
    int position_bytes, scale_bytes; /* of one position's codes, and of its scales */
};

/* A cell is one position's place in the whole cache: page * LB_PAGE_TOKENS + offset. */
DEVICE int cell_of(kv_location at) { return at.page * LB_PAGE_TOKENS + at.offset; }

struct KvCache {
    uint8_t *data;
    kv_paging paging;
    int n_kv_heads, head_dim, head_bytes;
    int padded_dim;            /* head_dim, rounded up to whole vectors */
    int value_dim, summed_dim; /* see kv_formats.h */
    KvLayout keys, values;

    /* A latent cache holds one operand, and any other two. */
    __host__ __device__ int operands() const { return values.codes_at == keys.codes_at ? 1 : 2; }

    DEVICE uint8_t *head_at(int cell, int head) const {
        return data + ((size_t)((unsigned)cell / LB_PAGE_TOKENS) * n_kv_heads + head) * head_bytes;
    }
    DEVICE uint8_t *codes(const KvLayout &layout, int cell, int head) const {
        return head_at(cell, head) + layout.codes_at +
               (unsigned)cell % LB_PAGE_TOKENS * layout.position_bytes;
    }
    DEVICE half *scales(const KvLayout &layout, int cell, int head) const {
        return (half *)(head_at(cell, head) + layout.scales_at) +
               (unsigned)cell % LB_PAGE_TOKENS * (head_dim / BLOCK);
    }
};

/* Returns a cache's layout. The caller allocates its `data`. */
KvCache cache_for(const lb_program_spec &program, lb_cache_spec spec);

/* Returns the high or the low bytes of four of TQ3_0's levels, as halves. */
DEVICE uint32_t level_bytes(int first, int shift) {
    uint32_t word = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)(to_half(kv_level(LB_KV_TQ3_0, first + i)) >> shift & 255) << 8 * i;
    return word;
}

/* These are the bits of halves. A code set in the low bits of 1024 is added to it exactly. */
constexpr uint32_t HALF_ONE = 0x3c00, HALF_1024 = 0x6400, HALF_MINUS_1024 = 0xe400;
constexpr uint32_t BOTH_HALVES = 0x10001;

/* Turns halves that hold 1024 plus a code into the code less `zero`. */
DEVICE void subtract_zero(uint32_t (&pairs)[4], int zero) {
    UNROLL
    for (int i = 0; i < 4; i++)
        pairs[i] =
            fma_halves(pairs[i], BOTH_HALVES * HALF_ONE, BOTH_HALVES * (HALF_MINUS_1024 + zero));
}

/* Reads a vector's codes as the halves that they stand for, before their scale. */
template <int TYPE> DEVICE void read_levels(const uint8_t *codes, int vec, uint32_t (&pairs)[4]) {
    if constexpr (TYPE == LB_KV_Q8_0) {
        const uint2 v = ((const uint2 *)codes)[vec];
        UNROLL
        for (int i = 0; i < 4; i++)
            pairs[i] = __byte_perm(i < 2 ? v.x : v.y, HALF_1024 >> 8, i % 2 ? 0x4342 : 0x4140);
        subtract_zero(pairs, KV_Q8_ZERO);
    } else if constexpr (TYPE == LB_KV_Q4_0) {
        const uint32_t v = ((const uint32_t *)codes)[vec];
        UNROLL
        for (int i = 0; i < 4; i++) pairs[i] = (v >> 4 * i & 0x000f000f) | BOTH_HALVES * HALF_1024;
        subtract_zero(pairs, KV_Q4_ZERO);
    } else {
        static_assert(TYPE == LB_KV_TQ3_0, "unhandled KV type");
        constexpr uint32_t TOP_BITS = 0x88888888;
        const uint32_t *words = (const uint32_t *)codes + vec / 4 * 3;
        const uint32_t a = words[0];
        const uint32_t b = words[1];
        const uint32_t c = words[2];
        const uint32_t in_block = vec % 4;
        /* A chain of selections keeps the words in registers, which an index would not. */
        uint32_t nibbles = (a & TOP_BITS) >> 3 | (b & TOP_BITS) >> 2 | (c & TOP_BITS) >> 1;
        nibbles = in_block == 2 ? c : nibbles;
        nibbles = in_block == 1 ? b : nibbles;
        nibbles = in_block == 0 ? a : nibbles;
        nibbles &= ~TOP_BITS;
        UNROLL
        for (int i = 0; i < 2; i++) {
            const uint32_t low =
                __byte_perm(level_bytes(0, 0), level_bytes(4, 0), nibbles >> 16 * i);
            const uint32_t high =
                __byte_perm(level_bytes(0, 8), level_bytes(4, 8), nibbles >> 16 * i);
            pairs[2 * i] = __byte_perm(low, high, 0x5140);
            pairs[2 * i + 1] = __byte_perm(low, high, 0x7362);
        }
    }
}

/* Reads eight dimensions of one position as halves. */
template <int TYPE> DEVICE uint4 read_vec8(const uint8_t *codes, const half *scales, int vec) {
    if constexpr (TYPE == LB_KV_F16) {
        return ((const uint4 *)codes)[vec];
    } else {
        uint32_t pairs[4];
        read_levels<TYPE>(codes, vec, pairs);
        const uint32_t scale = BOTH_HALVES * scales[vec / 4];
        UNROLL
        for (int i = 0; i < 4; i++) pairs[i] = fma_halves(pairs[i], scale, 0);
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

/* The block has a thread for each dimension. `scratch` is shared, with a float for each thread. */
DEVICE float hadamard(float x, int size, float *scratch) {
    for (int distance = 1; distance < hadamard_size(size); distance *= 2) {
        float other;
        if (distance < WARP) {
            other = __shfl_xor_sync(~0u, x, distance);
        } else {
            scratch[thread_id()] = x;
            __syncthreads();
            other = scratch[thread_id() ^ distance];
            __syncthreads();
        }
        x = thread_id() & distance ? other - x : x + other;
    }
    return x;
}

DEVICE float rotated(float x, int size, float *scratch) {
    return hadamard(x * rotation_factor(thread_id(), size), size, scratch);
}

DEVICE float unrotated(float x, int size, float *scratch) {
    return hadamard(x, size, scratch) * rotation_factor(thread_id(), size);
}

inline int threads_for_head(const KvCache &cache) { return cuda_whole_blocks(cache.head_dim); }

/* Calls `f` with the type as a constant. */
template <class F> DEVICE void for_kv_type(int type, F f) {
    switch ((lb_kv_type)type) {
#define CASE(name, bits)                                                                           \
    case LB_KV_##name: return f(std::integral_constant<int, LB_KV_##name>());
        CASE(F16, 16)
        QUANTIZED_KV_TYPES(CASE)
#undef CASE
    case LB_KV_F32:
    case LB_KV_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}
