/* The candidates of each knob, among which the first start chooses by timing them. */
#pragma once

#include <iterator>

#include "cuda/attention/schedule.cuh"

enum Fusing {
    FUSE_ALL,
    FUSE_NO_INPUTS, /* A matmul's input is normalised and encoded once, by a launch of its own. */
    FUSE_NONE,
    FUSINGS
};

/* The GEMV kernel's grid fills a GPU this many times. */
constexpr int GEMV_WAVES[] = {1, 2, 4};

constexpr int MAX_VERIFY_ROWS = 32;

/* The GEMM kernel's blocks on a multiprocessor divide its warps and its shared memory, so more of
 * them have narrower panels or shorter rings. */
struct VerifyChoice {
    int blocks_per_sm;
    /* A matrix is small if it has up to this many strips, over all groups, for each multiprocessor.
     */
    int small_strips_per_sm;
};

struct PrefillChoice {
    int blocks_per_sm;
    int rows; /* in a block */
};

constexpr VerifyChoice VERIFY_CHOICES[] = {{1, 4}, {2, 4}, {1, 0}};
constexpr PrefillChoice PREFILL_CHOICES[] = {{1, 64}, {1, 32}, {2, 32}};

/* These are in the order of lb_knob. */
constexpr int CANDIDATES[] = {FUSINGS, std::size(GEMV_WAVES), std::size(VERIFY_CHOICES),
                              std::size(PREFILL_CHOICES), ATTENTION_CANDIDATES};
static_assert(std::size(CANDIDATES) == LB_KNOB_COUNT);
