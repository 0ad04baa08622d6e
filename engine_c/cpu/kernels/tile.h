/* A tile: a few input rows times a panel, with its sums in registers. */
#pragma once

#include "cpu/kernels/broadcast.h"
#include "cpu/kernels/codes.h"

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

#define EACH_ROW UNROLLED (int r = 0; r < rows; r++)
#define EACH_SUM EACH_ROW EACH_VECTOR

typedef struct {
    uintptr_t *at;
    unsigned turn;
    size_t pace; /* bytes to fetch for each line that is used */
} prefetcher;

/* Tall tiles are bound by arithmetic, and would rather not spend any on short bursts. */
enum { TALL = 5 };

INLINE void prefetch(prefetcher *ahead, int rows, int bytes_used) {
    const int bursts = rows >= TALL ? 1 : ceil_div(bytes_used, BURST * LINE);
    UNROLLED (int i = 0; i < bursts; i++)
        fetch_burst(&ahead->at[ahead->turn++ % STREAMS],
                    (size_t)ceil_div(bytes_used, bursts) * ahead->pace / LINE);
}

/* A panel's super-block with its fields spread out, as the instructions take them. */
typedef struct {
    vi scales[16][VECTORS]; /* by group */
    vi offsets[8][VECTORS]; /* by pair of groups */
    vi codes[SUPER_BLOCK / 4][VECTORS];
} unpacked;

typedef struct {
    const uint8_t *weights, *inputs;
    size_t input_bytes;
    int columns;
    prefetcher ahead;
    bool is_unpacked; /* a constant, where it is inlined */
    const unpacked *block;
} tile;

INLINE const void *input_row(const tile *t, int r) {
    return t->inputs + (size_t)r * t->input_bytes;
}

/* Quad `q` of a span, for each vector of the panel. */
INLINE void load_codes(int type, tile *t, unsigned span, int q, vi codes[VECTORS]) {
    /* Loading a word again for its other nibbles beats keeping it in a register. */
    __asm__("" : "+r"(t->weights));
    EACH_VECTOR codes[v] = t->is_unpacked
                               ? t->block->codes[16 * (size_t)span + (size_t)q][v]
                               : codes_of(type, lanes_of(type, t->weights, v), span, (unsigned)q);
}

INLINE const int8_t *input_span(const tile *t, int r, unsigned span) {
    return (const int8_t *)input_row(t, r) + 64 * (size_t)span;
}
