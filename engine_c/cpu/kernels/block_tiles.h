/* Tiles of the types whose inputs are quantised in blocks of 32. */
#pragma once

#include "cpu/kernels/dot_products.h"

/* Multiplies one block of input by 32 weights. Their scale is in `block`, which may hold more. */
INLINE void add_input_block(int type, int rows, tile t, const uint8_t *block, vf out[][VECTORS]) {
    const input_block *x[QUANT_ROWS];
    vi totals[QUANT_ROWS][VECTORS];
    EACH_ROW x[r] = input_row(&t, r);
    int32_t negated_sums[QUANT_ROWS];
    EACH_ROW negated_sums[r] = x[r]->negated_sum;
    SPILL(out);
    dot_block(type, rows, &t, 0, negated_sums, totals);

    EACH_VECTOR {
        const block_view at = view_of(type, block, v);
        const vf scale = block_scale(type, at);
        EACH_ROW {
            out[r][v] = vf_fma(vf_from_ints(totals[r][v]), scale * x[r]->scale, out[r][v]);
            if (!FORMATS[type].has_min) continue;
            const float sum = x[r]->scale * (float)-x[r]->negated_sum;
            out[r][v] = vf_fma(half_field(at, 1), vf_splat(sum), out[r][v]);
        }
    }
    SPILL(out);
}

/* Multiplies blocks that have one scale, and perhaps a minimum. */
INLINE void block_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const int bytes = PANEL * FORMATS[type].bytes;
    const int columns = FORMATS[type].columns;
    for (int k = 0; k < t.columns; k += columns, t.weights += bytes) {
        prefetch(&t.prefetcher, rows, bytes);
#pragma GCC unroll 1
        for (int i = 0; i < columns / BLOCK; i++) {
            tile part = t;
            part.weights += i * PANEL * BLOCK * FORMATS[type].code_bits / 8;
            add_input_block(type, rows, part, t.weights, out);
            t.inputs += sizeof(input_block);
        }
    }
}

/* A block of NVFP4 meets two blocks of input, and has a scale for each half of those. */
INLINE void nvfp4_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const uint8_t *header = t.weights;
    const int bytes = PANEL * FORMATS[type].bytes;
    t.weights += 4 * PANEL;
    for (int k = 0; k < t.columns; k += 2 * BLOCK, t.weights += bytes) {
        prefetch(&t.prefetcher, rows, bytes);
        UNROLLED (int g = 0; g < 4; g++) {
            const input_block *x[QUANT_ROWS];
            vi totals[QUANT_ROWS][VECTORS];
            int32_t negated_sums[QUANT_ROWS];
            EACH_ROW {
                x[r] = (const input_block *)input_row(&t, r) + k / BLOCK + g / 2;
                negated_sums[r] =
                    g % 2 ? x[r]->negated_sum - x[r]->negated_sum_of_16 : x[r]->negated_sum_of_16;
            }
            /* The input is moved back, so that quad 4 * g of the weights meets its quad of input.
             */
            tile part = t;
            part.inputs +=
                sizeof(input_block) * (size_t)(k / BLOCK + g / 2) - (size_t)(g / 2 * BLOCK);
            SPILL(out);
            dot_block(type, rows, &part, 4 * g, negated_sums, totals);
            EACH_VECTOR {
                /* The half undoes the doubling in E2M1_CODES. */
                const vf scale = e4m3_of(word(view_of(type, t.weights, v), 0), g) *
                                 (0.5f * vf_load(header + 4 * LANES * v));
                EACH_ROW out[r][v] =
                    vf_fma(vf_from_ints(totals[r][v]), scale * x[r]->scale, out[r][v]);
            }
        }
    }
}
