/* Builds a whole kernel set over the vector operations of the file that includes this. */
#pragma once

#include "cpu/kernels/kv_and_state.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/rows.h"

WEIGHT_TYPES(DEFINE_MATMUL)
#define LIST_MATMUL(name, ...) [LB_##name] = matmul_##name,

/* An F16 cache needs none of these, because it is multiplied as it lies. */
#define DEFINE_DEQUANTIZE_KV(name, bits)                                                           \
    static void dequantize_kv_##name(const kv_dequantize_args *args) {                             \
        dequantize_kv(LB_KV_##name, args);                                                         \
    }
QUANTIZED_KV_TYPES(DEFINE_DEQUANTIZE_KV)
#define LIST_DEQUANTIZE_KV(name, bits) [LB_KV_##name] = dequantize_kv_##name,

#define KERNEL_SET(set_name)                                                                       \
    {                                                                                              \
        .name = set_name,                                                                          \
        .panel = PANEL,                                                                            \
        .streams = STREAMS,                                                                        \
        .matmul = {WEIGHT_TYPES(LIST_MATMUL)},                                                     \
        .quantize_blocks = quantize_blocks,                                                        \
        .quantize_super_blocks = quantize_super_blocks,                                            \
        .rms_norm = rms_norm,                                                                      \
        .layer_norm = layer_norm,                                                                  \
        .activate = activate,                                                                      \
        .dequantize_kv = {QUANTIZED_KV_TYPES(LIST_DEQUANTIZE_KV)},                                 \
        .delta = delta,                                                                            \
        .to_halves = to_halves,                                                                    \
        .max = max,                                                                                \
        .exp_sum = exp_sum,                                                                        \
    }
