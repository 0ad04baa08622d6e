/* Multiplies tiles on tensor cores. Weights are the mma's A operand, and eight input rows, an
 * n-tile, are its B operand. */
#pragma once

#include "cuda/matmul/inputs.cuh"

/* Of each n-tile, a lane supplies one row's values, and holds the results of two rows. */
enum Role { EVEN_RESULT, ODD_RESULT, OPERAND, ROLES };

DEVICE int row_for(int role) { return role == OPERAND ? quad_id() : 2 * in_quad() + role; }

/* Two blocks of one strip, decoded. */
template <class T> struct Operands {
    /* Inputs carry a sum for each 32 columns only, so finer minimums need an mma of their own. */
    static constexpr bool MULTIPLIES_MINS = T::HAS_MIN && T::GROUP_SIZE == 16;
    uint32_t codes[8], mins[8];
    BiasedScale scales[4][2];
    float offsets[2][2];

    DEVICE void decode(const T &tile, int block_pair) {
        UNROLL
        for (int i = 0; i < 8; i++) {
            const int quartet = 4 * block_pair + i / 2;
            const int side = i % 2;
            codes[i] = tile.codes(quartet, side);
            if (T::GROUP_SIZE == 16 || quartet % 2 == 0)
                scales[i / 2][side] = BiasedScale(tile.scale(quartet, side));
            if constexpr (MULTIPLIES_MINS) {
                mins[i] = tile.k4_min(quartet, side) * 0x01010101u;
                offsets[i / 4][side] = tile.min_scale(side);
            } else if (quartet % 2 == 0) {
                offsets[i / 4][side] = tile.offset(quartet, side);
            }
        }
    }

    /* For each of the lane's two result rows, `input_scales` holds a scale and a sum for each
     * block. */
    DEVICE void add_to(float (&sums)[4], uint4 inputs, const float4 (&input_scales)[2]) const {
        const uint32_t b[] = {inputs.x, inputs.y, inputs.z, inputs.w};
        UNROLL
        for (int q = 0; q < 4; q += T::GROUP_SIZE / 16) {
            /* Sums that start from FLOAT_BIAS need no conversion to floats. */
            int dots[] = {FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS};
            if (T::GROUP_SIZE == 16) mma_s8_k16(dots, codes + 2 * q, b + q);
            else mma_s8_k32(dots, codes + 2 * q, b + q);
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float4 f = input_scales[i % 2];
                sums[i] = fmaf(scales[q][i / 2].times(dots[i]), q < 2 ? f.x : f.z, sums[i]);
                if (T::HAS_MIN && !MULTIPLIES_MINS)
                    sums[i] = fmaf(offsets[q / 2][i / 2], q < 2 ? f.y : f.w, sums[i]);
            }
        }
        UNROLL
        for (int q = 0; MULTIPLIES_MINS && q < 4; q += 2) {
            int dots[] = {FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS, FLOAT_BIAS};
            mma_s8_k32(dots, mins + 2 * q, b + q);
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float4 f = input_scales[i % 2];
                const float min = BiasedScale(offsets[q / 2][i / 2]).times(dots[i]);
                sums[i] = fmaf(min, q < 2 ? f.x : f.z, sums[i]);
            }
        }
    }
};

/* Adds M weight tiles times N n-tiles to `sums`. `record(n_tile, role)` finds a row's record. */
template <class T, int M, int N, class F>
DEVICE void multiply_tiles(const T (&tiles)[M], F record, float (&sums)[M][N][4]) {
    UNROLL
    for (int block_pair = 0; block_pair < 4; block_pair++) {
        Operands<T> operands[M];
        UNROLL
        for (int m = 0; m < M; m++) operands[m].decode(tiles[m], block_pair);
        UNROLL
        for (int n = 0; n < N; n++) {
            const uint4 inputs = ((const uint4 *)record(n, OPERAND))[4 * block_pair + in_quad()];
            const float4 input_scales[] = {
                ((const float4 *)(record(n, EVEN_RESULT) + scales_at(BYTES)))[block_pair],
                ((const float4 *)(record(n, ODD_RESULT) + scales_at(BYTES)))[block_pair]};
            UNROLL
            for (int m = 0; m < M; m++) operands[m].add_to(sums[m][n], inputs, input_scales);
        }
        /* Without this the GEMV kernel would load a whole tile's inputs at once, and spill. */
        if (N == 1 && block_pair == 1) __syncwarp();
    }
}

DEVICE void multiply_block(float *c, const uint32_t (&a)[2][4], uint4 inputs) {
    const uint32_t b[] = {inputs.x, inputs.y, inputs.z, inputs.w};
    mma_f16_k16(c, a[0], b);
    mma_f16_k16(c, a[1], b + 2);
}

template <int TYPE, int M, int N, class F>
DEVICE void multiply_span(const FloatTile<TYPE> (&tiles)[M], int span, F record,
                          float (&sums)[M][N][4]) {
    constexpr int BLOCKS = TILE_COLUMNS / BLOCK / FloatTile<TYPE>::SPANS;
    float dots[M][N][4] = {};
    UNROLL_4
    for (int block = span * BLOCKS; block < (span + 1) * BLOCKS; block++) {
        UNROLL
        for (int m = 0; m < M; m++) {
            UNROLL
            for (int plane = 0; plane < FloatTile<TYPE>::PLANES; plane++) {
                uint32_t a[2][4];
                tiles[m].halves(block, plane, a);
                UNROLL
                for (int n = 0; n < N; n++) {
                    const uint4 *row_halves =
                        (const uint4 *)record(n, OPERAND) + 4 * block + in_quad();
                    multiply_block(dots[m][n], a, row_halves[0]);
                    /* The product of two remainders is too small to matter. */
                    if (plane == 0) multiply_block(dots[m][n], a, row_halves[WARP]);
                }
            }
        }
    }
    UNROLL
    for (int i = 0; i < M * N * 4; i++) {
        const int m = i / 4 / N;
        const int n = i / 4 % N;
        const float scale = *(const float *)(record(n, i % 2) + scales_at(HALVES));
        const float span_scale = tiles[m].span_scales[span][i % 4 / 2];
        sums[m][n][i % 4] = fmaf(dots[m][n][i % 4], scale * span_scale, sums[m][n][i % 4]);
    }
}

template <int TYPE, int M, int N, class F>
DEVICE void multiply_tiles(const FloatTile<TYPE> (&tiles)[M], F record, float (&sums)[M][N][4]) {
    UNROLL
    for (int span = 0; span < FloatTile<TYPE>::SPANS; span++)
        multiply_span(tiles, span, record, sums);
}
