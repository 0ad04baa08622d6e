/* Multiplies a panel by input rows, in register tiles. Each lane sums one output along the columns,
 * in order, and integer sums are exact; so an output has the same bits in a tile of any height. */
#pragma once

#include "cpu/kernels/super_blocks.h"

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
    case CODE_E2M1: break;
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

/* A lane's word holds four columns. The rows' scales, in the header, take a word's room too. */
INLINE void fp8_tile(int rows, tile t, vf out[][VECTORS]) {
    const uint8_t *header = t.weights;
    for (int k = 0; k < t.columns; k += 4) {
        t.weights += 4 * PANEL;
        prefetch(&t.prefetcher, rows, 4 * PANEL);
#pragma GCC unroll 1 /* Unrolled, the four columns' weights crowd the sums out. */
        for (int byte = 0; byte < 4; byte++) {
            vf w[VECTORS];
            EACH_VECTOR w[v] =
                e4m3_of(vi_load(t.weights + 4 * LANES * v), byte) * vf_load(header + 4 * LANES * v);
            EACH_SUM out[r][v] =
                vf_fma(w[v], vf_splat(((const float *)input_row(&t, r))[k + byte]), out[r][v]);
        }
    }
}

/* Multiplies blocks of 32 weights with one F16 scale, and perhaps an F16 minimum. */
INLINE void block_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const int bytes = PANEL * FORMATS[type].bytes;
    for (int k = 0; k < t.columns;
         k += BLOCK, t.weights += bytes, t.inputs += sizeof(input_block)) {
        prefetch(&t.prefetcher, rows, bytes);
        const input_block *x[QUANT_ROWS];
        vi totals[QUANT_ROWS][VECTORS];
        EACH_ROW x[r] = input_row(&t, r);
        int32_t negated_sums[QUANT_ROWS];
        EACH_ROW negated_sums[r] = x[r]->negated_sum;
        SPILL(out);
        dot_block(type, rows, &t, 0, negated_sums, totals);

        EACH_VECTOR {
            const block_view at = view_of(type, t.weights, v);
            const vf scale = half_field(at, 0);
            EACH_ROW {
                out[r][v] = vf_fma(vf_from_ints(totals[r][v]), scale * x[r]->scale, out[r][v]);
                if (!FORMATS[type].has_min) continue;
                const float sum = x[r]->scale * (float)-x[r]->negated_sum;
                out[r][v] = vf_fma(half_field(at, 1), vf_splat(sum), out[r][v]);
            }
        }
        SPILL(out);
    }
}

/* A block of NVFP4 meets two blocks of input, and has a scale for each half of those. */
INLINE void nvfp4_tile(int rows, tile t, vf out[][VECTORS]) {
    const uint8_t *header = t.weights;
    const int bytes = PANEL * FORMATS[LB_NVFP4].bytes;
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
            dot_block(LB_NVFP4, rows, &part, 4 * g, negated_sums, totals);
            EACH_VECTOR {
                /* The half undoes the doubling in E2M1_CODES. */
                const vf scale = e4m3_of(word(view_of(LB_NVFP4, t.weights, v), 0), g) *
                                 (0.5f * vf_load(header + 4 * LANES * v));
                EACH_ROW out[r][v] =
                    vf_fma(vf_from_ints(totals[r][v]), scale * x[r]->scale, out[r][v]);
            }
        }
    }
}

/* run_tile chooses by a type's scales alone. These refuse a type whose blocks differ from those
 * that its tile was written for. FP8 and NVFP4 have tiles of their own. */
#define HAS_OWN_TILE(name) (LB_##name == LB_FP8 || LB_##name == LB_NVFP4)
#define REQUIRE_TILE(name, condition)                                                              \
    static_assert(HAS_OWN_TILE(name) || (condition), "no tile fits " #name);
/* clang-format off */
#define CHECK_TILE(name, columns, bytes, code, bits, zero, scales, group, min, at, scale_bytes,    \
                   halves, last, header)                                                           \
    REQUIRE_TILE(name, header == 0 && code != CODE_E4M3 && scales != SCALES_E4M3)                  \
    REQUIRE_TILE(name, scales != SCALES_NONE || columns == 1)                                      \
    REQUIRE_TILE(name, scales != SCALES_F16 || columns == BLOCK)                                   \
    REQUIRE_TILE(name, scales == SCALES_NONE || scales == SCALES_F16 || columns == SUPER_BLOCK)
