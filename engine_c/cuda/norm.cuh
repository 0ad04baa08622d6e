/* The RMS norm, for every kernel that has one. Squares are summed by tile and the tiles in order,
 * so the bits do not depend on how many warps share the work. */
#pragma once

#include "cuda/matmul/tiles.cuh"

struct Norm {
    const float *weights;
    int width;
    float epsilon;

    /* Returns the factor that normalises value(0) to value(width - 1). A whole warp calls it. */
    template <class F> DEVICE float scale_in_warp(F value) const {
        float squares = 0;
        for (int tile = 0; tile < tiles(); tile++) squares += tile_squares(tile, value);
        return scale_for(squares);
    }

    /* A whole block calls this one. `scratch` is shared memory, with a float for each tile. */
    template <class F> DEVICE float scale_in_block(F value, float *scratch) const {
        UNROLL_4
        for (int tile = warp_id(); tile < tiles(); tile += warp_count()) {
            const float squares = tile_squares(tile, value);
            if (lane_id() == 0) scratch[tile] = squares;
        }
        __syncthreads();
        float squares = 0;
        for (int tile = 0; tile < tiles(); tile++) squares += scratch[tile];
        __syncthreads();
        return scale_for(squares);
    }

    DEVICE float normalized(float x, float scale, int column) const {
        return x * scale * __ldg(weights + column);
    }

    __host__ __device__ int tiles() const { return ceil_div(width, TILE_COLUMNS); }

  private:
    template <class F> DEVICE float tile_squares(int tile, F value) const {
        float squares = 0;
        UNROLL
        for (int i = 0; i < TILE_COLUMNS; i += WARP) {
            const int column = tile * TILE_COLUMNS + i + lane_id();
            const float x = column < width ? value(column) : 0;
            squares = fmaf(x, x, squares);
        }
        return warp_reduce<WARP>(squares, Sum());
    }

    DEVICE float scale_for(float squares) const {
        return 1 / sqrtf(squares / (float)width + epsilon);
    }
};

inline Norm norm_of(const lb_op &op) {
    return {(const float *)op.weights[0]->data, op.weights[0]->shape.columns, op.scalar};
}
