/* The interface of dots.h, for AVX2. Its multiply sums two products in each 16-bit half of a lane,
 * and a second multiply widens those. For codes of under 8 bits, the halves first accumulate a run
 * of several quads, and the second multiply applies the group's scale as well. */
#pragma once

#include "cpu/kernels/tile.h"

/* GCC leaves volatile assembly in order. Each kind of instruction for both vectors, and then the
 * next kind, fills the four pipes best; and GCC would regroup the sums into more registers. */
#define IN_ORDER(name, a, b)                                                                       \
    ({                                                                                             \
        vi result;                                                                                 \
        __asm__ volatile(name " %2, %1, %0" : "=x"(result) : "x"(a), "x"(b));                      \
        result;                                                                                    \
    })

/* The sums at work and their operands need 12 to 16 registers. Left to itself, GCC keeps other
 * sums there too, and loads the codes again for each row. */
#define SPILL(sums)                                                                                \
    if (rows > 2) EACH_SUM __asm__ volatile("" : "+m"(sums[r][v]))

INLINE bool sums_in_16_bits(int type) { return operand_of(type).bits < 8; }

/* A group of Q6_K fits 16 bits only once its zero point is subtracted: 8 * 32 * 127 < 2^15. So its
 * sums start from the input's `start_sums`, and wrap around on their way. */
INLINE bool subtracts_zero_point(int type) { return type == LB_Q6_K; }

/* For each group, this stores minus Q6_K's zero point times the inputs that each 16-bit half of a
 * lane will meet. */
INLINE void compute_start_sums(input_super_block *x) {
    for (int g = 0; g < 16; g++) {
        __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8((char)operand_of(LB_Q6_K).zero_point),
                                         _mm_loadu_si128((const void *)(x->codes + 16 * g)));
        sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
        sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
        x->start_sums[g] = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
    }
}

/* Scaling a group costs nothing here, and wider codes would. */
INLINE bool folds_scales(int type) {
    (void)type;
    return false;
}

/* Copies the scale to both halves of each lane, if the sums are in halves. */
INLINE vi spread_scale(int type, vi scale) {
    const vi low_halves = (vi){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
    return sums_in_16_bits(type) ? (vi)_mm256_shuffle_epi8((__m256i)scale, (__m256i)low_halves)
                                 : scale;
}

/* Returns how many quads are summed before the sums are widened and scaled. */
INLINE int quads_per_run(int type) {
    const int quads = FORMATS[type].group_size / 4;
    if (!sums_in_16_bits(type) || subtracts_zero_point(type)) return quads;
    /* A quad adds two products of under 2^bits * 2^7 to a half, which holds 2^15. */
    return imin(quads, 128 >> operand_of(type).bits);
}

INLINE vi add_sums(int type, vi a, vi b) {
    return sums_in_16_bits(type) ? IN_ORDER("vpaddw", a, b) : IN_ORDER("vpaddd", a, b);
}

/* Sums a run of quads, in 16-bit halves where the type allows, or else in whole lanes. */
INLINE void sum_run(int type, int rows, tile *t, unsigned quarter, int first, vi sums[][VECTORS]) {
    const int end = first + quads_per_run(type);
    UNROLLED (int q = first; q < end; q++) {
        vi codes[VECTORS], magnitudes[VECTORS], y[VECTORS];
        load_codes(type, t, quarter, q, codes);
        EACH_VECTOR __asm__("" : "+x"(codes[v]));
        EACH_VECTOR magnitudes[v] =
            sums_in_16_bits(type) ? codes[v] : (vi)_mm256_abs_epi8((__m256i)codes[v]);
        EACH_ROW {
            const vi x = vi_splat_word(input_quarter(t, r, quarter) + 4 * q);
            /* The multiplier wants one side unsigned, so signed codes hand their signs to x. */
            EACH_VECTOR y[v] = sums_in_16_bits(type) ? x : IN_ORDER("vpsignb", x, codes[v]);
            EACH_VECTOR y[v] = IN_ORDER("vpmaddubsw", magnitudes[v], y[v]);
            if (!sums_in_16_bits(type))
                EACH_VECTOR y[v] = IN_ORDER("vpmaddwd", y[v], vi_splat(0x10001));

            if (q == first && subtracts_zero_point(type)) {
                const input_super_block *block = input_row(t, r);
                EACH_VECTOR sums[r][v] = vi_splat(block->start_sums[4 * quarter + (unsigned)q / 4]);
            }
            EACH_VECTOR sums[r][v] =
                q == first && !subtracts_zero_point(type) ? y[v] : add_sums(type, sums[r][v], y[v]);
        }
    }
}

INLINE void dot_block(int type, int rows, tile *t, int first, const int32_t negated_sums[],
                      vi sums[][VECTORS]) {
    EACH_SUM sums[r][v] = vi_splat(0);
    const int end = first + FORMATS[type].group_size / 4;
    const int step = quads_per_run(type);
    UNROLLED (int q = first; q < end; q += step) {
        vi run[QUANT_ROWS][VECTORS];
        sum_run(type, rows, t, 0, q, run);
        EACH_SUM sums[r][v] +=
            sums_in_16_bits(type) ? IN_ORDER("vpmaddwd", run[r][v], vi_splat(0x10001)) : run[r][v];
    }
    EACH_SUM sums[r][v] += vi_splat(negated_sums[r]) * operand_of(type).zero_point;
}

INLINE void dot_group(int type, int rows, tile *t, unsigned quarter, int first,
                      const vi scales[VECTORS], vi totals[][VECTORS]) {
    const int end = first + FORMATS[type].group_size / 4;
    const int step = quads_per_run(type);
    UNROLLED (int q = first; q < end; q += step) {
        vi run[QUANT_ROWS][VECTORS];
        sum_run(type, rows, t, quarter, q, run);
        EACH_SUM {
            totals[r][v] = sums_in_16_bits(type) ? vi_dot_pairs(totals[r][v], run[r][v], scales[v])
                                                 : totals[r][v] + run[r][v] * scales[v];
            if (rows > 2) __asm__ volatile("" : "+m"(totals[r][v]));
        }
    }
}
