/* The sizes of KV caches on a GPU, and of attention's scratch memory and schedule. */
#pragma once

#include "core/cuda_sizes/common.h"
#include "core/kv_formats.h"

/* Threads read eight dimensions of a head at once. */
static inline int cuda_padded_head_dim(int head_dim) { return ceil_div(head_dim, 8) * 8; }

/* Returns the bytes of one head's key, or of its value, with their scales. */
static inline size_t cuda_kv_bytes(int type, int head_dim) {
    const size_t codes = (size_t)(cuda_padded_head_dim(head_dim) * KV_BITS[type] / 8);
    if (type == LB_KV_F16) return codes;
    return codes + (size_t)(head_dim / BLOCK) * sizeof(half);
}

static inline region_size cuda_cache_region(const lb_program_spec *spec, int index) {
    const lb_cache_spec cache = spec->caches[index];
    size_t head = cuda_kv_bytes(cache.key_type, cache.head_dim);
    if (!cache.latent_dim) head += cuda_kv_bytes(cache.value_type, cache.head_dim);
    return cache_region(spec, cache.window, LB_PAGE_TOKENS * (size_t)cache.n_kv_heads * head);
}

enum {
    CUDA_KV_SPLIT = 256,         /* positions in a KV split, until the splits begin to double */
    CUDA_SPLITS_PER_OCTAVE = 32, /* between one doubling and the next */
    CUDA_SECTION_SPLITS = 16,    /* KV splits in a section */
    CUDA_FULLY_SPLIT_ROWS = 32,  /* that can keep a partial result for every split of a context */
    CUDA_ROUND_ROWS = 512,       /* that can keep one for every section */
    CUDA_ROW_PIECES = 4,         /* the fewest of those, so that short contexts can be cut too */
    CUDA_MIN_TASK_QUERIES = 16,  /* Every GPU has room for these, with any head. */
};

static inline int cuda_kv_splits(int context) {
    const int last = context - 1;
    int octave = 0;
    while (last >> octave >= 2 * CUDA_SPLITS_PER_OCTAVE * CUDA_KV_SPLIT) octave++;
    return octave * CUDA_SPLITS_PER_OCTAVE + (last >> octave) / CUDA_KV_SPLIT + 1;
}

/* Returns how many partial results there is room for, for each query head. A row needs one for its
 * tail, and one for each section or, where that is cut, for each of its splits. */
static inline int cuda_max_partials(const lb_program_spec *spec) {
    const int splits = cuda_kv_splits(spec->context);
    const int pieces = imax(ceil_div(splits, CUDA_SECTION_SPLITS), imin(splits, CUDA_ROW_PIECES));
    return imax(imin(spec->max_rows, CUDA_FULLY_SPLIT_ROWS) * (splits + 1),
                imin(spec->max_rows, CUDA_ROUND_ROWS) * (pieces + 1));
}

/* The rows of a large step attend in several rounds, which use that room in turn. */
static inline int cuda_attention_rounds(int rows) { return ceil_div(rows, CUDA_ROUND_ROWS); }

/* Queries and partial results are padded to whole blocks. */
INLINE int cuda_whole_blocks(int dimensions) { return ceil_div(dimensions, BLOCK) * BLOCK; }

/* Returns the query heads for each KV head. */
static inline int gqa_group(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    return buffer_width(spec, op->in[0]) / (cache.n_kv_heads * cache.head_dim);
}

static inline bool is_same_cache_spec(lb_cache_spec a, lb_cache_spec b) {
    return a.n_kv_heads == b.n_kv_heads && a.head_dim == b.head_dim && a.window == b.window &&
           a.first == b.first && a.latent_dim == b.latent_dim && a.key_type == b.key_type &&
           a.value_type == b.value_type;
}

/* Returns the first attention op of the program that can share its schedule with `op`. */
static inline const lb_op *cuda_schedule_owner(const lb_program_spec *spec, const lb_op *op) {
    for (const lb_op *other = spec->ops; other < op; other++) {
        if (other->kind != LB_ATTENTION || other->flags != op->flags) continue;
        if (is_same_cache_spec(spec->caches[other->cache], spec->caches[op->cache]) &&
            gqa_group(spec, other) == gqa_group(spec, op))
            return other;
    }
    return op;
}

static inline size_t cuda_attention_scratch(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    const size_t heads = (size_t)(buffer_width(spec, op->in[0]) / cache.head_dim);
    const size_t queries = (size_t)spec->max_rows * heads;
    const size_t partials = (size_t)cuda_max_partials(spec) * heads;
    const size_t softmaxes = cuda_floats(partials, 2); /* a reference and a sum for each */
    return cuda_aligned(queries * (size_t)cuda_whole_blocks(cache.head_dim) * sizeof(half)) +
           softmaxes + cuda_floats(partials, cuda_whole_blocks(summed_dim_of(cache)));
}

/* These are upper bounds on structs of cuda/attention/schedule.cuh. */
enum { CUDA_ROW_RANGE_BYTES = 20, CUDA_TASK_BYTES = 32 };

/* Returns the room that an op's schedule takes in the arena. */
static inline size_t cuda_schedule_bytes(const lb_program_spec *spec, const lb_op *op) {
    const size_t tasks = (size_t)cuda_max_partials(spec) *
                         (size_t)ceil_div(gqa_group(spec, op), CUDA_MIN_TASK_QUERIES);
    const size_t rounds = (size_t)cuda_attention_rounds(spec->max_rows);
    return (size_t)spec->max_rows * CUDA_ROW_RANGE_BYTES +
           rounds * (tasks * CUDA_TASK_BYTES + CUDA_ARENA_PADDING);
}
