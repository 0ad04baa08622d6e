/* Tiles of the types whose groups have integer scales within a super-block. */
#pragma once

#include "cpu/kernels/dot_products.h"
#include "cpu/kernels/grids.h"

INLINE int group_count(int type) { return SUPER_BLOCK / FORMATS[type].group_size; }

/* Returns how many pairs of groups have a minimum or a zero point to subtract afterwards. */
INLINE int offset_count(int type) {
    const bool has_zero_point = operand_of(type).zero_point && !subtracts_zero_point(type);
    return FORMATS[type].has_min || has_zero_point ? group_count(type) / 2 : 0;
}

/* Returns the factors by which the sums of two groups' inputs are multiplied for that correction.
 */
INLINE vi offset_pair(int type, block_view at, int pair) {
    const int g = 2 * pair;
    if (FORMATS[type].has_min) return vi_pair(group_min(type, at, g), group_min(type, at, g + 1));
    return vi_pair(group_scale(type, at, g), group_scale(type, at, g + 1));
}

INLINE void unpack_scales(int type, const uint8_t *weights, unpacked_block *to) {
    const int groups = group_count(type);
    EACH_VECTOR UNROLLED (int g = 0; g < groups; g++) {
        to->scales[g][v] = spread_scale(type, group_scale(type, view_of(type, weights, v), g));
    }
}

/* Multiplies each byte of `codes` by its lane's scale, less the zero point. No product overflows
 * its byte, so one multiplication serves all four. Q3_K's reach 128, and fit only when negated. */
INLINE vi fold_scale(int type, vi codes, vi scale) {
    if (type == LB_Q2_K) return (vi)((vu)codes * (vu)scale);
    const vu ones = (vu)vi_splat(LOW_BIT);
    const vu negated = ones * (unsigned)FORMATS[type].zero_point - (vu)codes;
    return (vi)((negated * (vu)scale + ones * 128) ^ ones * (128 - BYTE_BIAS));
}

INLINE void unpack(int type, const uint8_t *weights, unpacked_block *to,
                   prefetch_state *prefetcher) {
    const int pairs = offset_count(type);
    unpack_scales(type, weights, to);
    if (is_grid(type)) unpack_grid_codes(type, weights, to, prefetcher);
    EACH_VECTOR {
        const block_view at = view_of(type, weights, v);
        UNROLLED (int i = 0; i < pairs; i++) to->offsets[i][v] = offset_pair(type, at, i);
        if (is_grid(type)) continue;
        EACH_QUARTER UNROLLED (unsigned q = 0; q < QUARTER_QUADS; q++) {
            vi codes = decode_quad(type, at, quarter, q);
            if (folds_scales(type))
                codes = fold_scale(type, codes, to->scales[4 * quarter + q / 4][v]);
            to->codes[QUARTER_QUADS * quarter + q][v] = codes;
        }
    }
}

/* Applies a super-block's float scales, less what its minimums or its zero point added. */
INLINE void finish_super_block(int type, int rows, const tile *t, vi totals[][VECTORS],
                               vf out[][VECTORS]) {
    const bool is_negated = type == LB_Q3_K && t->is_unpacked && folds_scales(type);
    const int pairs = is_negated ? 0 : offset_count(type);
    EACH_VECTOR {
        const block_view at = view_of(type, t->weights, v);
        vi offsets[QUANT_ROWS];
        EACH_ROW offsets[r] = vi_splat(0);
        UNROLLED (int i = 0; i < pairs; i++) {
            const vi pair = t->is_unpacked ? t->block->offsets[i][v] : offset_pair(type, at, i);
            EACH_ROW {
                const input_super_block *x = input_row(t, r);
                const int16_t *sums =
                    FORMATS[type].group_size == 16 ? x->sums_of_16 : x->sums_of_32;
                offsets[r] = vi_dot_pair_by(offsets[r], pair, sums, 2 * i);
            }
        }
        EACH_ROW {
            const input_super_block *x = input_row(t, r);
            const vi total = is_negated ? BYTE_BIAS * x->sum - totals[r][v]
                                        : totals[r][v] - offsets[r] * operand_of(type).zero_point;
            vf sum = vf_from_ints(total) * block_scale(type, at);
            if (FORMATS[type].has_min)
                sum = vf_fma(vf_from_ints(offsets[r]), -half_field(at, 1), sum);
            out[r][v] = vf_fma(sum, vf_splat(x->scale), out[r][v]);
        }
    }
    SPILL(out);
}

/* Prefetches a cache line of the next tile's inputs. With only a few super-blocks at a time, they
 * come in runs too short for the hardware to follow. */
INLINE void prefetch_next_inputs(const tile *t, int rows, unsigned line) {
    if (t->is_unpacked && rows == QUANT_ROWS)
        EACH_ROW __builtin_prefetch((const char *)input_row(t, rows + r) + CACHE_LINE_BYTES * line);
}

INLINE void super_block_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const int bytes = PANEL * FORMATS[type].bytes;
    const int groups_per_quarter = QUARTER_WEIGHTS / FORMATS[type].group_size;
    for (int k = 0; k < t.columns;
         k += SUPER_BLOCK, t.weights += bytes, t.inputs += sizeof(input_super_block)) {
        unpacked_block local;
        if (!t.is_unpacked) {
            unpack_scales(type, t.weights, &local);
            PIN_IN_MEMORY(local.scales);
            t.block = &local;
        }
        vi totals[QUANT_ROWS][VECTORS];
        EACH_SUM totals[r][v] = vi_splat(0);
        SPILL(out);
        if (t.is_unpacked && !is_grid(type)) prefetch(&t.prefetcher, TALL_ROWS, bytes);
        EACH_QUARTER UNROLLED (int g = 0; g < groups_per_quarter; g++) {
            if (!t.is_unpacked)
                prefetch(&t.prefetcher, rows, bytes / (QUARTERS * groups_per_quarter));
            if (g == 0) prefetch_next_inputs(&t, rows, quarter);
            dot_group(type, rows, &t, quarter, QUARTER_QUADS / groups_per_quarter * g,
                      t.block->scales[(int)quarter * groups_per_quarter + g], totals);
        }
        /* An input super-block touches up to six cache lines, and the quarters took four. */
        prefetch_next_inputs(&t, rows, 4);
        prefetch_next_inputs(&t, rows, 5);
        finish_super_block(type, rows, &t, totals, out);
        t.block++;
    }
}
