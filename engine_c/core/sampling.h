/* The arithmetic of sampling that all back ends share. */
#pragma once

#include "core/common.h"

#define MIN_TEMPERATURE 1e-6f /* below this, sampling is greedy */

/* This is SplitMix64's finaliser. */
INLINE uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* Returns a number in [0, 1) from the top 53 bits of SplitMix64's output for this position. */
INLINE double uniform(uint64_t seed, int position) {
    const uint64_t increment = 0x9e3779b97f4a7c15u;
    const uint64_t bits = mix(mix(seed) + increment * ((uint64_t)position + 1));
    return (double)(bits >> 11) * 0x1p-53;
}

/* Returns the logit of a token that has occurred, `reply_count` times of them in the reply. */
INLINE float penalized(const lb_sampler *sampler, float logit, float reply_count) {
    const float repetition = sampler->repetition_penalty;
    const float scaled = logit > 0 ? logit / repetition : logit * repetition;
    const float presence = reply_count > 0 ? sampler->presence_penalty : 0;
    return scaled - presence - reply_count * sampler->frequency_penalty;
}

/* A token's occurrences are tallied in one number: SEEN at most once, and IN_REPLY each time. */
enum { SEEN = 1, IN_REPLY = 2 };

INLINE bool is_allowed(const lb_sampler *sampler, int token) {
    if (!sampler->mask) return true;
    return (sampler->mask[token / MASK_WORD_BITS] >> (token % MASK_WORD_BITS)) & 1;
}
