/* How matrices lie on the device. A tile is 16 rows by 256 columns, in the order in which tensor
 * cores want it: a warp reads it in whole 16-byte loads and shuffles nothing.
 *
 * The lane 4g + t has the rows g and g + 8, its two sides. Of each it has sixteen quartets, the
 * columns 16q + 4t and the three after. A plane holds some bits of every code, with a quartet in
 * the four bytes of a word, so a shift and a mask make an operand. After the planes come the rows'
 * heads: the scales of GGUF's blocks, as they were. Tiles follow each other along a strip of rows.
 *
 * Floats become halves under a power of two for each row; F32 keeps the remainders in a second
 * plane. Those row scales, and the ones of FP8 and NVFP4, follow the last tile. */
#pragma once

#include <type_traits>

#include "cuda/threads.cuh"

extern "C" {
#include "core/blocks.h"
}

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 256, QUARTETS = 16;
constexpr int PLANE_BYTES = TILE_ROWS * TILE_COLUMNS / 8; /* for each bit of a code */

struct Layout {
    int low = 0, high = 0;           /* bits in the two planes */
    int zero = 0;                    /* the code that stands for nothing */
    int head_at = 0, head_bytes = 0; /* in a GGUF block */
    int block_columns = 0, block_bytes = 0;

    __host__ __device__ constexpr int head_words() const {
        return (TILE_COLUMNS / block_columns * head_bytes + 3) / 4;
    }
    __host__ __device__ constexpr int heads_at() const { return (low + high) * PLANE_BYTES; }
    __host__ __device__ constexpr int bytes() const {
        return heads_at() + head_words() * 4 * TILE_ROWS;
    }
};

constexpr Layout layout_of(int type) {
    constexpr Layout LAYOUTS[LB_TYPE_COUNT] = {
        {16, 16},            /* F32 */
        {16},                /* F16 */
        {16},                /* BF16 */
        {8},                 /* FP8 */
        {8, 0, 0, 0, 2},     /* Q8_0 */
        {4, 0, 8, 0, 2},     /* Q4_0 */
        {4, 0, 0, 0, 4},     /* Q4_1 */
        {4, 1, 16, 0, 2},    /* Q5_0 */
        {4, 1, 0, 0, 4},     /* Q5_1 */
        {4, 0, 0, 0, 2},     /* IQ4_NL */
        {4, 0, 0, 0, 4},     /* NVFP4 */
        {4, 0, 0, 0, 16},    /* Q4_K */
        {4, 1, 0, 0, 16},    /* Q5_K */
        {4, 2, 32, 192, 18}, /* Q6_K */
        {4, 0, 0, 0, 8},     /* IQ4_XS */
    };
    Layout layout = LAYOUTS[type];
    layout.block_columns = FORMATS[type].columns;
    layout.block_bytes = FORMATS[type].bytes;
    return layout;
}

struct Matrix {
    uint8_t *data;
    float *row_scales; /* NULL if it has none */
    int tiles;         /* in a strip */
    int tile_bytes;

    explicit Matrix(const lb_tensor &tensor);
    Matrix() = default;

    DEVICE uint8_t *tile(int strip, int index) const {
        return data + ((size_t)strip * tiles + index) * tile_bytes;
    }
    DEVICE float scale(int row) const { return row_scales ? row_scales[row] : 1; }
};

/* The power of two that brings a largest magnitude to the top of the range of halves. */
struct HalfScale {
    uint32_t exponent;

    DEVICE explicit HalfScale(uint32_t largest) : exponent(Max()(largest >> 23, 15u)) {}
    DEVICE float scale() const { return float_from_bits((exponent - 14) << 23); }
    DEVICE uint32_t halves(float a, float b, bool remainders) const {
        const float inverse = float_from_bits((268 - exponent) << 23);
        const uint32_t pair = pack_halves(a *= inverse, b *= inverse);
        return remainders ? pack_halves(a - low_half(pair), b - high_half(pair)) : pair;
    }
};

/* Two E4M3 floats, in the high bytes of the halves of `spread`, as halves 256 times smaller. */
DEVICE uint32_t halves_of_e4m3(uint32_t spread) {
    return (spread & 0x80008000) | (spread & 0x7f007f00) >> 1;
}

template <int TYPE> struct FloatTile {
    static constexpr int PLANES = TYPE == LB_F32 ? 2 : 1;
    const uint4 *own;

    DEVICE void load(const uint8_t *tile) { own = (const uint4 *)tile + lane_id(); }

    /* The operands for the two quartets of a block of 32 columns. */
    DEVICE void halves(int block, int plane, uint32_t (&a)[2][4]) const {
        UNROLL
        for (int i = 0; i < 2; i++) {
            if constexpr (TYPE == LB_FP8) {
                const uint4 v = load_once(own + block * WARP);
                const uint32_t sides[] = {i ? v.z : v.x, i ? v.w : v.y};
                UNROLL
                for (int j = 0; j < 4; j++)
                    a[i][j] = halves_of_e4m3(__byte_perm(sides[j % 2], 0, j < 2 ? 0x1404 : 0x3424));
            } else {
                const uint4 v = load_once(own + (plane * QUARTETS + 2 * block + i) * WARP);
                a[i][0] = v.x, a[i][1] = v.y, a[i][2] = v.z, a[i][3] = v.w;
            }
        }
    }
};

