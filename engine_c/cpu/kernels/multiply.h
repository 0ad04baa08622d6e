/* A panel times input rows, in register tiles. Each lane sums one output along the columns, in
 * order, and integer sums are exact; so an output has the same bits in a tile of any height. */
#pragma once

#include "cpu/kernels/broadcast.h"
#include "cpu/kernels/codes.h"

#define EACH_ROW UNROLLED (int r = 0; r < rows; r++)
#define EACH_SUM EACH_ROW EACH_VECTOR

/* On ARM an offset or a shift costs instructions unless it is a constant, so a super-block is
 * unrolled whole. The pins then stop GCC from holding every group's scales and sums at once. On
 * x86 the unrolled loop would outgrow the micro-op cache. */
#ifdef __aarch64__
#define EACH_SPAN UNROLLED (unsigned span = 0; span < 4; span++)
#define PIN_IN_REGISTER(x) __asm__ volatile("" : "+w"(x))
#define PIN_IN_MEMORY(x) __asm__("" : "+m"(x))
#else
#define EACH_SPAN _Pragma("GCC unroll 1") for (unsigned span = 0; span < 4; span++)
#define PIN_IN_REGISTER(x)
#define PIN_IN_MEMORY(x)
#endif

typedef struct {
    uintptr_t *at;
    unsigned turn;
    size_t pace; /* bytes to fetch for each line that is used */
} prefetcher;

/* Tall tiles are bound by arithmetic, and would rather not spend any on short bursts. */
INLINE void prefetch(prefetcher *ahead, int rows, int bytes_used) {
    const int bursts = rows > 4 ? 1 : ceil_div(bytes_used, BURST);
    UNROLLED (int i = 0; i < bursts; i++)
        fetch_burst(&ahead->at[ahead->turn++ % STREAMS],
                    (size_t)ceil_div(bytes_used, bursts) * ahead->pace / LINE);
}

typedef struct {
    const uint8_t *weights, *inputs;
    size_t input_bytes;
    int columns;
    prefetcher ahead;
} tile;

INLINE const void *input_row(const tile *t, int r) {
    return t->inputs + (size_t)r * t->input_bytes;
}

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
    enum { RUN = 4 }; /* columns */
    const int whole = t.columns / RUN * RUN;
    for (int k = 0; k < whole; k += RUN) {
        prefetch(&t.ahead, rows, RUN * PANEL * FORMATS[type].bytes);
#pragma GCC unroll 1 /* or GCC moves the sums about */
        for (int i = 0; i < RUN; i += COLUMNS_AT_ONCE)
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

/* Whether sums of this type's codes are kept in 16 bits, and for how many quads that is exact. */
INLINE int narrow_quads(int type) {
#ifdef NARROW_DOTS
    return CODINGS[type].bits < 8 ? 128 >> CODINGS[type].bits : 0;
#else
    return 0 * type;
#endif
}

/* Adds the dot products of `count` quads of a span, from `first` on. */
INLINE void dot_quads(int type, int rows, tile *t, unsigned span, int first, int count,
                      vi sums[][VECTORS]) {
    UNROLLED (int q = first; q < first + count; q++) {
        /* Loading a word again for its other nibbles beats keeping it in a register. */
        __asm__("" : "+r"(t->weights));
        vi codes[VECTORS];
        EACH_VECTOR codes[v] = codes_of(type, lanes_of(type, t->weights, v), span, (unsigned)q);
        EACH_ROW {
            const int8_t *x = (const int8_t *)input_row(t, r) + 64 * (size_t)span;
            EACH_VECTOR {
#ifdef NARROW_DOTS
                if (narrow_quads(type)) {
                    sums[r][v] = vi_dot_narrow(sums[r][v], codes[v], vi_splat_word(x + 4 * q));
                    continue;
                }
#endif
                sums[r][v] = vi_dot_by(sums[r][v], codes[v], x, q);
            }
        }
    }
}

/* Adds `scales` times the dot products of one group. Narrow sums take scales as pairs. */
INLINE void dot_group(int type, int rows, tile *t, unsigned span, int first,
                      const vi scales[VECTORS], vi totals[][VECTORS]) {
    const int quads = CODINGS[type].group / 4;
    const int run = narrow_quads(type) ? imin(quads, narrow_quads(type)) : quads;
    UNROLLED (int q = first; q < first + quads; q += run) {
        vi sums[QUANT_ROWS][VECTORS];
        EACH_SUM sums[r][v] = vi_splat(0);
        dot_quads(type, rows, t, span, q, run, sums);
        EACH_SUM {
#ifdef NARROW_DOTS
            if (narrow_quads(type)) {
                totals[r][v] = vi_dot_pairs(totals[r][v], sums[r][v], scales[v]);
                continue;
            }
#endif
            totals[r][v] += sums[r][v] * scales[v];
            PIN_IN_REGISTER(totals[r][v]);
        }
    }
}

/* Adds the plain dot products of one group. */
INLINE void add_dots(int type, int rows, tile *t, int first, vi totals[][VECTORS]) {
    if (narrow_quads(type))
        dot_group(type, rows, t, 0, first, (vi[]){vi_splat(0x10001), vi_splat(0x10001)}, totals);
    else dot_quads(type, rows, t, 0, first, CODINGS[type].group / 4, totals);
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
        EACH_SUM totals[r][v] = vi_splat(x[r]->negated_sum) * c.zero;
        add_dots(type, rows, &t, 0, totals);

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
            EACH_ROW {
                x[r] = (const input_block *)input_row(&t, r) + k / BLOCK + g / 2;
                const int32_t sum =
                    g % 2 ? x[r]->negated_sum - x[r]->negated_sum_of_16 : x[r]->negated_sum_of_16;
                EACH_VECTOR totals[r][v] = vi_splat(sum * CODINGS[LB_NVFP4].zero);
            }
            /* Moved back, so that quad 4 * g of the weights meets its quad of input. */
            tile part = t;
            part.inputs +=
                sizeof(input_block) * (size_t)(k / BLOCK + g / 2) - (size_t)(g / 2 * BLOCK);
            add_dots(LB_NVFP4, rows, &part, 4 * g, totals);
            EACH_VECTOR {
                const vf scale = e4m3_of(word(lanes_of(LB_NVFP4, t.weights, v), 0), g) *
                                 (0.5f * vf_load(header + 4 * LANES * v));
                EACH_ROW out[r][v] =
                    vf_fma(vf_from_ints(totals[r][v]), scale * x[r]->scale, out[r][v]);
            }
        }
    }
}

