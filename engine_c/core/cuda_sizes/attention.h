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
    CUDA_FULLY_SPLIT_ROWS = 32,  /* that can keep a partial result for every split of a context */
    CUDA_PARTIAL_HEADER = 4,     /* floats before the sums of a partial result */
    CUDA_TASK_QUERIES = 32,      /* that share one reading of keys and values */
};

static inline int cuda_kv_splits(int context) {
    const int last = context - 1;
    int octave = 0;
    while (last >> octave >= 2 * CUDA_SPLITS_PER_OCTAVE * CUDA_KV_SPLIT) octave++;
    return octave * CUDA_SPLITS_PER_OCTAVE + (last >> octave) / CUDA_KV_SPLIT + 1;
}

/* Returns how many partial results a step can have for each query head. In a step that is not
 * split, each row has one, and each draft row up to two more. */
static inline int cuda_max_partials(const lb_program_spec *spec) {
    const int split = imin(spec->max_rows, CUDA_FULLY_SPLIT_ROWS) * cuda_kv_splits(spec->context);
    return imax(split, spec->max_rows + 2 * imin(spec->max_rows, LB_MAX_DRAFTS));
}

/* Returns the query heads for each KV head. */
static inline int gqa_group(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    return buffer_width(spec, op->in[0]) / (cache.n_kv_heads * cache.head_dim);
}

/* Returns the first attention op of the program that can share its schedule with `op`. */
static inline const lb_op *cuda_schedule_owner(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    for (const lb_op *other = spec->ops; other < op; other++) {
        if (other->kind != LB_ATTENTION || other->flags != op->flags) continue;
        const lb_cache_spec other_cache = spec->caches[other->cache];
        if (other_cache.window == cache.window && other_cache.first == cache.first &&
            gqa_group(spec, other) == gqa_group(spec, op))
            return other;
    }
    return op;
}

static inline size_t cuda_attention_scratch(const lb_program_spec *spec, const lb_op *op) {
    const lb_cache_spec cache = spec->caches[op->cache];
    const int width = buffer_width(spec, op->in[0]);
    const size_t heads = (size_t)(width / cache.head_dim);
    const size_t partials = cuda_floats((size_t)cuda_max_partials(spec) * heads,
                                        CUDA_PARTIAL_HEADER + cuda_padded_head_dim(cache.head_dim));
    if (cache.key_type == LB_KV_F16) return partials;
    const size_t rotated_queries = cuda_floats((size_t)spec->max_rows, width);
    return partials + rotated_queries;
}

/* These are upper bounds on structs of cuda/schedule.cuh. */
enum { CUDA_ROW_RANGE_BYTES = 24, CUDA_TASK_BYTES = 20 };

/* Returns the room that an op's schedule takes in the arena. */
static inline size_t cuda_schedule_bytes(const lb_program_spec *spec, const lb_op *op) {
    const size_t ranges = (size_t)(cuda_max_partials(spec) + 2 * spec->max_rows);
    const size_t tasks = ranges * (size_t)(gqa_group(spec, op) / CUDA_TASK_QUERIES + 2);
    return (size_t)spec->max_rows * CUDA_ROW_RANGE_BYTES + tasks * CUDA_TASK_BYTES +
           CUDA_ARENA_PADDING;
}