/* clang-format on */
WEIGHT_TYPES(CHECK_TILE)
#undef CHECK_TILE
#undef REQUIRE_TILE
#undef HAS_OWN_TILE

INLINE void run_tile(int type, int rows, tile t, const matmul_args *args, float *destination) {
    vf out[FLOAT_ROWS][VECTORS];
    EACH_SUM out[r][v] = args->accumulate
                             ? vf_load(destination + (size_t)r * args->out_stride + v * LANES)
                             : vf_splat(0);
    if (!is_float(type) && rows > QUANT_ROWS) __builtin_unreachable();
    switch (FORMATS[type].scales) {
    case SCALES_NONE:
        if (type == LB_FP8) fp8_tile(rows, t, out);
        else float_tile(type, rows, t, out);
        break;
    case SCALES_F16: block_tile(type, rows, t, out); break;
    case SCALES_E4M3: nvfp4_tile(rows, t, out); break;
    case SCALES_K6:
    case SCALES_INT8:
    case SCALES_XS6: super_block_tile(type, rows, t, out); break;
    }
    EACH_SUM vf_store(destination + (size_t)r * args->out_stride + v * LANES, out[r][v]);
}

/* The tiles share out the prefetching, so that memory stays busy while they reread this panel. */
INLINE tile tile_at(const matmul_args *args, int row, int index, int tiles) {
    const int rate = ceil_div(CACHE_LINE_BYTES, tiles);
    return (tile){
        .weights = args->weights,
        .inputs = (const uint8_t *)args->inputs + (size_t)row * args->input_bytes,
        .input_bytes = args->input_bytes,
        .columns = args->columns,
        .prefetcher = {args->prefetch->at, 0, index * rate < CACHE_LINE_BYTES ? (size_t)rate : 0}};
}

/* Runs full-height tiles over a few super-blocks at a time, which stay in the cache once unpacked.
 */
INLINE void matmul_unpacked(int type, const matmul_args *args, int tiles) {
    const size_t bytes = (size_t)(PANEL * FORMATS[type].bytes);
    unpacked_block blocks[UNPACKED_BLOCKS];
    for (matmul_args part = *args; part.columns > 0;
         part.columns -= UNPACKED_BLOCKS * SUPER_BLOCK) {
        const int count = imin(UNPACKED_BLOCKS, part.columns / SUPER_BLOCK);
        for (int i = 0; i < count; i++)
            unpack(type, (const uint8_t *)part.weights + (size_t)i * bytes, blocks + i);
        for (int index = 0; index < tiles; index++) {
            tile t = tile_at(&part, index * QUANT_ROWS, index, tiles);
            t.columns = count * SUPER_BLOCK;
            t.is_unpacked = true;
            t.block = blocks;
            run_tile(type, QUANT_ROWS, t, &part,
                     args->out + (size_t)(index * QUANT_ROWS) * args->out_stride);
        }
        part.weights = (const uint8_t *)part.weights + (size_t)count * bytes;
        part.inputs = (const input_super_block *)part.inputs + count;
        part.accumulate = true;
    }
}

INLINE void matmul(int type, const matmul_args *args) {
    const int max_rows = is_float(type) ? FLOAT_ROWS : QUANT_ROWS;
    /* Unpacking once for all tiles pays from the third on. */
    const bool unpacks = has_super_blocks(type) && args->rows >= 3 * max_rows;
    const int unpacked_tiles = unpacks ? args->rows / max_rows : 0;
    if (unpacked_tiles) matmul_unpacked(type, args, unpacked_tiles);

    /* The other rows are cut into tiles of nearly equal heights. */
    const int tiles = ceil_div(args->rows, max_rows);
    int row = unpacked_tiles * max_rows;
    for (int index = unpacked_tiles; index < tiles; index++) {
        const int rows = ceil_div(args->rows - row, tiles - index);
        const tile t = tile_at(args, row, index, tiles);
        float *out = args->out + (size_t)row * args->out_stride;
/* Each height has its own copy of the tile, so that the sums can lie in registers. */
#define HEIGHT(n)                                                                                  \
    if (n <= max_rows && n == rows) run_tile(type, n <= max_rows ? n : 1, t, args, out);
        /* clang-format off */
        HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6)
        HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)
        /* clang-format on */
#undef HEIGHT
                row += rows;
    }
}
