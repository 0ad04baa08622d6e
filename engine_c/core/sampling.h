/* The arithmetic of sampling that all back ends share. */
#pragma once

#include "core/common.h"

#define LEAST_TEMPERATURE 1e-6f /* below this, picks are greedy */

/* SplitMix64's finaliser. */
INLINE uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

INLINE double uniform(uint64_t seed, int position) {
    return (double)(mix(mix(seed) + 0x9e3779b97f4a7c15u * ((uint64_t)position + 1)) >> 11) *
           0x1p-53;
}

/* The logit of a token that has occurred, `replied` times of them in the reply. */
INLINE float penalized(const lb_sampler *settings, float x, float replied) {
    return (x > 0 ? x / settings->repetition_penalty : x * settings->repetition_penalty) -
           (replied > 0 ? settings->presence_penalty : 0) - replied * settings->frequency_penalty;
}

INLINE bool is_allowed(const lb_sampler *settings, int token) {
    return !settings->mask || settings->mask[token / 32] >> token % 32 & 1;
}
