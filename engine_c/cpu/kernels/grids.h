/* Unpacks the types of core/grids.h. Looking points up costs more than multiplying by them, so a
 * super-block is always unpacked first, once for all rows. A run is 32 weights. */
#pragma once

#include "cpu/kernels/tile.h"

/* The indices of a run's points, and then the points themselves, in 16-bit halves. */
typedef union {
    vi pairs[4][VECTORS];
    uint32_t words[4 * PANEL];
    uint16_t halves[8 * PANEL];
} run_points;

INLINE unsigned pairs_per_run(int type) { return BLOCK / 2 / (unsigned)GRID_OF(type).width; }

/* Returns the first point of a pair. The second is two further on. */
INLINE unsigned first_point(unsigned pair) { return pair / 2 * 4 + pair % 2; }

INLINE void look_up_points(int type, run_points *run) {
    const grid_spec grid = GRID_OF(type);
#ifdef HAS_LOOKUP_OF_HALVES
    UNROLLED (unsigned pair = 0; pair < pairs_per_run(type); pair++)
        EACH_VECTOR run->pairs[pair][v] =
            vi_lookup_halves(grid.points, grid.count, run->pairs[pair][v]);
#else
    /* Plain loads and stores beat a gather. Volatile keeps GCC from making one of them. */
    const volatile uint16_t *indices = run->halves;
    volatile uint32_t *found = run->words;
#pragma GCC unroll 32
    for (unsigned i = 0; i < pairs_per_run(type) * PANEL; i++)
        found[i] = grid.points[indices[2 * i]] | (uint32_t)grid.points[indices[2 * i + 1]] << 16;
#endif
}

/* Fills in each eighth sign, in the top nibble, as the parity of the seven in the nibbles below. */
INLINE vi with_parities(vi signs) {
    signs &= 0x0fffffff;
    vi folded = signs ^ vi_shift_left(signs, 16);
    folded ^= vi_shift_left(folded, 8);
    folded ^= vi_shift_left(folded, 4);
    return signs | (folded & ~0x0fffffff);
}

/* IQ1 has 16 bits for each run beside the low bytes of its indices. */
INLINE vi iq1_field(block_view at, unsigned run) {
    return vi_shift_right(word(at, IQ1_HIGH_BITS + run / 2), (int)(run % 2 * 16));
}

/* Returns a run's signs, in the order of quad_bit. */
INLINE vi run_signs(int type, block_view at, unsigned run) {
    if (type == LB_IQ3_S) return word(at, IQ3_S_SIGNS + run);
    if (type == LB_IQ2_S) return word(at, IQ2_S_SIGNS + run);
    if (type == LB_IQ3_XXS) return with_parities(word(at, IQ3_XXS_SIGNS + run));
    if (type == LB_IQ2_XXS || type == LB_IQ2_XS) return with_parities(word(at, 2 * run + 1));
    if (type == LB_IQ1_S) return vi_shift_left(iq1_field(at, run), 16) >> 31;
    vi by_octet = vi_splat(0);
    UNROLLED (unsigned i = 0; i < 4; i++)
        by_octet |= moved(iq1_field(at, run), 4 * i + 3, i) & 1 << i;
    return (vi)((vu)by_octet * 0x11111111);
}

/* Returns the indices of a run's points `p` and `p` + 2, in the two halves of each lane. */
INLINE vi index_pair(int type, block_view at, unsigned run, unsigned p) {
    const bool has_a_word_a_run = type == LB_IQ2_S || type == LB_IQ1_S || type == LB_IQ1_M;
    const vi bytes = word(at, has_a_word_a_run ? run : 2 * run + p / 4);
    const vi low = vi_shift_right(bytes, (int)(p % 2 * 8)) & 0x00ff00ff;
    if (type == LB_IQ3_XXS || type == LB_IQ2_XXS) return low;
    /* move_grid_bits has traded the places of a point's bit 1 and of the top bit of its number. */
    const int run_at = (int)(run % 2 * 8 + run / 2 % 2 * (type == LB_IQ3_S ? 2 : 4));
    if (type == LB_IQ3_S)
        return low | (moved(vi_shift_right(word(at, IQ3_S_HIGH_BITS + run / 4), run_at), p, 8) &
                      0x01000100);
    if (type == LB_IQ2_S)
        return low | (moved(vi_shift_right(word(at, IQ2_S_HIGH_BITS + run / 4), run_at), 2 * p, 8) &
                      0x03000300);

    const vi field =
        type == LB_IQ2_XS ? vi_shift_right(word(at, 2 * run + 1), 28) : iq1_field(at, run);
    const unsigned stride = type == LB_IQ2_XS ? 1 : type == LB_IQ1_S ? 3 : 4;
    const int mask = GRID_OF(type).count - 256;
    return low | (moved(field, stride * p, 8) & mask) |
           (moved(field, stride * (p + 2), 24) & mask << 16);
}

/* Spreads the nibbles of the point in one half of each lane over the lane's bytes. Their high
 * nibbles are left undefined. */
INLINE vi spread_point(vi points, bool high) {
    if (high) return vi_shift_right(points, 16) | (vi_shift_right(points, 4) & ~0xffff);
    return (points & 0xffff) | (vi_shift_left(points, 12) & ~0xffff);
}

INLINE void decode_run(int type, block_view at, unsigned run, const run_points *points,
                       vi (*codes)[VECTORS], int v) {
    const grid_spec grid = GRID_OF(type);
    const unsigned quads_per_point = (unsigned)grid.width / 4;
    int8_t table[16]; /* vi_lookup adds BYTE_BIAS to each entry. */
    UNROLLED (int i = 0; i < 16; i++)
        table[i] = (int8_t)(grid.values[i] + operand_of(type).zero_point - BYTE_BIAS);

    const vi signs = run_signs(type, at, run);
    UNROLLED (unsigned pair = 0; pair < pairs_per_run(type); pair++) {
        const vi two = points->pairs[pair][v];
        UNROLLED (unsigned i = 0; i < 2 * quads_per_point; i++) {
            const unsigned point = first_point(pair) + i / quads_per_point * 2;
            const unsigned q = point * quads_per_point + i % quads_per_point;
            const vi spread = spread_point(two, i / quads_per_point);
            const vi levels = grid.width == 4 ? spread & LOW_THREE_BITS : crumbs(spread, i % 2);
            codes[q][v] = vi_lookup(table, levels | byte_bits(signs, quad_bit(q), 3));
        }
    }
}

/* Three short loops keep more work in flight than one long chain. This also does the prefetching,
 * since it takes most of a decoding step's time. */
INLINE void unpack_grid_codes(int type, const uint8_t *weights, unpacked_block *to,
                              prefetch_state *prefetcher) {
    enum { RUNS = SUPER_BLOCK / BLOCK };
    run_points points[RUNS];
#pragma GCC unroll 1
    for (unsigned run = 0; run < RUNS; run++) {
        UNROLLED (unsigned pair = 0; pair < pairs_per_run(type); pair++)
            EACH_VECTOR points[run].pairs[pair][v] =
                index_pair(type, view_of(type, weights, v), run, first_point(pair));
    }
#pragma GCC unroll 1
    for (unsigned run = 0; run < RUNS; run++) look_up_points(type, points + run);
#pragma GCC unroll 1
    for (unsigned run = 0; run < RUNS; run++) {
        prefetch(prefetcher, 1, PANEL * FORMATS[type].bytes / RUNS);
        EACH_VECTOR decode_run(type, view_of(type, weights, v), run, points + run,
                               to->codes + 8 * run, v);
    }
}
