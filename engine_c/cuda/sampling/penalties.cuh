/* Applies a sampler's penalties, biases and mask to a slice of logits. */
#pragma once

#include "cuda/sampling/ranks.cuh"

extern "C" {
#include "core/sampling.h"
}

DEVICE bool adjusts_logits(const lb_sampler &sampler) {
    return has_penalties(&sampler) || sampler.bias_count > 0 || sampler.mask;
}

/* The tokens of a row's past that lie in a slice. */
struct History {
    const step_plan &plan;
    int row;
    Slice slice;

    /* A whole block calls f(token) for each of them from position `begin` to `end`. */
    template <class F> DEVICE void visit(int begin, int end, F f) const {
        const int32_t *tokens = sequence_of(&plan, row)->tokens;
        const int paged = plan.places[row].paged;
        const auto visit_token = [&](int, int token) {
            if (slice.holds(token)) f(token);
        };
        for_share(begin, imin(end, paged), [=](int at) { return __ldg(tokens + at); }, visit_token);
        /* The rest of the row's past is itself and its ancestors, which are draft rows. */
        int ancestor = row;
        for (int at = plan.rows[row].position; at >= imax(begin, paged) && !thread_id(); at--) {
            if (at < end) visit_token(at, plan.rows[ancestor].token);
            ancestor = plan.rows[ancestor].parent;
        }
        __syncthreads();
    }
};

/* A whole block calls this. `tallies` is scratch memory with an int for each token. */
DEVICE void adjust_logits(const step_plan &plan, int row, Slice slice, const float *logits,
                          float *adjusted, int *tallies) {
    const lb_sequence &sequence = *sequence_of(&plan, row);
    const lb_sampler sampler = sequence.sampler;
    const auto masked = [&](int token) {
        return is_allowed(&sampler, token) ? __ldg(logits + token) : -INFINITY;
    };
    for_share(slice.begin, slice.end, masked, [&](int token, float x) { adjusted[token] = x; });
    __syncthreads();

    if (has_penalties(&sampler)) {
        /* Each occurrence of a token writes the same value. */
        const auto penalize = [&](int token, int reply_count) {
            if (is_allowed(&sampler, token))
                adjusted[token] = penalized(&sampler, logits[token], (float)reply_count);
        };
        const History history = {plan, row, slice};
        const int end = plan.rows[row].position + 1;
        const int reply = imax(0, imin(sequence.prompt_length, end));
        if (sampler.repetition_penalty != 1)
            history.visit(0, reply, [&](int token) { penalize(token, 0); });
        history.visit(reply, end, [&](int token) { tallies[token] = 0; });
        history.visit(reply, end, [&](int token) { atomicAdd(tallies + token, 1); });
        history.visit(reply, end, [&](int token) { penalize(token, __ldcg(tallies + token)); });
    }
    for (int i = thread_id(); i < sampler.bias_count; i += thread_count()) {
        const int token = sampler.bias_tokens[i];
        if (slice.holds(token) && is_allowed(&sampler, token)) adjusted[token] += sampler.biases[i];
    }
    __syncthreads();
}
