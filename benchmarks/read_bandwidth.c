/* Prints the rate at which this machine's threads can read memory, which bounds decoding.
 *
 *     cc -O2 -march=native -pthread read_bandwidth.c -o read_bandwidth && ./read_bandwidth THREADS
 *
 * A CPU's prefetchers keep more loads in flight over several sequential streams than over one, and
 * the best number depends on the CPU. So each of a few numbers is tried. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { MAX_THREADS = 1024, MAX_STREAMS = 8, PASSES = 5 };

/* The buffer is far larger than any cache, and lies in huge pages as the engine's weights do. */
static const size_t BUFFER_BYTES = (size_t)2 << 30;
static const size_t HUGE_PAGE_BYTES = 2 << 20;

typedef uint64_t half_line __attribute__((vector_size(32)));

typedef struct {
    half_line low;
    half_line high;
} cache_line;

typedef struct {
    pthread_t thread;
    cache_line *lines;
    size_t line_count;
    int streams;
    half_line checksum; /* Storing it keeps the compiler from dropping the loads. */
} reader;

/* A thread writes its own slice, so that the pages lie on its memory node. */
static void *fill_slice(void *argument) {
    reader *self = argument;
    memset(self->lines, 0x5a, self->line_count * sizeof(cache_line));
    return NULL;
}

static void *read_slice(void *argument) {
    reader *self = argument;
    const size_t stream_length = self->line_count / self->streams;
    const size_t end = stream_length * self->streams;
    half_line checksum = {0};
    for (size_t offset = 0; offset < stream_length; offset++)
        for (size_t i = offset; i < end; i += stream_length)
            checksum ^= self->lines[i].low ^ self->lines[i].high;
    self->checksum = checksum;
    return NULL;
}

static double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Runs `work` on a thread for each reader, and returns the seconds until the last has ended. */
static double run_all(reader *readers, int count, void *(*work)(void *)) {
    const double started_at = now_seconds();
    for (int i = 0; i < count; i++) {
        if (pthread_create(&readers[i].thread, NULL, work, &readers[i])) {
            fputs("read_bandwidth: cannot start a thread\n", stderr);
            exit(1);
        }
    }
    for (int i = 0; i < count; i++) pthread_join(readers[i].thread, NULL);
    return now_seconds() - started_at;
}

int main(int argc, char **argv) {
    const int threads = argc == 2 ? atoi(argv[1]) : 0;
    if (threads < 1 || threads > MAX_THREADS) {
        fprintf(stderr, "usage: read_bandwidth THREADS (1 to %d)\n", MAX_THREADS);
        return 2;
    }
    cache_line *buffer = aligned_alloc(HUGE_PAGE_BYTES, BUFFER_BYTES);
    if (!buffer) {
        fputs("read_bandwidth: out of memory\n", stderr);
        return 1;
    }
    madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);

    static reader readers[MAX_THREADS];
    const size_t lines_each = BUFFER_BYTES / sizeof(cache_line) / threads;
    for (int i = 0; i < threads; i++)
        readers[i] = (reader){.lines = buffer + i * lines_each, .line_count = lines_each};
    run_all(readers, threads, fill_slice);

    for (int streams = 1; streams <= MAX_STREAMS; streams *= 2) {
        for (int i = 0; i < threads; i++) readers[i].streams = streams;
        double best_rate = 0;
        for (int pass = 0; pass < PASSES; pass++) {
            const double rate = BUFFER_BYTES / run_all(readers, threads, read_slice);
            if (rate > best_rate) best_rate = rate;
        }
        printf("streams=%d %.1f GB/s\n", streams, best_rate / 1e9);
    }
    free(buffer);
    return 0;
}
