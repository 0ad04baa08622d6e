/* How an attention task fills its block's shared memory: with its queries, and then with as long a
 * ring of key and value tiles as there is room for. No tiling changes a bit. */
#pragma once

#include <iterator>

#include "cuda/attention/cache.cuh"
#include "cuda/device.cuh"

constexpr int ATTEND_WARPS = 8;
constexpr int N_TILE = 8; /* queries that are one mma's B operand */
constexpr int SLICE = 16; /* keys that are its A operand, and one step of the softmax */
constexpr int CHUNK = 64; /* dimensions whose sums one warp holds */
constexpr int MAX_SLICES = LB_PAGE_TOKENS / SLICE; /* in a tile, which lies within a page */

/* The kernel comes in two sizes. A whole block has a multiprocessor to itself. Two half blocks
 * share one, so that in a decoding step, where few warps have work, each fills the other's pauses.
 */
struct BlockSize {
    int per_sm;
    int scored_tiles; /* the most n-tiles that a warp scores */
    int summed_tiles; /* the most whose sums it holds, in 16 registers each */
};

constexpr BlockSize WHOLE_BLOCK = {1, 3, 9};
constexpr BlockSize HALF_BLOCK = {2, 1, 2};

/* A Turing's mmas need more registers, and its shared memory has no room for more queries. */
INLINE int max_summed_tiles(int wanted, bool on_turing) {
    constexpr int TURING_TILES = 6;
    return on_turing ? imin(wanted, TURING_TILES) : wanted;
}

struct AttentionCandidate {
    int max_queries; /* of a task; fewer leave room for longer tiles, and so fewer barriers */
    bool halves_blocks;
};

constexpr AttentionCandidate ATTENTION_KNOB[] = {{192, true}, {192, false}, {96, true}};

enum Staging {
    COPY_HALVES, /* An F16 cache is copied asynchronously to where the mmas read it. */
    COPY_CODES,  /* A quantised one is copied as it is, and then expanded. */
    READ_CODES,  /* Otherwise tiles are prefetched to L2, and expanded from there. */
};

/* Turing has no asynchronous copies, and the others' must be aligned. */
inline Staging staging_for(const Gpu &gpu, const KvCache &cache) {
    const auto is_aligned = [](const KvLayout &layout) {
        return layout.position_bytes % sizeof(uint4) == 0 &&
               layout.scale_bytes % sizeof(uint32_t) == 0;
    };
    if (gpu.is_turing() || !is_aligned(cache.keys) || !is_aligned(cache.values)) return READ_CODES;
    return cache.keys.scale_bytes || cache.values.scale_bytes ? COPY_CODES : COPY_HALVES;
}

struct Tiling {
    int slices; /* in a tile: a power of two */
    int depth;  /* tiles that are on their way */
};

/* A query sees `count` positions from `first` on. */
struct alignas(8) Visible {
    int first;
    unsigned count;
};

/* These sizes and offsets count vectors of 16 bytes. The task itself comes first. */
struct TaskLayout {
    static constexpr int visible = 4;
    uint16_t factors, weights, scores, queries, halves, codes, end;
    uint16_t half_row; /* a key's halves: an odd number, so that eight keys cover all banks */
    uint16_t code_row; /* a key's codes and scales */
    uint8_t n_tiles;
    bool shares_keys; /* With few queries, each warp scores its own slice of a tile. */

    __host__ __device__ TaskLayout(const KvCache &cache, Staging staging, int query_count,
                                   Tiling tiling) {
        constexpr int VECTOR = sizeof(uint4);
        n_tiles = ceil_div(query_count, N_TILE);
        shares_keys = tiling.slices > 1 && n_tiles * tiling.slices <= ATTEND_WARPS;
        half_row = ceil_div(cache.head_dim, CHUNK) * CHUNK / 8 + 1;
        code_row = ceil_div(imax(cache.keys.position_bytes + cache.keys.scale_bytes,
                                 cache.values.position_bytes + cache.values.scale_bytes),
                            VECTOR);
        const int keys = tiling.slices * SLICE;
        const int padded = n_tiles * N_TILE;
        factors = visible + padded * (int)sizeof(Visible) / VECTOR;
        weights = factors + padded * tiling.slices * (int)sizeof(float) / VECTOR;
        scores = weights + padded * keys * (int)sizeof(half) / VECTOR;
        queries = scores + (shares_keys ? padded * keys * (int)sizeof(float) / VECTOR : 0);
        halves = queries + padded * cuda_whole_blocks(cache.head_dim) / 8;
        codes = halves + (staging == COPY_HALVES ? tiling.depth + 1 : 2) * keys * half_row;
        end = codes + (staging == COPY_CODES ? tiling.depth * keys * code_row : 0);
    }
};

/* Chooses the blocks and the tilings for one op in steps of one shape. */
class Tiler {
  public:
    /* `group` is the query heads for each KV head. */
    Tiler(const Gpu &on_gpu, const KvCache &of_cache, int group, bool is_decoding)
        : gpu(on_gpu), cache(of_cache), staging(staging_for(gpu, cache)),
          candidate(ATTENTION_KNOB[gpu.chosen[LB_KNOB_ATTENTION]]) {
        if (!is_decoding || !candidate.halves_blocks || max_queries() < group) block = WHOLE_BLOCK;
    }

    int blocks_per_sm() const { return block.per_sm; }

    size_t shared_bytes() const { return gpu.shared_bytes_per_block(block.per_sm); }

    int max_queries() const {
        const int teams = ATTEND_WARPS / ceil_div(cache.summed_dim, CHUNK);
        const int n_tiles = imin(ATTEND_WARPS * block.scored_tiles,
                                 teams * max_summed_tiles(block.summed_tiles, gpu.is_turing()));
        int queries = imin(candidate.max_queries, n_tiles * N_TILE);
        while (queries > 0 && !fits(queries, {1, 1})) queries -= N_TILE;
        return queries;
    }

    Tiling tiling_for(int queries) const {
        const int n_tiles = ceil_div(queries, N_TILE);
        const bool can_share_keys = 2 * n_tiles <= ATTEND_WARPS;
        const int max_slices =
            imin(MAX_SLICES, can_share_keys ? ATTEND_WARPS / n_tiles : MAX_SLICES);
        Tiling t = {1, 1};
        while (2 * t.slices <= max_slices && fits(queries, {2 * t.slices, 1})) t.slices *= 2;
        const int max_depth = staging == READ_CODES ? PREFETCHED_TILES : MAX_PENDING_GROUPS;
        while (t.depth < max_depth && fits(queries, {t.slices, t.depth + 1})) t.depth++;
        return t;
    }

  private:
    static constexpr int PREFETCHED_TILES = 2;

    const Gpu &gpu;
    const KvCache cache;
    const Staging staging;
    const AttentionCandidate candidate;
    BlockSize block = HALF_BLOCK;

    bool fits(int queries, Tiling tiling) const {
        return TaskLayout(cache, staging, queries, tiling).end * sizeof(uint4) <= shared_bytes();
    }
};
