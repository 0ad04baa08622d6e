/* Fetching what a kernel needs next while it works. One core's reads of a single stream leave a
 * third of its bandwidth unused, because the hardware runs only a little ahead in each page. So the
 * next panels are fetched in several places at once. */
#pragma once

#include "core/common.h"

enum {
    LINE = 64,
    STREAMS = 8,
    STREAM_BYTES = 8 << 10, /* at least; streams that share a page get in each other's way */
    BURST = 5 * LINE,       /* from one stream, before the next has its turn */
};

typedef struct {
    uintptr_t at[STREAMS];
} streams;

INLINE streams streams_over(const void *memory, size_t bytes) {
    streams s = {{0}};
    for (size_t i = 0; i < STREAMS; i++) s.at[i] = (uintptr_t)memory + i * bytes / STREAMS;
    return s;
}

/* Into the first cache, because only then does the hardware follow. */
INLINE void fetch_burst(uintptr_t *stream, size_t bytes) {
    uintptr_t line = *stream;
    const uintptr_t end = *stream += bytes;
    do __builtin_prefetch((const void *)line, 0, 3);
    while ((line += LINE) < end);
}
