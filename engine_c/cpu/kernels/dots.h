/* The integer sums of a tile, from a dot-product instruction. avx2_dots.h does without one. */
#pragma once

#include "cpu/kernels/tile.h"

/* This marks sums that are better off in memory for a while. These sets have registers enough. */
#define SPILL(sums)

/* Says whether dot_group subtracts the type's zero point by itself. */
INLINE bool subtracts_zero_point(int type) {
    return BYTE_BIAS && is_grid(type) && FORMATS[type].group_size == 16;
}

/* For each group of 16, this stores what takes BYTE_BIAS out of its dot product. */
INLINE void compute_start_sums(input_super_block *x) {
    for (int g = 0; g < 16; g++) x->start_sums[g] = -BYTE_BIAS * x->sums_of_16[g];
}

/* Says whether unpacking multiplies codes by their group's scale, as it can if that fits a byte. A
 * whole super-block is then one dot product. */
INLINE bool folds_scales(int type) { return type == LB_Q2_K || type == LB_Q3_K; }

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
    if (t->is_unpacked && folds_scales(type)) {
        add_quads(type, rows, t, quarter, first, totals);
        return;
    }
    vi sums[QUANT_ROWS][VECTORS];
    EACH_SUM {
        const input_super_block *x = input_row(t, r);
        sums[r][v] = vi_splat(
            subtracts_zero_point(type) ? x->start_sums[4 * quarter + (unsigned)first / 4] : 0);
    }
    add_quads(type, rows, t, quarter, first, sums);
    EACH_SUM {
        totals[r][v] += sums[r][v] * scales[v];
        PIN_IN_REGISTER(totals[r][v]);
    }
}
