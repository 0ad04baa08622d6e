/* Tiles of the types that multiply as floats. */
#pragma once

#include "cpu/kernels/tile.h"

INLINE vf float_weights(int type, const uint8_t *column, int vector) {
    const uint8_t *at = column + vector * LANES * FORMATS[type].bytes;
    switch (FORMATS[type].code) {
    case CODE_F32: return vf_load(at);
    case CODE_F16: return vf_load_halves(at);
    case CODE_BF16: return (vf)vi_shift_left(vi_load_shorts(at), 16);
    case CODE_E4M3:
    case CODE_INT8:
    case CODE_UINT:
    case CODE_IQ4:
    case CODE_E2M1:
    case CODE_SIGN:
    case CODE_GRID: break;
    }
    __builtin_unreachable();
}

/* Adds the products of `count` columns, from `k` on. */
INLINE void add_columns(int type, int rows, tile *t, int k, int count, vf out[][VECTORS]) {
    const int bytes = PANEL * FORMATS[type].bytes;
    vf w[COLUMNS_AT_ONCE][VECTORS];
    UNROLLED (int i = 0; i < count; i++) {
        EACH_VECTOR w[i][v] = float_weights(type, t->weights, v);
        t->weights += bytes;
    }
    EACH_ROW {
        const float *x = (const float *)input_row(t, r) + k;
        UNROLLED (int i = 0; i < count; i++)
            EACH_VECTOR out[r][v] = count == 1 ? vf_fma(w[i][v], vf_splat(*x), out[r][v])
                                               : vf_fma_by(w[i][v], x, i, out[r][v]);
    }
}

INLINE void float_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const int run = rows >= TALL_ROWS ? 16 : 4; /* columns between prefetches */
    const int whole = t.columns / run * run;
    for (int k = 0; k < whole; k += run) {
        prefetch(&t.prefetcher, rows, run * PANEL * FORMATS[type].bytes);
#pragma GCC unroll 1 /* Unrolled, this makes GCC move the sums about. */
        for (int i = 0; i < run; i += COLUMNS_AT_ONCE)
            add_columns(type, rows, &t, k + i, COLUMNS_AT_ONCE, out);
    }
    for (int k = whole; k < t.columns; k++) add_columns(type, rows, &t, k, 1, out);
}

/* A lane's word holds four columns. The scale that starts its row or its block is a word too. */
INLINE void fp8_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const uint8_t *scales = t.weights;
    for (int k = 0; k < t.columns; k += 4) {
        if (type == LB_FP8_BLOCK && k > 0 && k % FORMATS[type].columns == 0) {
            t.weights += 4 * PANEL;
            scales = t.weights;
            prefetch(&t.prefetcher, rows, 4 * PANEL);
        }
        t.weights += 4 * PANEL;
        prefetch(&t.prefetcher, rows, 4 * PANEL);
#pragma GCC unroll 1 /* Unrolled, the four columns' weights crowd the sums out. */
        for (int byte = 0; byte < 4; byte++) {
            vf w[VECTORS];
            EACH_VECTOR w[v] =
                e4m3_of(vi_load(t.weights + 4 * LANES * v), byte) * vf_load(scales + 4 * LANES * v);
            EACH_SUM out[r][v] =
                vf_fma(w[v], vf_splat(((const float *)input_row(&t, r))[k + byte]), out[r][v]);
        }
    }
}
