/* Fetching what a kernel needs next while it works. One core's reads of a single stream leave a
 * third of its bandwidth unused, because the hardware runs only a little ahead in each page. So the
 * next panels are fetched in several places at once. */
#pragma once

#include "core/common.h"

enum {
    LINE = 64,
    MAX_STREAMS = 8,
    LEAD_BYTES = 40 << 10, /* fetched together, at least: streams in one page hinder each other */
};

typedef struct {
    uintptr_t at[MAX_STREAMS];
} streams;

INLINE streams streams_over(const void *memory, size_t bytes, int count) {
    streams s = {{0}};
    const size_t each = bytes / (size_t)count;
    for (size_t i = 0; i < MAX_STREAMS; i++) s.at[i] = (uintptr_t)memory + i * each;
    return s;
}

/* With nothing to fetch, they go over memory that is at hand. */
INLINE streams idle_streams(const void *memory) { return streams_over(memory, 0, 1); }

/* Most CPUs' hardware follows only fetches into the first cache. Newer Xeons read a fifth faster
 * when these stop at the second. */
extern __attribute__((visibility("hidden"))) bool prefers_second_cache;

INLINE void fetch_burst(uintptr_t *stream, size_t bytes) {
    uintptr_t line = *stream;
    const uintptr_t end = *stream += bytes;
#ifdef __AVX512F__
    if (prefers_second_cache) {
        do __builtin_prefetch((const void *)line, 0, 2);
        while ((line += LINE) < end);
        return;
    }
#endif
    do __builtin_prefetch((const void *)line, 0, 3);
    while ((line += LINE) < end);
}
