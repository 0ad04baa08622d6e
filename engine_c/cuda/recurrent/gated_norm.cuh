/* The end of a delta layer: each head is normalised, gated by a SiLU, and encoded for the output
 * projection. */
#pragma once

#include "cuda/matmul/inputs.cuh"
#include "cuda/norm.cuh"

struct GatedNorm {
    Norm norm;
    Rows in, gates, out;
    EncodedInput encoded; /* only if a head is whole blocks */

    /* A quad takes a block of a head, in vectors of four floats. */
    static bool suits(Norm norm) { return norm.width % 4 == 0 && norm.width <= TILE_COLUMNS; }
    __host__ __device__ int quads_per_row() const { return ceil_div(norm.width, BLOCK); }
    __host__ __device__ int rows_per_warp() const { return WARP / 4 / quads_per_row(); }

    /* A whole block calls this, long before it needs them. */
    DEVICE void prefetch_weights() const {
        prefetch_bytes(norm.weights, norm.width * (int)sizeof(float), thread_id(), thread_count());
    }

    /* A whole warp takes a head of its share of the rows from `first_row` on. Other blocks of the
     * same launch may have written `in`. */
    DEVICE void apply(int head, int first_row, int end_row) const {
        end_row = imin(end_row, first_row + rows_per_warp());
        const int row = first_row + quad_id() / quads_per_row();
        const int start = head * norm.width;
        const int block = quad_id() % quads_per_row() * BLOCK;
        const auto column = [&](int vector) { return block + column_in_block(4 * vector); };
        const auto owns = [&](int vector) { return row < end_row && column(vector) < norm.width; };

        /* These loads are in flight while the norms are summed. */
        float4 x[2] = {}, z[2] = {};
        UNROLL
        for (int v = 0; v < 2; v++) {
            if (!owns(v)) continue;
            x[v] = __ldcg((const float4 *)(in[row] + start + column(v)));
            z[v] = __ldg((const float4 *)(gates[row] + start + column(v)));
        }
        float scale = 0;
        KEEP_LOOP
        for (int each = first_row; each < end_row; each++) {
            const float *values = in[each] + start;
            const float found = norm.scale_in_warp([&](int i) { return __ldcg(values + i); });
            if (each == row) scale = found;
        }

        float y[8] = {};
        UNROLL
        for (int v = 0; v < 2; v++) {
            if (!owns(v)) continue;
            const float values[] = {x[v].x, x[v].y, x[v].z, x[v].w};
            const float gate[] = {z[v].x, z[v].y, z[v].z, z[v].w};
            UNROLL
            for (int i = 0; i < 4; i++)
                y[4 * v + i] = norm.normalized(values[i], scale, column(v) + i) *
                               apply_activation(gate[i], LB_SILU);
            *(float4 *)(out[row] + start + column(v)) = {y[4 * v], y[4 * v + 1], y[4 * v + 2],
                                                         y[4 * v + 3]};
        }
        if (!encoded.forms[BYTES]) return;
        const int tile = (start + block) / TILE_COLUMNS;
        uint8_t *record = row < end_row ? encoded.record(BYTES, row, tile) : nullptr;
        encode_bytes(record, (start + block) % TILE_COLUMNS / BLOCK, y);
    }
};
