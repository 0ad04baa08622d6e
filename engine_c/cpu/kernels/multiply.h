/* A panel times input rows, in register tiles. Each lane sums one output along the columns, in
 * order, and integer sums are exact; so an output has the same bits in a tile of any height. */
#pragma once

#include "cpu/kernels/super_blocks.h"

INLINE vf float_weights(int type, const uint8_t *column, int vector) {
    const uint8_t *at = column + vector * LANES * FORMATS[type].bytes;
    return type == LB_F32   ? vf_load(at)
           : type == LB_F16 ? vf_load_halves(at)
                            : (vf)vi_shift_left(vi_load_shorts(at), 16);
}

/* Adds the products of `count` columns, from `k` on. */
INLINE void add_columns(int type, int rows, tile *t, int k, int count, vf out[][VECTORS]) {
    const int bytes = PANEL * FORMATS[type].bytes;
    vf w[COLUMNS_AT_ONCE][VECTORS];
    UNROLLED (int i = 0; i < count; i++, t->weights += bytes)
        EACH_VECTOR w[i][v] = float_weights(type, t->weights, v);
    EACH_ROW {
        const float *x = (const float *)input_row(t, r) + k;
        UNROLLED (int i = 0; i < count; i++)
            EACH_VECTOR out[r][v] = count == 1 ? vf_fma(w[i][v], vf_splat(*x), out[r][v])
                                               : vf_fma_by(w[i][v], x, i, out[r][v]);
    }
}

INLINE void float_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const int run = rows >= TALL ? 16 : 4, whole = t.columns / run * run;
    for (int k = 0; k < whole; k += run) {
        prefetch(&t.ahead, rows, run * PANEL * FORMATS[type].bytes);
#pragma GCC unroll 1 /* or GCC moves the sums about */
        for (int i = 0; i < run; i += COLUMNS_AT_ONCE)
            add_columns(type, rows, &t, k + i, COLUMNS_AT_ONCE, out);
    }
    for (int k = whole; k < t.columns; k++) add_columns(type, rows, &t, k, 1, out);
}

INLINE void fp8_tile(int rows, tile t, vf out[][VECTORS]) {
    const uint8_t *header = t.weights;
    for (int k = 0; k < t.columns; k += 4) {
        t.weights += 4 * PANEL;
        prefetch(&t.ahead, rows, 4 * PANEL);
#pragma GCC unroll 1 /* or the four columns' weights crowd the sums out of the registers */
        for (int byte = 0; byte < 4; byte++) {
            vf w[VECTORS];
            EACH_VECTOR w[v] =
                e4m3_of(vi_load(t.weights + 4 * LANES * v), byte) * vf_load(header + 4 * LANES * v);
            EACH_SUM out[r][v] =
                vf_fma(w[v], vf_splat(((const float *)input_row(&t, r))[k + byte]), out[r][v]);
        }
    }
}

INLINE void block_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const coding c = CODINGS[type];
    const int bytes = PANEL * FORMATS[type].bytes;
    for (int k = 0; k < t.columns;
         k += BLOCK, t.weights += bytes, t.inputs += sizeof(input_block)) {
        prefetch(&t.ahead, rows, bytes);
        const input_block *x[QUANT_ROWS];
        vi totals[QUANT_ROWS][VECTORS];
        EACH_ROW x[r] = input_row(&t, r);
        int32_t negated_sums[QUANT_ROWS];
        EACH_ROW negated_sums[r] = x[r]->negated_sum;
        EVICT(out);
        dot_block(type, rows, &t, 0, negated_sums, totals);

        EACH_VECTOR {
            const lanes at = lanes_of(type, t.weights, v);
            const vf scale = half_field(at, 0);
            EACH_ROW {
                out[r][v] = vf_fma(vf_from_ints(totals[r][v]), scale * x[r]->scale, out[r][v]);
                if (!c.has_min) continue;
                const float sum = x[r]->scale * (float)-x[r]->negated_sum;
                out[r][v] = vf_fma(half_field(at, 1), vf_splat(sum), out[r][v]);
            }
        }
        EVICT(out);
    }
}

