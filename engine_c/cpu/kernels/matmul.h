/* Multiplies a panel by input rows, in register tiles. Each lane sums one output along the columns,
 * in order, and integer sums are exact; so an output has the same bits in a tile of any height. */
#pragma once

#include "cpu/kernels/block_tiles.h"
#include "cpu/kernels/float_tiles.h"
#include "cpu/kernels/super_blocks.h"

/* Multiplies `rows` rows from `first_row` on. DEFINE_MATMUL makes these for each type. */
typedef void tile_function(int rows, tile t, const matmul_args *args, int first_row);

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

/* Runs `tiles` tiles over a few super-blocks at a time, which stay in the cache once unpacked. */
INLINE void matmul_unpacked(int type, tile_function run_tile, const matmul_args *args, int tiles) {
    const size_t bytes = (size_t)(PANEL * FORMATS[type].bytes);
    unpacked_block blocks[UNPACKED_BLOCKS];
    prefetch_state prefetcher = tile_at(args, 0, 0, 1).prefetcher;
    for (matmul_args part = *args; part.columns > 0;
         part.columns -= UNPACKED_BLOCKS * SUPER_BLOCK) {
        const int count = imin(UNPACKED_BLOCKS, part.columns / SUPER_BLOCK);
        for (int i = 0; i < count; i++)
            unpack(type, (const uint8_t *)part.weights + (size_t)i * bytes, blocks + i,
                   &prefetcher);
        for (int index = 0; index < tiles; index++) {
            const int row = index * QUANT_ROWS;
            tile t = tile_at(&part, row, index, tiles);
            t.columns = count * SUPER_BLOCK;
            t.block = blocks;
            run_tile(imin(QUANT_ROWS, args->rows - row), t, &part, row);
        }
        part.weights = (const uint8_t *)part.weights + (size_t)count * bytes;
        part.inputs = (const input_super_block *)part.inputs + count;
        part.accumulate = true;
    }
}

/* Returns how many of a matmul's tiles read unpacked weights. */
INLINE int unpacked_tiles(int type, int rows) {
    if (is_grid(type)) return ceil_div(rows, QUANT_ROWS);
    /* Unpacking once for all tiles pays from the third on. */
    return rows >= 3 * QUANT_ROWS ? rows / QUANT_ROWS : 0;
}

/* Cuts the rows of the tiles from `first` on into tiles of nearly equal heights. */
INLINE void matmul_packed(tile_function run_tile, int max_rows, const matmul_args *args,
                          int first) {
    const int tiles = ceil_div(args->rows, max_rows);
    int row = first * max_rows;
    for (int index = first; index < tiles; index++) {
        const int rows = ceil_div(args->rows - row, tiles - index);
        run_tile(rows, tile_at(args, row, index, tiles), args, row);
        row += rows;
    }
}

INLINE void load_sums(int rows, const matmul_args *args, int first_row, vf out[][VECTORS]) {
    const float *from = args->out + (size_t)first_row * args->out_stride;
    EACH_SUM out[r][v] =
        args->accumulate ? vf_load(from + (size_t)r * args->out_stride + v * LANES) : vf_splat(0);
}

INLINE void store_sums(int rows, const matmul_args *args, int first_row, vf out[][VECTORS]) {
    float *to = args->out + (size_t)first_row * args->out_stride;
    const size_t stride = args->out_stride;
    EACH_SUM vf_store(to + (size_t)r * stride + v * LANES, out[r][v]);
}

/* Each type and height has its own copy of a tile, so that its traits are constants and its sums
 * lie in registers. Macros choose among them, because a compiler copies an inline function whole
 * before it drops the dead branches, which takes minutes. */
/* clang-format off */
#define HEIGHT(n, kernel, type, min_rows, max_rows)                                                \
    if (min_rows <= n && n <= max_rows && n == rows) {                                             \
        vf out[n][VECTORS];                                                                        \
        load_sums(n, args, first_row, out);                                                        \
        kernel(type, n, t, out);                                                                   \
        store_sums(n, args, first_row, out);                                                       \
    }

