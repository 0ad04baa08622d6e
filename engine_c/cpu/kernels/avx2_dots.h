/* What dots.h does, for AVX2. Its multiply sums two products in each 16-bit half of a lane, and a
 * second multiply widens those. For codes of under 8 bits the halves first run on for several
 * quads, and the second multiply applies the group's scale as well. */
#pragma once

#include "cpu/kernels/tile.h"

/* In assembly, which GCC leaves in order. Each kind of instruction for both vectors, and then the
 * next kind, fills the four pipes best; and GCC would regroup the sums into more registers. */
#define IN_ORDER(name, a, b)                                                                       \
    ({                                                                                             \
        vi result;                                                                                 \
        __asm__ volatile(name " %2, %1, %0" : "=x"(result) : "x"(a), "x"(b));                      \
        result;                                                                                    \
    })

/* The sums at work and their operands need 12 to 16 registers. Left to itself, GCC keeps other
 * sums there too, and loads the codes again for each row. */
#define EVICT(sums)                                                                                \
    if (rows > 2) EACH_SUM __asm__ volatile("" : "+m"(sums[r][v]))

INLINE bool is_narrow(int type) { return CODINGS[type].bits < 8; }

/* A group of Q6_K fits a half only once its zero point is off: 8 * 32 * 127 < 2^15. So its sums
 * start from the input's `centres`, and wrap around on their way. */
INLINE bool is_centred(int type) { return type == LB_Q6_K; }

INLINE void find_centres(input_super_block *x) {
    for (int g = 0; g < 16; g++) {
        __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8((char)CODINGS[LB_Q6_K].zero),
                                         _mm_loadu_si128((const void *)(x->codes + 16 * g)));
        sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
        sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
        const int32_t negated = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
        memcpy(x->centres[g], &negated, sizeof negated);
    }
}

INLINE vi spread_scale(int type, vi scale) {
    const vi low_halves = (vi){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
    return is_narrow(type) ? (vi)_mm256_shuffle_epi8((__m256i)scale, (__m256i)low_halves) : scale;
}

/* How many quads are summed before the sums are scaled. */
INLINE int run_of(int type) {
    const int quads = CODINGS[type].group / 4;
    return is_narrow(type) && !is_centred(type) ? imin(quads, 128 >> CODINGS[type].bits) : quads;
}

/* Sums a run of quads: in halves if the type is narrow, or else in whole lanes. */
INLINE void sum_run(int type, int rows, tile *t, unsigned span, int first, vi sums[][VECTORS]) {
    const int end = first + run_of(type);
    UNROLLED (int q = first; q < end; q++) {
        vi codes[VECTORS], sizes[VECTORS], y[VECTORS];
        load_codes(type, t, span, q, codes);
        EACH_VECTOR __asm__("" : "+x"(codes[v]));
        EACH_VECTOR sizes[v] = is_narrow(type) ? codes[v] : (vi)_mm256_abs_epi8((__m256i)codes[v]);
        EACH_ROW {
            const vi x = vi_splat_word(input_span(t, r, span) + 4 * q);
            /* The multiplier wants one side unsigned, so signed codes hand their signs to x. */
            EACH_VECTOR y[v] = is_narrow(type) ? x : IN_ORDER("vpsignb", x, codes[v]);
            EACH_VECTOR y[v] = IN_ORDER("vpmaddubsw", sizes[v], y[v]);
            if (!is_narrow(type)) EACH_VECTOR y[v] = IN_ORDER("vpmaddwd", y[v], vi_splat(0x10001));

            if (q == first && is_centred(type)) {
                const input_super_block *block = input_row(t, r);
                EACH_VECTOR sums[r][v] = vi_splat_word(block->centres[4 * span + (unsigned)q / 4]);
            }
            EACH_VECTOR sums[r][v] = q == first && !is_centred(type) ? y[v]
                                     : is_narrow(type) ? IN_ORDER("vpaddw", sums[r][v], y[v])
                                                       : IN_ORDER("vpaddd", sums[r][v], y[v]);
        }
    }
}

INLINE void dot_block(int type, int rows, tile *t, int first, const int32_t negated_sums[],
                      vi sums[][VECTORS]) {
    EACH_SUM sums[r][v] = vi_splat(0);
    const int end = first + CODINGS[type].group / 4, step = run_of(type);
    UNROLLED (int q = first; q < end; q += step) {
        vi run[QUANT_ROWS][VECTORS];
        sum_run(type, rows, t, 0, q, run);
        EACH_SUM sums[r][v] +=
            is_narrow(type) ? IN_ORDER("vpmaddwd", run[r][v], vi_splat(0x10001)) : run[r][v];
    }
    EACH_SUM sums[r][v] += vi_splat(negated_sums[r]) * CODINGS[type].zero;
}

INLINE void dot_group(int type, int rows, tile *t, unsigned span, int first,
                      const vi scales[VECTORS], vi totals[][VECTORS]) {
    const int end = first + CODINGS[type].group / 4, step = run_of(type);
    UNROLLED (int q = first; q < end; q += step) {
        vi run[QUANT_ROWS][VECTORS];
        sum_run(type, rows, t, span, q, run);
        EACH_SUM {
            totals[r][v] = is_narrow(type) ? vi_dot_pairs(totals[r][v], run[r][v], scales[v])
                                           : totals[r][v] + run[r][v] * scales[v];
            if (rows > 2) __asm__ volatile("" : "+m"(totals[r][v]));
        }
    }
}
