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

constexpr int GEMV_WARPS_PER_SM[] = {16, 32};

/* Each is the blocks of the GEMM kernel that share a multiprocessor and its shared memory. */
constexpr int VERIFY_BLOCKS_PER_SM[] = {1, 2};
constexpr int PREFILL_BLOCKS_PER_SM[] = {1, 2};

/* These are in the order of lb_knob. */
constexpr int CANDIDATES[] = {FUSINGS, std::size(GEMV_WARPS_PER_SM),
                              std::size(VERIFY_BLOCKS_PER_SM), std::size(PREFILL_BLOCKS_PER_SM),
                              ATTENTION_CANDIDATES};
static_assert(std::size(CANDIDATES) == LB_KNOB_COUNT);
