/* Prefetches what a kernel needs next while it works. One core's reads of a single stream leave a
 * third of its bandwidth unused, because the hardware runs only a little ahead in each page. So the
 * next panels are prefetched in several places at once. */
#pragma once

#include "core/common.h"

enum {
    CACHE_LINE_BYTES = 64,
    MAX_STREAMS = 8,
    /* The streams cover at least this much, because two in one page hinder each other. */
    MIN_PREFETCH_BYTES = 40 << 10,
};

/* The locality arguments of __builtin_prefetch. */
enum { INTO_L2 = 2, INTO_L1 = 3 };

typedef struct {
    uintptr_t at[MAX_STREAMS];
} prefetch_streams;

INLINE prefetch_streams streams_over(const void *memory, size_t bytes, int count) {
    prefetch_streams s = {{0}};
    const size_t spacing = bytes / (size_t)count;
    for (size_t i = 0; i < MAX_STREAMS; i++) s.at[i] = (uintptr_t)memory + i * spacing;
    return s;
}

/* A kernel always prefetches. With nothing to fetch, its streams go over memory that is cached. */
INLINE prefetch_streams idle_streams(const void *memory) { return streams_over(memory, 0, 1); }

/* Most CPUs' hardware prefetchers follow only prefetches into L1. Newer Xeons read a fifth faster
 * when these stop at L2. */
extern __attribute__((visibility("hidden"))) bool prefetch_to_l2;

/* Prefetches the next `bytes` of a stream, and at least one line. */
INLINE void prefetch_burst(uintptr_t *stream, size_t bytes) {
    uintptr_t line = *stream;
    const uintptr_t end = line + bytes;
    *stream = end;
#ifdef __AVX512F__
    if (prefetch_to_l2) {
        do {
            __builtin_prefetch((const void *)line, 0, INTO_L2);
            line += CACHE_LINE_BYTES;
        } while (line < end);
        return;
    }
#endif
    do {
        __builtin_prefetch((const void *)line, 0, INTO_L1);
        line += CACHE_LINE_BYTES;
    } while (line < end);
}