constexpr uint32_t word_of(const int8_t *levels) {
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) word |= (uint32_t)(uint8_t)levels[i] << 8 * i;
    return word;
}

constexpr int8_t DOUBLED_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* A lane's part of a tile, in registers. Quartets must be constants, or it moves to the stack. */
template <int TYPE> struct IntegerTile {
    static constexpr int LOW = layout_of(TYPE).low, HIGH = layout_of(TYPE).high;
    static constexpr int ZERO = layout_of(TYPE).zero, HEAD = layout_of(TYPE).head_words();
    static constexpr bool IS_K = TYPE == LB_Q4_K || TYPE == LB_Q5_K;
    static constexpr bool HAS_MINS = IS_K || TYPE == LB_Q4_1 || TYPE == LB_Q5_1;
    static constexpr bool SCALES_16 = TYPE == LB_Q6_K || TYPE == LB_NVFP4; /* or else 32 columns */
    template <int I>
    static constexpr uint32_t LEVELS = word_of((TYPE == LB_NVFP4 ? DOUBLED_E2M1 : IQ4_LEVELS) + I);

    uint32_t words[2][2 * (LOW + HIGH)], head[2][HEAD];

    DEVICE void load(const uint8_t *tile) {
        UNROLL
        for (int i = 0; i < LOW + HIGH; i++) {
            const uint4 v = load_once((const uint4 *)tile + i * WARP + lane_id());
            words[0][2 * i] = v.x, words[1][2 * i] = v.y;
            words[0][2 * i + 1] = v.z, words[1][2 * i + 1] = v.w;
        }
        UNROLL
        for (int i = 0; i < HEAD; i++) {
            const uint2 v = ((const uint2 *)(tile + (LOW + HIGH) * PLANE_BYTES))[8 * i + quad_id()];
            head[0][i] = v.x, head[1][i] = v.y;
        }
    }

    /* Four signed bytes. */
    DEVICE uint32_t codes(int quartet, int side) const {
        uint32_t four = bits(words[side], LOW, quartet);
        if constexpr (HIGH > 0) four |= bits(words[side] + 2 * LOW, HIGH, quartet) << LOW;
        if constexpr (ZERO > 0) return (four + (128 - ZERO) * 0x01010101u) ^ 0x80808080u;
        else if constexpr (TYPE == LB_IQ4_NL || TYPE == LB_IQ4_XS || TYPE == LB_NVFP4)
            return levels(four);
        else return four;
    }

    DEVICE float scale(int quartet, int side) const {
        const int block = quartet / 2;
        const Bytes b = bytes(side);
        if constexpr (TYPE == LB_NVFP4) return 128 * low_half(halves_of_e4m3(b.at[quartet] << 8));
        else if constexpr (TYPE == LB_Q6_K)
            return half_at(8, side) * small_float((int8_t)b.at[quartet]);
        else if constexpr (TYPE == LB_IQ4_XS)
            return half_at(0, side) * small_float(xs_scale(head[side][0] >> 16, b.at + 4, block));
        else if constexpr (IS_K) return half_at(0, side) * small_float(k_scale(b.at + 4, block));
        else return half_at(HAS_MINS ? 2 * block : block, side);
    }

    /* What is added to each weight. */
    DEVICE float offset(int quartet, int side) const {
        if constexpr (IS_K)
            return -half_at(1, side) * small_float(k_min(bytes(side).at + 4, quartet / 2));
        else return HAS_MINS ? half_at(quartet | 1, side) : 0;
    }

  private:
    struct Bytes {
        uint8_t at[4 * HEAD];
    };

    DEVICE Bytes bytes(int side) const {
        Bytes b;
        UNROLL
        for (int i = 0; i < 4 * HEAD; i++) b.at[i] = (uint8_t)(head[side][i / 4] >> i % 4 * 8);
        return b;
    }

    DEVICE float half_at(int i, int side) const {
        return low_half(head[side][i / 2] >> i % 2 * 16);
    }

    static DEVICE uint32_t bits(const uint32_t *plane, int width, int quartet) {
        return plane[quartet * width / 8] >> quartet * width % 8 &
               ((1u << width) - 1) * 0x01010101u;
    }

    /* A permutation chooses among eight bytes, so a code's top bit chooses between two of them. */
    static DEVICE uint32_t levels(uint32_t four) {
        const uint32_t nibbles = __byte_perm(four | four >> 4, 0, 0x4420), low = nibbles & 0x7777;
        return __byte_perm(__byte_perm(LEVELS<0>, LEVELS<4>, low),
                           __byte_perm(LEVELS<8>, LEVELS<12>, low),
                           0x3210 | (nibbles & 0x8888) >> 1);
    }
};

template <int TYPE> constexpr bool IS_FLOAT = TYPE <= LB_FP8;

template <int TYPE>
using Tile = std::conditional_t<IS_FLOAT<TYPE>, FloatTile<TYPE>, IntegerTile<TYPE>>;

/* Calls `f` with the type as a constant. BF16 lies as F16 does. */
template <class F> auto for_type(int type, F f) {
    switch (type) {
#define CASE(type)                                                                                 \
    case type: return f(std::integral_constant<int, type == LB_BF16 ? LB_F16 : type>());
    default: EACH_TYPE(CASE)
#undef CASE
    }
}