/* A block of weights meets two blocks of input, and has a float scale for each half of those. */
INLINE void nvfp4_tile(int rows, tile t, vf out[][VECTORS]) {
    const uint8_t *header = t.weights;
    const int bytes = PANEL * FORMATS[LB_NVFP4].bytes;
    t.weights += 4 * PANEL;
    for (int k = 0; k < t.columns; k += 2 * BLOCK, t.weights += bytes) {
        prefetch(&t.ahead, rows, bytes);
        UNROLLED (int g = 0; g < 4; g++) {
            const input_block *x[QUANT_ROWS];
            vi totals[QUANT_ROWS][VECTORS];
            int32_t negated_sums[QUANT_ROWS];
            EACH_ROW {
                x[r] = (const input_block *)input_row(&t, r) + k / BLOCK + g / 2;
                negated_sums[r] =
                    g % 2 ? x[r]->negated_sum - x[r]->negated_sum_of_16 : x[r]->negated_sum_of_16;
            }
            /* Moved back, so that quad 4 * g of the weights meets its quad of input. */
            tile part = t;
            part.inputs +=
                sizeof(input_block) * (size_t)(k / BLOCK + g / 2) - (size_t)(g / 2 * BLOCK);
            EVICT(out);
            dot_block(LB_NVFP4, rows, &part, 4 * g, negated_sums, totals);
            EACH_VECTOR {
                const vf scale = e4m3_of(word(lanes_of(LB_NVFP4, t.weights, v), 0), g) *
                                 (0.5f * vf_load(header + 4 * LANES * v));
                EACH_ROW out[r][v] =
                    vf_fma(vf_from_ints(totals[r][v]), scale * x[r]->scale, out[r][v]);
            }
        }
    }
}

INLINE void run_tile(int type, int rows, tile t, const product *p, float *destination) {
    vf out[FLOAT_ROWS][VECTORS];
    EACH_SUM out[r][v] =
        p->accumulate ? vf_load(destination + (size_t)r * p->out_stride + v * LANES) : vf_splat(0);
    if (type == LB_FP8) fp8_tile(rows, t, out);
    else if (is_float(type)) float_tile(type, rows, t, out);
    else if (rows > QUANT_ROWS) __builtin_unreachable();
    else if (type == LB_NVFP4) nvfp4_tile(rows, t, out);
    else if (has_super_blocks(type)) super_block_tile(type, rows, t, out);
    else block_tile(type, rows, t, out);
    EACH_SUM vf_store(destination + (size_t)r * p->out_stride + v * LANES, out[r][v]);
}

/* The tiles share out the fetching, so that memory stays busy while they reread this panel. */
INLINE tile tile_at(const product *p, int row, int index, int tiles) {
    const int pace = ceil_div(LINE, tiles);
    return (tile){.weights = p->weights,
                  .inputs = (const uint8_t *)p->inputs + (size_t)row * p->input_bytes,
                  .input_bytes = p->input_bytes,
                  .columns = p->columns,
                  .ahead = {p->ahead->at, 0, index * pace < LINE ? (size_t)pace : 0}};
}

/* Whole tiles, over a stretch of super-blocks at a time, which stay in the cache once unpacked. */
INLINE void multiply_unpacked(int type, const product *p, int tiles) {
    const size_t bytes = (size_t)(PANEL * FORMATS[type].bytes);
    unpacked blocks[STRETCH];
    for (product part = *p; part.columns > 0; part.columns -= STRETCH * SUPER_BLOCK) {
        const int count = imin(STRETCH, part.columns / SUPER_BLOCK);
        for (int i = 0; i < count; i++)
            unpack(type, (const uint8_t *)part.weights + (size_t)i * bytes, blocks + i);
        for (int index = 0; index < tiles; index++) {
            tile t = tile_at(&part, index * QUANT_ROWS, index, tiles);
            t.columns = count * SUPER_BLOCK;
            t.is_unpacked = true;
            t.block = blocks;
            run_tile(type, QUANT_ROWS, t, &part,
                     p->out + (size_t)(index * QUANT_ROWS) * p->out_stride);
        }
        part.weights = (const uint8_t *)part.weights + (size_t)count * bytes;
        part.inputs = (const input_super_block *)part.inputs + count;
        part.accumulate = true;
    }
}

INLINE void multiply(int type, const product *p) {
    const int most = is_float(type) ? FLOAT_ROWS : QUANT_ROWS;
    /* Unpacking once for all tiles pays from the third on. */
    const int whole = has_super_blocks(type) && p->rows >= 3 * most ? p->rows / most : 0;
    if (whole) multiply_unpacked(type, p, whole);

    const int tiles = ceil_div(p->rows, most);
    for (int index = whole, row = whole * most, rows; index < tiles; index++, row += rows) {
        rows = ceil_div(p->rows - row, tiles - index);
        const tile t = tile_at(p, row, index, tiles);
        float *out = p->out + (size_t)row * p->out_stride;
#define HEIGHT(n)                                                                                  \
    if (n <= most && n == rows) run_tile(type, n <= most ? n : 1, t, p, out);
        /* clang-format off */
        HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6)
        HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)
        /* clang-format on */
#undef HEIGHT
    }
}
