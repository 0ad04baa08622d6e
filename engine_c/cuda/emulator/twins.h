/* A twin is a software version of an instruction of ptx.cuh, written from the PTX manual. The
 * emulator runs on the twins, and probes/twins.cu compares them with a real GPU. */
#pragma once

#include <type_traits>

extern "C" {
#include "core/half.h"
}

namespace twin {

/* These are one lane's registers for a tensor core's C += A B. */
template <class Sum> struct Fragments {
    uint32_t a[4], b[2];
    Sum c[4];
};

/* This is mma.m{ROWS}n8k{DEPTH}, on signed bytes for int sums and on halves for float ones. A
 * register holds neighbours along the depth. The lane 4g + t has the t-th register's worth of A's
 * row g and of B's column g. A's registers go down by eight rows first, then along; B's go along.
 */
template <int ROWS, int DEPTH, class Sum> void mma(Fragments<Sum> *const lanes[32]) {
    constexpr int PACKED = std::is_integral_v<Sum> ? 4 : 2; /* elements in a register */
    constexpr int DOWN = ROWS / 8;
    const auto element = [](uint32_t word, int i) {
        return PACKED == 4 ? (float)(int8_t)(word >> 8 * i) : from_half((half)(word >> 16 * i));
    };
    float a[ROWS][DEPTH], b[DEPTH][8]; /* products of bytes, and their sums, are exact in floats */
    for (int lane = 0; lane < 32; lane++)
        for (int along = 0; along < DEPTH / (4 * PACKED); along++)
            for (int i = 0; i < PACKED; i++) {
                const int g = lane / 4;
                const int k = (4 * along + lane % 4) * PACKED + i;
                b[k][g] = element(lanes[lane]->b[along], i);
                for (int down = 0; down < DOWN; down++)
                    a[g + 8 * down][k] = element(lanes[lane]->a[DOWN * along + down], i);
            }
    for (int row = 0; row < ROWS; row++) {
        float dots[8] = {};
        for (int k = 0; k < DEPTH; k++)
            for (int column = 0; column < 8; column++) dots[column] += a[row][k] * b[k][column];
        for (int column = 0; column < 8; column++)
            lanes[row % 8 * 4 + column / 2]->c[row / 8 * 2 + column % 2] += (Sum)dots[column];
    }
}

/* These are one lane's operands for ldmatrix.x4. */
struct Matrices {
    uint16_t row[8]; /* what lies at the lane's address */
    uint32_t loaded[4];
};

/* Lane 8i + r names row r of matrix i. Lane 4g + t gets the elements 2t and 2t + 1 of each matrix's
 * row g or, if it is transposed, of its column g. */
template <bool TRANSPOSED> void ldmatrix(Matrices *const lanes[32]) {
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) {
            const auto element = [&](int k) -> uint32_t {
                const int g = lane / 4;
                return TRANSPOSED ? lanes[8 * i + k]->row[g] : lanes[8 * i + g]->row[k];
            };
            lanes[lane]->loaded[i] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
}

inline uint32_t pack_halves(float low, float high) {
    return to_half(low) | (uint32_t)to_half(high) << 16;
}
inline float low_half(uint32_t pair) { return from_half((half)pair); }

inline uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    return pack_halves(fmaf(low_half(a), low_half(b), low_half(c)),
                       fmaf(low_half(a >> 16), low_half(b >> 16), low_half(c >> 16)));
}

/* Each of four nibbles chooses one of eight bytes. */
inline uint32_t byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t word = 0;
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)(bytes >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
    return word;
}

} // namespace twin
