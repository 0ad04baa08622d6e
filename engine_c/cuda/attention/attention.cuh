/* What attention's three kernels share. heads.cu prepares the inputs, attend.cu makes partial
 * results as schedule.cuh describes, and attention.cu merges them. */
#pragma once

#include <float.h>

#include "cuda/call.cuh"

/* Scores are in base 2, whose exponential is one instruction. */
constexpr float LOG2_E = 1.4426950409f;

/* A softmax over the keys so far. `merge_with` returns the factors by which the two sides' weighted
 * sums must be scaled. */
struct alignas(8) OnlineSoftmax {
    float reference = -FLT_MAX; /* the score whose weight is 1, which is near the largest */
    float sum = 0;

    DEVICE float weight(float score) const { return fast_exp2(score - reference); }

    DEVICE float2 merge_with(OnlineSoftmax next) {
        const OnlineSoftmax old = *this;
        reference = fmaxf(old.reference, next.reference);
        const float2 factors = {weight(old.reference), weight(next.reference)};
        sum = fmaf(next.sum, factors.y, old.sum * factors.x);
        return factors;
    }
};

DEVICE float merged_value(float old, float added, float2 factors) {
    return fmaf(added, factors.y, old * factors.x);
}

/* Each block of 32 dimensions is shuffled, so that what a lane needs of it is one vector. */
DEVICE int place_in_query(int d) {
    return d / BLOCK * BLOCK + d % 8 / 2 * 8 + d / 8 % 4 * 2 + d % 2;
}
DEVICE int place_in_sums(int d) { return d / BLOCK * BLOCK + d % 8 * 4 + d / 8 % 4; }

/* One round of an attention op. */
struct Attention {
    KvCache cache;
    Staging staging;
    step_plan plan;
    const Schedule *first_round;
    int round, first_row;
    int gqa_ratio;
    int query_blocks; /* of 32 dimensions */
    float scale;
    const half *queries; /* by row and query head, padded to whole blocks */
    Rows mask;
    OnlineSoftmax *softmaxes; /* A partial result is one of these, and a row of `sums`. */
    Rows sums;
    int *tasks_done;

    DEVICE int heads() const { return cache.n_kv_heads * gqa_ratio; }
    DEVICE int partial(int index, int head) const { return index * heads() + head; }
    DEVICE int tail_index(int row) const { return row - first_row; }

    DEVICE const Schedule &schedule() const {
        const Schedule *schedule = first_round;
        KEEP_LOOP
        for (int i = 0; i < round; i++) schedule = schedule->next_round;
        return *schedule;
    }
};

void launch_attend(Call &call, const Attention &attention);

/* Runs an attention op on its prepared queries, with the gate after it if there is one. */
void attend_with(Call &call, const half *queries);
