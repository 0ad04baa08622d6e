/* The candidates of each knob, among which the first start chooses by timing them. */
#pragma once

#include <iterator>

#include "cuda/schedule.cuh"

enum Fusing {
    FUSE_ALL,
    FUSE_NO_INPUTS, /* A matmul's input is normalised and encoded once, by a launch of its own. */
    FUSE_NONE,
    FUSINGS
};

/* The GEMV kernel's grid fills a GPU this many times. */
constexpr int GEMV_WAVES[] = {1, 2, 4};

/* The blocks on a multiprocessor divide its warps and its shared memory, so more of them have
 * narrower panels or shorter rings. */
struct GemmLimits {
    int rows; /* in a block */
    int blocks_per_sm;
};

constexpr int MAX_VERIFY_ROWS = 32;
constexpr GemmLimits VERIFY_LIMITS[] = {{MAX_VERIFY_ROWS, 1}, {MAX_VERIFY_ROWS, 2}};
constexpr GemmLimits PREFILL_LIMITS[] = {{64, 1}, {32, 1}, {32, 2}};

/* These are in the order of lb_knob. */
constexpr int CANDIDATES[] = {FUSINGS, std::size(GEMV_WAVES), std::size(VERIFY_LIMITS),
                              std::size(PREFILL_LIMITS), ATTENTION_CANDIDATES};
static_assert(std::size(CANDIDATES) == LB_KNOB_COUNT);
