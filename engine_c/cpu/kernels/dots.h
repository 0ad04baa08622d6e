/* The integer sums of a tile, from a dot-product instruction. avx2_dots.h does without one. */
#pragma once

#include "cpu/kernels/tile.h"

/* This marks sums that are better off in memory for a while. These sets have registers enough. */
#define SPILL(sums)

/* Says whether dot_group subtracts the type's zero point by itself. */
INLINE bool subtracts_zero_point(int type) {
    (void)type;
    return false;
}

/* Returns a group's scale as dot_group wants it. */
INLINE vi spread_scale(int type, vi scale) {
    (void)type;
    return scale;
}

INLINE void add_quads(int type, int rows, tile *t, unsigned quarter, int first,
                      vi sums[][VECTORS]) {
    const int end = first + FORMATS[type].group_size / 4;
    UNROLLED (int q = first; q < end; q++) {
        vi codes[VECTORS];
        load_codes(type, t, quarter, q, codes);
        EACH_SUM sums[r][v] = vi_dot_by(sums[r][v], codes[v], input_quarter(t, r, quarter), q);
    }
}

/* Computes the dot products of a block's group, from quad `first` on, less the zero point. */
INLINE void dot_block(int type, int rows, tile *t, int first, const int32_t negated_sums[],
                      vi sums[][VECTORS]) {
    EACH_SUM sums[r][v] = vi_splat(negated_sums[r]) * operand_of(type).zero_point;
    add_quads(type, rows, t, 0, first, sums);
}

/* Adds `scales` times the dot products of a super-block's group. */
INLINE void dot_group(int type, int rows, tile *t, unsigned quarter, int first,
                      const vi scales[VECTORS], vi totals[][VECTORS]) {
    vi sums[QUANT_ROWS][VECTORS];
    EACH_SUM sums[r][v] = vi_splat(0);
    add_quads(type, rows, t, quarter, first, sums);
    EACH_SUM {
        totals[r][v] += sums[r][v] * scales[v];
        PIN_IN_REGISTER(totals[r][v]);
    }
}
