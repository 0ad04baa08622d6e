/* What the delta rule's kernel shares with the fusion of its layer and the commit of its drafts. */
#pragma once

#include "cuda/recurrent/conv.cuh"
#include "cuda/recurrent/gated_norm.cuh"

constexpr int MAX_KEY_DIM = 128;
constexpr int LAYER_TAPS = 4; /* of a convolution that is fused */

/* A token changes each column of a head's state by these, and nothing else. So a commit that has
 * them from the log needs no sums, and gets the bits of the step. */
DEVICE float4 updated(float4 state, float decay, float4 key, float update) {
    return {fmaf(key.x, update, decay * state.x), fmaf(key.y, update, decay * state.y),
            fmaf(key.z, update, decay * state.z), fmaf(key.w, update, decay * state.w)};
}

struct DeltaState : cuda_delta_shape {
    Rows slots; /* [head][column][padded_keys] */
    Rows log;   /* for each draft row: the normalised keys, then the updates, then the decays */
    bool tiled_key_heads;

    /* The heads of a group share a query and a key. */
    DEVICE int group_size() const { return heads / key_heads; }
    DEVICE int key_head(int head) const {
        return tiled_key_heads ? head % key_heads : head / group_size();
    }
    DEVICE int place_in_group(int head) const {
        return tiled_key_heads ? head / key_heads : head % group_size();
    }

    DEVICE float4 *column(int slot, int head, int index) const {
        return (float4 *)(slots[slot] + (head * value_dim + index) * padded_keys);
    }

    DEVICE float4 *logged_key(int draft, int key_head) const {
        return (float4 *)(log[draft] + key_head * padded_keys);
    }
    DEVICE float *logged_updates(int draft, int head) const {
        return log[draft] + key_heads * padded_keys + head * value_dim;
    }
    DEVICE float *logged_decays(int draft) const { return logged_updates(draft, heads); }
};

inline DeltaState delta_state_of(const Call &c) {
    require_at_most(c.op.head_dim, MAX_KEY_DIM, "the delta rule's key size");
    return {cuda_delta_shape_of(&c.program.spec, &c.op), c.state(), draft_log(c),
            (c.op.flags & LB_TILED_KEY_HEADS) != 0};
}

struct DeltaRule {
    Rows qkv, a, b, out;
    DeltaState state;
    const float *slopes, *biases;
    const Scan *scans;
    /* The rest is for a whole layer, which reads the convolution's input and not `qkv`. */
    Conv conv;
    GatedNorm gated_norm;
    int *counters; /* for each sequence: one for each head, then one for each key head */
};

inline DeltaRule delta_rule_of(const Call &c) {
    return {c.in[0],           c.in[1],     c.in[2],     c.out[0],
            delta_state_of(c), c.vector(0), c.vector(1), c.step.scans};
}

void launch_delta_rule(Call &c, const DeltaRule &d);
