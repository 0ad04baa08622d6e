/* Tiles of the types whose groups have integer scales within a super-block. */
#pragma once

#include "cpu/kernels/tile.h"

/* What is to be multiplied by a group's sum of inputs, and taken off. */
INLINE vi group_offset(int type, lanes at, int group) {
    return CODINGS[type].has_min ? k_field(at, 1, group) : group_scale(type, at, group);
}

INLINE void unpack_scales(int type, const uint8_t *weights, unpacked *to) {
    const int groups = SUPER_BLOCK / CODINGS[type].group;
    EACH_VECTOR UNROLLED (int g = 0; g < groups; g++) {
        const vi scale = group_scale(type, lanes_of(type, weights, v), g);
        to->scales[g][v] = narrow_quads(type) ? vi_pair(scale, scale) : scale;
    }
}

INLINE void unpack(int type, const uint8_t *weights, unpacked *to) {
    const int groups = SUPER_BLOCK / CODINGS[type].group;
    unpack_scales(type, weights, to);
    EACH_VECTOR {
        const lanes at = lanes_of(type, weights, v);
        UNROLLED (int g = 0; g < groups; g++) to->offsets[g][v] = group_offset(type, at, g);
        EACH_SPAN UNROLLED (unsigned q = 0; q < 16; q++) to->codes[16 * span + q][v] =
            codes_of(type, at, span, q);
    }
}

/* Applies a super-block's float scales, less what its minimums or its zero point added. */
INLINE void finish_super_block(int type, int rows, const tile *t, vi totals[][VECTORS],
                               vf out[][VECTORS]) {
    const coding c = CODINGS[type];
    EACH_VECTOR {
        const lanes at = lanes_of(type, t->weights, v);
        vi offsets[QUANT_ROWS];
        EACH_ROW offsets[r] = vi_splat(0);
        const int groups = c.has_min || c.zero ? SUPER_BLOCK / c.group : 0;
        UNROLLED (int g = 0; g < groups; g += 2) {
            const vi even = t->is_unpacked ? t->block->offsets[g][v] : group_offset(type, at, g);
            const vi odd =
                t->is_unpacked ? t->block->offsets[g + 1][v] : group_offset(type, at, g + 1);
            EACH_ROW {
                const input_super_block *x = input_row(t, r);
                const int16_t *sums = c.group == 16 ? x->sums_of_16 : x->sums_of_32;
                offsets[r] = vi_dot_pair_by(offsets[r], even, odd, sums, g);
            }
        }
        EACH_ROW {
            const input_super_block *x = input_row(t, r);
            vf sum = vf_from_ints(totals[r][v] - offsets[r] * c.zero) * half_field(at, 0);
            if (c.has_min) sum = vf_fma(vf_from_ints(offsets[r]), -half_field(at, 1), sum);
            out[r][v] = vf_fma(sum, vf_splat(x->scale), out[r][v]);
        }
    }
}

/* With only a few super-blocks at a time, inputs come in runs too short for the hardware to follow.
 */
INLINE void fetch_next_inputs(const tile *t, int rows, unsigned line) {
    if (t->is_unpacked)
        EACH_ROW __builtin_prefetch((const char *)input_row(t, rows + r) + LINE * line);
}

INLINE void super_block_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const int bytes = PANEL * FORMATS[type].bytes, per_span = 64 / CODINGS[type].group;
    for (int k = 0; k < t.columns;
         k += SUPER_BLOCK, t.weights += bytes, t.inputs += sizeof(input_super_block)) {
        unpacked own;
        if (!t.is_unpacked) {
            unpack_scales(type, t.weights, &own);
            PIN_IN_MEMORY(own.scales);
            t.block = &own;
        }
        vi totals[QUANT_ROWS][VECTORS];
        EACH_SUM totals[r][v] = vi_splat(0);
        EACH_SPAN UNROLLED (int g = 0; g < per_span; g++) {
            prefetch(&t.ahead, rows, bytes / (4 * per_span));
            if (g == 0) fetch_next_inputs(&t, rows, span);
            dot_group(type, rows, &t, span, 16 / per_span * g,
                      t.block->scales[(int)span * per_span + g], totals);
        }
        fetch_next_inputs(&t, rows, 4);
        finish_super_block(type, rows, &t, totals, out);
        t.block++;
    }
}