#define DEFINE_TILE(function, unpacked, ...)                                                       \
    static inline void function(int rows, tile t, const matmul_args *args, int first_row) {        \
        t.is_unpacked = unpacked;                                                                  \
        HEIGHT(1, __VA_ARGS__) HEIGHT(2, __VA_ARGS__) HEIGHT(3, __VA_ARGS__)                       \
        HEIGHT(4, __VA_ARGS__) HEIGHT(5, __VA_ARGS__) HEIGHT(6, __VA_ARGS__)                       \
        HEIGHT(7, __VA_ARGS__) HEIGHT(8, __VA_ARGS__) HEIGHT(9, __VA_ARGS__)                       \
        HEIGHT(10, __VA_ARGS__) HEIGHT(11, __VA_ARGS__) HEIGHT(12, __VA_ARGS__)                    \
    }

#define MATMUL_BY(name, kernel, max_rows)                                                          \
    DEFINE_TILE(tile_##name, false, kernel, LB_##name, 1, max_rows)                                \
    static void matmul_##name(const matmul_args *args) {                                           \
        matmul_packed(tile_##name, max_rows, args, 0);                                             \
    }

#define MATMUL_BY_SUPER_BLOCKS(name, max_packed_rows, min_unpacked_rows)                           \
    DEFINE_TILE(tile_##name, false, super_block_tile, LB_##name, 1, max_packed_rows)               \
    DEFINE_TILE(unpacked_##name, true, super_block_tile, LB_##name, min_unpacked_rows, QUANT_ROWS) \
    static void matmul_##name(const matmul_args *args) {                                           \
        const int tiles = unpacked_tiles(LB_##name, args->rows);                                   \
        if (tiles) matmul_unpacked(LB_##name, unpacked_##name, args, tiles);                       \
        matmul_packed(tile_##name, QUANT_ROWS, args, tiles);                                       \
    }

/* A type's scales decide its tile. Some tiles were written for one layout, and refuse any other. */
#define REQUIRE_TILE(name, condition) static_assert(condition, "no tile fits " #name);
#define MATMUL_BY_BLOCKS(name, columns)                                                            \
    REQUIRE_TILE(name, columns % BLOCK == 0 && columns < SUPER_BLOCK)                              \
    MATMUL_BY(name, block_tile, QUANT_ROWS)
#define MATMUL_BY_K_BLOCKS(name, columns)                                                          \
    REQUIRE_TILE(name, columns == SUPER_BLOCK)                                                     \
    MATMUL_BY_SUPER_BLOCKS(name, QUANT_ROWS, QUANT_ROWS)

#define MATMUL_SCALES_NONE(name, columns)                                                          \
    REQUIRE_TILE(name, columns == 1)                                                               \
    MATMUL_BY(name, float_tile, FLOAT_ROWS)
#define MATMUL_SCALES_F32(name, columns)                                                           \
    REQUIRE_TILE(name, LB_##name == LB_FP8 || LB_##name == LB_FP8_BLOCK)                           \
    MATMUL_BY(name, fp8_tile, FLOAT_ROWS)
#define MATMUL_SCALES_E4M3(name, columns)                                                          \
    REQUIRE_TILE(name, LB_##name == LB_NVFP4)                                                      \
    MATMUL_BY(name, nvfp4_tile, QUANT_ROWS)
#define MATMUL_SCALES_F16 MATMUL_BY_BLOCKS
#define MATMUL_SCALES_E8M0 MATMUL_BY_BLOCKS
#define MATMUL_SCALES_K6 MATMUL_BY_K_BLOCKS
#define MATMUL_SCALES_INT8 MATMUL_BY_K_BLOCKS
#define MATMUL_SCALES_XS6 MATMUL_BY_K_BLOCKS
#define MATMUL_SCALES_K4 MATMUL_BY_K_BLOCKS
#define MATMUL_SCALES_Q3 MATMUL_BY_K_BLOCKS
#define MATMUL_SCALES_GRID(name, columns) MATMUL_BY_SUPER_BLOCKS(name, 0, 1)
/* clang-format on */

#define DEFINE_MATMUL(name, columns, bytes, code, bits, zero_point, scales, ...)                   \
    MATMUL_##scales(name, columns)
