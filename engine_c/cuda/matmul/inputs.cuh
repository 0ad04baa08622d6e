/* Activations in the two forms that tensor cores take. A row has a record for each tile's columns.
 * Quartets and t are as in tiles.cuh.
 *
 * BYTES is for quantised weights. For each two blocks of 32, it holds the four quartets of each t;
 * and then a scale and a sum for each block.
 *
 * HALVES is for float weights. For each block, it holds the two quartets of each t; then the same
 * for what rounding left over, which keeps 22 bits in all; and then one scale. */
#pragma once

#include "cuda/matmul/tiles.cuh"

enum Form { BYTES, HALVES, FORMS };

inline Form form_for(int type) { return is_float(type) ? HALVES : BYTES; }

template <int TYPE> constexpr Form FORM_FOR = IS_FLOAT<TYPE> ? HALVES : BYTES;

/* A record is an odd multiple of 64 bytes, so that two neighbours in shared memory use different
 * banks. */
__host__ __device__ constexpr int record_bytes(Form form) {
    return form == BYTES ? CUDA_BYTE_RECORD : CUDA_HALF_RECORD;
}
__host__ __device__ constexpr int scales_at(Form form) { return record_bytes(form) - 64; }

inline size_t encoded_bytes(Form form, size_t rows, int tiles) {
    return rows * tiles * record_bytes(form);
}

struct EncodedInput {
    uint8_t *forms[FORMS]; /* NULL for a form that no weight takes */
    int tiles;

    DEVICE uint8_t *record(Form form, int row, int tile) const {
        return forms[form] + ((size_t)row * tiles + tile) * record_bytes(form);
    }
};

/* A lane holds eight values of its quad's block: these are their columns in the block. */
DEVICE int column_in_block(int i) { return i / 4 * 16 + 4 * in_quad() + i % 4; }

DEVICE uint32_t max_magnitude_of(const float (&x)[8]) {
    uint32_t largest = 0;
    UNROLL
    for (int i = 0; i < 8; i++) largest = Max()(largest, magnitude(x[i]));
    return largest;
}

/* Each quad encodes one block of its record, unless that is null. */
DEVICE void encode_bytes(uint8_t *record, int block, const float (&x)[8]) {
    const float amax = float_from_bits(warp_reduce<4>(max_magnitude_of(x), Max()));
    const float inverse_scale = amax > 1e-30f ? 127 / amax : 0;
    uint32_t words[2] = {};
    int sum = 0;
    UNROLL
    for (int i = 0; i < 8; i++) {
        const int code = __float2int_rn(x[i] * inverse_scale);
        words[i / 4] |= (uint32_t)(code & 255) << i % 4 * 8;
        sum += code;
    }
    sum = warp_reduce<4>(sum, Sum());
    if (!record) return;
    ((uint2 *)record)[(block / 2 * 4 + in_quad()) * 2 + block % 2] = {words[0], words[1]};
    if (in_quad() == 0)
        ((float2 *)(record + scales_at(BYTES)))[block] = {amax / 127, amax / 127 * (float)sum};
}

DEVICE void encode_halves(uint8_t *record, const float (&x)[8]) {
    const HalfScale s(warp_reduce<WARP>(max_magnitude_of(x), Max()));
    UNROLL
    for (int is_remainder = 0; is_remainder < 2; is_remainder++)
        ((uint4 *)record)[is_remainder * WARP + lane_id()] = {
            s.halves(x[0], x[1], is_remainder), s.halves(x[2], x[3], is_remainder),
            s.halves(x[4], x[5], is_remainder), s.halves(x[6], x[7], is_remainder)};
    if (lane_id() == 0) *(float *)(record + scales_at(HALVES)) = s.scale();
}

/* A whole warp encodes one tile of a row. It calls `value` once for each column below `width`. */
template <class F> DEVICE void encode_tile(EncodedInput to, int row, int tile, int width, F value) {
    float x[8];
    UNROLL
    for (int i = 0; i < 8; i++) {
        const int column = tile * TILE_COLUMNS + quad_id() * BLOCK + column_in_block(i);
        x[i] = column < width ? value(column) : 0;
    }
    if (to.forms[BYTES]) encode_bytes(to.record(BYTES, row, tile), quad_id(), x);
    if (to.forms[HALVES]) encode_halves(to.record(HALVES, row, tile), x);
}

/* A whole warp calls this, and each quad encodes the 32 columns from its own `first` on, as BYTES.
 * A quad whose `row` is LB_NONE rests. Otherwise `value` is called once for each of the columns. */
template <class F> DEVICE void encode_blocks(EncodedInput to, int row, int first, F value) {
    float x[8];
    UNROLL
    for (int i = 0; i < 8; i++) x[i] = row == LB_NONE ? 0 : value(first + column_in_block(i));
    if (!to.forms[BYTES]) return;
    uint8_t *record = row == LB_NONE ? nullptr : to.record(BYTES, row, first / TILE_COLUMNS);
    encode_bytes(record, first % TILE_COLUMNS / BLOCK, x);
}