/* Applies a super-block's float scales, less what its minimums or its zero point added. */
INLINE void finish_super_block(int type, int rows, const tile *t, vi totals[][VECTORS],
                               vf out[][VECTORS]) {
    const coding c = CODINGS[type];
    EACH_VECTOR {
        const lanes at = lanes_of(type, t->weights, v);
        vi offsets[QUANT_ROWS];
        EACH_ROW offsets[r] = vi_splat(0);
        const int groups = c.has_min || c.zero ? SUPER_BLOCK / c.group : 0;
        UNROLLED (int g = 0; g < groups; g += 2) {
            const vi even = c.has_min ? k_field(at, 1, g) : group_scale(type, at, g);
            const vi odd = c.has_min ? k_field(at, 1, g + 1) : group_scale(type, at, g + 1);
            EACH_ROW {
                const input_super_block *x = input_row(t, r);
                const int16_t *sums = c.group == 16 ? x->sums_of_16 : x->sums_of_32;
                offsets[r] = vi_dot_pair_by(offsets[r], even, odd, sums, g);
            }
        }
        EACH_ROW {
            const input_super_block *x = input_row(t, r);
            vf sum = vf_from_ints(totals[r][v] - offsets[r] * c.zero) * half_field(at, 0);
            if (c.has_min) sum = vf_fma(vf_from_ints(offsets[r]), -half_field(at, 1), sum);
            out[r][v] = vf_fma(sum, vf_splat(x->scale), out[r][v]);
        }
    }
}

INLINE void super_block_tile(int type, int rows, tile t, vf out[][VECTORS]) {
    const int bytes = PANEL * FORMATS[type].bytes, per_span = 64 / CODINGS[type].group;
    for (int k = 0; k < t.columns;
         k += SUPER_BLOCK, t.weights += bytes, t.inputs += sizeof(input_super_block)) {
        vi scales[16][VECTORS], totals[QUANT_ROWS][VECTORS];
        EACH_VECTOR UNROLLED (int g = 0; g < 4 * per_span; g++) {
            const vi scale = group_scale(type, lanes_of(type, t.weights, v), g);
            scales[g][v] = narrow_quads(type) ? vi_pair(scale, scale) : scale;
        }
        PIN_IN_MEMORY(scales);
        EACH_SUM totals[r][v] = vi_splat(0);
        EACH_SPAN UNROLLED (int g = 0; g < per_span; g++) {
            prefetch(&t.ahead, rows, bytes / (4 * per_span));
            dot_group(type, rows, &t, span, 16 / per_span * g, scales[(int)span * per_span + g],
                      totals);
        }
        finish_super_block(type, rows, &t, totals, out);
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

INLINE void multiply(int type, const product *p) {
    const int most = is_float(type) ? FLOAT_ROWS : QUANT_ROWS;
    const int tiles = ceil_div(p->rows, most);
    /* The tiles share out the fetching, so that memory stays busy while they reread this panel. */
    const int pace = ceil_div(LINE, tiles);

    for (int index = 0, row = 0, rows; index < tiles; index++, row += rows) {
        rows = ceil_div(p->rows - row, tiles - index);
        const tile t = {p->weights,
                        (const uint8_t *)p->inputs + (size_t)row * p->input_bytes,
                        p->input_bytes,
                        p->columns,
                        {p->ahead->at, 0, index * pace >= LINE ? 0 : (size_t)pace}};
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
