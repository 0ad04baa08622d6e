/* How matrices lie on the device. A tile is 16 rows by 256 columns, in the order in which tensor
 * cores want it: a warp reads it in whole 16-byte loads and shuffles nothing.
 *
 * Lane 4g + t has rows g and g + 8, its two sides. Of each it has sixteen quartets: the columns 16q
 * + 4t and the three after. A bit plane holds some bits of every code, with a quartet in the four
 * bytes of a word, so a shift and a mask make an operand. After the planes come the scales of the
 * rows' GGUF blocks, as they were. Tiles follow each other along a strip of 16 rows.
 *
 * Floats become halves under a power of two for each row; F32 keeps the remainders in a second
 * plane. Those row scales, and the ones of FP8 and NVFP4, follow the last tile.
 *
 * A grid type has no planes. Its whole blocks lie where the scales would. */
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/threads.cuh"

extern "C" {
#include "core/blocks.h"
#include "core/grids.h"
}

constexpr int TILE_ROWS = CUDA_TILE_ROWS;
constexpr int TILE_COLUMNS = CUDA_TILE_COLUMNS;
constexpr int QUARTETS = 16;
constexpr int PLANE_BYTES = TILE_ROWS * TILE_COLUMNS / 8; /* for each bit of a code */

/* The planes and the scales take the bytes of GGUF's blocks, with each row rounded up to whole
 * words. cuda_tensor_bytes counts on that. */
struct TileLayout {
    int low_bits, high_bits; /* of a code, in the two planes */
    int scale_words;         /* of one row */

    __host__ __device__ constexpr int scales_at() const {
        return (low_bits + high_bits) * PLANE_BYTES;
    }
    __host__ __device__ constexpr int bytes() const {
        return scales_at() + scale_words * 4 * TILE_ROWS;
    }
};

/* The low plane takes the largest power of two of a code's bits, up to the 16 of a half. */
constexpr TileLayout tile_layout(int type) {
    const format f = FORMATS[type];
    int low_bits = 16;
    while (low_bits > f.code_bits) low_bits /= 2;
    return {low_bits, f.code_bits - low_bits, (TILE_COLUMNS / f.columns * f.scale_bytes + 3) / 4};
}

struct Matrix {
    uint8_t *data;
    float *row_scales; /* NULL if the type has none */
    int tiles;         /* in a strip */
    int tile_bytes;

    explicit Matrix(const lb_tensor &tensor);
    Matrix() = default;

    __host__ __device__ uint8_t *tile(int strip, int index) const {
        return data + ((size_t)strip * tiles + index) * tile_bytes;
    }
    DEVICE float scale(int row) const { return row_scales ? row_scales[row] : 1; }
};

/* The power of two that brings a largest magnitude to the top of the range of halves. */
struct HalfScale {
    static constexpr uint32_t BIAS = 127; /* of a float's exponent */
    static constexpr uint32_t TOP = 14;   /* The largest magnitude is scaled into [2^14, 2^15). */
    uint32_t exponent;

    DEVICE explicit HalfScale(uint32_t max_magnitude)
        : exponent(Max()(max_magnitude >> 23, TOP + 1)) {}
    DEVICE float scale() const { return float_from_bits((exponent - TOP) << 23); }

    /* Returns two values over the scale as halves, or what rounding them to halves leaves over. */
    DEVICE uint32_t halves(float a, float b, bool remainders) const {
        const float inverse = float_from_bits((2 * BIAS + TOP - exponent) << 23);
        a *= inverse;
        b *= inverse;
        const uint32_t pair = pack_halves(a, b);
        return remainders ? pack_halves(a - low_half(pair), b - high_half(pair)) : pair;
    }
};

/* An E4M3 float whose bits are read as a half is this many times too small. */
constexpr float E4M3_AS_HALF = 256;

/* Turns two E4M3 floats, in the high bytes of the halves of `spread`, into such halves. */
DEVICE uint32_t halves_of_e4m3(uint32_t spread) {
    return (spread & 0x80008000) | (spread & 0x7f007f00) >> 1;
}

enum MemorySpace { GLOBAL_MEMORY, SHARED_MEMORY };

