/* Tiles of the types whose groups have integer scales within a super-block. */
#pragma once

#ifdef NARROW_DOTS
#include "cpu/kernels/avx2_dots.h"
#else
#include "cpu/kernels/dots.h"
#endif

INLINE int group_count(int type) { return SUPER_BLOCK / CODINGS[type].group; }

/* Pairs of groups whose minimums or zero point have to be taken off afterwards. */
INLINE int offset_count(int type) {
    const coding c = CODINGS[type];
    return c.has_min || (c.zero && !is_centred(type)) ? group_count(type) / 2 : 0;
}

/* What the sums of two groups' inputs are multiplied by for that. */
INLINE vi offset_pair(int type, lanes at, int pair) {
    const int g = 2 * pair;
    return CODINGS[type].has_min ? vi_pair(k_field(at, 1, g), k_field(at, 1, g + 1))
                                 : vi_pair(group_scale(type, at, g), group_scale(type, at, g + 1));
}

INLINE void unpack_scales(int type, const uint8_t *weights, unpacked *to) {
    const int groups = group_count(type);
    EACH_VECTOR UNROLLED (int g = 0; g < groups; g++) {
        to->scales[g][v] = spread_scale(type, group_scale(type, lanes_of(type, weights, v), g));
    }
}

INLINE void unpack(int type, const uint8_t *weights, unpacked *to) {
    const int pairs = offset_count(type);
    unpack_scales(type, weights, to);
    EACH_VECTOR {
        const lanes at = lanes_of(type, weights, v);
        UNROLLED (int i = 0; i < pairs; i++) to->offsets[i][v] = offset_pair(type, at, i);
        EACH_SPAN UNROLLED (unsigned q = 0; q < 16; q++) to->codes[16 * span + q][v] =
            codes_of(type, at, span, q);
    }
}

/* Applies a super-block's float scales, less what its minimums or its zero point added. */
INLINE void finish_super_block(int type, int rows, const tile *t, vi totals[][VECTORS],
                               vf out[][VECTORS]) {
    const coding c = CODINGS[type];
    const int pairs = offset_count(type);
    EACH_VECTOR {
        const lanes at = lanes_of(type, t->weights, v);
        vi offsets[QUANT_ROWS];
        EACH_ROW offsets[r] = vi_splat(0);
        UNROLLED (int i = 0; i < pairs; i++) {
            const vi pair = t->is_unpacked ? t->block->offsets[i][v] : offset_pair(type, at, i);
            EACH_ROW {
                const input_super_block *x = input_row(t, r);
                const int16_t *sums = c.group == 16 ? x->sums_of_16 : x->sums_of_32;
                offsets[r] = vi_dot_pair_by(offsets[r], pair, sums, 2 * i);
            }
        }
        EACH_ROW {
            const input_super_block *x = input_row(t, r);
            vf sum = vf_from_ints(totals[r][v] - offsets[r] * c.zero) * half_field(at, 0);
            if (c.has_min) sum = vf_fma(vf_from_ints(offsets[r]), -half_field(at, 1), sum);
            out[r][v] = vf_fma(sum, vf_splat(x->scale), out[r][v]);
        }
    }
    EVICT(out);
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
        EVICT(out);
        if (t.is_unpacked) prefetch(&t.ahead, TALL, bytes);
        EACH_SPAN UNROLLED (int g = 0; g < per_span; g++) {
            if (!t.is_unpacked) prefetch(&t.ahead, rows, bytes / (4 * per_span));
            if (g == 0) fetch_next_inputs(&t, rows, span);
            dot_group(type, rows, &t, span, 16 / per_span * g,
                      t.block->scales[(int)span * per_span + g], totals);
        }
        fetch_next_inputs(&t, rows, 4);
        fetch_next_inputs(&t, rows, 5);
        finish_super_block(type, rows, &t, totals, out);
        t.block++;
    }
}
