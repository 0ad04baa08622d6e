/* RoPE, for every kernel that applies it. */
#pragma once

#include "cuda/call.cuh"

struct Rope {
    Rows angles; /* the cosines and then the sines; with no width, nothing turns */
    bool is_interleaved;

    __host__ __device__ int pairs() const { return angles.width / 2; }

    /* These return a pair's first dimension, and how far on its second lies. */
    DEVICE int first_of(int pair) const { return is_interleaved ? 2 * pair : pair; }
    DEVICE int distance() const { return is_interleaved ? 1 : pairs(); }

    DEVICE float2 turned(int row, int pair, float a, float b) const {
        const float cosine = angles[row][pair];
        const float sine = angles[row][pairs() + pair];
        return {a * cosine - b * sine, a * sine + b * cosine};
    }

    /* Returns dimension `d` of the turned head, whose dimensions `value` gives. */
    template <class F> DEVICE float dimension(int row, int d, F value) const {
        if (d >= angles.width) return value(d);
        const int pair = is_interleaved ? d / 2 : d % pairs();
        const int first = first_of(pair);
        const float2 both = turned(row, pair, value(first), value(first + distance()));
        return d == first ? both.x : both.y;
    }
};

inline Rope rope_of(const Call &call) {
    return {call.in[0], (call.op.flags & LB_INTERLEAVED) != 0};
}