template <int TYPE> struct FloatTile {
    static constexpr code_kind CODE = FORMATS[TYPE].code;
    static constexpr int PLANES = CODE == CODE_F32 ? 2 : 1;
    /* A span is the columns of a tile that share a scale. */
    static constexpr int SPANS = std::max(1, tile_layout(TYPE).scale_words);
    const uint4 *lane_data;
    float span_scales[SPANS][2];

    /* A float tile is never staged, and is read only as it is multiplied. */
    DEVICE void load(const uint8_t *tile, MemorySpace = GLOBAL_MEMORY) {
        lane_data = (const uint4 *)tile + lane_id();
        UNROLL
        for (int span = 0; span < SPANS; span++) {
            float2 sides = {1, 1};
            if constexpr (SPANS > 1)
                sides = ((const float2 *)(tile + 8 * PLANE_BYTES))[8 * span + quad_id()];
            span_scales[span][0] = sides.x;
            span_scales[span][1] = sides.y;
        }
    }

    /* Loads the mma operands for the two quartets of a block of 32 columns. */
    DEVICE void halves(int block, int plane, uint32_t (&a)[2][4]) const {
        UNROLL
        for (int i = 0; i < 2; i++) {
            if constexpr (CODE == CODE_E4M3) {
                const uint4 v = load_once(lane_data + block * WARP);
                const uint32_t sides[] = {i ? v.z : v.x, i ? v.w : v.y};
                UNROLL
                for (int j = 0; j < 4; j++)
                    a[i][j] = halves_of_e4m3(__byte_perm(sides[j % 2], 0, j < 2 ? 0x1404 : 0x3424));
            } else {
                static_assert(CODE == CODE_F32 || CODE == CODE_F16, "unhandled float code");
                const uint4 v = load_once(lane_data + (plane * QUARTETS + 2 * block + i) * WARP);
                a[i][0] = v.x;
                a[i][1] = v.y;
                a[i][2] = v.z;
                a[i][3] = v.w;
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

/* Loads the words that follow the planes, which the four lanes of a quad share. */
template <int COUNT> DEVICE void load_row_words(const uint8_t *from, uint32_t (&words)[2][COUNT]) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const uint2 v = ((const uint2 *)from)[8 * i + quad_id()];
        words[0][i] = v.x;
        words[1][i] = v.y;
    }
}

/* A lane's part of a tile, in registers. Quartet numbers must be constants, or the tile moves to
 * the stack. */
template <int TYPE> struct IntegerTile {
    static constexpr code_kind CODE = FORMATS[TYPE].code;
    static constexpr scale_kind SCALES = FORMATS[TYPE].scales;
    static constexpr int ZERO_POINT = FORMATS[TYPE].zero_point;
    static constexpr int GROUP_SIZE = FORMATS[TYPE].group_size;
    static constexpr bool HAS_MIN = FORMATS[TYPE].has_min;
    static constexpr int LOW_BITS = tile_layout(TYPE).low_bits;
    static constexpr int HIGH_BITS = tile_layout(TYPE).high_bits;
    static constexpr int SCALE_WORDS = tile_layout(TYPE).scale_words;
    static_assert(GROUP_SIZE == 16 || GROUP_SIZE == 32, "an mma covers 16 or 32 columns");
    static constexpr int BLOCK_QUARTETS = FORMATS[TYPE].columns / 16;
    static_assert((HIGH_BITS & (HIGH_BITS - 1)) == 0, "a plane's codes must not straddle bytes");
    template <int I>
    static constexpr uint32_t LEVELS = word_of((CODE == CODE_E2M1 ? DOUBLED_E2M1 : IQ4_LEVELS) + I);

    uint32_t words[2][2 * (LOW_BITS + HIGH_BITS)], scales[2][SCALE_WORDS];

    DEVICE void load(const uint8_t *tile, MemorySpace space = GLOBAL_MEMORY) {
        UNROLL
        for (int i = 0; i < LOW_BITS + HIGH_BITS; i++) {
            const uint4 *own = (const uint4 *)tile + i * WARP + lane_id();
            const uint4 v = space == SHARED_MEMORY ? *own : load_once(own);
            words[0][2 * i] = v.x;
            words[1][2 * i] = v.y;
            words[0][2 * i + 1] = v.z;
            words[1][2 * i + 1] = v.w;
        }
        load_row_words(tile + (LOW_BITS + HIGH_BITS) * PLANE_BYTES, scales);
    }

    /* Returns a quartet's weights as four signed bytes, before their scale. */
    DEVICE uint32_t codes(int quartet, int side) const {
        uint32_t four = bits(words[side], LOW_BITS, quartet);
        if constexpr (HIGH_BITS > 0)
            four |= bits(words[side] + 2 * LOW_BITS, HIGH_BITS, quartet) << LOW_BITS;
        if constexpr (CODE == CODE_IQ4 || CODE == CODE_E2M1) {
            return levels(four);
        } else if constexpr (CODE == CODE_SIGN) {
            return ~(four * 0xfe);
        } else if constexpr (CODE == CODE_UINT && ZERO_POINT > 0) {
            /* This subtracts the zero point from each byte, with no borrow between them. */
            return (four + (128 - ZERO_POINT) * 0x01010101u) ^ 0x80808080u;
        } else {
            static_assert(CODE == CODE_UINT || CODE == CODE_INT8, "unhandled integer code");
            return four;
        }
    }

    DEVICE float scale(int quartet, int side) const {
        const int block = quartet / 2;
        const Bytes b = bytes(side);
        if constexpr (SCALES == SCALES_F16) {
            return half_at(quartet / BLOCK_QUARTETS * (HAS_MIN ? 2 : 1), side);
        } else if constexpr (SCALES == SCALES_E8M0) { /* The half undoes DOUBLED_E2M1. */
            return 0.5f * float_from_bits((uint32_t)b.at[block] << 23);
        } else if constexpr (SCALES == SCALES_K4) {
            return half_at(0, side) * small_float(b.at[4 + quartet] & 15);
        } else if constexpr (SCALES == SCALES_Q3) {
            return half_at(6, side) * small_float(q3_scale(b.at, quartet));
        } else if constexpr (SCALES == SCALES_E4M3) { /* The half undoes DOUBLED_E2M1. */
            return E4M3_AS_HALF / 2 * low_half(halves_of_e4m3(b.at[quartet] << 8));
        } else if constexpr (SCALES == SCALES_K6) {
            return BiasedScale(half_at(0, side)).times(biased_k6(block, side, false));
        } else if constexpr (SCALES == SCALES_INT8) {
            const int above_least =
                biased_byte(scales[side][quartet / 4] ^ 0x80808080, quartet % 4);
            return half_at(8, side) * (float_from_bits(above_least) - (BIAS_AS_FLOAT + 128));
        } else {
            static_assert(SCALES == SCALES_XS6, "unhandled scales");
            return half_at(0, side) * small_float(xs_scale(scales[side][0] >> 16, b.at + 4, block));
        }
    }

    /* Returns what is added to each of a quartet's weights, after the scale. */
    DEVICE float offset(int quartet, int side) const {
        if constexpr (!HAS_MIN) {
            return 0;
        } else if constexpr (SCALES == SCALES_K6) {
            return BiasedScale(min_scale(side)).times(biased_k6(quartet / 2, side, true));
        } else if constexpr (SCALES == SCALES_K4) {
            return min_scale(side) * small_float(k4_min(quartet, side));
        } else {
            static_assert(SCALES == SCALES_F16, "unhandled minimums");
            return half_at(quartet | 1, side);
        }
    }

    /* In a super-block, an offset is this times an integer minimum. */
    DEVICE float min_scale(int side) const { return -half_at(1, side); }
    DEVICE int k4_min(int quartet, int side) const { return bytes(side).at[4 + quartet] >> 4; }

  private:
    struct Bytes {
        uint8_t at[4 * SCALE_WORDS];
    };

    DEVICE Bytes bytes(int side) const {
        Bytes b;
        UNROLL
        for (int i = 0; i < 4 * SCALE_WORDS; i++)
            b.at[i] = (uint8_t)(scales[side][i / 4] >> i % 4 * 8);
        return b;
    }

    DEVICE float half_at(int i, int side) const {
        return low_half(scales[side][i / 2] >> i % 2 * 16);
    }

    static DEVICE int biased_byte(uint32_t word, int i) {
        return (int)__byte_perm(word, FLOAT_BIAS, 0x7650 + i);
    }

    /* Returns FLOAT_BIAS plus k_scale or k_min. Four blocks share all but the last instruction. */
    DEVICE int biased_k6(int block, int side, bool is_min) const {
        const uint32_t sixes = scales[side][is_min ? 2 : 1];
        const uint32_t nibbles = scales[side][3] >> (is_min ? 4 : 0) & 0x0f0f0f0f;
        const uint32_t four = block < 4 ? sixes & 0x3f3f3f3f : nibbles | (sixes >> 2 & 0x30303030);
        return biased_byte(four, block % 4);
    }

    static DEVICE uint32_t bits(const uint32_t *plane, int width, int quartet) {
        return plane[quartet * width / 8] >> quartet * width % 8 &
               ((1u << width) - 1) * 0x01010101u;
    }

    /* Looks four codes up. A byte permutation chooses among eight bytes, so a code's top bit then
     * chooses between two of them. */
    static DEVICE uint32_t levels(uint32_t four) {
        const uint32_t nibbles = __byte_perm(four | four >> 4, 0, 0x4420);
        const uint32_t low_bits = nibbles & 0x7777;
        return __byte_perm(__byte_perm(LEVELS<0>, LEVELS<4>, low_bits),
                           __byte_perm(LEVELS<8>, LEVELS<12>, low_bits),
                           0x3210 | (nibbles & 0x8888) >> 1);
    }
};

/* A grid's points as a byte permutation takes them: for each quartet, a nibble for each level. */
template <int TYPE> struct GridSelectors {
    static constexpr int QUARTETS_PER_POINT = GRID_OF(TYPE).width / 4;
    uint16_t at[GRID_OF(TYPE).count * QUARTETS_PER_POINT] = {};

    constexpr GridSelectors() {
        const grid_spec &grid = GRID_OF(TYPE);
        for (int i = 0; i < grid.count * grid.width; i++)
            at[i / 4] |= grid_level(grid.points[i / grid.width], grid.width, i % grid.width)
                         << i % 4 * 4;
    }
};

template <int TYPE> __device__ const GridSelectors<TYPE> GRID_SELECTORS;

/* This has the interface of IntegerTile. The lanes of a quad all hold their rows' whole blocks,
 * whose F16 scale has moved to the end. */
template <int TYPE> struct GridTile {
    static constexpr int GROUP_SIZE = FORMATS[TYPE].group_size;
    static constexpr bool HAS_MIN = false;
    static constexpr int WORDS = tile_layout(TYPE).scale_words;
    static constexpr float UNIT = GRID_OF(TYPE).unit;
    template <int I> static constexpr uint32_t VALUES = word_of(GRID_OF(TYPE).values + I);

    uint32_t words[2][WORDS];

    DEVICE void load(const uint8_t *tile, MemorySpace = GLOBAL_MEMORY) {
        load_row_words(tile, words);
    }

    DEVICE uint32_t codes(int quartet, int side) const {
        constexpr int PER_POINT = GridSelectors<TYPE>::QUARTETS_PER_POINT;
        const int t = in_quad();
        const int index = grid_index(TYPE, words[side], quartet, t);
        const uint32_t levels = __ldg(GRID_SELECTORS<TYPE>.at + index * PER_POINT + t % PER_POINT);
        const uint32_t signs = grid_signs(TYPE, words[side], quartet, t) >> t % 2 * 4 & 15;
        /* The first product moves bit i to byte i. */
        const uint32_t is_negative = (signs * 0x00204081 & 0x01010101) * 255;
        return (__byte_perm(VALUES<0>, VALUES<4>, levels) & ~is_negative) |
               (__byte_perm(VALUES<8>, VALUES<12>, levels) & is_negative);
    }

    DEVICE float scale(int quartet, int side) const {
        const uint32_t bits = TYPE == LB_IQ1_M ? iq1_m_scale(words[side]) : words[side][WORDS - 1];
        return UNIT * low_half(bits) * small_float(grid_scale(TYPE, words[side], quartet));
    }

    DEVICE float offset(int, int) const { return 0; }
};

template <int TYPE> constexpr bool IS_FLOAT = FORMATS[TYPE].scales <= SCALES_F32;
template <int TYPE> constexpr int TILE_BYTES = tile_layout(TYPE).bytes();
template <int TYPE> constexpr bool IS_GRID = FORMATS[TYPE].code == CODE_GRID;

template <int TYPE>
using Tile =
    std::conditional_t<IS_FLOAT<TYPE>, FloatTile<TYPE>,
                       std::conditional_t<IS_GRID<TYPE>, GridTile<TYPE>, IntegerTile<TYPE>>>;

/* Calls `f` with the type as a constant. BF16 is uploaded as F16, and shares its kernels. */
template <class F> auto for_type(int type, F f) {
    switch ((lb_type)type) {
#define CASE(name, ...)                                                                            \
    case LB_##name:                                                                                \
        return f(std::integral_constant<int, LB_##name == LB_BF16 ? LB_F16 : LB_##name>());
        WEIGHT_TYPES(CASE)
#undef CASE
    case LB_TYPE_COUNT: break;
    }
    __builtin_unreachable();
}
