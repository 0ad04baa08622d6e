/* The sizes of the expert cache. The offloaded layers whose experts have one shape share a pool of
 * slots, each of which holds one expert. */
#pragma once

#include <string.h>

#include "core/cuda_sizes/matmul.h"

/* Several passes may run one layer. This returns the first op with the same weights. */
static inline const lb_op *cuda_layer_owner(const lb_program_spec *spec, const lb_op *op) {
    const lb_op *first = spec->ops;
    while (memcmp(first->weights, op->weights, sizeof op->weights)) first++;
    return first;
}

static inline bool have_one_shape(const lb_tensor *a, const lb_tensor *b) {
    if (!a || !b) return a == b;
    return a->shape.type == b->shape.type && a->shape.rows == b->shape.rows &&
           a->shape.columns == b->shape.columns;
}

/* Returns the first op that shares the op's pool, or NULL if it has none. */
static inline const lb_op *cuda_pool_owner(const lb_program_spec *spec, const lb_op *op) {
    if (!has_offloaded_experts(op)) return NULL;
    for (const lb_op *first = spec->ops;; first++) {
        bool is_alike = has_offloaded_experts(first);
        for (int i = 0; i < LB_OPERANDS; i++)
            is_alike = is_alike && have_one_shape(first->weights[i], op->weights[i]);
        if (is_alike) return first;
    }
}

/* Returns the experts of all the layers that share a pool. */
static inline int cuda_pool_experts(const lb_program_spec *spec, const lb_op *owner) {
    int experts = 0;
    for (const lb_op *op = owner; op < spec->ops + spec->op_count; op++)
        if (cuda_pool_owner(spec, op) == owner && cuda_layer_owner(spec, op) == op)
            experts += expert_count(op);
    return experts;
}

/* A pool has the weights of a layer with an expert for each slot, so that matmuls can read it. */
static inline lb_shape cuda_pool_shape(const lb_op *owner, int weight, int slots) {
    lb_shape shape = owner->weights[weight]->shape;
    int32_t *length = shape.is_vector ? &shape.columns : &shape.rows;
    *length = *length / expert_count(owner) * slots;
    shape.is_offloaded = false;
    return shape;
}

static inline size_t cuda_pool_bytes(const lb_op *owner, int slots) {
    size_t bytes = 0;
    for (int i = 0; i < LB_OPERANDS && owner->weights[i]; i++) {
        const lb_shape shape = cuda_pool_shape(owner, i, slots);
        bytes += cuda_tensor_bytes(&shape);
    }
    return bytes;
}

/* A step may need a whole layer at once. Beyond that, all pools hold one share of their experts. */
static inline int cuda_pool_slots(const lb_program_spec *spec, const lb_op *owner) {
    size_t least = 0, most = 0;
    for (const lb_op *op = spec->ops; op < spec->ops + spec->op_count; op++) {
        if (cuda_pool_owner(spec, op) != op) continue;
        least += cuda_pool_bytes(op, expert_count(op));
        most += cuda_pool_bytes(op, cuda_pool_experts(spec, op));
    }
    const int experts = cuda_pool_experts(spec, owner);
    if (spec->expert_cache_bytes >= most) return experts;
    if (spec->expert_cache_bytes <= least) return expert_count(owner);
    const double share = (double)(spec->expert_cache_bytes - least) / (double)(most - least);
    return expert_count(owner) + (int)(share * (experts - expert_count(owner)));
}

/* Adds a pool's slots to the program's memory and statistics, and returns their number. */
static inline int count_expert_pool(lb_program *program, const lb_op *owner) {
    const int slots = cuda_pool_slots(&program->spec, owner);
    program->memory.expert_cache += cuda_pool_bytes(owner, slots);
    program->expert_stats.experts += cuda_pool_experts(&program->spec, owner);
    program->expert_stats.capacity += slots;
    return slots;
}

/* A pool has three tables by expert, the number of its filled slots, and two lists of fetches. */
static inline region_size cuda_pool_tables_region(const lb_program_spec *spec, const lb_op *owner) {
    const size_t fetches = (size_t)expert_count(owner) + 1;
    const size_t words = 3 * (size_t)cuda_pool_experts(spec, owner) + 1 + 2 * 2 * fetches;
    return working_region(words * sizeof(int));
}

static inline region_size cuda_expert_stats_region(void) {
    return working_region(sizeof(lb_expert_stats));
}
