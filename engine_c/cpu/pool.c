#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "core/common.h"

enum {
    SPINS = 256,     /* covers the gap between two ops */
    YIELD_US = 1000, /* covers the gap between two steps, and lets the HTTP thread have the core */
};

typedef struct {
    pool *pool;
    pthread_t thread;
} worker;

struct pool {
    /* The loop's count in the high half, and its first unclaimed index in the low. A thread reads
     * fn and context only after a claim, so it does not matter which loop it thought it joined. */
    _Atomic uint64_t cursor;
    range_fn *fn;
    void *context;
    char apart[64]; /* threads that finish do not disturb the cache line of those that claim */
    atomic_int unfinished;
    atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    int threads, started;
    worker workers[]; /* [threads]; the first is the caller */
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int unclaimed(uint64_t cursor) { return (int)(cursor >> 32) - (int)(uint32_t)cursor; }

static void work(pool *p, int index) {
    uint64_t cursor = atomic_load(&p->cursor);
    while (unclaimed(cursor)) {
        int begin = (int)(uint32_t)cursor, size = ceil_div(unclaimed(cursor), 2 * p->threads);
        if (!atomic_compare_exchange_weak(&p->cursor, &cursor, cursor + (uint64_t)size)) continue;
        p->fn(p->context, begin, begin + size, index);
        atomic_fetch_sub(&p->unfinished, size);
        cursor = atomic_load(&p->cursor);
    }
}

static bool is_wanted(pool *p) {
    return unclaimed(atomic_load(&p->cursor)) || atomic_load(&p->closing);
}

static void wait_until_wanted(pool *p) {
    for (int spin = 0; spin < SPINS; spin++, relax())
        if (is_wanted(p)) return;
    for (int64_t end = microseconds() + YIELD_US; microseconds() < end; sched_yield())
        if (is_wanted(p)) return;
    pthread_mutex_lock(&p->mutex);
    atomic_fetch_add(&p->sleepers, 1);
    while (!is_wanted(p)) pthread_cond_wait(&p->wake, &p->mutex);
    atomic_fetch_sub(&p->sleepers, 1);
    pthread_mutex_unlock(&p->mutex);
}

static void wake_sleepers(pool *p) {
    if (!atomic_load(&p->sleepers)) return;
    pthread_mutex_lock(&p->mutex);
    pthread_cond_broadcast(&p->wake);
    pthread_mutex_unlock(&p->mutex);
}

static void *worker_main(void *argument) {
    worker *self = argument;
    pool *p = self->pool;
    while (!atomic_load(&p->closing)) {
        work(p, (int)(self - p->workers));
        wait_until_wanted(p);
    }
    return NULL;
}

void pool_for(pool *p, int count, range_fn *fn, void *context) {
    if (count <= 1 || p->threads == 1) {
        if (count) fn(context, 0, count, 0);
        return;
    }
    p->fn = fn;
    p->context = context;
    atomic_store(&p->unfinished, count);
    atomic_store(&p->cursor, (uint64_t)count << 32);
    wake_sleepers(p);
    work(p, 0);
    for (int spin = 0; spin < SPINS && atomic_load(&p->unfinished); spin++) relax();
    while (atomic_load(&p->unfinished)) sched_yield();
}

pool *pool_create(int threads) {
    pool *p = new_array(1, sizeof *p + (size_t)threads * sizeof(worker));
    if (!p) return NULL;
    p->threads = threads;
    pthread_mutex_init(&p->mutex, NULL);
    pthread_cond_init(&p->wake, NULL);

    /* Workers inherit a full mask, so that signals reach a thread that can act on them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (p->started = 1; p->started < threads; p->started++) {
        worker *w = &p->workers[p->started];
        w->pool = p;
        if (pthread_create(&w->thread, NULL, worker_main, w)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (p->started == threads) return p;
    fail("could start only %d of %d threads", p->started, threads);
    pool_destroy(p);
    return NULL;
}

void pool_destroy(pool *p) {
    atomic_store(&p->closing, true);
    wake_sleepers(p);
    for (int i = 1; i < p->started; i++) pthread_join(p->workers[i].thread, NULL);
    pthread_mutex_destroy(&p->mutex);
    pthread_cond_destroy(&p->wake);
    free(p);
}
