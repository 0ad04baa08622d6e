/* The integer sums of a tile, from a dot-product instruction. avx2_dots.h does without one. */
#pragma once

#include "cpu/kernels/tile.h"

/* Says that these sums are better off in memory while others are worked on. */
#define EVICT(sums)

/* Whether dot_group takes off the type's zero point by itself. */
INLINE bool is_centred(int type) { return 0 * type; }

/* A group's scale as dot_group wants it. */
INLINE vi spread_scale(int type, vi scale) { return scale + 0 * type; }

INLINE void add_quads(int type, int rows, tile *t, unsigned span, int first, vi sums[][VECTORS]) {
    UNROLLED (int q = first; q < first + CODINGS[type].group / 4; q++) {
        vi codes[VECTORS];
        load_codes(type, t, span, q, codes);
        EACH_SUM sums[r][v] = vi_dot_by(sums[r][v], codes[v], input_span(t, r, span), q);
    }
}

/* The dot products of a block's group, from quad `first` on, given minus each input's sum. */
INLINE void dot_block(int type, int rows, tile *t, int first, const int32_t negated_sums[],
                      vi sums[][VECTORS]) {
    EACH_SUM sums[r][v] = vi_splat(negated_sums[r]) * CODINGS[type].zero;
    add_quads(type, rows, t, 0, first, sums);
}

/* Adds `scales` times the dot products of a super-block's group. */
INLINE void dot_group(int type, int rows, tile *t, unsigned span, int first,
                      const vi scales[VECTORS], vi totals[][VECTORS]) {
    vi sums[QUANT_ROWS][VECTORS];
    EACH_SUM sums[r][v] = vi_splat(0);
    add_quads(type, rows, t, span, first, sums);
    EACH_SUM {
        totals[r][v] += sums[r][v] * scales[v];
        PIN_IN_REGISTER(totals[r][v]);
    }
}
