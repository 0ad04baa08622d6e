/* The matmul for draft trees and prefill. All the warps of a block work on the same columns, so
 * that they share the inputs. Those reach shared memory through a ring, and so do the weights.
 *
 * A warp multiplies M strips by N n-tiles. A team is the warps that have the same n-tiles. */
#pragma once

#include "cuda/matmul/matmul.cuh"

constexpr int MAX_GROUP_ROWS = 64;

/* Float tiles are too large for the ring, and a Turing cannot fill it in the background. Such
 * weights are only brought to the L2 cache ahead of their turn. */
__host__ __device__ constexpr bool stages_weights(Form form, bool on_turing) {
    return form == BYTES && !on_turing;
}

/* A stage holds a record of each row, and then a tile of each strip. Returns a record's offset. The
 * gap after each pair puts the scales of even rows in different banks. */
__host__ __device__ constexpr int record_at(Form form, unsigned row) {
    return row * record_bytes(form) + row / 2 * sizeof(uint4);
}

/* The ring follows this in shared memory. */
struct RowSources {
    const uint8_t *records[MAX_GROUP_ROWS]; /* of each row, in global memory */
};

/* One instance of the kernel. */
struct GemmInstance {
    void (*function)(MatmulArgs);
    int warp_strips, warp_rows, max_warps;
};

/* Each type has an instance with small warps, and one with large. */
GemmInstance gemm_instance(int type, bool is_large);
