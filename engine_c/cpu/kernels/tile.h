/* A tile: a few input rows times a panel, with its sums in registers. */
#pragma once

#include "cpu/kernels/broadcast.h"
#include "cpu/kernels/codes.h"

/* On ARM an offset or a shift costs instructions unless it is a constant, so a super-block is
 * unrolled whole. A pin then stops GCC from holding every group's scales at once. On x86 the
 * unrolled loop would outgrow the micro-op cache. */
#ifdef __aarch64__
#define EACH_QUARTER UNROLLED (unsigned quarter = 0; quarter < QUARTERS; quarter++)
#define PIN_IN_MEMORY(x) __asm__("" : "+m"(x))
#else
#define EACH_QUARTER                                                                               \
    _Pragma("GCC unroll 1") for (unsigned quarter = 0; quarter < QUARTERS; quarter++)
#define PIN_IN_MEMORY(x)
#endif

/* This makes GCC scale each group's sums at once. It would rather put that off, and spill them. */
#if defined(__aarch64__)
#define PIN_IN_REGISTER(x) __asm__ volatile("" : "+w"(x))
#elif defined(__AVX512F__)
#define PIN_IN_REGISTER(x) __asm__ volatile("" : "+v"(x))
#else
#define PIN_IN_REGISTER(x)
#endif

#define EACH_ROW UNROLLED (int r = 0; r < rows; r++)
#define EACH_SUM EACH_ROW EACH_VECTOR

typedef struct {
    uintptr_t *at;
    unsigned next_stream;
    size_t rate; /* bytes to prefetch for each cache line that is used */
} prefetch_state;

/* Tall tiles are bound by arithmetic, and would rather not spend any on short bursts. */
enum { TALL_ROWS = 5 };

INLINE void prefetch(prefetch_state *state, int rows, int bytes_used) {
    const int bursts = rows >= TALL_ROWS ? 1 : ceil_div(bytes_used, BURST_LINES * CACHE_LINE_BYTES);
    UNROLLED (int i = 0; i < bursts; i++)
        prefetch_burst(&state->at[state->next_stream++ % STREAMS],
                       (size_t)ceil_div(bytes_used, bursts) * state->rate / CACHE_LINE_BYTES);
}

/* A panel's super-block with its fields spread out, as the instructions take them. */
typedef struct {
    vi scales[16][VECTORS]; /* by group */
    vi offsets[8][VECTORS]; /* by pair of groups */
    vi codes[SUPER_BLOCK / 4][VECTORS];
} unpacked_block;

typedef struct {
    const uint8_t *weights, *inputs;
    size_t input_bytes;
    int columns;
    prefetch_state prefetcher;
    bool is_unpacked; /* This is a constant wherever a tile is inlined. */
    const unpacked_block *block;
} tile;

INLINE const void *input_row(const tile *t, int r) {
    return t->inputs + (size_t)r * t->input_bytes;
}

/* Loads quad `q` of a quarter, for each vector of the panel. */
INLINE void load_codes(int type, tile *t, unsigned quarter, int q, vi codes[VECTORS]) {
    /* Loading a word again for its other nibbles beats keeping it in a register. */
    __asm__("" : "+r"(t->weights));
    EACH_VECTOR codes[v] =
        t->is_unpacked ? t->block->codes[QUARTER_QUADS * (size_t)quarter + (size_t)q][v]
                       : decode_quad(type, view_of(type, t->weights, v), quarter, (unsigned)q);
}

INLINE const int8_t *input_quarter(const tile *t, int r, unsigned quarter) {
    return (const int8_t *)input_row(t, r) + QUARTER_WEIGHTS * (size_t)quarter;
}
