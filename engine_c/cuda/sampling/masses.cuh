/* A mass is a probability as an integer, so the order in which threads and blocks add masses
 * changes nothing. The functions that sum them are for a whole block. */
#pragma once

#include "cuda/sampling/ranks.cuh"

using mass_t = unsigned long long;

constexpr float UNIT_MASS = 0x1p40f; /* the best token's; a vocabulary of those fits in 62 bits */
constexpr float LOG_UNIT_MASS = 27.73f;

struct Softmax {
    float max_logit, scale;

    DEVICE mass_t operator()(float logit) const {
        return (mass_t)(expf((logit - max_logit) * scale) * UNIT_MASS);
    }
};

template <class F> DEVICE mass_t reduce_block(mass_t own, F combine) {
    return block_reduce(own, combine, shortlist().partials);
}

template <class W> DEVICE mass_t sum_over(int count, W weight_at) {
    mass_t own = 0;
    KEEP_LOOP
    for (int i = thread_id(); i < count; i += thread_count()) own += weight_at(i);
    return reduce_block(own, Sum());
}

/* Returns the sum over the threads before this one. */
DEVICE mass_t sum_before(mass_t own) {
    mass_t before = 0;
    mass_t sum = own;
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        const mass_t other = __shfl_xor_sync(~0u, sum, distance);
        if (lane_id() & distance) before += other;
        sum += other;
    }
    mass_t *partials = shortlist().partials;
    if (lane_id() == 0) partials[warp_id()] = sum;
    __syncthreads();
    KEEP_LOOP
    for (int warp = 0; warp < warp_id(); warp++) before += partials[warp];
    __syncthreads();
    return before;
}

struct Crossing {
    int index;
    mass_t before; /* the sum of the weights before it */
};

/* Returns the index at which the running sum of the weights reaches `target`, which must lie
 * between 1 and their total. Each round narrows the range to one thread's run. */
template <class W> DEVICE Crossing first_reaching(int begin, int end, W weight_at, mass_t target) {
    mass_t *broadcast = shortlist().listed;
    Crossing found = {begin, 0};
    KEEP_LOOP
    while (end - found.index > 1) {
        const int run = ceil_div(end - found.index, thread_count());
        const int first = found.index + thread_id() * run;
        mass_t own = 0;
        UNROLL_4
        for (int i = first; i < imin(end, first + run); i++) own += weight_at(i);
        const mass_t before = found.before + sum_before(own);
        if (before < target && target <= before + own) {
            broadcast[0] = (mass_t)first;
            broadcast[1] = before;
        }
        __syncthreads();
        found = {(int)broadcast[0], broadcast[1]};
        end = imin(end, found.index + run);
    }
    return found;
}

/* A token, and the mass of those that rank at least as high. */
struct Prefix {
    int last_token;
    mass_t mass;
};
