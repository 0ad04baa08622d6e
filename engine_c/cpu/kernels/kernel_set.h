/* Builds a whole kernel set over the vector operations of the file that includes this. */
#pragma once

#include "cpu/kernels/kv_and_state.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/rows.h"

#define DEFINE_MULTIPLY(type)                                                                      \
    static void multiply_##type(const product *p) { multiply(type, p); }
EACH_TYPE(DEFINE_MULTIPLY)

#define LIST_MULTIPLY(type) [type] = multiply_##type,

#define KERNEL_SET(set_name)                                                                       \
    {                                                                                              \
        .name = set_name,                                                                          \
        .panel = PANEL,                                                                            \
        .streams = STREAMS,                                                                        \
        .multiply = {EACH_TYPE(LIST_MULTIPLY)},                                                    \
        .quantize_blocks = quantize_blocks,                                                        \
        .quantize_super_blocks = quantize_super_blocks,                                            \
        .rms_norm = rms_norm,                                                                      \
        .activate = activate,                                                                      \
        .expand = {NULL, expand_q8_0, expand_q4_0, expand_tq3_0},                                  \
        .delta = delta,                                                                            \
        .to_halves = to_halves,                                                                    \
        .max = max,                                                                                \
        .exp_sum = exp_sum,                                                                        \
    }
